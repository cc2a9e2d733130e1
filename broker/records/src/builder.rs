//! Makes batches.

use dormouse_base::Offset;

use crate::{Codec, Header, Headers, Producer, Record, ValidBatch, codec};

/// Collects records into one batch. The caller keeps it within the size that its broker takes.
#[derive(Debug)]
pub struct BatchBuilder {
    header: Header,
    /// Room for the header, then the records.
    bytes: Vec<u8>,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchBuilder {
    /// An empty batch.
    pub fn new() -> Self {
        Self::with_capacity(256)
    }

    /// An empty batch with room to grow to `bytes`.
    pub fn with_capacity(bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(bytes);
        bytes.resize(Header::BYTES, 0);
        Self { header: Header::EMPTY, bytes }
    }

    /// Adds a record.
    pub fn push(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&str, Option<&[u8]>)],
    ) {
        self.push_record(
            &Record { offset: Offset(0), timestamp_ms, key, value, headers: Headers::default() },
            headers,
        );
    }

    /// Adds a copy of a record from another batch, with `extra` headers after its own.
    pub fn push_record(&mut self, record: &Record<'_>, extra: &[(&str, Option<&[u8]>)]) {
        let offset = Offset(self.header.count_record(record.timestamp_ms).into());
        Record { offset, ..*record }.write(&mut self.bytes, &self.header, extra);
    }

    /// How many records it holds.
    pub fn record_count(&self) -> usize {
        self.header.record_count as usize
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.header.record_count == 0
    }

    /// Its size before compression, header included.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Compresses and seals the batch.
    ///
    /// # Panics
    /// If it is empty.
    pub fn finish(self, codec: Codec, producer: Option<Producer>) -> ValidBatch {
        assert!(!self.is_empty(), "a batch needs a record");
        let Self { mut header, bytes } = self;
        header.attributes = codec as i16;
        if let Some(Producer { id, epoch, base_sequence }) = producer {
            (header.producer_id, header.producer_epoch, header.base_sequence) = (id, epoch, base_sequence);
        }
        ValidBatch(compress_and_seal(&header, codec, bytes))
    }
}

/// `bytes` are room for the header, then the records.
pub(crate) fn compress_and_seal(header: &Header, codec: Codec, mut bytes: Vec<u8>) -> Vec<u8> {
    if codec != Codec::None {
        let mut compressed = vec![0; Header::BYTES];
        codec::deflate(codec, &bytes[Header::BYTES..], &mut compressed).expect("compressing into memory");
        bytes = compressed;
    }
    header.seal(&mut bytes);
    bytes
}
