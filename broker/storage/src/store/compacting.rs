//! When a log is compacted. One is at a time, in steps between the other tasks.

use std::io;
use std::time::Duration;

use dormouse_base::{LogId, Offset, throttled};

use super::Store;
use crate::Limits;
use crate::archive::Job;
use crate::compaction::{Compaction, Replacement};
use crate::log::Log;

/// A log that has had no records for this long need not wait for a whole segment of them.
const QUIET_MS: u64 = 10_000;
/// How long a log is left alone after a compaction that failed or found nothing to read.
const RETRY_MS: u64 = 30_000;

/// When a log's superseded records go. Times are running time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CompactionPolicy {
    /// Compaction is worth it once this share of the log is new.
    pub min_dirty_ratio: f32,
    /// Records younger than this are left alone.
    pub min_lag: Duration,
    /// Records older than this are compacted, however few they are.
    pub max_lag: Duration,
    /// How long a tombstone stays after the records that it deletes have gone.
    pub tombstone_age: Duration,
}

#[derive(Debug, Default)]
pub(super) enum Compacting {
    #[default]
    None,
    /// It starts once the log's tail has been spilled.
    Planned {
        log: LogId,
        until: Offset,
        tombstones_expire_before: Offset,
        has_spilled: bool,
    },
    Paused(Box<Compaction>),
    Stepping,
}

impl Store {
    /// Plans a compaction of this log if one is due and none is under way.
    pub(super) fn plan_compaction(&mut self, id: LogId, policy: &CompactionPolicy, pinned_from: Offset) {
        let (log, now_ms) = (&self.state.logs[&id], self.state.running_ms);
        if !matches!(self.compacting, Compacting::None) || now_ms < log.compact_after_ms {
            return;
        }
        let old_enough =
            if policy.min_lag.is_zero() { log.flushed } else { log.ages.older_than(policy.min_lag, now_ms) };
        let until = old_enough.min(pinned_from).min(log.settled_end());
        let tombstones_expire_before = log.cleaned.older_than(policy.tombstone_age, now_ms);
        let has_expired_tombstone = log.first_tombstone.is_some_and(|first| first < tombstones_expire_before);
        if has_expired_tombstone || is_dirty_enough(log, until, policy, &self.limits, now_ms) {
            self.compacting =
                Compacting::Planned { log: id, until, tombstones_expire_before, has_spilled: false };
        }
    }

    pub(super) fn compaction_job(&mut self) -> Option<Job> {
        // What it replaces stays on disk until a checkpoint, and the budget has room for only so much of that.
        if self.space.is_refusing || self.is_disk_full() && self.space.garbage_bytes > 0 {
            return None;
        }
        let compaction = match std::mem::take(&mut self.compacting) {
            Compacting::Planned { log, until, tombstones_expire_before, has_spilled: false } => {
                self.compacting =
                    Compacting::Planned { log, until, tombstones_expire_before, has_spilled: true };
                let segments = self.state.logs.get(&log).map_or(&[][..], |log| &log.segments);
                let needs_tail = segments.last().is_none_or(|last| last.offsets.end < until);
                return self
                    .spill_logs(Vec::from_iter(needs_tail.then_some(log)))
                    .or_else(|| self.compaction_job());
            }
            Compacting::Planned { log, until, tombstones_expire_before, .. } => {
                self.start_compaction(log, until, tombstones_expire_before)?
            }
            Compacting::Paused(compaction) => compaction,
            Compacting::None | Compacting::Stepping => return None,
        };
        let segments = self.state.logs.get(&compaction.log).map_or(&[][..], |log| &log.segments);
        if segments.first().is_none_or(|first| first.offsets.start > compaction.inputs[0].offsets.start) {
            // Retention has overtaken it.
            self.abandon(&compaction);
            return None;
        }
        self.compacting = Compacting::Stepping;
        self.busy_logs.push(compaction.log);
        Some(Job::Compact { compaction, spare_file: self.new_file() })
    }

