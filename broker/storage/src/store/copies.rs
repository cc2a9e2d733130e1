//! Logs that have copies on other nodes. Their newest records are unsettled: a new leader may not have them.

use dormouse_base::{LogId, Offset};

use super::Store;
use crate::log::{Cut, Log};
use crate::segment::Segment;

/// A log may have this many unsettled batches of idempotent producers, whatever the others have.
const UNSETTLED_PER_LOG: usize = 16;

impl Store {
    /// Says that the records before `end` will never be truncated, and that later ones may be. With `None`, none
    /// will be. It is stored with the log's next change, so that it costs no write of its own.
    pub fn settle(&mut self, id: LogId, end: Option<Offset>) {
        let log = self.state.logs.entry(id).or_default();
        log.settled = end.and(end.max(log.settled));
        let count = log.undo.partition_point(|undo| log.settled.is_none_or(|settled| undo.end <= settled));
        log.undo.drain(..count);
        log.undo.shrink_to(4 * log.undo.len() + 1);
        self.unsettled_batches -= count;
    }

    /// Whether any log has had copies elsewhere.
    pub fn is_replicated(&self) -> bool {
        self.state.logs.values().any(|log| log.settled.is_some())
    }

    /// Whether the log's leader should let some batches settle before it takes more, since each costs memory.
    pub fn is_far_ahead(&self, id: LogId) -> bool {
        self.unsettled_batches > self.limits.producers / 8
            && self.state.logs.get(&id).is_some_and(|log| log.undo.len() >= UNSETTLED_PER_LOG)
    }

    /// Takes records back, with what they did to their producers. The next commit makes it last.
    /// False if it must wait for a commit or a task.
    #[must_use]
    pub fn cut(&mut self, id: LogId, cut: Cut) -> bool {
        let is_busy = self.has_unflushed(id) || self.busy_logs.contains(&id);
        if !is_busy {
            self.cut_now(id, cut);
        }
        !is_busy
    }

    /// The offset from which a log may be wrong or have holes, since the journal was damaged.
    /// [Cutting](Self::cut) it to there ends the doubt.
    pub fn doubted_from(&self, id: LogId) -> Option<Offset> {
        self.state.logs.get(&id)?.doubted_from
    }

    /// Takes a doubted log as it is, there being no better copy.
    pub fn end_doubt(&mut self, id: LogId) {
        if self.state.logs.get_mut(&id).and_then(|log| log.doubted_from.take()).is_some() {
            self.request_checkpoint();
        }
    }

    pub(crate) fn doubt_all(&mut self) {
        for log in self.state.logs.values_mut() {
            log.doubted_from = log.doubted_from.or(Some(log.settled_end()));
        }
    }

    pub(crate) fn replay_settle(&mut self, id: LogId, end: Option<Offset>) {
        self.settle(id, end);
        self.changed.insert(id);
    }

    pub(crate) fn cut_now(&mut self, id: LogId, cut: Cut) {
        self.stop_compacting(id);
        self.patch.take_if(|patch| patch.log == id);
        let log = self.state.logs.entry(id).or_default();
        let (end, starts_afresh) = match cut {
            Cut::Truncate(end) => (end.min(log.end), end < log.start),
            Cut::Restart(start) => (start, true),
        };
        let kept_until = if starts_afresh { Offset(0) } else { end };
        while let Some(undo) = log.undo.back().copied().filter(|undo| undo.end > kept_until) {
            log.undo.pop_back();
            self.state.producers.undo(id, undo);
            self.unsettled_batches -= 1;
        }
        if starts_afresh || end < log.settled_end() {
            self.state
                .producers
                .states
                .retain(|key, state| key.1 != id || state.latest().end_offset() <= end);
            log.lacks_producers = end > Offset(0);
        }

        let kept = log.segments.partition_point(|segment| segment.offsets.start < kept_until);
        let mut dropped = log.segments.split_off(kept);
        if let Some(last) = log.segments.last_mut().filter(|last| last.offsets.end > end) {
            (last.offsets.end, last.is_sealed) = (end, true);
        }
        dropped.iter_mut().for_each(|segment| bequeath(log, segment));
        log.epochs.retain(|&(_, base)| base < kept_until);
        log.ages.truncate(kept_until);
        log.cleaned.truncate(kept_until);
        log.doubted_from = log.doubted_from.filter(|&from| from < kept_until);
        if starts_afresh {
            (log.start, log.sent_start, log.settled) = (end, end, Some(end));
        }
        log.settled = log.settled.map(|settled| settled.min(end));
        (log.end, log.sent, log.flushed, log.cut) = (end, end, end, Some(cut));
        log.sent_settled = None;

        let limits = self.limits;
        self.change_tail(id, |log| log.tail.truncate(kept_until, &limits));
        dropped.iter().for_each(|segment| self.discard(id, segment));
        self.forget_damage(id, kept_until..Offset(i64::MAX));
        self.changed.insert(id);
    }
}

/// If a segment that has left the log shared its file, the last that stays takes the file over.
pub(super) fn bequeath(log: &mut Log, gone: &mut Segment) {
    if let Some(heir) = log.segments.iter_mut().rfind(|it| it.file == gone.file).filter(|_| !gone.is_borrowed)
    {
        (heir.is_borrowed, heir.bytes, gone.is_borrowed) = (false, gone.bytes, true);
    }
}
