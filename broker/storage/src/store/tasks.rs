//! What goes to the archive, and when.

use std::cmp::Reverse;
use std::ops::Range;

use dormouse_base::LogId;

use super::Store;
use crate::archive::{Done, Job, Outcome, Spill, Task};
use crate::checkpoint::{Head, Snapshot};
use crate::log::Log;
use crate::segment::Segment;
use crate::tail::Piece;

/// These keep each task short, so that commits get their turn at the disk and reads at the archive.
const LOGS_PER_SPILL: usize = 256;
const FILES_PER_TASK: usize = 16;
const MAX_SEGMENT_BYTES: u64 = 256 << 20;

#[derive(Debug, Default)]
pub(super) struct Checkpointing {
    is_requested: bool,
    is_final: bool,
    step: Step,
    unflushed: Vec<(String, Range<u64>)>,
    /// Spills and a checkpoint's steps take turns.
    has_turn: bool,
}

#[derive(Debug, Default)]
enum Step {
    #[default]
    None,
    /// The snapshot's commit, or a task, is under way.
    Waiting,
    Start {
        snapshot: Snapshot,
        journal_position: u64,
    },
    Flush(Head),
}

impl Store {
    /// Asks for a checkpoint.
    pub fn request_checkpoint(&mut self) {
        self.checkpointing.is_requested = true;
    }

    /// Asks for a last checkpoint, after which the next start has nothing to replay.
    pub fn request_final_checkpoint(&mut self) {
        (self.checkpointing.is_requested, self.checkpointing.is_final) = (true, true);
    }

    /// Whether everything that was asked for is on disk.
    pub fn is_settled(&self) -> bool {
        let is_busy = self.commit.is_some() || self.has_task || !self.space.deletable.is_empty();
        !is_busy && !self.has_changes() && matches!(self.checkpointing.step, Step::None)
    }

    /// The next task, unless one is under way. Ask after [`take_commit`](Self::take_commit), which can make one due.
    pub fn take_task(&mut self) -> Option<Task> {
        if self.has_task || self.failure.is_some() || self.is_checkpoint_due() {
            return None;
        }
        self.take_task_in_recovery()
    }

    /// The next task, though a checkpoint is due: there are no commits to take one with until recovery ends.
    pub(crate) fn take_task_in_recovery(&mut self) -> Option<Task> {
        let job = if !self.space.deletable.is_empty() {
            Some(Job::Delete(take_last(&mut self.space.deletable)))
        } else if self.checkpointing.has_turn {
            self.checkpoint_job().or_else(|| self.spill_job())
        } else {
            self.spill_job().or_else(|| self.checkpoint_job())
        }?;
        (self.has_task, self.checkpointing.has_turn) = (true, matches!(job, Job::Spill(_)));
        Some(Task(job))
    }

    /// Takes the outcome of the last task.
    pub fn task_done(&mut self, Done(outcome): Done) {
        self.has_task = false;
        match outcome {
            Ok(Outcome::Spilled(segments)) => {
                self.spilling.clear();
                segments.into_iter().for_each(|(id, segment)| self.spilled(id, segment));
            }
            Ok(Outcome::Deleted { bytes }) => self.space.deleted(bytes),
            Ok(Outcome::CheckpointStarted(head)) => self.checkpointing.step = Step::Flush(head),
            Ok(Outcome::Flushed) => {}
            Ok(Outcome::CheckpointFinished(head)) => {
                (self.journal.start, self.checkpointing.step) = (head.journal_position, Step::None);
            }
            Err(error) => self.fail(error),
        }
    }

    pub(super) fn is_checkpoint_due(&self) -> bool {
        let is_long = self.journal_free_bytes() <= self.state.journal_bytes / 2
            || self.replay_bytes >= self.limits.replay_bytes;
        matches!(self.checkpointing.step, Step::None) && (is_long || self.checkpointing.is_requested)
    }

    pub(super) fn snapshot(&mut self) -> Snapshot {
        for ((id, file), from) in std::mem::take(&mut self.unflushed) {
            let mut segments = self.state.logs.get_mut(&id).into_iter().flat_map(|log| &mut log.segments);
            if let Some(segment) = segments.rfind(|segment| segment.file == file) {
                self.checkpointing.unflushed.push((segment.name(id), from..segment.bytes));
                // The next block starts a new page, so that a cut while it is written cannot tear this one.
                segment.bytes = segment.disk_bytes();
            }
        }
        (self.checkpointing.step, self.checkpointing.is_requested, self.replay_bytes) =
            (Step::Waiting, false, 0);
        let tails =
            self.state.logs.iter().map(|(&id, log)| (id, log.tail.pieces_from(log.start).cloned().collect()));
        let state = postcard::to_stdvec(&self.state).expect("the state is plain data");
        Snapshot { state, tails: tails.collect(), is_final: self.checkpointing.is_final }
    }

