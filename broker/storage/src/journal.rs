//! The ring that every change goes through, one flush a commit.
//!
//! A commit is a frame that starts on a page and is padded to whole pages. Its place is its position in an endless
//! journal, so one from an earlier lap never passes. Only one is written at a time, so a commit proves that all before
//! it were flushed. Its fields are how many offsets had been given out before it and after it, and the running time.
//!
//! Its body is a postcard list of [`Change`]s, each large batch's pack, then one pack of all the small batches.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use dormouse_base::{LogId, Offset};
use serde::{Deserialize, Serialize};

use crate::Cut;
use crate::disk::{File, PAGE_BYTES};
use crate::format::{Frame, Pack, Packer, Place, Salt};

pub(crate) const NAME: &str = "journal";
/// The most that is read or written in one call.
const CHUNK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    /// The next `bytes` of the small batches.
    Append {
        log: LogId,
        bytes: usize,
    },
    /// The next pack, which is `bytes` long.
    AppendLarge {
        log: LogId,
        bytes: usize,
    },
    Trim {
        log: LogId,
        start: Offset,
    },
    Remove {
        log: LogId,
    },
    Cut {
        log: LogId,
        cut: Cut,
    },
    /// It comes before the appends of its commit, and may lie among them.
    Settle {
        log: LogId,
        end: Option<Offset>,
    },
}

/// All that has changed since the last commit.
#[derive(Debug, Default)]
pub struct Commit {
    pub(crate) changes: Vec<Change>,
    pub(crate) small: Vec<u8>,
    pub(crate) large: Vec<(LogId, Offset, Arc<Vec<u8>>)>,
    pub(crate) offsets: Range<u64>,
    pub(crate) running_ms: u64,
}

/// The outcome of a [`Commit`].
#[derive(Debug)]
pub struct Written {
    /// Where the journal ends now.
    pub(crate) position: io::Result<u64>,
    pub(crate) packs: Vec<(LogId, Offset, Pack)>,
}

/// Writes commits.
pub struct Journal {
    file: Box<dyn File>,
    size_bytes: u64,
    /// Where the next commit goes.
    place: Place,
    packer: Packer,
    buffer: Vec<u8>,
}

/// A commit that was read back.
pub(crate) struct Replayed {
    /// Whether damaged commits were passed over to reach it.
    pub(crate) follows_damage: bool,
    pub(crate) offsets: Range<u64>,
    pub(crate) running_ms: u64,
    pub(crate) changes: Vec<Change>,
    pub(crate) small: Vec<u8>,
    /// The packs of the large batches.
    pub(crate) large: Vec<u8>,
}

impl Journal {
    pub(crate) fn new(file: Box<dyn File>, salt: Salt, size_bytes: u64, position: u64) -> Self {
        Self {
            file,
            size_bytes,
            place: Place { salt, file: 0, position },
            packer: Packer::default(),
            buffer: Vec::new(),
        }
    }

    pub(crate) fn position(&self) -> u64 {
        self.place.position
    }

    /// Writes and flushes a commit.
    pub fn write(&mut self, commit: Commit) -> Written {
        let mut packs = Vec::new();
        Written { position: self.try_write(commit, &mut packs), packs }
    }

    /// Frees its buffers until they are needed again.
    pub fn rest(&mut self) {
        (self.packer, self.buffer) = Default::default();
    }

