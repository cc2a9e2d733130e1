//! The state of every log at one commit, which frees the journal up to there.
//!
//! There are two copies, written over in place, one after the other. So one survives a power cut, and either
//! survives damage to the other. Each starts with a head, which every release will keep in this shape:
//!
//! ```text
//! 0 "DORMOUSE"   8 version u32   12 postcard of `Head`, padded   124 CRC-32C u32 of all before it
//! ```
//!
//! The body starts on the next page, as parts that are each a log id and a length (varints), then bytes. The first
//! is the state, in postcard and zstd. The others are packs of the logs' tails, so a quiet log needs no file of its own.

use std::io;

use dormouse_base::LogId;
use dormouse_records::{Crc32c, crc32c, varint};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::disk::{Disk, File, PAGE_BYTES};
use crate::format::{Packer, Salt, VERSION};
use crate::store::State;
use crate::tail::{Piece, next_block};

pub(crate) const NAMES: [&str; 2] = ["checkpoint-a", "checkpoint-b"];
const MAGIC: &[u8; 8] = b"DORMOUSE";
const HEAD_BYTES: usize = 128;
const CHUNK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Head {
    pub(crate) salt: Salt,
    /// Where replay starts. It also says which copy is newer.
    pub(crate) journal_position: u64,
    /// The gateway was stopping, so there is nothing to replay unless it has run since.
    pub(crate) is_final: bool,
    body_bytes: u64,
    body_checksum: u32,
}

/// What a checkpoint will hold.
#[derive(Debug)]
pub(crate) struct Snapshot {
    pub(crate) state: Vec<u8>,
    pub(crate) tails: Vec<(LogId, Vec<Piece>)>,
    pub(crate) is_final: bool,
}

/// Writes the body of a copy, without flushing it, and returns the head that will make it valid.
pub(crate) fn write_body(
    file: &dyn File,
    snapshot: Snapshot,
    salt: Salt,
    journal_position: u64,
    block_bytes: usize,
    packer: &mut Packer,
) -> io::Result<Head> {
    let mut body = Body { file, buffer: Vec::new(), digest: Crc32c::default() };
    body.push(LogId(0), &[&zstd::bulk::compress(&snapshot.state, 1)?])?;
    for (log, pieces) in snapshot.tails {
        let mut pieces = &pieces[..];
        while let Some(block) = next_block(&mut pieces, block_bytes, packer)? {
            body.push(log, &block.pack.parts())?;
        }
    }
    body.drain()?;
    let (body_bytes, body_checksum) = (body.digest.size_bytes(), body.digest.finalize());
    Ok(Head { salt, journal_position, is_final: snapshot.is_final, body_bytes, body_checksum })
}

struct Body<'a> {
    file: &'a dyn File,
    buffer: Vec<u8>,
    digest: Crc32c,
}

impl Body<'_> {
    fn push(&mut self, log: LogId, parts: &[&[u8]]) -> io::Result<()> {
        varint::put_unsigned(&mut self.buffer, log.0);
        varint::put_unsigned(&mut self.buffer, parts.iter().map(|part| part.len() as u64).sum());
        for chunk in parts.iter().flat_map(|part| part.chunks(CHUNK_BYTES)) {
            self.buffer.extend_from_slice(chunk);
            if self.buffer.len() >= CHUNK_BYTES {
                self.drain()?;
            }
        }
        Ok(())
    }

    fn drain(&mut self) -> io::Result<()> {
        self.file.write_at(&self.buffer, PAGE_BYTES + self.digest.size_bytes())?;
        self.digest.update(&self.buffer);
        self.buffer.clear();
        Ok(())
    }
}

/// Completes the copy whose body is in `names[0]`, and only then overwrites the other with it.
pub(crate) fn publish(disk: &dyn Disk, names: [&str; 2], head: &Head) -> io::Result<()> {
    let mut bytes = vec![0; CHUNK_BYTES];
    bytes[..8].copy_from_slice(MAGIC);
    bytes[8..12].copy_from_slice(&u32::from(VERSION).to_le_bytes());
    postcard::to_slice(head, &mut bytes[12..HEAD_BYTES - 4]).map_err(io::Error::other)?;
    let checksum = crc32c(&bytes[..HEAD_BYTES - 4]);
    bytes[HEAD_BYTES - 4..HEAD_BYTES].copy_from_slice(&checksum.to_le_bytes());

    let (first, second) = (disk.open(names[0])?, disk.open(names[1])?);
    first.write_at(&bytes[..PAGE_BYTES as usize], 0)?;
    first.flush()?;
    let length = (PAGE_BYTES + head.body_bytes).next_multiple_of(PAGE_BYTES);
    for position in (0..length).step_by(CHUNK_BYTES) {
        let read = first.read_at(&mut bytes[..CHUNK_BYTES.min((length - position) as usize)], position)?;
        second.write_at(&bytes[..read], position)?;
    }
    second.flush()
}

/// A copy that passed its checksums.
pub(crate) struct Checkpoint {
    pub(crate) head: Head,
    body: Vec<u8>,
}

impl Checkpoint {
    /// Reads a copy that is `file_bytes` long. `None` if it is torn or damaged.
    pub(crate) fn read(file: &dyn File, file_bytes: u64) -> Result<Option<Self>, Error> {
        let mut bytes = [0; HEAD_BYTES];
        file.read_at(&mut bytes, 0)?;
        let (checked, checksum) = bytes.split_at(HEAD_BYTES - 4);
        if !checked.starts_with(MAGIC) || checksum != crc32c(checked).to_le_bytes() {
            return Ok(None);
        }
        let version = u32::from_le_bytes([bytes[8], bytes[9], bytes[10], bytes[11]]);
        if version > VERSION.into() {
            return Err(Error::Newer(version));
        }
        let Ok(head) = postcard::from_bytes::<Head>(&checked[12..]) else { return Ok(None) };
        let mut body = vec![0; head.body_bytes.min(file_bytes) as usize];
        let read = file.read_at(&mut body, PAGE_BYTES)?;
        Ok((read as u64 == head.body_bytes && crc32c(&body) == head.body_checksum)
            .then_some(Self { head, body }))
    }

    pub(crate) fn state(&self) -> io::Result<State> {
        let (_, compressed) = self.parts().next().ok_or(io::ErrorKind::InvalidData)?;
        postcard::from_bytes(&zstd::decode_all(compressed)?).map_err(io::Error::other)
    }

    /// The packs of the tails, in order.
    pub(crate) fn tails(&self) -> impl Iterator<Item = (LogId, &[u8])> {
        self.parts().skip(1)
    }

    fn parts(&self) -> impl Iterator<Item = (LogId, &[u8])> {
        let mut rest = &self.body[..];
        std::iter::from_fn(move || {
            let (log, length) = (varint::take_unsigned(&mut rest)?, varint::take_unsigned(&mut rest)?);
            Some((LogId(log), rest.split_off(..length as usize)?))
        })
    }
}