    pub(super) fn start_checkpoint(&mut self, snapshot: Snapshot) {
        // It goes first, since it keeps the tails in memory even once they are spilled.
        (self.checkpointing.step, self.checkpointing.has_turn) =
            (Step::Start { snapshot, journal_position: self.journal.end }, true);
    }

    fn checkpoint_job(&mut self) -> Option<Job> {
        let Checkpointing { step, unflushed, .. } = &mut self.checkpointing;
        match step {
            Step::None | Step::Waiting => return None,
            Step::Flush(_) if !unflushed.is_empty() => return Some(Job::Flush(take_last(unflushed))),
            _ => {}
        }
        match std::mem::replace(step, Step::Waiting) {
            Step::Start { snapshot, journal_position } => {
                Some(Job::StartCheckpoint { snapshot, journal_position })
            }
            Step::Flush(head) => Some(Job::FinishCheckpoint(head)),
            Step::None | Step::Waiting => None,
        }
    }

    /// Spills the tails that fill a block, and the largest others while memory is short.
    fn spill_job(&mut self) -> Option<Job> {
        if self.space.is_refusing {
            return None;
        }
        let mut chosen: Vec<LogId> = self.ripe.iter().copied().collect();
        if self.tail_bytes > self.limits.tail_bytes / 2 {
            let mut largest: Vec<_> =
                self.state.logs.iter().map(|(&id, log)| (Reverse(log.tail.memory_bytes()), id)).collect();
            largest.sort_unstable();
            let mut excess_bytes = self.tail_bytes - self.limits.tail_bytes * 7 / 16;
            for (Reverse(bytes), id) in largest {
                chosen.extend((excess_bytes > 0 && !self.ripe.contains(&id)).then_some(id));
                excess_bytes = excess_bytes.saturating_sub(bytes);
            }
        }
        let spills: Vec<Spill> =
            chosen.into_iter().filter_map(|id| self.spill(id)).take(LOGS_PER_SPILL).collect();
        self.spilling.extend(spills.iter().map(|spill| spill.log));
        (!spills.is_empty()).then_some(Job::Spill(spills))
    }

    fn spill(&mut self, id: LogId) -> Option<Spill> {
        let log = self.state.logs.get(&id)?;
        // The journal copies batches out of the tail, and gives back the packs of large ones.
        let is_journalled =
            |piece: &&Piece| piece.offsets.end <= if piece.is_large { log.flushed } else { log.sent };
        let pieces: Vec<Piece> = log.tail.pieces_from(log.start).take_while(is_journalled).cloned().collect();
        let base = pieces.first()?.offsets.start;
        // Segments grow with their log, so that their number stays small and deleting one costs little of it.
        let full_bytes = (log.disk_bytes() / 8).clamp(self.limits.segment_bytes, MAX_SEGMENT_BYTES);
        let open = log.segments.last().filter(|segment| !segment.is_sealed && segment.bytes < full_bytes);
        let segment = open.cloned().unwrap_or_else(|| {
            self.state.last_file += 1;
            Segment::empty(self.state.last_file, base)
        });
        Some(Spill { log: id, segment, pieces })
    }

    fn spilled(&mut self, id: LogId, segment: Result<Segment, Segment>) {
        match segment {
            Ok(segment) => match self.change_tail(id, |log| adopt(log, segment.clone())) {
                Some(before) => {
                    self.space.segment_bytes += segment.disk_bytes() - before.disk_bytes();
                    self.unflushed.entry((id, segment.file)).or_insert(before.bytes);
                }
                // The log was removed meanwhile.
                None => self.space.doomed.push((segment.name(id), 0)),
            },
            Err(unchanged) => {
                self.space.is_refusing = true;
                self.space.deletable.extend((unchanged.bytes == 0).then(|| (unchanged.name(id), 0)));
            }
        }
        self.drop_deleted(id);
    }
}

/// Records that `segment` holds the front of the log's tail, and returns what it was before.
fn adopt(log: &mut Log, segment: Segment) -> Segment {
    log.tail.drop_before(segment.offsets.end);
    let before = log.segments.pop_if(|last| last.file == segment.file);
    let before = before.unwrap_or_else(|| Segment::empty(segment.file, segment.offsets.start));
    log.segments.push(segment);
    before
}

fn take_last<T>(files: &mut Vec<T>) -> Vec<T> {
    files.split_off(files.len().saturating_sub(FILES_PER_TASK))
}
