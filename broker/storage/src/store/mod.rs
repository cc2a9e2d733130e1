//! The state of all logs. It decides what is to be written, and does no I/O itself.

mod commits;
mod compacting;
mod copies;
mod patches;
mod producers;
mod retention;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{LeaderEpoch, LogId, Offset};
use dormouse_records::{Batch, ValidBatch};
use serde::{Deserialize, Serialize};

use self::commits::InFlight;
use self::compacting::Compacting;
pub use self::compacting::CompactionPolicy;
use self::patches::Patch;
pub use self::producers::{ColdProducer, ColdShard, LoadedProducer, ProducerPage};
pub use self::retention::Retention;
use self::retention::Space;
use self::tasks::Checkpointing;
use crate::format::Pack;
use crate::log::Log;
use crate::producers::Producers;
use crate::tail::PIECE_OVERHEAD_BYTES;
use crate::{Cut, Damage, Found, Limits, Query, Read, Span};

const MAX_DAMAGE_REPORTS: usize = 1024;

/// What a checkpoint stores.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) journal_bytes: u64,
    /// How long the gateway has run, over all its starts.
    pub(crate) running_ms: u64,
    /// How many offsets all logs together have given out. It bounds what a damaged commit held.
    pub(crate) offsets_given: u64,
    pub(crate) last_file: u64,
    pub(crate) logs: BTreeMap<LogId, Log>,
    pub(crate) producers: Producers,
    pub(crate) damage: Vec<Damage>,
}

/// Whether a batch can be appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    /// Now.
    Ready,
    /// After a commit or task that is already due.
    Wait,
    /// Not until something is deleted.
    Full,
}

/// Which reserves a log's batches may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rank {
    /// None.
    Ordinary,
    /// The disk that [`Store::reserve_disk`] keeps.
    Priority,
    /// All of them: these are the gateway's own records.
    Internal,
}

/// All logs. A log that has never been written to is empty.
#[derive(Debug)]
pub struct Store {
    pub(crate) state: State,
    limits: Limits,
    /// The running time when this process started.
    pub(crate) started_ms: u64,
    failure: Option<Arc<io::Error>>,
    /// Damage that nobody has been told of.
    new_damage: Vec<Damage>,

    /// The memory of all tails.
    tail_bytes: usize,
    is_shedding: bool,
    /// Logs whose tails would fill a block.
    ripe: BTreeSet<LogId>,
    /// Logs that the journal has yet to hear of.
    changed: BTreeSet<LogId>,
    unsent_bytes: usize,
    offsets_sent: u64,
    commit: Option<InFlight>,
    commits_flushed: u64,
    /// Nothing vouches for the last commit yet.
    needs_seal: bool,
    wants_seal: bool,
    /// The part of the journal that a recovery would replay, and the size of its batches.
    pub(crate) journal: Range<u64>,
    replay_bytes: u64,

    has_task: bool,
    /// Logs in the task that is under way. Their segments must stay as they are until it ends.
    busy_logs: Vec<LogId>,
    /// Segments with unflushed blocks, by log and file, and where those start.
    unflushed: BTreeMap<(LogId, u64), u64>,
    checkpointing: Checkpointing,
    compacting: Compacting,
    patch: Option<Patch>,
    /// The length of all logs' undo lists.
    unsettled_batches: usize,
    space: Space,
}

impl Store {
    pub(crate) fn new(mut state: State, limits: Limits, journal_position: u64) -> Self {
        for log in state.logs.values_mut() {
            (log.sent, log.flushed, log.sent_start) = (log.end, log.end, log.start);
            log.sent_settled = log.settled;
        }
        Self {
            limits,
            started_ms: state.running_ms,
            failure: None,
            new_damage: state.damage.clone(),
            tail_bytes: 0,
            is_shedding: false,
            ripe: BTreeSet::new(),
            changed: BTreeSet::new(),
            unsent_bytes: 0,
            offsets_sent: state.offsets_given,
            commit: None,
            commits_flushed: 0,
            needs_seal: false,
            wants_seal: false,
            journal: journal_position..journal_position,
            replay_bytes: 0,
            has_task: false,
            busy_logs: Vec::new(),
            unflushed: BTreeMap::new(),
            checkpointing: Checkpointing::default(),
            compacting: Compacting::None,
            patch: None,
            unsettled_batches: state.logs.values().map(|log| log.undo.len()).sum(),
            space: Space::new(&state, &limits),
            state,
        }
    }

    /// The I/O error that stopped the store. Nothing is flushed after it; only opening the folder again clears it.
    pub fn failure(&self) -> Option<&Arc<io::Error>> {
        self.failure.as_ref()
    }

    /// Tells the store how long this process has run, by a monotonic clock.
    pub fn set_uptime(&mut self, uptime: Duration) {
        self.state.running_ms = self.started_ms + uptime.as_millis() as u64;
    }

