//! The 61 bytes at the front of a batch, all big-endian:
//!
//! ```text
//!  0 base offset i64    8 length i32            12 leader epoch i32    16 magic i8   17 CRC-32C u32
//! 21 attributes i16    23 last offset delta i32 27 first timestamp i64 35 max timestamp i64
//! 43 producer id i64   51 producer epoch i16    53 base sequence i32   57 record count i32
//! ```
//!
//! The length counts what follows it. The checksum covers everything from the attributes on.

use dormouse_base::{LeaderEpoch, Offset, ProducerId};

use crate::{Codec, Error};

pub(crate) const LENGTH_AT: usize = 8;
pub(crate) const LEADER_EPOCH_AT: usize = 12;
pub(crate) const MAGIC_AT: usize = 16;
pub(crate) const CHECKSUM_AT: usize = 17;
pub(crate) const ATTRIBUTES_AT: usize = 21;
pub(crate) const LAST_OFFSET_DELTA_AT: usize = 23;
pub(crate) const MAGIC: i8 = 2;

pub(crate) const CODEC_BITS: i16 = 0b111;
pub(crate) const LOG_APPEND_TIME: i16 = 1 << 3;
const TRANSACTIONAL: i16 = 1 << 4;
const CONTROL: i16 = 1 << 5;

/// The fields of a batch that are not derived from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The offset of the first record that the batch was written with.
    pub base_offset: Offset,
    /// The epoch of the leader that stored it.
    pub leader_epoch: LeaderEpoch,
    /// The codec and flags.
    pub attributes: i16,
    /// The last offset, less the base offset.
    pub last_offset_delta: i32,
    /// What the records' timestamps are counted from.
    pub first_timestamp_ms: i64,
    /// The latest of the records' timestamps.
    pub max_timestamp_ms: i64,
    /// Negative unless the producer is idempotent.
    pub producer_id: ProducerId,
    /// Rises when the producer starts its sequence again.
    pub producer_epoch: i16,
    /// The producer's number for the first record.
    pub base_sequence: i32,
    /// How many records there are. Compaction leaves fewer than the offsets span.
    pub record_count: i32,
}

/// Who wrote a batch, and where it falls in their sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    /// The producer.
    pub id: ProducerId,
    /// Its epoch.
    pub epoch: i16,
    /// Its number for the batch's first record.
    pub base_sequence: i32,
}

/// The sequence number `count` records after `sequence`. They wrap from `i32::MAX` to zero.
pub fn sequence_after(sequence: i32, count: i32) -> i32 {
    sequence.wrapping_add(count) & i32::MAX
}

impl Header {
    /// The size of a header, and so of an empty batch.
    pub const BYTES: usize = 61;

    /// The header of a batch with no records and no producer.
    pub const EMPTY: Header = Header {
        base_offset: Offset(0),
        leader_epoch: LeaderEpoch(-1),
        attributes: 0,
        last_offset_delta: 0,
        first_timestamp_ms: -1,
        max_timestamp_ms: -1,
        producer_id: ProducerId(-1),
        producer_epoch: -1,
        base_sequence: -1,
        record_count: 0,
    };

    #[inline]
    pub(crate) fn read(bytes: &[u8; Self::BYTES]) -> Self {
        Self {
            base_offset: Offset(i64::from_be_bytes(field(bytes, 0))),
            leader_epoch: LeaderEpoch(i32::from_be_bytes(field(bytes, LEADER_EPOCH_AT))),
            attributes: i16::from_be_bytes(field(bytes, ATTRIBUTES_AT)),
            last_offset_delta: i32::from_be_bytes(field(bytes, LAST_OFFSET_DELTA_AT)),
            first_timestamp_ms: i64::from_be_bytes(field(bytes, 27)),
            max_timestamp_ms: i64::from_be_bytes(field(bytes, 35)),
            producer_id: ProducerId(i64::from_be_bytes(field(bytes, 43))),
            producer_epoch: i16::from_be_bytes(field(bytes, 51)),
            base_sequence: i32::from_be_bytes(field(bytes, 53)),
            record_count: i32::from_be_bytes(field(bytes, 57)),
        }
    }

    /// Writes this header over the front of `batch`, with the length and checksum of the records behind it.
    ///
    /// # Panics
    /// If `batch` is shorter than [`Header::BYTES`].
    pub fn seal(&self, batch: &mut [u8]) {
        let length = (batch.len() - LEADER_EPOCH_AT) as i32;
        let mut at = 0;
        let mut put = |field: &[u8]| {
            batch[at..at + field.len()].copy_from_slice(field);
            at += field.len();
        };
        put(&self.base_offset.0.to_be_bytes());
        put(&length.to_be_bytes());
        put(&self.leader_epoch.0.to_be_bytes());
        put(&[MAGIC as u8, 0, 0, 0, 0]);
        put(&self.attributes.to_be_bytes());
        put(&self.last_offset_delta.to_be_bytes());
        put(&self.first_timestamp_ms.to_be_bytes());
        put(&self.max_timestamp_ms.to_be_bytes());
        put(&self.producer_id.0.to_be_bytes());
        put(&self.producer_epoch.to_be_bytes());
        put(&self.base_sequence.to_be_bytes());
        put(&self.record_count.to_be_bytes());
        let checksum = crate::crc32c(&batch[ATTRIBUTES_AT..]);
        batch[CHECKSUM_AT..ATTRIBUTES_AT].copy_from_slice(&checksum.to_be_bytes());
    }

    /// Takes in one more record of a batch that is being built, and returns its offset within the batch.
    pub fn count_record(&mut self, timestamp_ms: i64) -> i32 {
        if self.record_count == 0 {
            self.first_timestamp_ms = timestamp_ms;
        }
        self.max_timestamp_ms = self.max_timestamp_ms.max(timestamp_ms);
        self.last_offset_delta = self.record_count;
        self.record_count += 1;
        self.last_offset_delta
    }

    /// The offset after the batch's last.
    pub fn end_offset(&self) -> Offset {
        self.base_offset + (i64::from(self.last_offset_delta) + 1)
    }

    /// How the records are compressed.
    pub fn codec(&self) -> Result<Codec, Error> {
        Codec::ALL
            .get((self.attributes & CODEC_BITS) as usize)
            .copied()
            .ok_or(Error::Invalid("unknown codec"))
    }

    /// The producer, if it is idempotent.
    pub fn producer(&self) -> Option<Producer> {
        let (id, epoch, base_sequence) = (self.producer_id, self.producer_epoch, self.base_sequence);
        (id.0 >= 0).then_some(Producer { id, epoch, base_sequence })
    }

    /// The producer's number for the last record.
    pub fn last_sequence(&self) -> i32 {
        sequence_after(self.base_sequence, self.last_offset_delta)
    }

    /// Whether the batch belongs to a transaction.
    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    /// Whether it holds a transaction's marker instead of a user's records.
    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }
}

#[inline]
pub(crate) fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}
