//! Divides source records among upstream partitions, and packs each share into one compressed batch.

use std::collections::BTreeMap;
use std::sync::Arc;

use dormouse_base::{Offset, UNSET_CLOCK_HEADER};
use dormouse_records::{Batches, Record};

use crate::corrections::{Corrections, shifted};
use crate::pack::{Method, PENDING_BYTES, Packer, Unstamped};
use crate::position::{Intent, Placement};
use crate::stream::Span;

/// The header that says where a record came from. It marks one that the centre may hold twice.
pub const ORIGIN_HEADER: &str = "dormouse.origin";

/// More than a record's framing takes.
const FRAMING_BYTES: usize = 16;

/// How a lane's records are turned into batches.
#[derive(Clone)]
pub struct Recipe {
    pub source_partition: i32,
    /// The value of [`ORIGIN_HEADER`], up to the offset.
    pub origin: String,
    pub marks_all: bool,
    pub method: Method,
    pub corrections: Arc<Corrections>,
    /// How many bytes of records may wait uncompressed.
    pub buffer_bytes: usize,
}

/// What a round can spare for one span, which has at least one record all the same.
#[derive(Clone, Copy)]
pub struct Room {
    pub plain_bytes: usize,
    /// This one may be passed by what an encoder has yet to put out.
    pub packed_bytes: usize,
}

/// Collects the records of one span.
///
/// An encoder is large, so there is one at a time. A span for several upstream partitions ends when it
/// fills the buffer. One for a single partition goes on, and is compressed as it grows.
pub struct Rebatcher {
    span: Span,
    room: Room,
    placement: Placement,
    recipe: Recipe,
    corrections: u32,
    /// When a batch is rebuilt, its partition. Records for the others are passed over.
    only: Option<i32>,
    next: Offset,
    plain_bytes: usize,
    shares: BTreeMap<i32, (Intent, Packer)>,
}

impl Rebatcher {
    pub fn new(span: Span, room: Room, placement: Placement, recipe: Recipe) -> Self {
        let (next, corrections) = (span.from, recipe.corrections.count);
        Self {
            span,
            room,
            placement,
            recipe,
            corrections,
            only: None,
            next,
            plain_bytes: 0,
            shares: BTreeMap::new(),
        }
    }

    /// Collects the records of the next batch of `intent`.
    pub fn rebuilding(intent: &Intent, recipe: Recipe) -> Self {
        let (from, end) = (Offset(intent.from), Offset(intent.to));
        let span = Span { from, end, max_bytes: usize::MAX, marked: intent.marked };
        let room = Room { plain_bytes: usize::MAX, packed_bytes: usize::MAX };
        let whole = Self::new(span, room, intent.placement, recipe);
        Self { only: Some(intent.partition), corrections: intent.corrections, ..whole }
    }

    /// The source offset to read from, unless the span is complete.
    pub fn wants(&self) -> Option<Offset> {
        (self.next < self.span.end).then_some(self.next)
    }

    /// Passes over records that the source no longer has.
    pub fn skip_to(&mut self, offset: Offset) {
        self.next = offset.clamp(self.next, self.span.end);
    }

    /// Takes source batches, one record at a time, for as long as they fit the span.
    pub fn take(&mut self, batches: &[u8]) -> Result<(), dormouse_records::Error> {
        let mut batches = Batches::new(batches).peekable();
        batches.peek().ok_or(dormouse_records::Error::Truncated)?;
        while let Some(batch) = batches.next().filter(|_| self.wants().is_some()) {
            if !batch.header().is_control() && batch.header().record_count > 0 {
                let mut records = batch.records()?;
                while let Some(record) = records.next_record()?.filter(|record| record.offset < self.span.end)
                {
                    if record.offset >= self.next {
                        self.place(&record);
                    }
                }
            }
            self.next = batch.end_offset().clamp(self.next, self.span.end);
        }
        Ok(())
    }

