//! The readings that wait for an acknowledgement, oldest first.

use heapless::Vec;
use postcard::ser_flavors::Flavor;
use serde::Serialize;

use crate::QueueError;
use crate::wire::{FrameWriter, Readings, Stamp};

/// Before each payload: two bytes for its length and its [`Time`], and eight for its milliseconds.
pub(crate) const HEADER_BYTES: usize = 10;

/// What a reading's milliseconds count from. The values are stored by spools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Time {
    Monotonic = 0,
    Unix = 1,
    /// A clock that has since been reset.
    Unknown = 2,
}

impl Time {
    pub(crate) fn from_code(code: u8) -> Self {
        match code {
            0 => Self::Monotonic,
            1 => Self::Unix,
            _ => Self::Unknown,
        }
    }
}

#[repr(C)]
pub(crate) struct Queue<const N: usize> {
    readings: u32,
    bytes: Vec<u8, N>,
}

impl<const N: usize> Queue<N> {
    pub(crate) const fn new() -> Self {
        Self { bytes: Vec::new(), readings: 0 }
    }

    pub(crate) fn len(&self) -> u32 {
        self.readings
    }

    /// Adds `reading`, or changes nothing.
    pub(crate) fn push<T: Serialize + ?Sized>(
        &mut self,
        reading: &T,
        time: Time,
        ms: u64,
        max_payload_bytes: usize,
    ) -> Result<(), QueueError> {
        let start = self.bytes.len();
        let mut appender = Appender { bytes: &mut self.bytes, offered: 0 };
        appender.extend(&[0; 2]);
        appender.extend(&ms.to_le_bytes());
        let error = match postcard::serialize_with_flavor(reading, appender) {
            Err(_) => QueueError::Unserializable,
            Ok(offered) if offered > HEADER_BYTES + max_payload_bytes => QueueError::TooLarge,
            Ok(offered) if offered > N - start => QueueError::Full,
            Ok(offered) => {
                let header = (offered - HEADER_BYTES) << 2 | time as usize;
                self.set(start, header as u8);
                self.set(start + 1, (header >> 8) as u8);
                self.readings += 1;
                return Ok(());
            }
        };
        self.bytes.truncate(start);
        Err(error)
    }

    /// Removes the oldest `count` readings, and returns the bytes that they took.
    pub(crate) fn pop(&mut self, count: u32) -> usize {
        let size_bytes = (0..count).fold(0, |at, _| at + HEADER_BYTES + self.payload_bytes(at));
        // Byte by byte, since `memmove` is a third of the client's size.
        let rest_bytes = self.bytes.len() - size_bytes;
        (0..rest_bytes).for_each(|at| self.set(at, self.get(at + size_bytes)));
        self.bytes.truncate(rest_bytes);
        self.readings -= count;
        size_bytes
    }

    /// The length of the payload of the reading that starts `at` bytes in.
    pub(crate) fn payload_bytes(&self, at: usize) -> usize {
        self.number(at, 2) as usize >> 2
    }

    /// Adds the reading that starts `at` bytes in to a frame, and returns where the next starts.
    pub(crate) fn write(&self, at: usize, now_ms: u64, out: &mut FrameWriter) -> usize {
        let (payload_bytes, ms) = (self.payload_bytes(at), self.number(at + 2, 8));
        let stamp = match Time::from_code(self.get(at) & 3) {
            Time::Monotonic => Stamp::AgeMs(now_ms.saturating_sub(ms)),
            Time::Unix => Stamp::UnixMs(ms),
            Time::Unknown => Stamp::Unknown,
        };
        Readings::begin_entry(out, stamp, payload_bytes);
        let payload = at + HEADER_BYTES..at + HEADER_BYTES + payload_bytes;
        payload.clone().for_each(|at| out.byte(self.get(at)));
        payload.end
    }

    #[inline(never)]
    fn number(&self, at: usize, size_bytes: usize) -> u64 {
        (at..at + size_bytes).rev().fold(0, |value, at| value << 8 | u64::from(self.get(at)))
    }

    #[inline(never)]
    fn get(&self, at: usize) -> u8 {
        self.bytes.get(at).copied().unwrap_or_default()
    }

    fn set(&mut self, at: usize, byte: u8) {
        if let Some(slot) = self.bytes.get_mut(at) {
            *slot = byte;
        }
    }
}

/// Appends what fits and counts it all, which tells a full queue from a reading that is too large.
struct Appender<'a, const N: usize> {
    bytes: &'a mut Vec<u8, N>,
    offered: usize,
}

impl<const N: usize> Appender<'_, N> {
    #[inline(never)]
    fn extend(&mut self, bytes: &[u8]) {
        self.offered = self.offered.saturating_add(bytes.len());
        for &byte in bytes {
            let _ = self.bytes.push(byte);
        }
    }
}

impl<const N: usize> Flavor for Appender<'_, N> {
    type Output = usize;

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.extend(bytes);
        Ok(())
    }

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn finalize(self) -> postcard::Result<usize> {
        Ok(self.offered)
    }
}
