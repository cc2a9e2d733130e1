//! The last batches that each idempotent producer wrote to each log: an index that deduplication reads.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use dormouse_base::{LogId, Offset, ProducerId};
use dormouse_records::{Header, sequence_after};
use serde::{Deserialize, Serialize};

/// What one producer costs in memory, with the tree's spare room.
pub(crate) const ENTRY_BYTES: usize = (size_of::<Key>() + size_of::<ProducerState>()) * 3 / 2;

/// As many as a Kafka producer may have in flight.
const BATCHES_KEPT: usize = 5;

type Key = (LogId, ProducerId);

/// A batch that a producer wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WrittenBatch {
    /// Where it starts.
    pub base_offset: Offset,
    /// The producer's number for its first record.
    pub base_sequence: i32,
    /// How many records it has.
    pub record_count: i32,
}

impl WrittenBatch {
    /// The producer's number for its last record.
    pub fn last_sequence(&self) -> i32 {
        sequence_after(self.base_sequence, self.record_count - 1)
    }

    /// The offset after its last.
    pub fn end_offset(&self) -> Offset {
        self.base_offset + self.record_count.into()
    }
}

/// One producer's place in one log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducerState {
    /// The producer's epoch.
    pub epoch: i16,
    /// The latest timestamp in its last batch.
    pub last_timestamp_ms: i64,
    /// Newest first. Unused places have no records.
    batches: [WrittenBatch; BATCHES_KEPT],
    /// Orders producers by when they were last used.
    used: u64,
}

impl ProducerState {
    /// Its last batch.
    pub fn latest(&self) -> WrittenBatch {
        self.batches[0]
    }

    /// Its last batches in this epoch, newest first.
    pub fn batches(&self) -> impl Iterator<Item = WrittenBatch> {
        self.batches.into_iter().take_while(|batch| batch.record_count > 0)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Producers {
    states: BTreeMap<Key, ProducerState>,
    uses: u64,
    /// No producer with a higher id has been forgotten.
    forgotten_up_to: Option<ProducerId>,
}

impl Producers {
    pub(crate) fn get(&self, log: LogId, id: ProducerId) -> Option<&ProducerState> {
        self.states.get(&(log, id))
    }

    pub(crate) fn of_log(&self, log: LogId) -> impl Iterator<Item = (ProducerId, &ProducerState)> {
        self.states.range(keys_of(log)).map(|(&(_, id), state)| (id, state))
    }

    pub(crate) fn len(&self) -> usize {
        self.states.len()
    }

    pub(crate) fn may_have_forgotten(&self, id: ProducerId) -> bool {
        Some(id) <= self.forgotten_up_to
    }

    pub(crate) fn record(&mut self, log: LogId, header: &Header, capacity: usize) {
        let Some(producer) = header.producer() else { return };
        let state = self.states.entry((log, producer.id)).or_default();
        if state.epoch != producer.epoch {
            *state = ProducerState { epoch: producer.epoch, ..ProducerState::default() };
        }
        self.uses += 1;
        state.batches.rotate_right(1);
        state.batches[0] = WrittenBatch {
            base_offset: header.base_offset,
            base_sequence: producer.base_sequence,
            record_count: header.record_count,
        };
        (state.last_timestamp_ms, state.used) = (header.max_timestamp_ms, self.uses);
        if self.states.len() > capacity {
            self.forget_coldest();
        }
    }

    pub(crate) fn remove_log(&mut self, log: LogId) {
        let keys: Vec<Key> = self.states.range(keys_of(log)).map(|(&key, _)| key).collect();
        keys.iter().for_each(|key| _ = self.states.remove(key));
    }

    fn forget_coldest(&mut self) {
        let mut uses: Vec<u64> = self.states.values().map(|state| state.used).collect();
        let coldest = *uses.select_nth_unstable(self.states.len() / 4).1;
        self.states.retain(|&(_, id), state| {
            if state.used <= coldest {
                self.forgotten_up_to = self.forgotten_up_to.max(Some(id));
            }
            state.used > coldest
        });
    }
}

fn keys_of(log: LogId) -> RangeInclusive<Key> {
    (log, ProducerId(0))..=(log, ProducerId(i64::MAX))
}