    fn place(&mut self, record: &Record<'_>) {
        let partition = self.placement.partition(record.key, self.recipe.source_partition);
        if self.only.is_some_and(|only| only != partition) {
            return;
        }
        let is_marked = self.span.marked || self.recipe.marks_all;
        let mark_bytes =
            if is_marked { ORIGIN_HEADER.len() + self.recipe.origin.len() + FRAMING_BYTES } else { 0 };
        let size_bytes = field_bytes(record) + FRAMING_BYTES + mark_bytes;
        if !self.make_room(partition, size_bytes) {
            self.span.end = record.offset;
            return;
        }
        self.plain_bytes += size_bytes;
        let (intent, packer) = self.shares.entry(partition).or_insert_with(|| {
            let intent = Intent {
                placement: self.placement,
                partition,
                from: record.offset.0,
                to: record.offset.0,
                end: record.offset.0,
                oldest_timestamp_ms: i64::MAX,
                corrections: self.corrections,
                marked: self.span.marked,
                ticket: None,
            };
            (intent, Packer::new())
        });
        intent.to = record.offset.0 + 1;
        intent.end = intent.to;

        let (mut record, mut extra, mut buffer) = (*record, Vec::new(), Vec::new());
        let origin = is_marked.then(|| format!("{}{}", self.recipe.origin, record.offset));
        if let Some(shift_ms) = self.recipe.corrections.shift_ms(&record, self.corrections) {
            let named = record.headers.filter_map(|(name, value)| Some((str::from_utf8(name).ok()?, value)));
            extra.extend(named.filter(|(name, _)| *name != UNSET_CLOCK_HEADER));
            record = shifted(&record, shift_ms, &mut buffer);
        }
        extra.extend(origin.as_ref().map(|origin| (ORIGIN_HEADER, Some(origin.as_bytes()))));
        intent.oldest_timestamp_ms = intent.oldest_timestamp_ms.min(record.timestamp_ms);
        packer.push(&record, &extra);
    }

    /// Whether the span can take a record of `size_bytes` for `partition`.
    fn make_room(&mut self, partition: i32, size_bytes: usize) -> bool {
        let (plain_bytes, max_bytes) = (self.plain_bytes + size_bytes, self.span.max_bytes);
        let fits_buffer = plain_bytes <= self.recipe.buffer_bytes.min(max_bytes);
        if self.shares.is_empty() || plain_bytes > self.room.plain_bytes || fits_buffer {
            return self.shares.is_empty() || plain_bytes <= self.room.plain_bytes;
        }
        let is_alone = self.shares.len() == 1;
        let Some((_, packer)) = self.shares.get_mut(&partition).filter(|_| is_alone) else { return false };
        // Until the encoder has had the buffer, nobody knows how small it gets.
        let (streamed_bytes, unknown_bytes) =
            packer.streamed_bytes().map_or((0, self.plain_bytes), |bytes| (bytes, PENDING_BYTES));
        let fits = streamed_bytes + unknown_bytes + size_bytes <= max_bytes
            && streamed_bytes < self.room.packed_bytes;
        if fits {
            packer.stream(self.recipe.method);
        }
        fits
    }

    /// Where the span ended, and an intent and a batch for each upstream partition with a share.
    pub fn finish(self) -> (Offset, Vec<(Intent, Unstamped)>) {
        let shares =
            self.shares.into_values().map(|(intent, packer)| (intent, packer.finish(self.recipe.method)));
        (self.next, shares.collect())
    }
}

