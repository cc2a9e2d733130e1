//! A length-checked view of a batch.

use std::sync::{Mutex, MutexGuard, PoisonError};

use dormouse_base::Offset;

use crate::header::{self, field};
use crate::{Codec, Error, Header, Records, record};

/// One whole batch. Only its length and format have been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch<'a>(pub(crate) &'a [u8]);

impl<'a> Batch<'a> {
    /// The batch at the front of `bytes`.
    #[inline]
    pub fn first(bytes: &'a [u8]) -> Result<Self, Error> {
        let magic = *bytes.get(header::MAGIC_AT).ok_or(Error::Truncated)? as i8;
        if magic != header::MAGIC {
            return Err(Error::Format(magic));
        }
        let size = u32::from_be_bytes(field(bytes, header::LENGTH_AT)) as usize;
        let size = size.saturating_add(header::LEADER_EPOCH_AT);
        bytes.get(..size).filter(|_| size >= Header::BYTES).map(Self).ok_or(Error::Truncated)
    }

    /// All of its bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.0
    }

    /// The bytes after the header: the records, compressed if the header says so.
    pub fn payload(&self) -> &'a [u8] {
        &self.0[Header::BYTES..]
    }

    /// Its header.
    #[inline]
    pub fn header(&self) -> Header {
        Header::read(self.0.first_chunk().expect("a batch holds a header"))
    }

    /// Its first offset.
    #[inline]
    pub fn base_offset(&self) -> Offset {
        self.header().base_offset
    }

    /// The offset after its last.
    #[inline]
    pub fn end_offset(&self) -> Offset {
        self.header().end_offset()
    }

    /// Checks Kafka's checksum.
    pub fn verify(&self) -> Result<(), Error> {
        let stated = u32::from_be_bytes(field(self.0, header::CHECKSUM_AT));
        let intact = stated == crate::crc32c(&self.0[header::ATTRIBUTES_AT..]);
        if intact { Ok(()) } else { Err(Error::Checksum) }
    }

    /// Reads its records one at a time, inflating them as it goes.
    pub fn records(&self) -> Result<Records<'a>, Error> {
        Records::new(self.header(), self.payload())
    }

    /// The key and value of its only record, if those and the header are all that is needed to write it again.
    #[inline]
    pub fn lone_record(&self) -> Option<[Option<&'a [u8]>; 2]> {
        let header = self.header();
        (header.record_count == 1 && header.attributes == 0).then(|| record::plain(self.payload()))?
    }

    /// A decoder can hold megabytes, so threads that read compressed batches take turns. Never hold it across an await.
    pub fn turn_to_inflate(&self) -> Option<MutexGuard<'static, ()>> {
        static TURN: Mutex<()> = Mutex::new(());
        (self.header().codec() != Ok(Codec::None))
            .then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// The whole batches in a run of bytes. It stops at anything else, as at the half batch that can end a fetch.
#[derive(Clone, Debug)]
pub struct Batches<'a>(&'a [u8]);

impl<'a> Batches<'a> {
    /// Starts at the front of `bytes`.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// What has not been returned.
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }
}

impl<'a> Iterator for Batches<'a> {
    type Item = Batch<'a>;

    #[inline]
    fn next(&mut self) -> Option<Batch<'a>> {
        let batch = Batch::first(self.0).ok()?;
        self.0 = &self.0[batch.0.len()..];
        Some(batch)
    }
}
