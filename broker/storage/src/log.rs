//! One log: segments on disk, then a tail in memory.

use std::collections::VecDeque;

use dormouse_base::{LeaderEpoch, LogId, Offset};
use serde::{Deserialize, Serialize};

use crate::Limits;
use crate::ages::Ages;
use crate::producers::Undo;
use crate::read::{ColdRead, Query, Read};
use crate::segment::Segment;
use crate::tail::Tail;

const MAX_SEGMENT_BYTES: u64 = 256 << 20;

/// How far a log reaches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// Records before this have been deleted.
    pub start: Offset,
    /// Records before this survive a power cut.
    pub flushed: Offset,
    /// Records before this are flushed, and will never be taken back.
    pub settled: Offset,
    /// The offset that the next record gets.
    pub end: Offset,
}

/// A way to take records back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cut {
    /// Those from this offset on. If that is before the log's start, it is a restart.
    Truncate(Offset),
    /// All of them. The next gets this offset.
    Restart(Offset),
}

/// A checkpoint stores the fields that are not skipped, and the tail in frames of its own.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Log {
    pub(crate) start: Offset,
    pub(crate) end: Offset,
    pub(crate) segments: Vec<Segment>,
    /// The first offset of each leader epoch.
    pub(crate) epochs: Vec<(LeaderEpoch, Offset)>,
    pub(crate) ages: Ages,
    /// How many records with no copy elsewhere were deleted because the disk was full.
    pub(crate) dropped_records: u64,
    /// How far each compaction reached, and when.
    pub(crate) cleaned: Ages,
    /// The oldest tombstone that the last compaction kept.
    pub(crate) first_tombstone: Option<Offset>,
    pub(crate) max_segment_bytes: Option<u64>,
    /// Records from here on may yet be truncated. `None` on a lone gateway.
    pub(crate) settled: Option<Offset>,
    /// What truncating each of those would do to its producer.
    pub(crate) undo: VecDeque<Undo>,
    /// The journal lost commits while the log was settled up to here.
    pub(crate) doubted_from: Option<Offset>,
    /// It is a copy that has passed over batches, so it does not know all who wrote them.
    pub(crate) lacks_producers: bool,
    #[serde(skip)]
    pub(crate) compact_after_ms: u64,
    #[serde(skip)]
    pub(crate) tail: Tail,
    /// Batches before this have been handed to the journal.
    #[serde(skip)]
    pub(crate) sent: Offset,
    #[serde(skip)]
    pub(crate) flushed: Offset,
    /// The start that the journal was last told of.
    #[serde(skip)]
    pub(crate) sent_start: Offset,
    #[serde(skip)]
    pub(crate) sent_settled: Option<Offset>,
    /// A truncation that the journal has yet to hear of.
    #[serde(skip)]
    pub(crate) cut: Option<Cut>,
}

impl Log {
    pub(crate) fn span(&self) -> Span {
        Span { start: self.start, flushed: self.flushed, settled: self.settled_end(), end: self.end }
    }

    /// Only records before this are deleted or compacted.
    pub(crate) fn settled_end(&self) -> Offset {
        self.settled.map_or(self.flushed, |settled| settled.min(self.flushed))
    }

    pub(crate) fn note_epoch(&mut self, epoch: LeaderEpoch, base: Offset) {
        if self.epochs.last().is_none_or(|&(last, _)| last < epoch) {
            self.epochs.push((epoch, base));
        }
    }

    pub(crate) fn read(&self, log: LogId, mut query: Query) -> Read {
        (query.from, query.until) = (query.from.max(self.start), query.until.min(self.end));
        let later =
            &self.segments[self.segments.partition_point(|segment| segment.offsets.end <= query.from)..];
        let mut wanted = later.iter().take_while(|segment| segment.offsets.start < query.until);
        match wanted.find(|segment| segment.max_timestamp_ms >= query.since_ms) {
            Some(segment) if query.from < query.until => {
                Read::Cold(ColdRead { log, segment: segment.clone(), query })
            }
            _ => Read::Found(query.read_tail(&self.tail)),
        }
    }

    pub(crate) fn disk_bytes(&self) -> u64 {
        self.segments.iter().map(Segment::disk_bytes).sum()
    }

    /// Segments grow with their log, so that their number stays small and deleting one costs little of it.
    pub(crate) fn full_segment_bytes(&self, limits: &Limits) -> u64 {
        (self.disk_bytes() / 8)
            .clamp(limits.segment_bytes, MAX_SEGMENT_BYTES)
            .min(self.max_segment_bytes.unwrap_or(u64::MAX))
    }

    /// Drops what lies wholly before the start, and returns the segments among it.
    pub(crate) fn drop_deleted(&mut self) -> Vec<Segment> {
        self.tail.drop_before(self.start);
        self.ages.drop_before(self.start);
        self.cleaned.drop_before(self.start);
        self.first_tombstone = self.first_tombstone.filter(|_| self.cleaned.end() > self.start);
        // The epoch of the last deleted record stays, so that a copy that ends there can be seen to agree.
        self.epochs.drain(..self.epochs.partition_point(|&(_, base)| base < self.start).saturating_sub(1));
        let deleted = self.segments.partition_point(|segment| segment.offsets.end <= self.start);
        if let Some(partly_deleted) =
            self.segments.get_mut(deleted).filter(|segment| segment.offsets.start < self.start)
        {
            // Otherwise a slow log would keep it for as long as it kept adding to it.
            partly_deleted.is_sealed = true;
        }
        self.segments.drain(..deleted).collect()
    }
}
