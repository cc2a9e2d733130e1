//! Holds a commit for the senders that the last one answered.
//!
//! Senders that each wait for their acknowledgement would otherwise fall into two groups, one flushed while the
//! other sends, and each would wait for two flushes. Waiting pays only if it is shorter than a flush.

use std::time::{Duration, Instant};

/// However slow the last flush was.
const MAX_WAIT: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(crate) struct Gather {
    waiting: usize,
    being_flushed: usize,
    /// How many appends there will be when all have come back, and when to stop waiting for that.
    expected: Option<(usize, Instant)>,
}

impl Gather {
    /// Counts an append, and says whether it is the last that was expected.
    pub(crate) fn appended(&mut self) -> bool {
        self.waiting += 1;
        self.expected.take_if(|&mut (count, _)| self.waiting >= count).is_some()
    }

    pub(crate) fn commit_started(&mut self) {
        (self.being_flushed, self.expected) = (std::mem::take(&mut self.waiting), None);
    }

    pub(crate) fn commit_ended(&mut self, now: Instant, took: Duration) {
        self.expected =
            (self.being_flushed > 0).then(|| (self.waiting + self.being_flushed, now + took.min(MAX_WAIT)));
    }

    /// Until when the next commit should wait, if some are still expected.
    pub(crate) fn held_until(&self) -> Option<Instant> {
        self.expected.map(|(_, until)| until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_waits_for_those_just_answered_and_a_lone_sender_never_waits() {
        let (mut gather, now, flush) = (Gather::default(), Instant::now(), Duration::from_millis(2));
        gather.appended();
        gather.commit_started();
        gather.commit_ended(now, flush);
        assert!(gather.appended() && gather.held_until().is_none());

        gather.commit_started();
        gather.appended();
        gather.commit_ended(now, flush);
        assert_eq!(gather.held_until(), Some(now + flush));
        assert!(gather.appended() && gather.held_until().is_none());
    }
}
