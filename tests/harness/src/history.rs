//! What writers were told and readers were shown, checked against what the replicas hold in the end.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

/// A record that no other is equal to. Each writer numbers its own in the order in which it sends them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value {
    /// Who sent it.
    pub writer: u32,
    /// Its place among that writer's.
    pub number: u32,
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.writer, self.number)
    }
}

impl FromStr for Value {
    type Err = std::num::ParseIntError;

    /// Anything after a space is padding.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (writer, rest) = text.split_once(':').unwrap_or((text, ""));
        Ok(Self { writer: writer.parse()?, number: rest.split(' ').next().unwrap_or_default().parse()? })
    }
}

/// A partition's records, by offset.
pub type Log = BTreeMap<i64, Value>;

/// A broken promise.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Anomaly {
    /// It was acknowledged or shown, and is gone.
    #[error("{0} was lost")]
    Lost(Value),
    /// It is at both offsets.
    #[error("{0} is at offsets {1} and {2}")]
    Repeated(Value, i64, i64),
    /// The first comes before the second, which was sent earlier.
    #[error("{0} is ahead of {1}")]
    Reordered(Value, Value),
    /// The offset was said to hold each of the two.
    #[error("offset {0} held both {1} and {2}")]
    TwoValues(i64, Value, Value),
    /// Nobody sent it.
    #[error("{0} was never sent")]
    Foreign(Value),
    /// A reader was led past it.
    #[error("a reader was not shown {0}")]
    Skipped(Value),
    /// Two replicas disagree at this offset.
    #[error("the replicas differ at offset {0}")]
    ReplicasDiffer(i64),
}

/// The history of one partition.
#[derive(Debug, Default)]
pub struct History {
    /// The highest number that each writer has sent.
    sent: BTreeMap<u32, u32>,
    acknowledged: BTreeSet<Value>,
    promised: Log,
    /// Offsets that a reader was told hold no records.
    passed: Vec<Range<i64>>,
    anomaly: Option<Anomaly>,
}

impl History {
    /// A writer is about to send this, for the first time or again.
    pub fn sent(&mut self, value: Value) {
        let highest = self.sent.entry(value.writer).or_default();
        *highest = value.number.max(*highest);
    }

    /// Its writer was told that it is safe, and perhaps where.
    pub fn acknowledged(&mut self, value: Value, offset: Option<i64>) {
        self.acknowledged.insert(value);
        offset.into_iter().for_each(|offset| self.promise(offset, value));
    }

    /// A reader went over `offsets`, and was shown these `records`.
    pub fn read(&mut self, offsets: Range<i64>, records: &Log) {
        let mut next = offsets.start;
        for (&offset, &value) in records {
            self.passed.extend(Some(next..offset).filter(|gap| !gap.is_empty()));
            self.promise(offset, value);
            next = offset + 1;
        }
        self.passed.extend(Some(next..offsets.end).filter(|gap| !gap.is_empty()));
    }

    /// How many records have been acknowledged.
    pub fn acknowledged_count(&self) -> usize {
        self.acknowledged.len()
    }

    /// Checks all of that against each replica's whole log.
    pub fn check(&self, replicas: &[Log]) -> Result<(), Anomaly> {
        self.anomaly.clone().map_or(Ok(()), Err)?;
        let log = replicas.first().expect("a partition has a replica");
        let (mut places, mut latest) = (BTreeMap::new(), BTreeMap::new());
        for (&offset, &value) in log {
            if self.sent.get(&value.writer).is_none_or(|&highest| highest < value.number) {
                return Err(Anomaly::Foreign(value));
            } else if let Some(first) = places.insert(value, offset) {
                return Err(Anomaly::Repeated(value, first, offset));
            } else if let Some(ahead) = latest.insert(value.writer, value).filter(|&ahead| ahead > value) {
                return Err(Anomaly::Reordered(ahead, value));
            } else if let Some(&promised) = self.promised.get(&offset).filter(|&&it| it != value) {
                return Err(Anomaly::TwoValues(offset, promised, value));
            }
        }
        let moved =
            self.promised.iter().filter(|(offset, _)| !log.contains_key(offset)).map(|(_, value)| value);
        if let Some(&lost) =
            self.acknowledged.iter().filter(|it| !places.contains_key(it)).chain(moved).next()
        {
            return Err(Anomaly::Lost(lost));
        }
        if let Some((_, &skipped)) = self.passed.iter().find_map(|gap| log.range(gap.clone()).next()) {
            return Err(Anomaly::Skipped(skipped));
        }
        let differs =
            |other: &Log| log.keys().chain(other.keys()).copied().find(|at| log.get(at) != other.get(at));
        replicas.iter().find_map(differs).map_or(Ok(()), |offset| Err(Anomaly::ReplicasDiffer(offset)))
    }

    fn promise(&mut self, offset: i64, value: Value) {
        if let Some(earlier) = self.promised.insert(offset, value).filter(|&earlier| earlier != value) {
            self.anomaly.get_or_insert(Anomaly::TwoValues(offset, earlier, value));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(number: u32) -> Value {
        format!("7:{number} and padding").parse().unwrap()
    }

    fn log(numbers: &[u32]) -> Log {
        (0..).zip(numbers.iter().copied().map(value)).collect()
    }

    #[test]
    fn each_kind_of_anomaly_is_caught() {
        let mut history = History::default();
        (0..4).for_each(|number| history.sent(value(number)));
        history.acknowledged(value(0), Some(0));
        history.acknowledged(value(2), None);
        assert_eq!(history.check(&[log(&[0, 1, 2]), log(&[0, 1, 2])]), Ok(()));
        for (replicas, anomaly) in [
            (vec![log(&[0, 1])], Anomaly::Lost(value(2))),
            (vec![log(&[0, 2, 2])], Anomaly::Repeated(value(2), 1, 2)),
            (vec![log(&[0, 2, 1])], Anomaly::Reordered(value(2), value(1))),
            (vec![log(&[1, 2])], Anomaly::TwoValues(0, value(0), value(1))),
            (vec![log(&[0, 2, 4])], Anomaly::Foreign(value(4))),
            (vec![log(&[0, 2]), log(&[0, 2, 3])], Anomaly::ReplicasDiffer(2)),
        ] {
            assert_eq!(history.check(&replicas), Err(anomaly));
        }
        history.read(0..2, &log(&[0]));
        assert_eq!(history.check(&[log(&[0, 1, 2])]), Err(Anomaly::Skipped(value(1))));
        history.read(0..1, &log(&[1]));
        assert_eq!(history.check(&[log(&[0, 2])]), Err(Anomaly::TwoValues(0, value(0), value(1))));
    }
}
