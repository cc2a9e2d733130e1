//! Decodes a request in bounded memory. A field of one byte can become a structure of a hundred.

use std::ops::Range;

use bytes::{Buf, Bytes};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};

use crate::fault::Fault;

/// The largest request but for Produce.
const MAX_BYTES: usize = 384 << 10;
/// Enough to fetch from every partition of every topic.
const MAX_FIELDS: usize = 20_000;
const BYTES_PER_FIELD: usize = 80;

/// The most memory that a request of this size takes once decoded.
pub(crate) fn decoding_bytes(size: usize) -> Result<usize, Fault> {
    if size > MAX_BYTES {
        return Err(Fault::Size { size: size as i64, limit: MAX_BYTES });
    }
    Ok(size + size.min(MAX_FIELDS) * BYTES_PER_FIELD)
}

/// The request, and the most memory that it has taken.
pub(crate) fn decode<M: Decodable>(body: Bytes, version: i16) -> Result<(M, usize), Fault> {
    let (size, mut metered) = (body.len(), Metered { body, fields_left: MAX_FIELDS });
    let request = M::decode(&mut metered, version).map_err(|error| Fault::Undecodable(error.to_string()))?;
    Ok((request, size + (MAX_FIELDS - metered.fields_left) * BYTES_PER_FIELD))
}

/// A buffer that seems to end after so many reads. The decoder sizes no array beyond what seems to remain.
struct Metered {
    body: Bytes,
    fields_left: usize,
}

impl Buf for Metered {
    fn remaining(&self) -> usize {
        self.body.len().min(self.fields_left)
    }

    fn chunk(&self) -> &[u8] {
        &self.body[..self.remaining()]
    }

    fn advance(&mut self, bytes: usize) {
        self.fields_left = self.fields_left.saturating_sub(1);
        self.body.advance(bytes);
    }
}

impl ByteBuf for Metered {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.body.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.body.split_to(size)
    }

    // Strings share the request's buffer, so their length costs nothing.
    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        self.body.try_get_bytes(size)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::MetadataRequest;

    use super::*;

    #[test]
    fn a_request_of_many_tiny_fields_is_refused() {
        let request =
            |topics: usize| Bytes::from([&(topics as u32).to_be_bytes()[..], &vec![0; 2 * topics]].concat());
        assert_eq!(decode::<MetadataRequest>(request(10_000), 1).unwrap().0.topics.unwrap().len(), 10_000);
        assert!(decode::<MetadataRequest>(request(100_000), 1).is_err());
    }
}
