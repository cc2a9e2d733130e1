//! Compresses the records for one upstream partition into a batch.

use std::io::{self, Write};

use bytes::Bytes;
use dormouse_base::{Offset, ProducerId, UNSET_CLOCK_HEADER};
use dormouse_records::{Header, MAX_BATCH_BYTES, Record};
use flate2::Compression;
use flate2::write::GzEncoder;
use zstd::zstd_safe::CParameter;

use crate::position::Ticket;
use crate::settings::Codec;

/// The most that an encoder has taken in and not yet put out.
pub const PENDING_BYTES: usize = 192 << 10;
/// Once a batch is being compressed as it grows, records go to the encoder this many at a time.
const FEED_BYTES: usize = 32 << 10;

const IN_MEMORY: &str = "compressing into memory, with valid parameters";

/// How to compress.
#[derive(Clone, Copy, Debug)]
pub struct Method {
    pub codec: Codec,
    /// Whether a sixth fewer bytes are worth twenty times the work.
    pub is_thorough: bool,
}

enum Encoder {
    Gzip(GzEncoder<Vec<u8>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
    None(Vec<u8>),
}

impl Encoder {
    fn new(Method { codec, is_thorough }: Method, size_bytes: Option<usize>) -> io::Result<Self> {
        let out = vec![0; Header::BYTES];
        Ok(match codec {
            Codec::None => Self::None(out),
            Codec::Gzip => Self::Gzip(GzEncoder::new(out, Compression::new(if is_thorough { 9 } else { 6 }))),
            Codec::Zstd => {
                let mut encoder = zstd::Encoder::new(out, if is_thorough { 19 } else { 9 })?;
                // Readings resemble their neighbours, so small tables lose nothing, and keep it near 1 MiB.
                use CParameter::{ChainLog, HashLog, MinMatch, WindowLog};
                for parameter in [WindowLog(16), HashLog(15), ChainLog(15), MinMatch(5)] {
                    encoder.set_parameter(parameter)?;
                }
                encoder.set_pledged_src_size(size_bytes.map(|bytes| bytes as u64))?;
                Self::Zstd(encoder)
            }
        })
    }

    fn write(&mut self, records: &[u8]) {
        match self {
            Self::Gzip(encoder) => encoder.write_all(records),
            Self::Zstd(encoder) => encoder.write_all(records),
            Self::None(out) => out.write_all(records),
        }
        .expect(IN_MEMORY);
    }

    fn size_bytes(&self) -> usize {
        match self {
            Self::Gzip(encoder) => encoder.get_ref().len(),
            Self::Zstd(encoder) => encoder.get_ref().len(),
            Self::None(out) => out.len(),
        }
    }

    fn finish(self) -> (dormouse_records::Codec, Vec<u8>) {
        match self {
            Self::Gzip(encoder) => (dormouse_records::Codec::Gzip, encoder.finish().expect(IN_MEMORY)),
            Self::Zstd(encoder) => (dormouse_records::Codec::Zstd, encoder.finish().expect(IN_MEMORY)),
            Self::None(out) => (dormouse_records::Codec::None, out),
        }
    }
}

/// A batch in the making.
pub struct Packer {
    header: Header,
    /// Room for the header, then the records that no encoder has had.
    plain: Vec<u8>,
    encoder: Option<Box<Encoder>>,
    has_guessed_times: bool,
}

/// A compressed batch that lacks only its ticket.
pub struct Unstamped {
    header: Header,
    bytes: Vec<u8>,
    /// Whether a record was stamped by an unset clock, and is not repaired.
    pub has_guessed_times: bool,
}

impl Packer {
    pub fn new() -> Self {
        Self { header: Header::EMPTY, plain: vec![0; Header::BYTES], encoder: None, has_guessed_times: false }
    }

    /// Adds a record, with `extra` headers after its own.
    pub fn push(&mut self, record: &Record<'_>, extra: &[(&str, Option<&[u8]>)]) {
        let mut headers = record.headers;
        self.has_guessed_times |= headers.any(|(name, _)| name == UNSET_CLOCK_HEADER.as_bytes());
        let offset = Offset(self.header.count_record(record.timestamp_ms).into());
        Record { offset, ..*record }.write(&mut self.plain, &self.header, extra);
        if let Some(encoder) = self.encoder.as_mut().filter(|_| self.plain.len() > FEED_BYTES) {
            encoder.write(&self.plain[Header::BYTES..]);
            self.plain.truncate(Header::BYTES);
            self.plain.shrink_to(2 * FEED_BYTES);
        }
    }

    /// Compresses from now on as records come, so that the batch can hold far more than fits in memory.
    pub fn stream(&mut self, method: Method) {
        self.encoder.get_or_insert_with(|| Box::new(Encoder::new(method, None).expect(IN_MEMORY)));
    }

    /// What has come out of the encoder, once there is one.
    pub fn streamed_bytes(&self) -> Option<usize> {
        self.encoder.as_ref().map(|encoder| encoder.size_bytes())
    }

    /// Compresses, unless that adds bytes: it does to a lone reading, and could push a record that the
    /// gateway accepted over the same limit at the centre.
    pub fn finish(self, method: Method) -> Unstamped {
        let Self { mut header, plain, encoder, has_guessed_times } = self;
        let (records, is_whole) = (&plain[Header::BYTES..], encoder.is_none());
        let mut encoder =
            encoder.map_or_else(|| Encoder::new(method, Some(records.len())).expect(IN_MEMORY), |it| *it);
        encoder.write(records);
        let (codec, mut bytes) = encoder.finish();
        if is_whole && plain.len() <= bytes.len().min(MAX_BATCH_BYTES) {
            bytes = plain;
        } else {
            header.attributes = codec as i16;
        }
        bytes.shrink_to_fit();
        Unstamped { header, bytes, has_guessed_times }
    }
}

impl Unstamped {
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The batch as it is sent, and how many records it has.
    pub fn stamp(mut self, ticket: Ticket) -> (Bytes, i32) {
        let (producer_id, producer_epoch) = (ProducerId(ticket.producer_id), ticket.epoch);
        Header { producer_id, producer_epoch, base_sequence: 0, ..self.header }.seal(&mut self.bytes);
        (self.bytes.into(), self.header.record_count)
    }
}