    /// How long the gateway has run, over all of its starts.
    pub fn running_ms(&self) -> u64 {
        self.state.running_ms
    }

    /// The logs that exist.
    pub fn logs(&self) -> impl Iterator<Item = LogId> {
        self.state.logs.keys().copied()
    }

    /// How far a log reaches.
    pub fn span(&self, log: LogId) -> Span {
        self.state.logs.get(&log).map(Log::span).unwrap_or_default()
    }

    /// The size of a log's segments, and of the batches that have yet to join them.
    pub fn stored_bytes(&self, log: LogId) -> u64 {
        self.state.logs.get(&log).map_or(0, |log| log.disk_bytes() + log.tail.raw_bytes() as u64)
    }

    /// No record of the log has a higher timestamp than this.
    pub fn max_timestamp_ms(&self, log: LogId) -> i64 {
        let Some(log) = self.state.logs.get(&log) else { return -1 };
        let in_tail = log.tail.batches_from(log.start).map(|batch| batch.header().max_timestamp_ms);
        log.segments.iter().map(|segment| segment.max_timestamp_ms).chain(in_tail).fold(-1, i64::max)
    }

    /// The first offset of each leader epoch that wrote to a log.
    pub fn epochs(&self, log: LogId) -> &[(LeaderEpoch, Offset)] {
        self.state.logs.get(&log).map_or(&[], |log| &log.epochs)
    }

    /// Whether a batch of `bytes` can be appended.
    pub fn room(&self, bytes: usize, rank: Rank) -> Room {
        let is_internal = rank == Rank::Internal;
        let tail_limit = self.limits.tail_bytes + if is_internal { self.limits.reserve_bytes() } else { 0 };
        // Unsettled producers cannot leave memory, and might be waiting for this very batch to be copied.
        let fits_producers =
            is_internal || self.state.producers.len() < self.limits.producers + self.unsettled_batches;
        let fits_memory = fits_producers && self.tail_bytes + bytes + PIECE_OVERHEAD_BYTES <= tail_limit;
        // Small batches are copied several times on their way to the journal, so a commit takes fewer of them.
        let commit_limit = if bytes < self.limits.large_batch_bytes() {
            2 * self.limits.block_bytes
        } else {
            self.limits.commit_bytes
        };
        let fits_disk = match rank {
            Rank::Ordinary => !self.is_disk_full(),
            Rank::Priority => self.shortfall_bytes() <= self.space.reserve_bytes(),
            Rank::Internal => true,
        };
        if fits_memory && fits_disk && self.unsent_bytes + bytes <= commit_limit {
            Room::Ready
        } else if (!fits_disk || !fits_memory && self.space.is_refusing) && !self.is_freeing_space() {
            Room::Full
        } else {
            Room::Wait
        }
    }

    /// Adds a batch to the end of a log and returns its offsets. The caller has seen [`Room::Ready`].
    pub fn append(&mut self, log: LogId, epoch: LeaderEpoch, mut batch: ValidBatch) -> Range<Offset> {
        batch.place(self.span(log).end, epoch);
        self.append_placed(log, batch.into_bytes())
    }

    /// Adds a batch that has its place already: the log's end. The caller has seen [`Room::Ready`].
    pub fn append_placed(&mut self, log: LogId, batch: Vec<u8>) -> Range<Offset> {
        self.unsent_bytes += batch.len();
        self.is_shedding = false;
        self.changed.insert(log);
        let offsets = self.extend(log, batch);
        self.state.offsets_given += (offsets.end - offsets.start) as u64;
        offsets
    }

    /// Deletes the records before `start`. The next commit makes it last.
    pub fn trim(&mut self, id: LogId, start: Offset) {
        if let Some(log) = self.state.logs.get_mut(&id).filter(|log| start.min(log.settled_end()) > log.start)
        {
            log.start = start.min(log.settled_end());
            self.changed.insert(id);
            self.drop_deleted(id);
        }
    }

    /// Deletes a log, whose id must not be used again. The next commit makes it last.
    pub fn remove(&mut self, id: LogId) {
        let Some(log) = self.state.logs.remove(&id) else { return };
        self.tail_bytes -= log.tail.memory_bytes();
        self.unsettled_batches -= log.undo.len();
        log.segments.iter().for_each(|segment| self.discard(id, segment));
        self.state.damage.retain(|damage| damage.log != id);
        self.ripe.remove(&id);
        self.changed.insert(id);
    }

    /// Reads batches, flushed or not.
    pub fn read(&self, id: LogId, query: Query) -> Read {
        match self.state.logs.get(&id) {
            Some(log) => log.read(id, query),
            None => Read::Found(Found { batches: Vec::new(), next: query.from, damage: Vec::new() }),
        }
    }

