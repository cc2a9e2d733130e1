//! Moves producers between memory and disk, so that there can be any number of them.

use std::collections::BTreeMap;
use std::io;

use dormouse_base::{LogId, Offset, ProducerId, throttled};
use serde::{Deserialize, Serialize};

use super::Store;
use crate::ProducerState;
use crate::archive::Job;
use crate::producers::shard::{Entries, Evicted, Eviction, Shard};
use crate::producers::{Key, Known};

/// The list of shards stays in memory, so it has a limit. With the default sizes they hold over four million.
const MAX_SHARDS: usize = 8_192;
/// Shards may take one part in this many of the disk budget.
const DISK_SHARE: u64 = 4;

/// A producer that has to be looked for on disk, by the [`Archive`](crate::Archive), ahead of any task taken later.
#[derive(Clone, Copy, Debug)]
pub struct ColdProducer {
    pub(crate) key: Key,
    pub(crate) shard: Shard,
}

/// What the archive found.
#[derive(Debug)]
pub struct LoadedProducer {
    pub(crate) wanted: ColdProducer,
    pub(crate) state: Option<ProducerState>,
    pub(crate) is_damaged: bool,
}

/// A file of producers, which the [`Archive`](crate::Archive) must load ahead of any task taken later.
#[derive(Clone, Debug)]
pub struct ColdShard {
    pub(crate) shard: Shard,
    pub(crate) entries: Entries,
}

/// Some of a log's producers, for a copy that [lacks](Store::lacks_producers) them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProducerPage {
    states: Vec<(ProducerId, ProducerState)>,
    forgotten_up_to: Option<ProducerId>,
    /// Where the next page starts, unless this is the last.
    pub next: Option<ProducerId>,
}

impl Store {
    /// The settled state of a log's producers, starting at `from`. If some are cold, load them and ask again.
    pub fn producer_page(
        &self,
        log: LogId,
        from: ProducerId,
        loaded: Option<ColdShard>,
    ) -> Result<ProducerPage, ColdShard> {
        let Self { state: super::State { producers, logs, .. }, limits, .. } = self;
        let shard = producers.shards.iter().find(|shard| shard.last >= (from, log)).copied();
        let cold = match (shard, loaded) {
            (None, _) => Vec::new(),
            (Some(shard), Some(loaded)) if loaded.shard == shard => loaded.entries,
            (Some(shard), _) => return Err(ColdShard { shard, entries: Vec::new() }),
        };
        let mut next = shard.map(|Shard { last, .. }| ProducerId(last.0.0 + i64::from(last.1 >= log)));
        let mut warm: BTreeMap<_, _> = (producers.states.range((from, log)..))
            .filter(|&(&(id, of), _)| of == log && next.is_none_or(|next| id < next))
            .take(limits.shard_entries() + 1)
            .map(|(&(id, _), &state)| (id, Some(state)))
            .collect();
        if warm.len() > limits.shard_entries() {
            next = warm.pop_last().map(|(id, _)| id);
        }
        for undo in logs.get(&log).into_iter().flat_map(|log| log.undo.iter().rev()) {
            warm.entry(undo.producer).and_modify(|state| *state = undo.before);
        }
        let is_on_page = |id, of| of == log && id >= from && next.is_none_or(|next| id < next);
        let cold = cold.into_iter().filter(|&((id, of), _)| is_on_page(id, of)).map(|((id, _), it)| (id, it));
        let states: BTreeMap<_, _> =
            cold.chain(warm.into_iter().filter_map(|(id, it)| Some((id, it?)))).collect();
        let states = states.into_iter().filter(|(_, state)| state.latest().record_count > 0).collect();
        Ok(ProducerPage { states, forgotten_up_to: producers.forgotten_up_to, next })
    }

    /// Takes in another replica's page. What they all say lasts once [`is_checkpointed`](Self::is_checkpointed).
    pub fn adopt_producers(&mut self, id: LogId, mut page: ProducerPage) {
        // Batches past the end will be copied in their turn. The others are settled on the other replica.
        page.states.retain(|(_, state)| state.latest().end_offset() <= self.span(id).end);
        self.settle(
            id,
            Some(page.states.iter().map(|(_, it)| it.latest().end_offset()).max().unwrap_or_default()),
        );
        let (log, producers) = (self.state.logs.entry(id).or_default(), &mut self.state.producers);
        producers.forgotten_up_to = producers.forgotten_up_to.max(page.forgotten_up_to);
        for (producer, state) in page.states {
            let is_newer = |own: &ProducerState| own.latest().end_offset() > state.latest().end_offset();
            match log.undo.iter_mut().find(|undo| undo.producer == producer) {
                Some(first) => first.before = first.before.filter(is_newer).or(Some(state)),
                None if producers.states.get(&(producer, id)).is_some_and(is_newer) => {}
                None => producers.restore((producer, id), Some(state)),
            }
        }
        if page.next.is_none() {
            log.lacks_producers = false;
            self.request_checkpoint();
        }
    }

