//! Moves producers between memory and disk, so that there can be any number of them.

use std::io;

use dormouse_base::{LogId, ProducerId, throttled};

use super::Store;
use crate::ProducerState;
use crate::archive::Job;
use crate::producers::shard::{Evicted, Eviction, Shard};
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

impl Store {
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
        if self.is_shedding { self.limits.shard_entries() } else { self.limits.producers * 7 / 8 }
    }

    pub(super) fn eviction_job(&mut self) -> Option<Job> {
        if self.space.is_refusing || self.state.producers.len() <= self.producer_target() {
            return None;
        }
        let max_entries = self.limits.shard_entries();
        let (shard, entries) = self.state.producers.coldest(max_entries);
        if entries.is_empty() {
            return self.eviction_job();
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
