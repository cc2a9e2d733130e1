//! What goes to the journal, and when.

use dormouse_base::{LogId, Offset};
use dormouse_records::Batches;

use super::Store;
use crate::checkpoint::Snapshot;
use crate::disk::PAGE_BYTES;
use crate::journal::{Change, Commit, Written};

/// More than the changes of one log take in a commit, beside their batches.
const CHANGE_BYTES: usize = 80;

/// What becomes true when the commit that is being written has been flushed.
#[derive(Debug)]
pub(super) struct InFlight {
    ends: Vec<(LogId, Offset)>,
    garbage: Vec<(String, u64)>,
    snapshot: Option<Snapshot>,
}

impl Store {
    /// Whether anything is waiting for a commit.
    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
            || !self.space.doomed.is_empty()
            || self.wants_seal
            || self.is_checkpoint_due()
    }

    /// The size of the batches that are waiting for a commit.
    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    /// The number of the commit that will hold every change so far.
    pub fn next_commit(&self) -> u64 {
        self.commits_flushed + u64::from(self.commit.is_some()) + u64::from(!self.changed.is_empty())
    }

    /// Whether the commit with this number has been flushed.
    pub fn has_flushed(&self, commit: u64) -> bool {
        self.commits_flushed >= commit
    }

    /// Asks for an empty commit after the last one, if there is none, so that damage to it is not taken for a tear.
    pub fn seal(&mut self) {
        self.wants_seal = self.needs_seal;
    }

    /// Everything that has changed, unless a commit is being written or must wait for a task.
    pub fn take_commit(&mut self) -> Option<Commit> {
        if self.commit.is_some() || self.failure.is_some() || !self.has_changes() {
            return None;
        }
        // A snapshot is taken with a commit, while no task is changing the segments. So every other commit
        // leaves room for one more, or a full journal could never be emptied.
        let takes_snapshot = self.is_checkpoint_due();
        let kept_bytes = if takes_snapshot { 0 } else { self.journal_bytes_for(self.limits.commit_bytes) };
        if takes_snapshot && self.has_task
            || self.journal_bytes_for(self.unsent_bytes) + kept_bytes > self.journal_free_bytes()
        {
            return None;
        }

        let mut commit = Commit {
            offsets: self.offsets_sent..self.state.offsets_given,
            running_ms: self.state.running_ms,
            ..Commit::default()
        };
        let changed = std::mem::take(&mut self.changed);
        let ends = changed.into_iter().filter_map(|id| Some((id, self.send(id, &mut commit)?))).collect();
        (self.unsent_bytes, self.offsets_sent) = (0, commit.offsets.end);
        (self.needs_seal, self.wants_seal) = (!commit.changes.is_empty() && !takes_snapshot, false);
        let snapshot = takes_snapshot.then(|| self.snapshot());
        self.commit = Some(InFlight { ends, garbage: std::mem::take(&mut self.space.doomed), snapshot });
        Some(commit)
    }

    /// Whether a log has changes that a power cut would undo.
    pub fn has_unflushed(&self, id: LogId) -> bool {
        let is_in = |commit: &InFlight| commit.ends.binary_search_by_key(&id, |&(log, _)| log).is_ok();
        self.changed.contains(&id) || self.commit.as_ref().is_some_and(is_in)
    }

    /// Whether a commit is being written.
    pub fn is_committing(&self) -> bool {
        self.commit.is_some()
    }

    /// The logs in the commit that is being written.
    pub fn logs_in_commit(&self) -> impl Iterator<Item = LogId> {
        self.commit.iter().flat_map(|commit| &commit.ends).map(|&(id, _)| id)
    }

    /// Takes the outcome of the last commit, and returns the logs that it changed.
    pub fn commit_done(&mut self, written: Written) -> Vec<LogId> {
        let InFlight { ends, garbage, snapshot } = self.commit.take().expect("a commit was taken");
        match written.position {
            Ok(position) => self.journal.end = position,
            Err(error) => {
                self.fail(error);
                return Vec::new();
            }
        }
        self.commits_flushed += 1;
        for (id, base, pack) in written.packs {
            self.change_tail(id, |log| log.tail.keep_pack(base, pack));
        }
        for &(id, end) in &ends {
            self.state.logs.entry(id).and_modify(|log| log.flushed = end);
        }
        self.space.deletable.extend(garbage);
        if let Some(snapshot) = snapshot {
            self.start_checkpoint(snapshot);
        }
        ends.into_iter().map(|(id, _)| id).collect()
    }

    /// Forgets that replayed changes were changes: the journal has them.
    pub(crate) fn replayed(&mut self, offsets_given: u64, running_ms: u64, journal_end: u64) {
        for id in std::mem::take(&mut self.changed) {
            self.state.logs.entry(id).and_modify(|log| {
                (log.sent_start, log.sent_settled, log.cut) = (log.start, log.settled, None)
            });
        }
        self.space.deletable.append(&mut self.space.doomed);
        (self.state.offsets_given, self.offsets_sent) = (offsets_given, offsets_given);
        (self.state.running_ms, self.started_ms, self.journal.end) = (running_ms, running_ms, journal_end);
    }

    /// Adds a log's changes to `commit`, and returns its end unless it has been removed.
    fn send(&mut self, id: LogId, commit: &mut Commit) -> Option<Offset> {
        let Some(log) = self.state.logs.get_mut(&id) else {
            commit.changes.push(Change::Remove { log: id });
            return None;
        };
        commit.changes.extend(log.cut.take().map(|cut| Change::Cut { log: id, cut }));
        if std::mem::replace(&mut log.sent_settled, log.settled) != log.settled {
            commit.changes.push(Change::Settle { log: id, end: log.settled });
        }
        for piece in log.tail.pieces_from(log.sent) {
            if piece.is_large {
                commit.changes.push(Change::AppendLarge { log: id, bytes: 0 });
                commit.large.push((id, piece.offsets.start, piece.batches.clone()));
                continue;
            }
            let sent = Batches::new(&piece.batches).take_while(|batch| batch.end_offset() <= log.sent);
            let unsent = &piece.batches[sent.map(|batch| batch.bytes().len()).sum()..];
            commit.changes.push(Change::Append { log: id, bytes: unsent.len() });
            commit.small.extend_from_slice(unsent);
        }
        if log.start > log.sent_start {
            commit.changes.push(Change::Trim { log: id, start: log.start });
        }
        (log.sent, log.sent_start) = (log.end, log.start);
        Some(log.end)
    }

    pub(crate) fn journal_free_bytes(&self) -> u64 {
        self.state.journal_bytes - (self.journal.end - self.journal.start)
    }

    /// The most that a commit with `batch_bytes` can take. Packing never makes batches larger.
    fn journal_bytes_for(&self, batch_bytes: usize) -> u64 {
        let logs = self.state.logs.len() + self.changed.len();
        ((batch_bytes + batch_bytes / 64 + logs * CHANGE_BYTES) as u64).next_multiple_of(PAGE_BYTES)
            + PAGE_BYTES
    }
}
