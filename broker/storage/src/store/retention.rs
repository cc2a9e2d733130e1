//! What is deleted, and when: by age, by size, and to stay within the disk budget.

use std::time::Duration;

use dormouse_base::{LogId, Offset};

use super::{CompactionPolicy, State, Store};
use crate::disk::PAGE_BYTES;
use crate::log::Log;
use crate::producers::shard::Shard;
use crate::segment::Segment;
use crate::{Damage, Limits};

/// How finely ages are kept for a log that has no limit of age yet.
const DEFAULT_AGE_STEP_MS: u64 = 3_600_000;

/// What may be deleted from one log.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Records go once the gateway has run this long with them.
    pub max_age: Option<Duration>,
    /// The oldest segments go while the others take this much.
    pub max_bytes: Option<u64>,
    /// Segments are closed at this size, if it is less than they would have.
    pub max_segment_bytes: u64,
    /// Records also go when a later one has their key.
    pub compaction: Option<CompactionPolicy>,
    /// Records from here on outlive all of that.
    pub pinned_from: Offset,
    /// Records before this go early when the disk is short, even pinned ones.
    pub expendable_before: Offset,
    /// Records before this have a copy elsewhere. Any other that goes early is counted as dropped.
    pub copied_before: Offset,
    /// Those others go early only when the reserve for priority is short too.
    pub has_priority: bool,
}

impl Retention {
    /// Nothing is deleted.
    pub const KEEP: Retention = Retention {
        max_age: None,
        max_bytes: None,
        max_segment_bytes: u64::MAX,
        compaction: None,
        pinned_from: Offset(0),
        expendable_before: Offset(0),
        copied_before: Offset(0),
        has_priority: false,
    };
}

#[derive(Debug)]
pub(super) struct Space {
    /// The journal and the checkpoints.
    fixed_bytes: u64,
    /// All other files, and the part of them that is waiting to be deleted.
    pub(super) file_bytes: u64,
    pub(super) garbage_bytes: u64,
    /// The budget, or less if the filesystem has less.
    ceiling_bytes: u64,
    /// How much of that was asked to be kept for priority.
    wanted_reserve_bytes: u64,
    /// The filesystem refused a write, and nothing has been freed since.
    pub(super) is_refusing: bool,
    /// Files that can go once the next commit is flushed, and files that can go now.
    pub(super) doomed: Vec<(String, u64)>,
    pub(super) deletable: Vec<(String, u64)>,
    /// Files that can go once the next checkpoint is complete.
    pub(super) superseded: Vec<(String, u64)>,
    /// No checkpoint names a file with a higher number.
    pub(super) last_checkpointed_file: u64,
}

impl Space {
    pub(super) fn new(state: &State, limits: &Limits) -> Self {
        Self {
            fixed_bytes: state.journal_bytes + 2 * limits.checkpoint_bytes().next_multiple_of(PAGE_BYTES),
            file_bytes: state
                .logs
                .values()
                .map(Log::disk_bytes)
                .chain(state.producers.shards.iter().map(Shard::disk_bytes))
                .sum(),
            garbage_bytes: 0,
            ceiling_bytes: limits.disk_bytes,
            wanted_reserve_bytes: 0,
            is_refusing: false,
            doomed: Vec::new(),
            deletable: Vec::new(),
            superseded: Vec::new(),
            last_checkpointed_file: state.last_file,
        }
    }

    /// A filesystem may have far less than the budget, of which the reserve is a share.
    pub(super) fn reserve_bytes(&self) -> u64 {
        self.wanted_reserve_bytes.min(self.ceiling_bytes / 4)
    }

    pub(super) fn deleted(&mut self, bytes: u64) {
        self.file_bytes -= bytes;
        self.garbage_bytes -= bytes;
        self.is_refusing &= bytes == 0;
    }
}

impl Store {
    /// The space that the folder takes.
    pub fn disk_bytes(&self) -> u64 {
        self.space.fixed_bytes + self.space.file_bytes
    }

    /// Keeps the last `bytes` of the disk for batches of [`Rank::Priority`](super::Rank::Priority).
    pub fn reserve_disk(&mut self, bytes: u64) {
        self.space.wanted_reserve_bytes = bytes;
    }

    /// How many records with no copy a log has lost to a full disk.
    pub fn dropped_records(&self, log: LogId) -> u64 {
        self.state.logs.get(&log).map_or(0, |log| log.dropped_records)
    }

    /// Deletes what has expired, then what is expendable while space is short. The filesystem has
    /// `available_bytes` left. Returns the logs that lost records with no copy, and how many.
    pub fn sweep(
        &mut self,
        available_bytes: u64,
        retention: impl Fn(LogId) -> Retention,
    ) -> Vec<(LogId, u64)> {
        self.space.ceiling_bytes =
            self.limits.disk_bytes.min(self.disk_bytes().saturating_add(available_bytes));
        self.space.is_refusing = false;
        for id in self.logs().collect::<Vec<_>>() {
            let retention = retention(id);
            let start = self
                .state
                .logs
                .get_mut(&id)
                .map(|log| expired_before(log, &retention, &self.limits, self.state.running_ms));
            self.trim(id, start.unwrap_or_default());
            retention.compaction.inspect(|policy| self.plan_compaction(id, policy, retention.pinned_from));
        }
        let State { damage, logs, .. } = &mut self.state;
        damage.retain(|Damage { log, offsets }| {
            *log == LogId::METADATA || logs.get(log).is_some_and(|log| offsets.end > log.start)
        });
        self.make_room(&retention)
    }

