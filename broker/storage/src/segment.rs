//! A file of one log's blocks, in order.
//!
//! A block is a frame whose body is a pack. Its fields are the first offset that it answers for, the offset after
//! its last, and the latest timestamp in the file so far. All three only rise, and a frame can be recognised from
//! any position, so the file is its own index: a lookup is a binary search of it.

use std::io;
use std::ops::Range;

use dormouse_base::{LogId, Offset};
use serde::{Deserialize, Serialize};

use crate::disk::{File, PAGE_BYTES};
use crate::format::{Frame, Place, Salt};
use crate::tail::Block;

pub(crate) const SUFFIX: &str = ".segment";
/// How much is read at a time while looking for a frame.
const WINDOW_BYTES: usize = 16 << 10;
/// Small blocks are gathered into writes of this size.
const WRITE_BYTES: usize = 64 << 10;

/// What is known of a segment without reading it. After a truncation or a patch, its file holds more than its offsets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub(crate) file: u64,
    pub(crate) offsets: Range<Offset>,
    pub(crate) bytes: u64,
    pub(crate) max_timestamp_ms: i64,
    /// Takes no more blocks.
    pub(crate) is_sealed: bool,
    /// A patch has split the file, and a later segment answers for its size and its deletion.
    pub(crate) is_borrowed: bool,
}

impl Segment {
    pub(crate) fn empty(file: u64, base: Offset) -> Self {
        Self {
            file,
            offsets: base..base,
            bytes: 0,
            max_timestamp_ms: -1,
            is_sealed: false,
            is_borrowed: false,
        }
    }

    pub(crate) fn name(&self, log: LogId) -> String {
        format!("{log}-{}{SUFFIX}", self.file)
    }

    /// The space that it takes on a filesystem.
    pub(crate) fn disk_bytes(&self) -> u64 {
        if self.is_borrowed { 0 } else { self.bytes.next_multiple_of(PAGE_BYTES) }
    }
}

/// Adds blocks to the end of a segment.
pub(crate) struct SegmentWriter {
    file: Box<dyn File>,
    salt: Salt,
    segment: Segment,
    /// The last bytes of the segment, not yet written.
    buffer: Vec<u8>,
}

impl SegmentWriter {
    pub(crate) fn new(file: Box<dyn File>, salt: Salt, segment: Segment) -> Self {
        Self { file, salt, segment, buffer: Vec::new() }
    }

    pub(crate) fn push(&mut self, block: &Block) -> io::Result<()> {
        let segment = &mut self.segment;
        segment.max_timestamp_ms = segment.max_timestamp_ms.max(block.max_timestamp_ms);
        // A block answers for any unused offsets before it, so a gap between blocks is always damage.
        let fields =
            [segment.offsets.end.0, block.offsets.end.0, segment.max_timestamp_ms].map(|field| field as u64);
        let place = Place { salt: self.salt, file: segment.file, position: segment.bytes };
        segment.offsets.end = block.offsets.end;
        self.write(&Frame::over(block.pack.parts(), fields).encode(place))?;
        block.pack.parts().into_iter().try_for_each(|part| self.write(part))
    }

    /// The segment as it now is. Nothing has been flushed.
    pub(crate) fn finish(mut self) -> io::Result<Segment> {
        self.drain()?;
        Ok(self.segment)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.buffer.len() + bytes.len() > WRITE_BYTES {
            self.drain()?;
        }
        if bytes.len() > WRITE_BYTES {
            self.file.write_at(bytes, self.segment.bytes)?;
        } else {
            self.buffer.extend_from_slice(bytes);
        }
        self.segment.bytes += bytes.len() as u64;
        Ok(())
    }

    fn drain(&mut self) -> io::Result<()> {
        if !self.buffer.is_empty() {
            self.file.write_at(&self.buffer, self.segment.bytes - self.buffer.len() as u64)?;
            self.buffer.clear();
        }
        Ok(())
    }
}

