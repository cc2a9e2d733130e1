//! How old a log's records are, in the time that the gateway has been running.
//!
//! Neither the wall clock nor a record's timestamp is trusted, so records expire late, never early.

use std::time::Duration;

use dormouse_base::Offset;
use serde::{Deserialize, Serialize};

const MAX_MARKS: usize = 40;

/// Marks, oldest first. Each says that the records before its offset were there at its time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ages(Vec<(Offset, u64)>);

impl Ages {
    /// Notes that the log has reached `end`, keeping marks about `step_ms` apart.
    pub(crate) fn mark(&mut self, end: Offset, now_ms: u64, step_ms: u64) {
        match self.0[..] {
            [.., (last, _)] if last >= end => return,
            [.., (_, before_ms), _] if now_ms.saturating_sub(before_ms) <= step_ms => drop(self.0.pop()),
            _ => {}
        }
        if self.0.len() >= MAX_MARKS {
            // Losing a mark makes its records as young as the next one's, so lose the one that matters least.
            let closest = (1..self.0.len() - 1)
                .min_by_key(|&index| self.0[index + 1].1.saturating_sub(self.0[index - 1].1));
            self.0.remove(closest.unwrap_or(0));
        }
        self.0.push((end, now_ms));
    }

    /// The offset before which every record is at least `age` old.
    pub(crate) fn older_than(&self, age: Duration, now_ms: u64) -> Offset {
        let old =
            self.0.iter().take_while(|&&(_, at_ms)| u128::from(at_ms) + age.as_millis() <= now_ms.into());
        old.last().map_or(Offset(0), |&(offset, _)| offset)
    }

    /// The offset of the last mark.
    pub(crate) fn end(&self) -> Offset {
        self.0.last().map_or(Offset(0), |&(offset, _)| offset)
    }

    /// Forgets that there were records from `end` on.
    pub(crate) fn truncate(&mut self, end: Offset) {
        self.0.truncate(self.0.partition_point(|&(offset, _)| offset < end) + 1);
        self.0.iter_mut().for_each(|(offset, _)| *offset = end.min(*offset));
    }

    /// Forgets the marks that only deleted records need.
    pub(crate) fn drop_before(&mut self, start: Offset) {
        self.0.retain(|&(offset, _)| offset > start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_expire_a_little_late_and_never_early() {
        let (mut ages, retention_ms) = (Ages::default(), 1_600);
        for now_ms in 0..10_000 {
            // One record a millisecond, so an offset is also the time at which it was written.
            ages.mark(Offset(now_ms as i64 + 1), now_ms, retention_ms / 16);
            let expired = ages.older_than(Duration::from_millis(retention_ms), now_ms);
            let due = (now_ms as i64 + 1 - retention_ms as i64).max(0);
            assert!((due - 100..=due).contains(&expired.0), "{expired} at {now_ms}");
            ages.drop_before(expired + -100);
        }
    }

    #[test]
    fn marks_are_bounded_when_nothing_is_deleted() {
        let mut ages = Ages::default();
        (0..10_000).for_each(|now_ms| ages.mark(Offset(now_ms as i64 + 1), now_ms, 1));
        assert!(ages.0.len() <= MAX_MARKS);
        assert!((4_000..=5_001).contains(&ages.older_than(Duration::from_secs(5), 10_000).0));
    }
}
