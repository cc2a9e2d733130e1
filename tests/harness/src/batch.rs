//! Batches to send, and the records of fetched ones.

use bytes::Bytes;
use dormouse_base::{ProducerId, wall_clock_ms};
use dormouse_records::{Batch, BatchBuilder, Batches, Codec, Header, sequence_after};

/// An idempotent producer's place in one partition.
#[derive(Clone)]
pub struct Producer(dormouse_records::Producer);

impl Producer {
    /// The producer with this id, at its start. Brokers take any id, given out or not.
    pub fn new(id: i64) -> Self {
        Self(dormouse_records::Producer { id: ProducerId(id), epoch: 0, base_sequence: 0 })
    }

    /// Its next batch, of records that are dated now and share one key.
    pub fn batch<'a>(
        &mut self,
        codec: Codec,
        key: Option<&str>,
        values: impl IntoIterator<Item = &'a str>,
    ) -> Bytes {
        let now_ms = wall_clock_ms();
        self.dated_batch(codec, key, values.into_iter().map(|value| (now_ms, value)))
    }

    /// Like [`Producer::batch`], with a timestamp for each value.
    pub fn dated_batch<'a>(
        &mut self,
        codec: Codec,
        key: Option<&str>,
        values: impl Iterator<Item = (i64, &'a str)>,
    ) -> Bytes {
        let mut builder = BatchBuilder::new();
        for (timestamp_ms, value) in values {
            builder.push(timestamp_ms, key.map(str::as_bytes), Some(value.as_bytes()), &[]);
        }
        let base_sequence = self.advance(builder.record_count() as i32);
        builder
            .finish(codec, Some(dormouse_records::Producer { base_sequence, ..self.0 }))
            .into_bytes()
            .into()
    }

    /// A copy of an earlier batch as its next one, which is far cheaper than building it again.
    pub fn renumbered(&mut self, batch: &[u8]) -> Bytes {
        let header = Batch::first(batch).unwrap().header();
        let mut copy = batch.to_vec();
        Header { base_sequence: self.advance(header.record_count), ..header }.seal(&mut copy);
        copy.into()
    }

    /// Takes `count` sequence numbers, and returns the first.
    fn advance(&mut self, count: i32) -> i32 {
        let first = self.0.base_sequence;
        self.0.base_sequence = sequence_after(first, count);
        first
    }
}

/// A stored record whose parts are all text.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// Its offset.
    pub offset: i64,
    /// Its time, in milliseconds since 1970.
    pub timestamp_ms: i64,
    /// Its key.
    pub key: Option<String>,
    /// Its value.
    pub value: String,
    /// The names and values of its headers.
    pub headers: Vec<(String, String)>,
    /// The codec of the batch that it came in.
    pub codec: Codec,
}

impl Record {
    /// The records of fetched batches.
    pub fn decode_all(fetched: &[u8]) -> Vec<Self> {
        let text = |bytes: &[u8]| str::from_utf8(bytes).unwrap().to_owned();
        let mut decoded = Vec::new();
        for batch in Batches::new(fetched) {
            batch.verify().unwrap();
            let (codec, mut records) = (batch.header().codec().unwrap(), batch.records().unwrap());
            while let Some(record) = records.next_record().unwrap() {
                decoded.push(Self {
                    offset: record.offset.0,
                    timestamp_ms: record.timestamp_ms,
                    key: record.key.map(text),
                    value: text(record.value.unwrap()),
                    headers: record.headers.map(|(name, value)| (text(name), text(value.unwrap()))).collect(),
                    codec,
                });
            }
        }
        decoded
    }
}
