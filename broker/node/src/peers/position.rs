//! Where a follower's log ends, and whether it is a prefix of its leader's. Two logs that have a record of one
//! epoch at one offset are the same up to there.

use dormouse_base::{LeaderEpoch, LogId, Offset};
use dormouse_storage::{Cut, Span, Store};
use serde::{Deserialize, Serialize};

/// The epoch of offsets that no leader is known to have written.
const NO_EPOCH: LeaderEpoch = LeaderEpoch(-1);

/// The first offset of each epoch.
type Epochs = [(LeaderEpoch, Offset)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Position {
    /// That of the last record, unless the log holds none.
    pub(super) epoch: Option<LeaderEpoch>,
    pub(super) end: Offset,
    pub(super) lacks_producers: bool,
}

/// What a follower must do before it can take more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Correction {
    /// Drop what it has past this offset, and all of later epochs.
    Truncate(LeaderEpoch, Offset),
    /// Drop everything, and start again from here.
    Restart(Offset),
}

impl Position {
    pub(super) fn of(store: &Store, log: LogId) -> Self {
        let Span { start, end, .. } = store.span(log);
        let epoch = (start < end).then(|| epoch_span(store.epochs(log), end + -1).0);
        Self { epoch, end, lacks_producers: store.lacks_producers(log) }
    }

    /// `None` if this is a position in the log that has these `epochs` and this `span`.
    pub(super) fn correction(self, epochs: &Epochs, span: Span) -> Option<Correction> {
        let restart = Some(Correction::Restart(span.start));
        let Some(epoch) = self.epoch.filter(|_| self.end >= span.start) else {
            return restart.filter(|_| !(span.start..=span.end).contains(&self.end));
        };
        let (up_to, later) = epochs.split_at(epochs.partition_point(|&(known, _)| known <= epoch));
        let end = later.first().map_or(span.end, |&(_, start)| start);
        match up_to.last().map_or(NO_EPOCH, |&(shared, _)| shared) {
            shared if shared == epoch && self.end <= end => None,
            _ if up_to.is_empty() => restart,
            shared => Some(Correction::Truncate(shared, end)),
        }
    }

    /// Whether this log has records that were written after all of the `other`'s.
    pub(super) fn is_past(self, other: Self) -> bool {
        match self.epoch.zip(other.epoch) {
            Some((own, others)) => (own, self.end) > (others, other.end),
            None => self.end > other.end,
        }
    }
}

impl Correction {
    /// What it means for the log that has these `epochs` and this `span`.
    pub(super) fn cut(self, epochs: &Epochs, span: Span) -> Cut {
        match self {
            Self::Restart(start) => Cut::Restart(start),
            Self::Truncate(shared, end) => {
                let later = epochs.iter().find(|&&(epoch, _)| epoch > shared);
                Cut::Truncate(later.map_or(span.end, |&(_, start)| start).min(end).max(span.start))
            }
        }
    }
}

/// The epoch that `offset` belongs to, and where the next one starts.
pub(super) fn epoch_span(epochs: &Epochs, offset: Offset) -> (LeaderEpoch, Offset) {
    let (up_to, later) = epochs.split_at(epochs.partition_point(|&(_, start)| start <= offset));
    (
        up_to.last().map_or(NO_EPOCH, |&(epoch, _)| epoch),
        later.first().map_or(Offset(i64::MAX), |&(_, start)| start),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each number is the epoch of one record.
    fn log(records: &[i32]) -> (Vec<(LeaderEpoch, Offset)>, Span) {
        let mut epochs: Vec<_> = (0..).zip(records).map(|(at, &it)| (LeaderEpoch(it), Offset(at))).collect();
        epochs.dedup_by_key(|&mut (epoch, _)| epoch);
        (epochs, Span { end: Offset(records.len() as i64), ..Span::default() })
    }

    #[test]
    fn corrections_leave_just_what_both_logs_have() {
        let cases: [(&[i32], &[i32], usize); 7] = [
            (&[1, 1, 2], &[1, 1], 2),
            (&[1, 1, 2], &[1, 1, 1, 1], 2),
            (&[1, 1, 1, 3], &[1, 2, 2], 1),
            (&[1, 3, 3, 5], &[1, 1, 2, 4, 4], 1),
            (&[2, 2], &[1], 0),
            (&[], &[1], 0),
            (&[1], &[], 0),
        ];
        for (leader, mut follower, shared) in cases {
            let (leader_epochs, leader_span) = log(leader);
            loop {
                let (epochs, span) = log(follower);
                let epoch = follower.last().copied().map(LeaderEpoch);
                let position = Position { epoch, end: span.end, lacks_producers: false };
                let Some(correction) = position.correction(&leader_epochs, leader_span) else { break };
                let (Cut::Truncate(end) | Cut::Restart(end)) = correction.cut(&epochs, span);
                let end = end.0 as usize;
                assert!(end < follower.len());
                follower = &follower[..end];
            }
            assert_eq!(follower, &leader[..shared]);
        }
    }
}
