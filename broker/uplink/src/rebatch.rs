//! Divides source records among upstream partitions, and packs each share into one compressed batch.

use std::collections::BTreeMap;

use bytes::Bytes;
use dormouse_base::{Offset, ProducerId};
use dormouse_records::{
    Batch, BatchBuilder, Batches, Codec, Header, MAX_BATCH_BYTES, Record, partition_for_key,
};

use crate::position::{Intent, Placement, Ticket};
use crate::stream::Span;

/// The header that marks a record which the centre may hold twice.
pub const ORIGIN_HEADER: &str = "dormouse.origin";

/// Of the codecs that every client reads, the one that sends the fewest bytes.
const CODEC: Codec = Codec::Gzip;

/// More than a record's framing takes.
const FRAMING_BYTES: usize = 32;

const JUST_BUILT: &str = "the batch came from a builder";

/// Collects the records of one span.
pub struct Rebatcher<'a> {
    span: Span,
    placement: Placement,
    source_partition: i32,
    /// The value of [`ORIGIN_HEADER`], up to the offset.
    origin: &'a str,
    /// When a batch is rebuilt, its partition. Records for the others are passed over.
    only: Option<i32>,
    next: Offset,
    size_bytes: usize,
    shares: BTreeMap<i32, (Intent, BatchBuilder)>,
}

/// A compressed batch that lacks only its ticket.
pub struct Unstamped(Vec<u8>);

impl<'a> Rebatcher<'a> {
    pub fn new(span: Span, placement: Placement, source_partition: i32, origin: &'a str) -> Self {
        let next = span.from;
        Self {
            span,
            placement,
            source_partition,
            origin,
            only: None,
            next,
            size_bytes: 0,
            shares: BTreeMap::new(),
        }
    }

    /// Collects the records of the next batch of `intent`.
    pub fn rebuilding(intent: &Intent, source_partition: i32, origin: &'a str) -> Self {
        let (from, end) = (Offset(intent.from), Offset(intent.to));
        let span = Span { from, end, max_bytes: usize::MAX, marked: intent.marked };
        Self { only: Some(intent.partition), ..Self::new(span, intent.placement, source_partition, origin) }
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
        let Placement::ByKey { partitions } = self.placement;
        let by_key = |key| partition_for_key(key, partitions as usize) as i32;
        let partition = record.key.map_or(self.source_partition % partitions, by_key);
        if self.only.is_some_and(|only| only != partition) {
            return;
        }
        // Room for the mark is always counted, since a resend may add it.
        let size_bytes = field_bytes(record) + FRAMING_BYTES + ORIGIN_HEADER.len() + self.origin.len();
        if self.size_bytes > 0 && self.size_bytes + size_bytes > self.span.max_bytes {
            self.span.end = record.offset;
            return;
        }
        self.size_bytes += size_bytes;
        let (intent, builder) = self.shares.entry(partition).or_insert_with(|| {
            let (placement, marked, from) = (self.placement, self.span.marked, record.offset.0);
            let oldest_timestamp_ms = i64::MAX;
            let intent = Intent {
                placement,
                partition,
                from,
                to: from,
                end: from,
                oldest_timestamp_ms,
                marked,
                ticket: None,
            };
            (intent, BatchBuilder::new())
        });
        intent.to = record.offset.0 + 1;
        intent.end = intent.to;
        intent.oldest_timestamp_ms = intent.oldest_timestamp_ms.min(record.timestamp_ms);
        if self.span.marked {
            let origin = format!("{}{}", self.origin, record.offset);
            builder.push_record(record, &[(ORIGIN_HEADER, Some(origin.as_bytes()))]);
        } else {
            builder.push_record(record, &[]);
        }
    }

    /// Where the span ended, and an intent and a batch for each upstream partition with a share.
    pub fn finish(self) -> (Offset, Vec<(Intent, Unstamped)>) {
        (self.next, self.shares.into_values().map(|(intent, builder)| (intent, pack(builder))).collect())
    }
}

/// Compresses, unless that adds bytes: it does to a lone reading, and could push a record that the gateway
/// accepted over the same limit at the centre.
fn pack(builder: BatchBuilder) -> Unstamped {
    let plain_bytes = builder.size_bytes();
    let mut packed = builder.finish(CODEC, None);
    if plain_bytes <= MAX_BATCH_BYTES && packed.batch().bytes().len() > plain_bytes {
        let mut plain = BatchBuilder::with_capacity(plain_bytes);
        let mut records = packed.batch().records().expect(JUST_BUILT);
        while let Some(record) = records.next_record().expect(JUST_BUILT) {
            plain.push_record(&record, &[]);
        }
        drop(records);
        packed = plain.finish(Codec::None, None);
    }
    let mut bytes = packed.into_bytes();
    bytes.shrink_to_fit();
    Unstamped(bytes)
}

fn field_bytes(record: &Record<'_>) -> usize {
    const LENGTHS_BYTES: usize = 6;
    let size = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len);
    let headers = record.headers.map(|(name, value)| name.len() + size(value) + LENGTHS_BYTES);
    size(record.key) + size(record.value) + headers.sum::<usize>()
}

impl Unstamped {
    pub fn size_bytes(&self) -> usize {
        self.0.len()
    }

    /// The batch as it is sent, and how many records it has.
    pub fn stamp(mut self, ticket: Ticket) -> (Bytes, i32) {
        let header = Header {
            producer_id: ProducerId(ticket.producer_id),
            producer_epoch: ticket.epoch,
            base_sequence: 0,
            ..Batch::first(&self.0).expect(JUST_BUILT).header()
        };
        header.seal(&mut self.0);
        (self.0.into(), header.record_count)
    }
}

#[cfg(test)]
mod tests {
    use dormouse_base::LeaderEpoch;

    use super::*;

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

    fn run(mut rebatcher: Rebatcher<'_>) -> (Offset, Vec<(Intent, Bytes)>) {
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
            let (end, shares) = run(Rebatcher::new(span, PLACEMENT, 6, "g/t/6/"));
            assert!((1..100).contains(&(end - from)));
            for (intent, bytes) in shares {
                assert_eq!(
                    run(Rebatcher::rebuilding(&intent, 6, "g/t/6/")).1,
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
    fn a_record_above_the_span_limit_goes_alone_and_a_mark_names_its_offset() {
        let span = Span { from: Offset(250), end: Offset(500), max_bytes: 1, marked: true };
        let (end, shares) = run(Rebatcher::new(span, PLACEMENT, 6, "g/t/6/"));
        assert_eq!(end, Offset(251));
        let mut records = Batch::first(&shares[0].1).unwrap().records().unwrap();
        let mark = records.next_record().unwrap().unwrap().headers.last();
        assert_eq!(mark, Some((ORIGIN_HEADER.as_bytes(), Some(&b"g/t/6/250"[..]))));
    }
}
