//! The checks that a producer's batch must pass before it is stored.

use dormouse_base::{LeaderEpoch, Offset};

use crate::header::{CODEC_BITS, LEADER_EPOCH_AT, LENGTH_AT, MAGIC_AT};
use crate::{Batch, Error, Header, MAX_BATCH_BYTES};

/// A batch that every consumer can read: intact, with consecutive offsets and a true maximum timestamp.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValidBatch(pub(crate) Vec<u8>);

impl ValidBatch {
    /// Checks that `bytes` are exactly one batch of a user's records.
    pub fn new(mut bytes: Vec<u8>) -> Result<Self, Error> {
        if bytes.len() > MAX_BATCH_BYTES {
            return Err(Error::OVERSIZED);
        }
        let batch = Batch::first(&bytes)?;
        if batch.bytes().len() < bytes.len() {
            return Err(Error::Invalid("a request may hold only one batch for each partition"));
        }
        batch.verify()?;
        let stated = batch.header();
        check_header(&stated)?;

        // Some producers leave the maximum unset, or set flags that are the broker's to set.
        let mut header =
            Header { attributes: stated.attributes & CODEC_BITS, max_timestamp_ms: -1, ..stated };
        let _turn = batch.turn_to_inflate();
        let mut records = crate::Records::new(header, batch.payload())?;
        let mut expected = header.base_offset;
        while let Some(record) = records.next_record()? {
            if record.offset != expected {
                return Err(Error::Invalid("its offsets are not consecutive"));
            }
            expected = expected + 1;
            header.max_timestamp_ms = header.max_timestamp_ms.max(record.timestamp_ms);
        }
        drop(records);
        if header != stated {
            header.seal(&mut bytes);
        }
        Ok(Self(bytes))
    }

    /// A view of the batch.
    pub fn batch(&self) -> Batch<'_> {
        Batch(&self.0)
    }

    /// Gives the batch its place in a partition. Kafka's checksum does not cover these fields.
    pub fn place(&mut self, base_offset: Offset, epoch: LeaderEpoch) {
        self.0[..LENGTH_AT].copy_from_slice(&base_offset.0.to_be_bytes());
        self.0[LEADER_EPOCH_AT..MAGIC_AT].copy_from_slice(&epoch.0.to_be_bytes());
    }

    /// Its bytes.
    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }
}

fn check_header(header: &Header) -> Result<(), Error> {
    let fault = if header.record_count <= 0 {
        "it has no records"
    } else if header.last_offset_delta != header.record_count - 1 {
        "its record count does not match its offsets"
    } else if header.base_offset.0.checked_add(header.record_count.into()).is_none() {
        "its offsets overflow"
    } else if header.is_control() {
        "only a broker may write control records"
    } else if header.is_transactional() {
        "transactions are not supported"
    } else if header.producer().is_some_and(|producer| producer.base_sequence < 0 || producer.epoch < 0) {
        "it has a producer id but no epoch or sequence"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(fault))
}
