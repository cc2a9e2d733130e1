//! Batches that hold some of another's records, at their own offsets.

use crate::{Codec, Header, Record, builder, sequence_after};

/// Collects the records of one batch that compaction keeps. They keep their offsets, producer and codec.
#[derive(Debug)]
pub struct Excerpt {
    original: Header,
    /// The batch so far, unless it has no records.
    open: Option<(Header, Vec<u8>)>,
}

impl Excerpt {
    /// An empty excerpt of the batch with this header.
    pub fn of(original: Header) -> Self {
        Self { original, open: None }
    }

    /// Adds a record, after finishing and returning the batch so far if the two together would pass `max_bytes`.
    pub fn push(&mut self, record: &Record<'_>, max_bytes: usize) -> Option<Vec<u8>> {
        let record_bytes = record.key.unwrap_or_default().len()
            + record.value.unwrap_or_default().len()
            + record.headers.bytes.len();
        let is_full = self.open.as_ref().is_some_and(|(_, bytes)| bytes.len() + record_bytes > max_bytes);
        let finished = if is_full { self.finish() } else { None };
        let (header, bytes) = self.open.get_or_insert_with(|| {
            let mut header = Header { base_offset: record.offset, record_count: 0, ..self.original };
            (header.first_timestamp_ms, header.max_timestamp_ms) = (record.timestamp_ms, record.timestamp_ms);
            if header.producer().is_some() {
                header.base_sequence =
                    sequence_after(header.base_sequence, (record.offset - self.original.base_offset) as i32);
            }
            (header, vec![0; Header::BYTES])
        });
        header.record_count += 1;
        header.last_offset_delta = (record.offset - header.base_offset) as i32;
        header.max_timestamp_ms = header.max_timestamp_ms.max(record.timestamp_ms);
        record.write(bytes, header, &[]);
        finished
    }

    /// The batch so far, unless it has no records.
    pub fn finish(&mut self) -> Option<Vec<u8>> {
        let (header, bytes) = self.open.take()?;
        Some(builder::compress_and_seal(&header, header.codec().unwrap_or(Codec::None), bytes))
    }
}
