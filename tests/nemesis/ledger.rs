//! All that the clients have been told.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dormouse_harness::{History, Log, Value};

use crate::log::note;

/// The Kafka clients' topic, and its number of partitions.
pub const KAFKA: (&str, i32) = ("kafka", 3);
pub const TOPICS: [(&str, i32); 3] = [KAFKA, ("tcp", 1), ("udp", 1)];

/// A topic and a partition.
pub type Place = (&'static str, i32);
pub type SharedLedger = Arc<Mutex<Ledger>>;

#[derive(Default)]
pub struct Ledger {
    pub histories: BTreeMap<Place, History>,
    /// What the group has been shown, by partition.
    pub shown: BTreeMap<i32, Log>,
    /// The highest offset that the group is known to have committed, by partition.
    pub committed: BTreeMap<i32, i64>,
    /// The same, when the group's offsets were last asked for.
    committed_when_asked: BTreeMap<i32, i64>,
    /// The last value that each writer has sent to each place, and the last that was acknowledged.
    pub latest: BTreeMap<(Place, u32), (Value, Option<Value>)>,
    /// Whether the producer has had its last answer.
    pub is_flushed: bool,
    pub longest_recovery: Duration,
    /// Records that the producer gave up on. Each may be stored once, or not at all.
    abandoned: usize,
    commits: usize,
    offset_checks: usize,
    /// The first broken promise that needs no audit to be seen.
    complaint: Option<String>,
}

impl Ledger {
    pub fn sent(&mut self, place: Place, value: Value) {
        self.histories.entry(place).or_default().sent(value);
        self.latest.entry((place, value.writer)).or_insert((value, None)).0 = value;
    }

    pub fn acknowledged(&mut self, place: Place, value: Value, offset: Option<i64>) {
        self.histories.entry(place).or_default().acknowledged(value, offset);
        self.latest.entry((place, value.writer)).and_modify(|latest| latest.1 = latest.1.max(Some(value)));
    }

    /// Takes in a line from `franz history`.
    pub fn hear(&mut self, line: &str) {
        let words: Vec<_> = line.split(' ').collect();
        let partition = || words[1].parse::<i32>().unwrap();
        let value = || words[2].parse::<Value>().unwrap();
        let offset = || words[words.len() - 1].parse::<i64>().unwrap();
        match words[0] {
            "sent" => self.sent((KAFKA.0, partition()), value()),
            "acknowledged" => self.acknowledged((KAFKA.0, partition()), value(), Some(offset())),
            "abandoned" => {
                self.abandoned += 1;
                note("franz", line);
            }
            "flushed" => self.is_flushed = true,
            "read" => {
                let history = self.histories.entry((KAFKA.0, partition())).or_default();
                history.read(offset()..offset() + 1, &[(offset(), value())].into());
                self.shown.entry(partition()).or_default().insert(offset(), value());
            }
            "committed" => {
                self.commits += 1;
                self.raise_committed(partition(), offset());
            }
            "asking" => self.committed_when_asked = self.committed.clone(),
            "told" => {
                let (partition, offset) = (partition(), offset());
                if let Some(known) = self.committed_when_asked.get(&partition).filter(|&&it| it > offset) {
                    self.complain(format!(
                        "the group's offset in partition {partition} went from {known} back to {offset}"
                    ));
                }
                self.offset_checks += 1;
                self.raise_committed(partition, offset);
            }
            _ => self.complain(format!("franz says {line:?}")),
        }
    }

    pub fn complain(&mut self, complaint: String) {
        note("BROKEN", &complaint);
        self.complaint.get_or_insert(complaint);
    }

    pub fn assert_no_complaint(&self) {
        assert_eq!(self.complaint, None);
    }

    fn raise_committed(&mut self, partition: i32, offset: i64) {
        let highest = self.committed.entry(partition).or_default();
        *highest = offset.max(*highest);
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |is_kafka| -> usize {
            let chosen = self.histories.iter().filter(|((topic, _), _)| (*topic == KAFKA.0) == is_kafka);
            chosen.map(|(_, history)| history.acknowledged_count()).sum()
        };
        let Self { abandoned, commits, offset_checks, longest_recovery, .. } = self;
        write!(
            f,
            "{} records and {} readings acknowledged, {abandoned} abandoned, \
             {commits} offsets committed and {offset_checks} checked, slowest recovery {longest_recovery:.1?}",
            count(true),
            count(false),
        )
    }
}
