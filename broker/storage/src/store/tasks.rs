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

#[derive(Debug, Default)]
pub(super) struct Checkpointing {
    is_requested: bool,
    is_final: bool,
    step: Step,
    unflushed: Vec<(String, Range<u64>)>,
    /// Files that only the last checkpoint needs.
    garbage: Vec<(String, u64)>,
    /// A checkpoint's steps take turns with the tasks that free memory.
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

    /// Whether the checkpoint that was last asked for is complete.
    pub fn is_checkpointed(&self) -> bool {
        !self.checkpointing.is_requested && matches!(self.checkpointing.step, Step::None)
    }

    /// Starts a checkpoint of what has been replayed. Nothing may be waiting for a commit.
    pub(crate) fn checkpoint_without_commit(&mut self) {
        let snapshot = self.snapshot();
        self.start_checkpoint(snapshot);
    }

    /// Whether the filesystem has refused so much that the tails would not fit in a checkpoint.
    pub(crate) fn has_outgrown_memory(&self) -> bool {
        self.space.is_refusing && self.tail_bytes > self.limits.tail_bytes + self.limits.reserve_bytes()
    }

    /// Until the next append, keeps only a little of the tails and producers in memory. Says whether that is done.
    pub fn shed_memory(&mut self) -> bool {
        self.is_shedding = true;
        let is_light = self.tail_bytes <= self.tail_target_bytes()
            && self.state.producers.len() <= self.producer_target();
        self.is_settled() && (is_light || self.space.is_refusing)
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
            self.checkpoint_job().or_else(|| self.spill_job()).or_else(|| self.eviction_job())
        } else {
            self.eviction_job().or_else(|| self.spill_job()).or_else(|| self.checkpoint_job())
        };
        let job = job.or_else(|| self.patch_job());
        let job = job.or_else(|| if self.checkpointing.is_final { None } else { self.compaction_job() })?;
        (self.has_task, self.checkpointing.has_turn) = (true, matches!(job, Job::Spill(_) | Job::Evict(_)));
        Some(Task(job))
    }

    /// Takes the outcome of the last task.
    pub fn task_done(&mut self, Done(outcome): Done) {
        self.has_task = false;
        self.busy_logs.clear();
        match outcome {
            Ok(Outcome::Spilled(segments)) => {
                segments.into_iter().for_each(|(id, segment)| self.spilled(id, segment))
            }
            Ok(Outcome::Patched(id, segment)) => self.patched(id, segment),
            Ok(Outcome::Evicted(eviction, outcome)) => self.evicted(&eviction, outcome),
            Ok(Outcome::Compacted(compaction, outcome)) => self.compaction_stepped(compaction, outcome),
            Ok(Outcome::Deleted { bytes }) => self.space.deleted(bytes),
            Ok(Outcome::CheckpointStarted(head)) => self.checkpointing.step = Step::Flush(head),
            Ok(Outcome::Flushed) => {}
            Ok(Outcome::CheckpointFinished(head)) => {
                (self.journal.start, self.checkpointing.step) = (head.journal_position, Step::None);
                self.space.deletable.append(&mut self.checkpointing.garbage);
            }
            Err(error) => self.fail(error),
        }
    }

    pub(super) fn is_checkpoint_due(&self) -> bool {
        let has_much_garbage = self.space.superseded.iter().map(|(_, bytes)| bytes).sum::<u64>()
            >= self.limits.compacted_segment_bytes()
            || !self.space.superseded.is_empty() && (self.is_disk_full() || self.space.is_refusing);
        let is_long = self.journal_free_bytes() <= self.state.journal_bytes / 2
            || self.replay_bytes >= self.limits.replay_bytes;
        matches!(self.checkpointing.step, Step::None)
            && (is_long || has_much_garbage || self.checkpointing.is_requested)
    }

    pub(super) fn snapshot(&mut self) -> Snapshot {
        self.state.producers.retain_logs(|log| self.state.logs.contains_key(&log));
        let new_shards =
            self.state.producers.shards.iter().filter(|shard| shard.file > self.space.last_checkpointed_file);
        self.checkpointing.unflushed.extend(new_shards.map(|shard| (shard.name(), 0..shard.bytes)));
        self.checkpointing.garbage = std::mem::take(&mut self.space.superseded);
        // A compaction's half-written segment will be named by a later checkpoint. Counting it here only delays its deletion.
        self.space.last_checkpointed_file = self.state.last_file;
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

    fn tail_target_bytes(&self) -> usize {
        self.limits.tail_bytes / if self.is_shedding { 12 } else { 2 }
    }

    /// Spills the tails that fill a block, and the largest others while memory is short. The metadata stays in its
    /// tail for as long as it can, since checkpoints hold two copies of that.
    fn spill_job(&mut self) -> Option<Job> {
        if self.space.is_refusing {
            return None;
        }
        let mut chosen: Vec<LogId> = self.ripe.iter().copied().collect();
        if self.tail_bytes > self.tail_target_bytes() {
            let logs = self.state.logs.iter().filter(|&(&id, _)| id != LogId::METADATA);
            let mut largest: Vec<_> = logs.map(|(&id, log)| (Reverse(log.tail.memory_bytes()), id)).collect();
            largest.sort_unstable();
            let mut excess_bytes = self.tail_bytes - self.tail_target_bytes() * 7 / 8;
            for (Reverse(bytes), id) in largest {
                chosen.extend((excess_bytes > 0 && !self.ripe.contains(&id)).then_some(id));
                excess_bytes = excess_bytes.saturating_sub(bytes);
            }
        }
        self.spill_logs(chosen)
    }

    pub(super) fn spill_logs(&mut self, logs: Vec<LogId>) -> Option<Job> {
        let spills: Vec<Spill> =
            logs.into_iter().filter_map(|id| self.spill(id)).take(LOGS_PER_SPILL).collect();
        self.busy_logs.extend(spills.iter().map(|spill| spill.log));
        (!spills.is_empty()).then_some(Job::Spill(spills))
    }

    fn spill(&mut self, id: LogId) -> Option<Spill> {
        let log = self.state.logs.get_mut(&id)?;
        log.tail.close();
        // The journal copies batches out of the tail, and gives back the packs of large ones.
        let is_journalled =
            |piece: &&Piece| piece.offsets.end <= if piece.is_large { log.flushed } else { log.sent };
        let pieces: Vec<Piece> = log.tail.pieces_from(log.start).take_while(is_journalled).cloned().collect();
        let base = pieces.first()?.offsets.start;
        let full_bytes = log.full_segment_bytes(&self.limits);
        let open = log.segments.last().filter(|segment| !segment.is_sealed && segment.bytes < full_bytes);
        let segment = open.cloned().unwrap_or_else(|| Segment::empty(self.new_file(), base));
        Some(Spill { log: id, segment, pieces })
    }

    fn spilled(&mut self, id: LogId, segment: Result<Segment, Segment>) {
        match segment {
            Ok(segment) => match self.change_tail(id, |log| adopt(log, segment.clone())) {
                Some(before) => {
                    self.space.file_bytes += segment.disk_bytes() - before.disk_bytes();
                    self.unflushed.entry((id, segment.file)).or_insert(before.bytes);
                }
                // The log was removed meanwhile.
                None => self.space.doomed.push((segment.name(id), 0)),
            },
            Err(unchanged) => self.refused(id, &unchanged),
        }
        self.drop_deleted(id);
    }

    /// The filesystem had no room for more of a segment.
    pub(super) fn refused(&mut self, id: LogId, segment: &Segment) {
        self.space.is_refusing = true;
        self.space.deletable.extend((segment.bytes == 0).then(|| (segment.name(id), 0)));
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
