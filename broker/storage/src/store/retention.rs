//! What is deleted, and when: by age, by size, and to stay within the disk budget.

use std::time::Duration;

use dormouse_base::{LogId, Offset};

use super::{State, Store};
use crate::Limits;
use crate::disk::PAGE_BYTES;
use crate::log::Log;
use crate::segment::Segment;

/// How finely ages are kept for a log that has no limit of age yet.
const DEFAULT_AGE_STEP_MS: u64 = 3_600_000;

/// What may be deleted from one log.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Records go once the gateway has run this long with them.
    pub max_age: Option<Duration>,
    /// The oldest segments go while the others take this much.
    pub max_bytes: Option<u64>,
    /// Records from here on outlive both limits.
    pub pinned_from: Offset,
    /// Records before this go early when the disk is short, even pinned ones.
    pub expendable_before: Offset,
}

impl Retention {
    /// Nothing is deleted.
    pub const KEEP: Retention =
        Retention { max_age: None, max_bytes: None, pinned_from: Offset(0), expendable_before: Offset(0) };
}

#[derive(Debug)]
pub(super) struct Space {
    /// The journal and the checkpoints.
    fixed_bytes: u64,
    /// All segments, and the part of them that is waiting to be deleted.
    pub(super) segment_bytes: u64,
    pub(super) garbage_bytes: u64,
    /// The budget, or less if the filesystem has less.
    ceiling_bytes: u64,
    /// The filesystem refused a write, and nothing has been freed since.
    pub(super) is_refusing: bool,
    /// Files that can go once the next commit is flushed, and files that can go now.
    pub(super) doomed: Vec<(String, u64)>,
    pub(super) deletable: Vec<(String, u64)>,
}

impl Space {
    pub(super) fn new(state: &State, limits: &Limits) -> Self {
        Self {
            fixed_bytes: state.journal_bytes + 2 * limits.checkpoint_bytes().next_multiple_of(PAGE_BYTES),
            segment_bytes: state.logs.values().map(Log::disk_bytes).sum(),
            garbage_bytes: 0,
            ceiling_bytes: limits.disk_bytes,
            is_refusing: false,
            doomed: Vec::new(),
            deletable: Vec::new(),
        }
    }

    pub(super) fn deleted(&mut self, bytes: u64) {
        self.segment_bytes -= bytes;
        self.garbage_bytes -= bytes;
        self.is_refusing &= bytes == 0;
    }
}

impl Store {
    /// The space that the folder takes.
    pub fn disk_bytes(&self) -> u64 {
        self.space.fixed_bytes + self.space.segment_bytes
    }

    /// How many pinned records a log has lost to a full disk.
    pub fn dropped_records(&self, log: LogId) -> u64 {
        self.state.logs.get(&log).map_or(0, |log| log.dropped_records)
    }

    /// Deletes what has expired, then what is expendable while space is short. The filesystem has
    /// `available_bytes` left. Returns the logs that lost pinned records, and how many.
    pub fn sweep(
        &mut self,
        available_bytes: u64,
        retention: impl Fn(LogId) -> Retention,
    ) -> Vec<(LogId, u64)> {
        self.space.ceiling_bytes =
            self.limits.disk_bytes.min(self.disk_bytes().saturating_add(available_bytes));
        self.space.is_refusing = false;
        let now_ms = self.state.running_ms;
        let expire = |(&id, log): (&LogId, &mut Log)| {
            Some((id, expired_before(log, &retention(id), now_ms))).filter(|&(_, start)| start > log.start)
        };
        for (id, start) in self.state.logs.iter_mut().filter_map(expire).collect::<Vec<_>>() {
            self.trim(id, start);
        }
        self.make_room(&retention)
    }

    pub(super) fn is_disk_full(&self) -> bool {
        self.disk_bytes() + self.spill_margin_bytes() > self.space.ceiling_bytes
    }

    pub(super) fn discard(&mut self, log: LogId, segment: &Segment) {
        self.space.garbage_bytes += segment.disk_bytes();
        self.space.doomed.push((segment.name(log), segment.disk_bytes()));
    }

    /// What spilling every tail could take. It is kept free, so that what was accepted can be stored.
    fn spill_margin_bytes(&self) -> u64 {
        (self.limits.tail_bytes + self.limits.reserve_bytes()) as u64
            + 2 * PAGE_BYTES * self.state.logs.len() as u64
    }

    /// Deletes the oldest expendable segments until producers have some way to go before they are refused.
    fn make_room(&mut self, retention: impl Fn(LogId) -> Retention) -> Vec<(LogId, u64)> {
        let headroom_bytes = (self.space.ceiling_bytes / 32).min(64 << 20) + self.spill_margin_bytes();
        let mut excess_bytes = (self.disk_bytes() - self.space.garbage_bytes + headroom_bytes)
            .saturating_sub(self.space.ceiling_bytes);
        let mut candidates = Vec::new();
        for (&id, log) in self.state.logs.iter().filter(|_| excess_bytes > 0) {
            let Retention { pinned_from, expendable_before, .. } = retention(id);
            for segment in log
                .segments
                .iter()
                .take_while(|segment| segment.offsets.end <= expendable_before.min(log.flushed))
            {
                let end = segment.offsets.end;
                candidates.push((
                    end > pinned_from,
                    segment.file,
                    id,
                    pinned_from.min(end)..end,
                    segment.disk_bytes(),
                ));
            }
        }
        // Anything unpinned goes before anything pinned. File numbers follow age.
        candidates.sort_unstable_by_key(|&(is_pinned, file, ..)| (is_pinned, file));
        let mut dropped = Vec::new();
        for (_, _, id, pinned, bytes) in candidates {
            let Some(log) = self.state.logs.get_mut(&id).filter(|_| excess_bytes > 0) else { break };
            let records = (pinned.end - pinned.start.max(log.start)).max(0) as u64;
            log.dropped_records += records;
            dropped.extend((records > 0).then_some((id, records)));
            excess_bytes = excess_bytes.saturating_sub(bytes);
            self.trim(id, pinned.end);
        }
        dropped
    }
}

fn expired_before(log: &mut Log, retention: &Retention, now_ms: u64) -> Offset {
    let max_age_ms = retention.max_age.map(|age| age.as_millis().try_into().unwrap_or(u64::MAX));
    if log.end > log.start {
        log.ages.mark(log.end, now_ms, max_age_ms.map_or(DEFAULT_AGE_STEP_MS, |age_ms| age_ms / 16));
    }
    let mut start = max_age_ms.map_or(log.start, |age_ms| log.ages.older_than(age_ms, now_ms));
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