/// A block whose header is intact.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockHeader {
    pub(crate) position: u64,
    frame: Frame,
}

impl BlockHeader {
    pub(crate) fn offsets(&self) -> Range<Offset> {
        Offset(self.frame.fields[0] as i64)..Offset(self.frame.fields[1] as i64)
    }

    /// The latest timestamp in this block or any before it in the file.
    pub(crate) fn latest_timestamp_ms(&self) -> i64 {
        self.frame.fields[2] as i64
    }

    pub(crate) fn end_position(&self) -> u64 {
        self.position + self.frame.total_bytes()
    }
}

/// Finds and reads a segment's blocks.
pub(crate) struct SegmentReader {
    file: Box<dyn File>,
    /// The segment's salt and number, and its length as the position.
    end: Place,
    window: Vec<u8>,
    window_position: u64,
}

impl SegmentReader {
    pub(crate) fn new(file: Box<dyn File>, salt: Salt, segment: &Segment) -> Self {
        Self {
            file,
            end: Place { salt, file: segment.file, position: segment.bytes },
            window: Vec::new(),
            window_position: 0,
        }
    }

    /// A position shortly before the first block for which `is_wanted` holds. It must hold for all later ones too.
    pub(crate) fn seek(&mut self, is_wanted: impl Fn(&BlockHeader) -> bool) -> io::Result<u64> {
        let (mut low, mut high) = (0, self.end.position);
        while low + (WINDOW_BYTES as u64) < high {
            let middle = low + (high - low) / 2;
            match self.header_in(middle..high)? {
                Some(block) if !is_wanted(&block) => low = block.end_position(),
                _ => high = middle,
            }
        }
        Ok(low)
    }

    /// The first block at or after `position`, past any padding or damage.
    pub(crate) fn next_header(&mut self, position: u64) -> io::Result<Option<BlockHeader>> {
        self.header_in(position..self.end.position)
    }

    /// The block's pack, if it is intact.
    pub(crate) fn body(&mut self, block: &BlockHeader) -> io::Result<Option<&[u8]>> {
        let bytes = self.bytes_at(block.position + Frame::BYTES as u64, block.frame.body_bytes)?;
        Ok(bytes.get(..block.frame.body_bytes).filter(|body| block.frame.covers(body)))
    }

    fn header_in(&mut self, starts: Range<u64>) -> io::Result<Option<BlockHeader>> {
        let (end, mut position) = (self.end, starts.start);
        while position < starts.end {
            let bytes = self.bytes_at(position, Frame::BYTES)?;
            let Some(last_start) = bytes.len().checked_sub(Frame::BYTES) else { break };
            let found = memchr::memchr_iter(end.salt.marker()[0], &bytes[..=last_start]).find_map(|at| {
                let position = position + at as u64;
                Some(BlockHeader { position, frame: Frame::decode(&bytes[at..], Place { position, ..end })? })
            });
            if found.is_some() {
                return Ok(found.filter(|block| block.position < starts.end));
            }
            position += last_start as u64 + 1;
        }
        Ok(None)
    }

    /// At least `count` bytes from `position`, unless the segment or its file ends first.
    fn bytes_at(&mut self, position: u64, count: usize) -> io::Result<&[u8]> {
        let window_end = self.window_position + self.window.len() as u64;
        if position < self.window_position || position + count as u64 > window_end {
            // With the next header, so that reading large blocks in order costs one call each.
            let wanted = (count + Frame::BYTES).max(WINDOW_BYTES) as u64;
            let wanted = wanted.min(self.end.position.saturating_sub(position)) as usize;
            self.window.reserve_exact(wanted.saturating_sub(self.window.len()));
            self.window.resize(wanted, 0);
            let read = self.file.read_at(&mut self.window, position)?;
            self.window.truncate(read);
            self.window_position = position;
        }
        Ok(&self.window[(position - self.window_position) as usize..])
    }
}
