//! The checksummed header that stands before everything stored. All of it is little-endian:
//!
//! ```text
//! 0 marker [4]   4 version u8   5 body length u32   9 body CRC-32C u32   13 three fields u64   37 header CRC-32C u32
//! ```
//!
//! The header's checksum also covers the folder's secret salt and the place where the frame belongs. So neither
//! recycled bytes, nor a misdirected write, nor a record made to look like a frame can pass for one.

use dormouse_records::{Crc32c, crc32c};
use serde::{Deserialize, Serialize};

use super::VERSION;

const CHECKED_BYTES: usize = Frame::BYTES - 4;

/// Random bytes, chosen when the folder is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Salt(pub(crate) [u8; 16]);

impl Salt {
    pub(crate) fn random() -> Self {
        Self(uuid::Uuid::new_v4().into_bytes())
    }

    /// What each frame starts with, so that a search can find the next one from any position.
    pub(crate) fn marker(&self) -> [u8; 4] {
        // Never all zeros, which is what padding is.
        [self.0[0] | 0x80, self.0[1], self.0[2], self.0[3]]
    }
}

/// Where a frame belongs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) salt: Salt,
    /// Zero for the journal, and otherwise a number that the folder gives out once.
    pub(crate) file: u64,
    pub(crate) position: u64,
}

/// A frame's header. What its fields mean depends on the file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    pub(crate) body_bytes: usize,
    body_checksum: u32,
    pub(crate) fields: [u64; 3],
}

impl Frame {
    pub(crate) const BYTES: usize = 41;

    /// The header for the body made of `parts`.
    pub(crate) fn over<'a>(parts: impl IntoIterator<Item = &'a [u8]>, fields: [u64; 3]) -> Self {
        let mut digest = Crc32c::default();
        parts.into_iter().for_each(|part| digest.update(part));
        Self { body_bytes: digest.size_bytes() as usize, body_checksum: digest.finalize(), fields }
    }

    pub(crate) fn encode(&self, place: Place) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&place.salt.marker());
        bytes[4] = VERSION;
        bytes[5..9].copy_from_slice(&(self.body_bytes as u32).to_le_bytes());
        bytes[9..13].copy_from_slice(&self.body_checksum.to_le_bytes());
        bytes[13..CHECKED_BYTES].copy_from_slice(self.fields.map(u64::to_le_bytes).as_flattened());
        let checksum = header_checksum(&bytes, place);
        bytes[CHECKED_BYTES..].copy_from_slice(&checksum);
        bytes
    }

    /// The header at the front of `bytes`, if one that belongs at `place` is there.
    pub(crate) fn decode(bytes: &[u8], place: Place) -> Option<Self> {
        let bytes: &[u8; Self::BYTES] = bytes.first_chunk()?;
        if bytes[..4] != place.salt.marker()
            || bytes[4] != VERSION
            || bytes[CHECKED_BYTES..] != header_checksum(bytes, place)
        {
            return None;
        }
        let (words, fields) = (bytes[5..13].as_chunks().0, bytes[13..].as_chunks().0);
        Some(Self {
            body_bytes: u32::from_le_bytes(words[0]) as usize,
            body_checksum: u32::from_le_bytes(words[1]),
            fields: std::array::from_fn(|index| u64::from_le_bytes(fields[index])),
        })
    }

    /// Whether `body` is what this header was made for.
    pub(crate) fn covers(&self, body: &[u8]) -> bool {
        body.len() == self.body_bytes && crc32c(body) == self.body_checksum
    }

    /// The size of header and body together.
    pub(crate) fn total_bytes(&self) -> u64 {
        (Self::BYTES + self.body_bytes) as u64
    }
}

fn header_checksum(header: &[u8; Frame::BYTES], place: Place) -> [u8; 4] {
    let mut covered = [0; 32 + CHECKED_BYTES];
    covered[..16].copy_from_slice(&place.salt.0);
    covered[16..32].copy_from_slice([place.file, place.position].map(u64::to_le_bytes).as_flattened());
    covered[32..].copy_from_slice(&header[..CHECKED_BYTES]);
    crc32c(&covered).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_passes_only_intact_and_in_its_own_place() {
        let place = Place { salt: Salt([1; 16]), file: 2, position: 3 };
        let header = Frame::over([&b"bo"[..], b"dy"], [4, 5, 6]).encode(place);
        let frame = Frame::decode(&header, place).unwrap();
        assert_eq!(frame.fields, [4, 5, 6]);
        assert!(frame.covers(b"body") && !frame.covers(b"bodY"));

        let mut salt = place.salt;
        salt.0[15] = 9;
        for elsewhere in [Place { salt, ..place }, Place { file: 3, ..place }, Place { position: 4, ..place }]
        {
            assert!(Frame::decode(&header, elsewhere).is_none());
        }
        for bit in 0..Frame::BYTES * 8 {
            let mut flipped = header;
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(Frame::decode(&flipped, place).is_none());
        }
    }
}
