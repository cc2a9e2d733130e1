//! The last batches that each idempotent producer wrote to each log: an index that deduplication reads.

pub(crate) mod shard;

use std::collections::BTreeMap;

use dormouse_base::{LogId, Offset, ProducerId};
use dormouse_records::{Header, sequence_after};
use serde::{Deserialize, Serialize};

use self::shard::{Entries, Shard};

/// What one producer costs in memory, with the tree's spare room.
pub(crate) const ENTRY_BYTES: usize = (size_of::<Key>() + size_of::<ProducerState>()) * 2;

/// As many as a Kafka producer may have in flight.
const BATCHES_KEPT: usize = 5;

/// Ids rise with time, so in this order new producers all fall in the last shard.
pub(crate) type Key = (ProducerId, LogId);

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
    /// Orders the producers in memory by when they were last used.
    #[serde(skip)]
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

/// What a batch changed, in case it is truncated.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Undo {
    /// Where the batch ends.
    pub(crate) end: Offset,
    pub(crate) producer: ProducerId,
    /// What was in memory before it.
    pub(crate) before: Option<ProducerState>,
}

/// What memory says of a producer.
pub(crate) enum Known<'a> {
    Yes(&'a ProducerState),
    /// It has never written to the log.
    No,
    AskShard(Shard),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Producers {
    /// These are newer than any in a shard. A state with no batches says that no shard has the key either.
    pub(crate) states: BTreeMap<Key, ProducerState>,
    /// In the order of their keys.
    pub(crate) shards: Vec<Shard>,
    /// No producer with a higher id has been forgotten.
    pub(crate) forgotten_up_to: Option<ProducerId>,
    #[serde(skip)]
    uses: u64,
}

impl Producers {
    pub(crate) fn get(&self, key: Key) -> Known<'_> {
        match self.states.get(&key) {
            Some(state) if state.latest().record_count > 0 => Known::Yes(state),
            Some(_) => Known::No,
            None => {
                let shard = self
                    .shards
                    .get(self.shard_index(key))
                    .filter(|shard| (shard.first..=shard.last).contains(&key));
                shard.map_or(Known::No, |shard| Known::AskShard(*shard))
            }
        }
    }

    pub(crate) fn of_log(&self, log: LogId) -> impl Iterator<Item = (ProducerId, &ProducerState)> {
        let is_listed =
            move |(key, state): &(&Key, &ProducerState)| key.1 == log && state.latest().record_count > 0;
        self.states.iter().filter(is_listed).map(|(&(id, _), state)| (id, state))
    }

    pub(crate) fn len(&self) -> usize {
        self.states.len()
    }

    pub(crate) fn may_have_forgotten(&self, id: ProducerId) -> bool {
        Some(id) <= self.forgotten_up_to
    }

    pub(crate) fn record(&mut self, log: LogId, header: &Header) -> Option<Undo> {
        let producer = header.producer()?;
        let mut before = None;
        let state = self.states.entry((producer.id, log)).and_modify(|it| before = Some(*it)).or_default();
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
        Some(Undo { end: header.end_offset(), producer: producer.id, before })
    }

    pub(crate) fn undo(&mut self, log: LogId, Undo { producer, before, .. }: Undo) {
        match before {
            Some(state) => self.states.insert((producer, log), state),
            None => self.states.remove(&(producer, log)),
        };
    }

    /// Keeps what a shard said of a key that is not in memory.
    pub(crate) fn restore(&mut self, key: Key, state: Option<ProducerState>) {
        self.uses += 1;
        self.states.insert(key, ProducerState { used: self.uses, ..state.unwrap_or_default() });
    }

    pub(crate) fn retain_logs(&mut self, is_live: impl Fn(LogId) -> bool) {
        self.states.retain(|&(_, log), _| is_live(log));
    }

    /// Among the half of the settled producers that have been idle longest, the most that belong in one shard.
    pub(crate) fn coldest(
        &mut self,
        max_entries: usize,
        settled_end: impl Fn(LogId) -> Offset,
    ) -> (Option<Shard>, Entries) {
        let is_settled = |key: &Key, state: &ProducerState| state.latest().end_offset() <= settled_end(key.1);
        let settled = self.states.iter().filter(|(key, state)| is_settled(key, state));
        let mut uses: Vec<u64> = settled.map(|(_, state)| state.used).collect();
        let middle = uses.len() / 2;
        let median = if uses.is_empty() { 0 } else { *uses.select_nth_unstable(middle).1 };
        self.states.retain(|_, state| state.used > median || state.latest().record_count > 0);
        let cold = || {
            let all = self.states.iter().map(|(&key, &state)| (key, state));
            all.filter(|(key, state)| state.used <= median && is_settled(key, state))
        };
        let mut counts = vec![0; self.shards.len().max(1)];
        cold().for_each(|(key, _)| counts[self.shard_index(key)] += 1);
        let index = (0..counts.len()).max_by_key(|&index| counts[index]).unwrap_or(0);
        (
            self.shards.get(index).copied(),
            cold().filter(|&(key, _)| self.shard_index(key) == index).take(max_entries).collect(),
        )
    }

    /// Puts `new` shards in place of `old`, and frees the memory of the `entries` that have not been used since.
    pub(crate) fn evicted(&mut self, old: Option<Shard>, new: &[Shard], entries: &Entries) {
        let index = self.shards.iter().position(|shard| Some(*shard) == old);
        self.shards.splice(index.map_or(0..0, |index| index..index + 1), new.iter().copied());
        for (key, evicted) in entries {
            if self.states.get(key) == Some(evicted) {
                self.states.remove(key);
            }
        }
    }

    /// Admits that the producers in `shard` are lost.
    pub(crate) fn forget(&mut self, shard: &Shard) {
        self.forgotten_up_to = self.forgotten_up_to.max(Some(shard.last.0));
    }

    fn shard_index(&self, key: Key) -> usize {
        self.shards.partition_point(|shard| shard.first <= key).saturating_sub(1)
    }
}