    /// Whether a copy has passed over batches since it last [adopted](Self::adopt_producers) all producers.
    pub fn lacks_producers(&self, log: LogId) -> bool {
        self.state.logs.get(&log).is_some_and(|log| log.lacks_producers)
    }

    /// A producer's last batches in a log, flushed or not. If it is cold, [load](Self::producer_loaded) it and ask again.
    pub fn producer(&self, log: LogId, id: ProducerId) -> Result<Option<&ProducerState>, ColdProducer> {
        match self.state.producers.get((id, log)) {
            Known::Yes(state) => Ok(Some(state)),
            Known::No => Ok(None),
            Known::AskShard(shard) => Err(ColdProducer { key: (id, log), shard }),
        }
    }

    /// Takes in what the archive found, unless things have moved on since it was asked.
    pub fn producer_loaded(&mut self, LoadedProducer { wanted, state, is_damaged }: LoadedProducer) {
        if matches!(self.state.producers.get(wanted.key), Known::AskShard(shard) if shard == wanted.shard) {
            if is_damaged {
                self.lose_shard(&wanted.shard, "is damaged");
            }
            self.state.producers.restore(wanted.key, state);
        }
    }

    /// The producers of a log that are in memory.
    pub fn producers(&self, log: LogId) -> impl Iterator<Item = (ProducerId, &ProducerState)> {
        self.state.producers.of_log(log)
    }

    /// How many producers are in memory, over all logs.
    pub fn producers_in_memory(&self) -> usize {
        self.state.producers.len()
    }

    /// Whether an unknown producer with this id could be one that was forgotten, not a new one.
    pub fn may_have_forgotten(&self, id: ProducerId) -> bool {
        self.state.producers.may_have_forgotten(id)
    }

    pub(super) fn producer_target(&self) -> usize {
        let settled =
            if self.is_shedding { self.limits.shard_entries() } else { self.limits.producers * 7 / 8 };
        settled + self.unsettled_batches
    }

    pub(super) fn eviction_job(&mut self) -> Option<Job> {
        if self.space.is_refusing || self.state.producers.len() <= self.producer_target() {
            return None;
        }
        let (max_entries, count) = (self.limits.shard_entries(), self.state.producers.len());
        let settled_end =
            |id| self.state.logs.get(&id).and_then(|log| log.settled).unwrap_or(Offset(i64::MAX));
        let (shard, entries) = self.state.producers.coldest(max_entries, settled_end);
        if entries.is_empty() {
            return if self.state.producers.len() < count { self.eviction_job() } else { None };
        }
        let (live_logs, files) = (self.logs().collect(), [self.new_file(), self.new_file()]);
        Some(Job::Evict(Eviction { shard, entries, live_logs, max_entries, files }))
    }

    pub(super) fn evicted(&mut self, eviction: &Eviction, outcome: io::Result<Evicted>) {
        let Evicted { shards, was_damaged } = match outcome {
            Ok(evicted) => evicted,
            Err(error) => {
                throttled!(Warn, "cannot move producers to disk: {error}");
                self.space.is_refusing = true;
                return self.space.deletable.extend(eviction.files.map(|file| (Shard::name_of(file), 0)));
            }
        };
        self.state.producers.evicted(eviction.shard, &shards, &eviction.entries);
        self.space.file_bytes += shards.iter().map(Shard::disk_bytes).sum::<u64>();
        if let Some(old) = eviction.shard {
            if was_damaged {
                self.lose_shard(&old, "is damaged");
            }
            self.supersede(old.file, old.name(), old.disk_bytes());
        }
        let shards = &mut self.state.producers.shards;
        if shards.len() > MAX_SHARDS
            || shards.iter().map(Shard::disk_bytes).sum::<u64>() > self.limits.disk_bytes / DISK_SHARE
        {
            let oldest = shards.remove(0);
            self.lose_shard(&oldest, "has to make room");
            self.supersede(oldest.file, oldest.name(), oldest.disk_bytes());
        }
    }

    fn lose_shard(&mut self, shard: &Shard, why: &str) {
        let (first, last) = (shard.first.0, shard.last.0);
        throttled!(
            Error,
            "{} {why}: a resend by producers {first} to {last} can no longer be recognised",
            shard.name()
        );
        self.state.producers.forget(shard);
    }
}