    pub(super) fn is_disk_full(&self) -> bool {
        self.shortfall_bytes() > 0
    }

    /// What would have to be deleted before ordinary batches fit.
    pub(super) fn shortfall_bytes(&self) -> u64 {
        (self.disk_bytes() + self.spill_margin_bytes() + self.space.reserve_bytes())
            .saturating_sub(self.space.ceiling_bytes)
    }

    /// Whether files are about to be deleted, or will be once their log's task ends.
    pub(super) fn is_freeing_space(&self) -> bool {
        let mut busy_logs = self.busy_logs.iter().filter_map(|id| self.state.logs.get(id));
        self.space.garbage_bytes > 0
            || busy_logs.any(|log| log.segments.first().is_some_and(|first| first.offsets.end <= log.start))
    }

    pub(super) fn discard(&mut self, log: LogId, segment: &Segment) {
        self.space.garbage_bytes += segment.disk_bytes();
        self.space.doomed.extend((!segment.is_borrowed).then(|| (segment.name(log), segment.disk_bytes())));
    }

    /// Deletes a file whose contents are now in another, as soon as no checkpoint needs it.
    pub(super) fn supersede(&mut self, file: u64, name: String, bytes: u64) {
        let Space { superseded, deletable, garbage_bytes, last_checkpointed_file, .. } = &mut self.space;
        *garbage_bytes += bytes;
        if file > *last_checkpointed_file { deletable } else { superseded }.push((name, bytes));
    }

    /// What spilling every tail and compacting one segment could take. It is kept free for them.
    fn spill_margin_bytes(&self) -> u64 {
        self.limits.compacted_segment_bytes()
            + (self.limits.tail_bytes + self.limits.reserve_bytes()) as u64
            + 2 * PAGE_BYTES * self.state.logs.len() as u64
    }

    /// Deletes the oldest expendable segments until producers have some way to go before they are refused.
    fn make_room(&mut self, retention: impl Fn(LogId) -> Retention) -> Vec<(LogId, u64)> {
        let reserve_bytes = self.space.reserve_bytes();
        let headroom_bytes =
            (self.space.ceiling_bytes / 32).min(64 << 20) + self.spill_margin_bytes() + reserve_bytes;
        let mut excess_bytes = (self.disk_bytes() - self.space.garbage_bytes + headroom_bytes)
            .saturating_sub(self.space.ceiling_bytes);
        let mut candidates = Vec::new();
        for (&id, log) in self.state.logs.iter().filter(|_| excess_bytes > 0) {
            let Retention { copied_before, expendable_before, has_priority, .. } = retention(id);
            for segment in log
                .segments
                .iter()
                .take_while(|segment| segment.offsets.end <= expendable_before.min(log.settled_end()))
            {
                let end = segment.offsets.end;
                candidates.push((
                    (end > copied_before).then_some(has_priority),
                    segment.file,
                    id,
                    copied_before.min(end)..end,
                    segment.disk_bytes(),
                ));
            }
        }
        // Anything with a copy goes before anything without, and priority goes last. File numbers follow age.
        candidates.sort_unstable_by_key(|&(worth, file, ..)| (worth, file));
        let mut dropped = Vec::new();
        for (worth, _, id, uncopied, bytes) in candidates {
            let spared_bytes = if worth == Some(true) { reserve_bytes } else { 0 };
            let Some(log) = self.state.logs.get_mut(&id).filter(|_| excess_bytes > spared_bytes) else {
                break;
            };
            let records = (uncopied.end - uncopied.start.max(log.start)).max(0) as u64;
            log.dropped_records += records;
            dropped.extend((records > 0).then_some((id, records)));
            excess_bytes = excess_bytes.saturating_sub(bytes);
            self.trim(id, uncopied.end);
        }
        dropped
    }
}

fn expired_before(log: &mut Log, retention: &Retention, limits: &Limits, now_ms: u64) -> Offset {
    let compacted_bytes = retention.compaction.map_or(u64::MAX, |_| limits.compacted_segment_bytes());
    // Each segment costs memory, so a long log cannot have tiny ones.
    log.max_segment_bytes =
        Some(retention.max_segment_bytes.max(log.disk_bytes() / 256).min(compacted_bytes));
    let lags = retention.compaction.into_iter().flat_map(|policy| [policy.min_lag, policy.max_lag]);
    let shortest = lags.filter(|lag| !lag.is_zero()).chain(retention.max_age).min();
    if log.end > log.start {
        log.ages.mark(
            log.end,
            now_ms,
            shortest.map_or(DEFAULT_AGE_STEP_MS, |age| (age / 16).as_millis() as u64),
        );
    }
    let mut start = retention.max_age.map_or(log.start, |age| log.ages.older_than(age, now_ms));
    if let Some(max_bytes) = retention.max_bytes {
        let mut bytes = log.disk_bytes();
        let surplus = log.segments.iter().take_while(|segment| {
            bytes -= segment.disk_bytes();
            bytes >= max_bytes
        });
        start = surplus.fold(start, |start, segment| start.max(segment.offsets.end));
    }
    start.min(retention.pinned_from)
}