fn field_bytes(record: &Record<'_>) -> usize {
    const LENGTHS_BYTES: usize = 6;
    let size = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len);
    let headers = record.headers.map(|(name, value)| name.len() + size(value) + LENGTHS_BYTES);
    size(record.key) + size(record.value) + headers.sum::<usize>()
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use dormouse_base::LeaderEpoch;
    use dormouse_records::{Batch, BatchBuilder, Codec, partition_for_key};

    use super::*;
    use crate::position::Ticket;
    use crate::settings;

    const ROOM: Room = Room { plain_bytes: usize::MAX, packed_bytes: usize::MAX };

    fn recipe() -> Recipe {
        Recipe {
            source_partition: 6,
            origin: "g/t/6/".into(),
            marks_all: false,
            method: Method { codec: settings::Codec::Gzip, is_thorough: false },
            corrections: Arc::default(),
            buffer_bytes: 10_000,
        }
    }

    const TICKET: Ticket = Ticket { producer_id: 9, epoch: 3, floor: 0 };
    const PLACEMENT: Placement = Placement::ByKey { partitions: 4 };

    /// Offsets 0 to 499, in a batch of each codec. Every fifth record has no key.
    fn source() -> Vec<u8> {
        let mut log = Vec::new();
        for (codec, base) in Codec::ALL.into_iter().zip((0..).step_by(100)) {
            let mut builder = BatchBuilder::new();
            for offset in base..base + 100 {
                let key = format!("device-{}", offset % 7);
                let key = (offset % 5 != 0).then_some(key.as_bytes());
                builder.push(offset, key, Some(&[b'v'; 50]), &[("unit", None)]);
            }
            let mut batch = builder.finish(codec, None);
            batch.place(Offset(base), LeaderEpoch(0));
            log.extend(batch.into_bytes());
        }
        log
    }

    fn run(mut rebatcher: Rebatcher) -> (Offset, Vec<(Intent, Bytes)>) {
        rebatcher.take(&source()).unwrap();
        assert_eq!(rebatcher.wants(), None);
        let (end, shares) = rebatcher.finish();
        (end, shares.into_iter().map(|(intent, batch)| (intent, batch.stamp(TICKET).0)).collect())
    }

    #[test]
    fn spans_cover_each_record_once_and_intents_rebuild_the_same_bytes() {
        let (mut from, mut seen) = (Offset(0), Vec::new());
        while from < Offset(500) {
            let span = Span { from, end: Offset(500), max_bytes: 8000, marked: false };
            let (end, shares) = run(Rebatcher::new(span, ROOM, PLACEMENT, recipe()));
            assert!((1..120).contains(&(end - from)));
            for (intent, bytes) in shares {
                assert_eq!(
                    run(Rebatcher::rebuilding(&intent, recipe())).1,
                    [(intent.clone(), bytes.clone())]
                );
                let batch = Batch::first(&bytes).unwrap();
                batch.verify().unwrap();
                let mut records = batch.records().unwrap();
                while let Some(record) = records.next_record().unwrap() {
                    assert_eq!(
                        intent.partition as usize,
                        record.key.map_or(2, |key| partition_for_key(key, 4))
                    );
                    assert!(record.headers.eq([(&b"unit"[..], None)]));
                    seen.push(record.timestamp_ms);
                }
            }
            from = end;
        }
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..500));
    }

    #[test]
    fn only_a_span_for_one_partition_outgrows_the_buffer() {
        let span = || Span { from: Offset(0), end: Offset(500), max_bytes: 1 << 20, marked: false };
        assert!(run(Rebatcher::new(span(), ROOM, PLACEMENT, recipe())).0 < Offset(150));
        for codec in [settings::Codec::Gzip, settings::Codec::Zstd, settings::Codec::None] {
            let recipe = Recipe { method: Method { codec, is_thorough: true }, ..recipe() };
            let (_, shares) = run(Rebatcher::new(span(), ROOM, Placement::Kept { partitions: 4 }, recipe));
            let [(Intent { partition: 2, from: 0, to: 500, .. }, bytes)] = &shares[..] else {
                panic!("{shares:?}")
            };
            assert_eq!(dormouse_records::ValidBatch::new(bytes.to_vec()).unwrap().batch().bytes(), bytes);
        }
    }

    #[test]
    fn a_record_above_the_span_limit_goes_alone_and_a_mark_names_its_offset() {
        let span = Span { from: Offset(250), end: Offset(500), max_bytes: 1, marked: true };
        let (end, shares) = run(Rebatcher::new(span, ROOM, PLACEMENT, recipe()));
        assert_eq!(end, Offset(251));
        let mut records = Batch::first(&shares[0].1).unwrap().records().unwrap();
        let mark = records.next_record().unwrap().unwrap().headers.last();
        assert_eq!(mark, Some((ORIGIN_HEADER.as_bytes(), Some(&b"g/t/6/250"[..]))));
    }
}