    /// The size of the batches that hold `offsets`, unless some are not in memory.
    pub fn bytes_in_memory(&self, id: LogId, offsets: Range<Offset>) -> Option<usize> {
        let Some(log) = self.state.logs.get(&id).filter(|_| !offsets.is_empty()) else { return Some(0) };
        let batches =
            log.tail.batches_from(offsets.start).take_while(|batch| batch.end_offset() <= offsets.end);
        let is_on_disk = log.segments.last().is_some_and(|segment| segment.offsets.end > offsets.start);
        (!is_on_disk).then(|| batches.map(|batch| batch.bytes().len()).sum())
    }

    /// Offsets that have been found unreadable.
    pub fn damage(&self) -> &[Damage] {
        &self.state.damage
    }

    /// The damage that this has not yet returned since the folder was opened.
    pub fn take_new_damage(&mut self) -> Vec<Damage> {
        std::mem::take(&mut self.new_damage)
    }

    /// Keeps a report of damage that a read has found.
    pub fn report(&mut self, damage: &Damage) {
        let Damage { log, offsets } = damage;
        let reports = &mut self.state.damage;
        let touches = |known: &&mut Damage| {
            known.log == *log && known.offsets.start <= offsets.end && offsets.start <= known.offsets.end
        };
        match reports.iter_mut().find(touches) {
            Some(known) if known.offsets.start <= offsets.start && offsets.end <= known.offsets.end => return,
            Some(known) => {
                known.offsets = known.offsets.start.min(offsets.start)..known.offsets.end.max(offsets.end)
            }
            None => {
                reports.drain(..reports.len().saturating_sub(MAX_DAMAGE_REPORTS - 1));
                reports.push(damage.clone());
            }
        }
        self.new_damage.push(damage.clone());
    }

    /// Gives up the offsets from a log's end to `end`, which records that were lost may have had.
    pub fn skip_to(&mut self, id: LogId, end: Offset) {
        let log = self.state.logs.entry(id).or_default();
        let offsets = log.end..end;
        if !offsets.is_empty() {
            (log.end, log.sent, log.flushed) = (end, end, end);
            self.report(&Damage { log: id, offsets });
        }
    }

    /// Adds a batch that has its offsets already.
    fn extend(&mut self, id: LogId, bytes: Vec<u8>) -> Range<Offset> {
        let header = Batch::first(&bytes).expect("only whole batches are appended").header();
        let log = self.state.logs.entry(id).or_default();
        log.note_epoch(header.leader_epoch, header.base_offset);
        log.end = header.end_offset();
        if i64::from(header.record_count) < header.end_offset() - header.base_offset {
            log.lacks_producers = true;
        } else if let Some(undo) = self.state.producers.record(id, &header)
            && log.settled.is_some_and(|settled| settled < log.end)
        {
            log.undo.push_back(undo);
            self.unsettled_batches += 1;
        }
        self.replay_bytes += bytes.len() as u64;
        self.restore_tail(id, bytes);
        header.base_offset..header.end_offset()
    }

    /// Puts a batch in a tail, and changes nothing else.
    pub(crate) fn restore_tail(&mut self, id: LogId, bytes: Vec<u8>) {
        let limits = self.limits;
        self.change_tail(id, |log| log.tail.push(bytes, &limits));
    }

    /// Adds a batch from the journal.
    pub(crate) fn replay(&mut self, id: LogId, batch: Batch<'_>, pack: Option<Pack>) {
        if batch.base_offset() < self.span(id).end {
            // The truncation was in a damaged commit.
            self.cut_now(id, Cut::Truncate(batch.base_offset()));
        }
        self.skip_to(id, batch.base_offset());
        self.extend(id, batch.bytes().to_vec());
        self.change_tail(id, |log| {
            (log.sent, log.flushed) = (log.end, log.end);
            pack.into_iter().for_each(|pack| log.tail.keep_pack(batch.base_offset(), pack));
        });
    }

    /// Keeps the totals right across a change to a log's tail.
    fn change_tail<T>(&mut self, id: LogId, change: impl FnOnce(&mut Log) -> T) -> Option<T> {
        let log = self.state.logs.get_mut(&id)?;
        let (memory_before, was_ripe) =
            (log.tail.memory_bytes(), log.tail.raw_bytes() >= self.limits.block_bytes);
        let result = change(log);
        self.tail_bytes = self.tail_bytes + log.tail.memory_bytes() - memory_before;
        match (was_ripe, log.tail.raw_bytes() >= self.limits.block_bytes) {
            (false, true) => drop(self.ripe.insert(id)),
            (true, false) => drop(self.ripe.remove(&id)),
            _ => {}
        }
        Some(result)
    }

    fn drop_deleted(&mut self, id: LogId) {
        if !self.busy_logs.contains(&id) {
            let deleted = self.change_tail(id, Log::drop_deleted).unwrap_or_default();
            deleted.iter().for_each(|segment| self.discard(id, segment));
        }
    }

    fn new_file(&mut self) -> u64 {
        self.state.last_file += 1;
        self.state.last_file
    }

    fn fail(&mut self, error: io::Error) {
        self.failure.get_or_insert(Arc::new(error));
    }
}