    pub(super) fn compaction_stepped(
        &mut self,
        mut compaction: Box<Compaction>,
        outcome: io::Result<Option<Replacement>>,
    ) {
        let (id, now_ms) = (compaction.log, self.state.running_ms);
        self.compacting = Compacting::None;
        compaction.damage.drain(..).for_each(|damage| self.report(&damage));
        match outcome {
            Ok(replacement) => {
                replacement.into_iter().for_each(|replacement| self.replace(id, replacement));
                if !compaction.inputs.is_empty() {
                    self.compacting = Compacting::Paused(compaction);
                } else if let Some(log) = self.state.logs.get_mut(&id) {
                    log.cleaned.mark(compaction.end, now_ms, 0);
                    log.first_tombstone = compaction.first_tombstone;
                }
            }
            Err(error) => {
                throttled!(Error, "a compaction failed, and will be tried again: {error}");
                self.state.logs.entry(id).and_modify(|log| log.compact_after_ms = now_ms + RETRY_MS);
                self.abandon(&compaction);
            }
        }
        self.drop_deleted(id);
    }

    fn start_compaction(
        &mut self,
        id: LogId,
        until: Offset,
        tombstones_expire_before: Offset,
    ) -> Option<Box<Compaction>> {
        let log = self.state.logs.get_mut(&id)?;
        log.segments.iter_mut().for_each(|segment| segment.is_sealed |= segment.offsets.start < until);
        let inputs: Vec<_> =
            log.segments.iter().take_while(|segment| segment.offsets.end <= until).cloned().collect();
        if inputs.last().is_none_or(|last| last.offsets.end <= log.cleaned.end()) {
            log.compact_after_ms = self.state.running_ms + RETRY_MS;
        }
        Compaction::new(id, inputs, tombstones_expire_before, self.limits).map(Box::new)
    }

    fn replace(&mut self, id: LogId, Replacement { old, new }: Replacement) {
        let Some(log) = self.state.logs.get_mut(&id) else {
            return self.space.deletable.push((new.name(id), 0));
        };
        let first = log.segments.partition_point(|segment| segment.offsets.start < new.offsets.start);
        log.segments.splice(first..first + old.len(), [new.clone()]);
        self.space.file_bytes += new.disk_bytes();
        self.unflushed.insert((id, new.file), 0);
        for segment in old.iter().filter(|segment| !segment.is_borrowed) {
            self.supersede(segment.file, segment.name(id), segment.disk_bytes());
        }
    }

    /// Gives up any compaction of a log whose segments are about to change. No task may have the log.
    pub(super) fn stop_compacting(&mut self, id: LogId) {
        match std::mem::take(&mut self.compacting) {
            Compacting::Planned { log, .. } if log == id => {}
            Compacting::Paused(compaction) if compaction.log == id => self.abandon(&compaction),
            other => self.compacting = other,
        }
    }

    fn abandon(&mut self, compaction: &Compaction) {
        self.space.deletable.extend(compaction.output().map(|output| (output.name(compaction.log), 0)));
    }
}

fn is_dirty_enough(
    log: &Log,
    until: Offset,
    policy: &CompactionPolicy,
    limits: &Limits,
    now_ms: u64,
) -> bool {
    let cleaned_to = log.cleaned.end().max(log.start);
    let bytes_before = |end| {
        log.segments
            .iter()
            .take_while(|segment| segment.offsets.end <= end)
            .map(|segment| segment.bytes)
            .sum::<u64>()
    };
    let (clean_bytes, dirty_bytes) =
        (bytes_before(cleaned_to), bytes_before(until).saturating_sub(bytes_before(cleaned_to)));
    let is_quiet = log.ages.older_than(Duration::from_millis(QUIET_MS), now_ms) == log.end;
    let is_worth_a_file = dirty_bytes >= log.full_segment_bytes(limits)
        || is_quiet && (dirty_bytes > 0 || log.tail.raw_bytes() >= limits.block_bytes / 4);
    let is_worth_the_copy = dirty_bytes as f32 >= policy.min_dirty_ratio * (dirty_bytes + clean_bytes) as f32;
    let is_overdue = log.ages.older_than(policy.max_lag, now_ms) > cleaned_to;
    until > cleaned_to && (is_overdue || is_worth_a_file && is_worth_the_copy)
}