    fn try_write(&mut self, mut commit: Commit, packs: &mut Vec<(LogId, Offset, Pack)>) -> io::Result<u64> {
        let lengths = commit.changes.iter_mut().filter_map(|change| match change {
            Change::AppendLarge { bytes, .. } => Some(bytes),
            _ => None,
        });
        for ((log, base, batch), length) in commit.large.into_iter().zip(lengths) {
            let pack = self.packer.pack_large(&batch)?;
            *length = pack.stored_bytes();
            packs.push((log, base, pack));
        }
        let changes = postcard::to_stdvec(&commit.changes).map_err(io::Error::other)?;
        let fits_one_page = Frame::BYTES + changes.len() + commit.small.len() + 8 <= PAGE_BYTES as usize;
        let small = if fits_one_page {
            Pack::plain(Arc::new(commit.small))
        } else {
            self.packer.pack_small(&[&commit.small])?
        };

        let all_packs = packs.iter().map(|(_, _, pack)| pack).chain([&small]);
        let body = [&changes[..]].into_iter().chain(all_packs.flat_map(Pack::parts));
        let frame = Frame::over(body.clone(), [commit.offsets.start, commit.offsets.end, commit.running_ms]);
        self.put(&frame.encode(self.place))?;
        body.into_iter().try_for_each(|part| self.put(part))?;
        self.buffer.resize(self.buffer.len().next_multiple_of(PAGE_BYTES as usize), 0);
        self.drain()?;
        self.file.flush()?;
        Ok(self.place.position)
    }

    /// Only whole pages reach the file, so the system never has to read one in order to change it.
    fn put(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while let Some(fitting) = bytes.split_off(..CHUNK_BYTES - self.buffer.len()) {
            self.buffer.extend_from_slice(fitting);
            self.drain()?;
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    fn drain(&mut self) -> io::Result<()> {
        for (position, range) in self.spans(self.place.position, self.buffer.len()) {
            self.file.write_at(&self.buffer[range], position)?;
        }
        self.place.position += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }

    /// Where in the file `bytes` at `position` lie: in two parts if they go round the end.
    fn spans(&self, position: u64, bytes: usize) -> impl Iterator<Item = (u64, Range<usize>)> + use<> {
        let start = position % self.size_bytes;
        let split = bytes.min((self.size_bytes - start) as usize);
        [(start, 0..split), (0, split..bytes)].into_iter().filter(|(_, range)| !range.is_empty())
    }

    fn read(&self, position: u64, bytes: usize) -> io::Result<Vec<u8>> {
        let mut buffer = vec![0; bytes];
        for (position, range) in self.spans(position, bytes) {
            self.file.read_at(&mut buffer[range], position)?;
        }
        Ok(buffer)
    }

    /// The next intact commit that starts before `limit`. When there is none, whatever is at the
    /// journal's position is a torn commit or an old one, and will be written over.
    pub(crate) fn replay_next(&mut self, limit: u64) -> io::Result<Option<Replayed>> {
        let (mut start, mut bytes) = (self.place.position, PAGE_BYTES as usize);
        while start < limit {
            for (page, position) in self
                .read(start, bytes)?
                .chunks(PAGE_BYTES as usize)
                .zip((start..limit).step_by(PAGE_BYTES as usize))
            {
                let Some(frame) = Frame::decode(page, Place { position, ..self.place }) else { continue };
                let body = self
                    .read(position + Frame::BYTES as u64, frame.body_bytes.min(self.size_bytes as usize))?;
                if let Some(commit) = self.decode(&frame, &body, position) {
                    self.place.position = position + frame.total_bytes().next_multiple_of(PAGE_BYTES);
                    return Ok(Some(commit));
                }
            }
            (start, bytes) = (start + bytes as u64, CHUNK_BYTES);
        }
        Ok(None)
    }

    fn decode(&mut self, frame: &Frame, body: &[u8], position: u64) -> Option<Replayed> {
        let (changes, packs): (Vec<Change>, _) =
            frame.covers(body).then(|| postcard::take_from_bytes(body))?.ok()?;
        let large_bytes = changes
            .iter()
            .map(|change| if let Change::AppendLarge { bytes, .. } = change { *bytes } else { 0 });
        let (large, small_pack) = packs.split_at_checked(large_bytes.fold(0, usize::saturating_add))?;
        let mut small = Vec::new();
        self.packer.unpack(small_pack, &mut small)?;
        let [offsets_before, offsets_after, running_ms] = frame.fields;
        let follows_damage = position != self.place.position;
        Some(Replayed {
            follows_damage,
            offsets: offsets_before..offsets_after,
            running_ms,
            changes,
            small,
            large: large.to_vec(),
        })
    }
}
