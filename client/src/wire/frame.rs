//! Framing: COBS around a body and its salted CRC-32. No input makes this code panic.

use crc::{CRC_32_ISO_HDLC, Crc};

// The table would be a third of the client's flash.
#[cfg(target_os = "none")]
type Lookup = crc::NoTable;
#[cfg(not(target_os = "none"))]
type Lookup = crc::Table<1>;

static CRC: Crc<u32, Lookup> = Crc::<u32, Lookup>::new(&CRC_32_ISO_HDLC);

/// The COBS code of a run that ends because it is full, not at a zero.
const FULL_RUN: usize = 0xff;

/// The check and the closing zero.
const TRAILER_BYTES: usize = 5;

/// The format's checksum, which is zlib's.
pub fn crc32(bytes: &[u8]) -> u32 {
    CRC.checksum(bytes)
}

/// COBS adds a byte, and one more in every 254. This bounds that without dividing, which a Cortex-M0 cannot.
const fn headroom(buffer_bytes: usize) -> usize {
    1 + (buffer_bytes >> 7)
}

/// A received frame. It is intact only if `salt` is the one that its kind calls for.
#[derive(Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The message.
    pub body: &'a mut [u8],
    /// The CRC-32 of the message.
    pub crc: u32,
    /// The salt that the sender used, if nothing was damaged.
    pub salt: u32,
}

impl<'a> Frame<'a> {
    /// Decodes, in place, the bytes between two zeros.
    pub fn open(bytes: &'a mut [u8]) -> Option<Self> {
        let (mut length, mut run_left, mut zero_follows) = (0, 0, false);
        for at in 0..bytes.len() {
            let mut byte = *bytes.get(at)?;
            if run_left == 0 {
                run_left = byte.checked_sub(1)?;
                if !core::mem::replace(&mut zero_follows, usize::from(byte) != FULL_RUN) {
                    continue;
                }
                byte = 0;
            } else {
                run_left -= 1;
            }
            *bytes.get_mut(length)? = byte;
            length += 1;
        }
        let (body, check) = bytes.get_mut(..length)?.split_last_chunk_mut()?;
        let crc = crc32(body);
        (run_left == 0).then_some(Self { body, crc, salt: crc ^ u32::from_le_bytes(*check) })
    }
}

/// Writes frames into a buffer, one after another. A frame that does not fit is left out.
pub struct FrameWriter<'a> {
    out: &'a mut [u8],
    /// Where the last whole frame ends.
    finished: usize,
    /// Where the next byte of the body goes. The body starts after some headroom, and is encoded in place.
    at: usize,
}

impl<'a> FrameWriter<'a> {
    /// Starts at the beginning of `out`.
    pub fn new(out: &'a mut [u8]) -> Self {
        Self { at: headroom(out.len()), out, finished: 0 }
    }

    /// The longest body that fits in a buffer of `buffer_bytes`, even after a leading zero.
    pub(crate) const fn max_body_bytes(buffer_bytes: usize) -> usize {
        buffer_bytes - 1 - headroom(buffer_bytes) - TRAILER_BYTES
    }

    /// The whole frames written so far.
    pub fn into_bytes(self) -> &'a [u8] {
        self.out.get(..self.finished).unwrap_or_default()
    }

    /// Whether the current frame could end after `body_bytes` more.
    pub(crate) fn has_room(&self, body_bytes: usize) -> bool {
        self.at + body_bytes + TRAILER_BYTES <= self.out.len()
    }

    /// Writes a zero, which ends a frame, or whatever noise the receiver has gathered.
    pub(crate) fn delimit(&mut self) {
        self.set(self.finished, 0);
        self.finished += 1;
        self.at = self.body_start();
    }

    #[inline(never)]
    pub(crate) fn byte(&mut self, byte: u8) {
        self.set(self.at, byte);
        self.at += 1;
    }

    #[inline(never)]
    pub(super) fn bytes(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.byte(byte));
    }

    #[inline(never)]
    pub(super) fn u32(&mut self, value: u32) {
        self.bytes(&value.to_le_bytes());
    }

    #[inline(never)]
    pub(super) fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.byte(value as u8 | 0x80);
            value >>= 7;
        }
        self.byte(value as u8);
    }

    #[inline(never)]
    pub(super) fn prefixed(&mut self, bytes: &[u8]) {
        self.varint(bytes.len() as u64);
        self.bytes(bytes);
    }

    /// The current frame's body, so far.
    pub(super) fn body(&mut self) -> &mut [u8] {
        let start = self.body_start();
        self.out.get_mut(start..self.at).unwrap_or_default()
    }

    /// Has the current frame left out.
    #[cfg(feature = "keys")]
    pub(super) fn abandon(&mut self) {
        self.at = self.out.len();
    }

    /// Ends the current frame, and returns the CRC-32 of its body.
    pub fn finish(&mut self, salt: u32) -> u32 {
        let (start, crc) = (self.body_start(), crc32(self.body()));
        if !self.has_room(0) {
            self.at = start;
            return crc;
        }
        self.u32(crc ^ salt);
        // COBS ends the last run as if a zero followed.
        self.byte(0);
        let mut run_bytes = 1;
        for from in start..self.at {
            let byte = self.out.get(from).copied().unwrap_or_default();
            if byte != 0 {
                self.set(self.finished + run_bytes, byte);
                run_bytes += 1;
            }
            if byte == 0 || run_bytes == FULL_RUN {
                self.set(self.finished, run_bytes as u8);
                self.finished += run_bytes;
                run_bytes = 1;
            }
        }
        self.delimit();
        crc
    }

    fn body_start(&self) -> usize {
        self.finished + headroom(self.out.len())
    }

    fn set(&mut self, at: usize, byte: u8) {
        if let Some(slot) = self.out.get_mut(at) {
            *slot = byte;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn framed(body: &[u8], salt: u32, room: usize) -> Vec<u8> {
        let mut buffer = vec![0xaa; room];
        let mut writer = FrameWriter::new(&mut buffer);
        writer.bytes(body);
        writer.finish(salt);
        writer.into_bytes().to_vec()
    }

    #[test]
    fn the_longest_body_for_each_buffer_survives() {
        let mut random = fastrand::Rng::with_seed(1);
        for room in 7..800 {
            let length = FrameWriter::max_body_bytes(room);
            for bytes in [0..=0, 0..=3, 0..=255, 1..=255] {
                let body: Vec<u8> = (0..length).map(|_| random.u8(bytes.clone())).collect();
                let salt = random.u32(..);
                let mut wire = framed(&body, salt, room);
                assert_eq!(wire.pop(), Some(0));
                assert!(!wire.contains(&0));
                let frame = Frame::open(&mut wire).unwrap();
                assert_eq!((&*frame.body, frame.salt), (&body[..], salt));
            }
        }
    }

    #[test]
    fn a_frame_that_does_not_fit_is_left_out() {
        for room in 0..11 {
            assert_eq!(framed(b"hello", 0, room), []);
        }
        assert_eq!(framed(b"hello", 0, 11).len(), 11);
    }

    #[test]
    fn any_flipped_bit_or_cut_is_noticed() {
        let mut wire = framed(b"a\0reading\0\0", 7, 64);
        wire.pop();
        let passes = |mut bytes: Vec<u8>| Frame::open(&mut bytes).is_some_and(|frame| frame.salt == 7);
        assert!(passes(wire.clone()));
        for at in 0..wire.len() {
            assert!(!passes(wire[..at].to_vec()));
            for bit in 0..8 {
                let mut damaged = wire.clone();
                damaged[at] ^= 1 << bit;
                assert!(!passes(damaged));
            }
        }
    }
}
