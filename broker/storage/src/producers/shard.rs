//! Producers that do not fit in memory. Each file holds one range of them, and is replaced whole.
//!
//! A file is one frame. Its body is a sorted list of keys and states, in postcard and zstd.

use std::collections::BTreeMap;
use std::io;

use dormouse_base::LogId;
use serde::{Deserialize, Serialize};

use super::{Key, ProducerState};
use crate::disk::{Disk, PAGE_BYTES, if_present};
use crate::format::{Frame, Place, Salt};

pub(crate) const SUFFIX: &str = ".producers";

pub(crate) type Entries = Vec<(Key, ProducerState)>;

/// What is known of a file without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub(crate) file: u64,
    pub(crate) bytes: u64,
    pub(crate) first: Key,
    pub(crate) last: Key,
}

/// Producers to be added to a shard, or to the first one.
#[derive(Debug)]
pub(crate) struct Eviction {
    pub(crate) shard: Option<Shard>,
    pub(crate) entries: Entries,
    /// The producers of any other log are dropped.
    pub(crate) live_logs: Vec<LogId>,
    pub(crate) max_entries: usize,
    /// Numbers for the new files: the shard splits in two when it passes `max_entries`.
    pub(crate) files: [u64; 2],
}

/// The outcome of an [`Eviction`].
#[derive(Debug)]
pub(crate) struct Evicted {
    pub(crate) shards: Vec<Shard>,
    /// The old shard could not be read.
    pub(crate) was_damaged: bool,
}

impl Shard {
    pub(crate) fn name_of(file: u64) -> String {
        format!("{file}{SUFFIX}")
    }

    pub(crate) fn name(&self) -> String {
        Self::name_of(self.file)
    }

    pub(crate) fn disk_bytes(&self) -> u64 {
        self.bytes.next_multiple_of(PAGE_BYTES)
    }

    /// Its entries, or `None` if it is damaged.
    pub(crate) fn read(&self, disk: &dyn Disk, salt: Salt) -> io::Result<Option<Entries>> {
        let mut bytes = vec![0; self.bytes as usize];
        if_present(disk.open(&self.name()))?.map(|file| file.read_at(&mut bytes, 0)).transpose()?;
        let frame = Frame::decode(&bytes, Place { salt, file: self.file, position: 0 });
        let decode = |frame: Frame| {
            let body = Some(&bytes[Frame::BYTES..]).filter(|body| frame.covers(body))?;
            postcard::from_bytes(&zstd::bulk::decompress(body, frame.fields[0] as usize).ok()?).ok()
        };
        Ok(frame.and_then(decode))
    }

    fn write(disk: &dyn Disk, salt: Salt, file: u64, entries: &[(Key, ProducerState)]) -> io::Result<Self> {
        let plain = postcard::to_stdvec(entries).map_err(io::Error::other)?;
        let body = zstd::bulk::compress(&plain, 1)?;
        let header =
            Frame::over([&body[..]], [plain.len() as u64, 0, 0]).encode(Place { salt, file, position: 0 });
        let bytes = [&header[..], &body].concat();
        disk.create(&Self::name_of(file))?.write_at(&bytes, 0)?;
        Ok(Self { file, bytes: bytes.len() as u64, first: entries[0].0, last: entries[entries.len() - 1].0 })
    }
}

impl Eviction {
    pub(crate) fn run(&self, disk: &dyn Disk, salt: Salt) -> io::Result<Evicted> {
        let old = self.shard.map_or(Ok(Some(Vec::new())), |shard| shard.read(disk, salt))?;
        let was_damaged = old.is_none();
        let merged: BTreeMap<_, _> = old.into_iter().flatten().chain(self.entries.iter().copied()).collect();
        let merged: Entries =
            merged.into_iter().filter(|((_, log), _)| self.live_logs.binary_search(log).is_ok()).collect();
        let part_entries = merged.len().div_ceil(if merged.len() > self.max_entries { 2 } else { 1 }).max(1);
        let shards = merged
            .chunks(part_entries)
            .zip(self.files)
            .map(|(part, file)| Shard::write(disk, salt, file, part));
        Ok(Evicted { shards: shards.collect::<Result<_, _>>()?, was_damaged })
    }
}
