//! The slow work: writing and reading segments, and checkpoints. Each task is short, so that reads can go between.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use dormouse_base::{LogId, Offset};

use crate::checkpoint::{self, Head, Snapshot};
use crate::compaction::{Compaction, Replacement};
use crate::disk::{Disk, PAGE_BYTES, if_present, write_zeros};
use crate::format::{Packer, Salt};
use crate::producers::shard::{Evicted, Eviction};
use crate::read::{ColdRead, Found};
use crate::segment::{Segment, SegmentReader, SegmentWriter};
use crate::tail::{Piece, next_block};
use crate::{ColdProducer, ColdShard, LoadedProducer};

const BOOKMARKS: usize = 256;

/// Work for the [`Archive`].
#[derive(Debug)]
pub struct Task(pub(crate) Job);

impl Task {
    /// What kind of work it is.
    pub fn kind(&self) -> &'static str {
        match self.0 {
            Job::Spill(_) => "spill",
            Job::Patch(_) => "patch",
            Job::Evict(_) => "eviction",
            Job::Compact { .. } => "compaction",
            Job::Delete(_) => "deletion",
            Job::StartCheckpoint { .. } | Job::Flush(_) | Job::FinishCheckpoint(_) => "checkpoint",
        }
    }
}

/// The outcome of a [`Task`].
#[derive(Debug)]
pub struct Done(pub(crate) io::Result<Outcome>);

#[derive(Debug)]
pub(crate) enum Job {
    Spill(Vec<Spill>),
    Patch(Spill),
    Evict(Eviction),
    Compact {
        compaction: Box<Compaction>,
        spare_file: u64,
    },
    Delete(Vec<(String, u64)>),
    StartCheckpoint {
        snapshot: Snapshot,
        journal_position: u64,
    },
    /// Pads each file from the end of its range to the end of the page, and flushes the range.
    Flush(Vec<(String, Range<u64>)>),
    FinishCheckpoint(Head),
}

#[derive(Debug)]
pub(crate) enum Outcome {
    /// Each segment as it now is, or as it was if the filesystem is full.
    Spilled(Vec<(LogId, Result<Segment, Segment>)>),
    Patched(LogId, Result<Segment, Segment>),
    /// Failing at these two loses nothing, so it does not stop the store.
    Evicted(Eviction, io::Result<Evicted>),
    Compacted(Box<Compaction>, io::Result<Option<Replacement>>),
    Deleted {
        bytes: u64,
    },
    CheckpointStarted(Head),
    Flushed,
    CheckpointFinished(Head),
}

/// Moves the front of a tail to a segment. The journal still holds it, so no flush is needed yet.
#[derive(Debug)]
pub(crate) struct Spill {
    pub(crate) log: LogId,
    pub(crate) segment: Segment,
    pub(crate) pieces: Vec<Piece>,
}

/// Runs tasks and cold reads, in the order that the store gave them out.
pub struct Archive {
    disk: Arc<dyn Disk>,
    salt: Salt,
    block_bytes: usize,
    /// The copy that may be torn or stale comes first, so that the good one is kept until it has been replaced.
    checkpoint_names: [&'static str; 2],
    packer: Packer,
    /// Where recent reads stopped, as file, offset and position, so that a reader going forward needs no search.
    bookmarks: VecDeque<(u64, Offset, u64)>,
}

impl Archive {
    pub(crate) fn new(
        disk: Arc<dyn Disk>,
        salt: Salt,
        block_bytes: usize,
        checkpoint_names: [&'static str; 2],
    ) -> Self {
        Self {
            disk,
            salt,
            block_bytes,
            checkpoint_names,
            packer: Packer::default(),
            bookmarks: VecDeque::new(),
        }
    }

    /// Does a task.
    pub fn run(&mut self, Task(job): Task) -> Done {
        Done(self.try_run(job))
    }

    /// Reads from a segment.
    pub fn read(&mut self, read: &ColdRead) -> io::Result<Found> {
        let ColdRead { log, segment, query } = read;
        let Some(file) = if_present(self.disk.open(&segment.name(*log)))? else {
            let mut found = Found {
                batches: Vec::new(),
                next: query.from.max(segment.offsets.start),
                damage: Vec::new(),
            };
            read.pass_damage(&mut found, segment.offsets.end);
            return Ok(found);
        };
        let bookmark = self
            .bookmarks
            .iter()
            .rposition(|&(file, offset, _)| (file, offset) == (segment.file, query.from));
        let position =
            bookmark.filter(|_| query.since_ms == i64::MIN).and_then(|index| self.bookmarks.remove(index));
        let mut reader = SegmentReader::new(file, self.salt, segment);
        let (found, position) =
            read.run(&mut reader, position.map(|(.., position)| position), &mut self.packer)?;
        if self.bookmarks.len() == BOOKMARKS {
            self.bookmarks.pop_front();
        }
        self.bookmarks.push_back((segment.file, found.next, position));
        Ok(found)
    }

    /// Looks for a producer on disk.
    pub fn load_producer(&self, wanted: ColdProducer) -> io::Result<LoadedProducer> {
        let entries = wanted.shard.read(&*self.disk, self.salt)?;
        let state = entries.iter().flatten().find(|(key, _)| *key == wanted.key).map(|&(_, state)| state);
        Ok(LoadedProducer { wanted, state, is_damaged: entries.is_none() })
    }

    /// Reads a file of producers. A damaged one has none.
    pub fn load_shard(&self, ColdShard { shard, .. }: ColdShard) -> io::Result<ColdShard> {
        Ok(ColdShard { shard, entries: shard.read(&*self.disk, self.salt)?.unwrap_or_default() })
    }

    /// Frees its buffers until they are needed again.
    pub fn rest(&mut self) {
        self.packer = Packer::default();
    }

    pub(crate) fn salt(&self) -> Salt {
        self.salt
    }

    fn try_run(&mut self, job: Job) -> io::Result<Outcome> {
        Ok(match job {
            Job::Spill(spills) => {
                let outcome = |spill: Spill| Ok((spill.log, self.spill_if_room(spill)?));
                Outcome::Spilled(spills.into_iter().map(outcome).collect::<io::Result<_>>()?)
            }
            Job::Patch(spill) => Outcome::Patched(spill.log, self.spill_if_room(spill)?),
            Job::Evict(eviction) => {
                let outcome = eviction.run(&*self.disk, self.salt);
                Outcome::Evicted(eviction, outcome)
            }
            Job::Compact { mut compaction, spare_file } => {
                let outcome = compaction.step(self, spare_file);
                Outcome::Compacted(compaction, outcome)
            }
            Job::Delete(files) => {
                files.iter().try_for_each(|(name, _)| if_present(self.disk.remove(name)).map(drop))?;
                Outcome::Deleted { bytes: files.iter().map(|(_, bytes)| bytes).sum() }
            }
            Job::StartCheckpoint { snapshot, journal_position } => {
                let file = self.disk.open(self.checkpoint_names[0])?;
                let head = checkpoint::write_body(
                    &*file,
                    snapshot,
                    self.salt,
                    journal_position,
                    self.block_bytes,
                    &mut self.packer,
                )?;
                Outcome::CheckpointStarted(head)
            }
            Job::Flush(files) => {
                self.flush(&files)?;
                Outcome::Flushed
            }
            Job::FinishCheckpoint(head) => {
                self.disk.flush()?;
                checkpoint::publish(&*self.disk, self.checkpoint_names, &head)?;
                Outcome::CheckpointFinished(head)
            }
        })
    }

    fn spill_if_room(&mut self, spill: Spill) -> io::Result<Result<Segment, Segment>> {
        match self.spill(&spill) {
            Err(error) if is_full(&error) => {
                // Half a block would pass for damage.
                let file = if_present(self.disk.open(&spill.segment.name(spill.log)))?;
                file.map(|file| file.truncate(spill.segment.bytes)).transpose()?;
                Ok(Err(spill.segment))
            }
            written => written.map(Ok),
        }
    }

    pub(crate) fn spill(&mut self, Spill { log, segment, pieces }: &Spill) -> io::Result<Segment> {
        let mut writer =
            SegmentWriter::new(self.disk.create(&segment.name(*log))?, self.salt, segment.clone());
        let mut pieces = &pieces[..];
        // A tail is spilled once it passes a block's size. The margin keeps the excess out of a block of its own.
        while let Some(block) = next_block(&mut pieces, self.block_bytes * 3 / 2, &mut self.packer)? {
            writer.push(&block)?;
        }
        writer.finish()
    }

    fn flush(&self, files: &[(String, Range<u64>)]) -> io::Result<()> {
        let mut opened = Vec::new();
        for (name, unflushed) in files {
            // A segment may have expired since the checkpoint began.
            let Some(file) = if_present(self.disk.open(name))? else { continue };
            write_zeros(&*file, unflushed.end, unflushed.end.next_multiple_of(PAGE_BYTES))?;
            // With all of them under way, one commit of the filesystem's journal serves them all.
            file.evict(unflushed.start)?;
            opened.push(file);
        }
        opened.iter().try_for_each(|file| file.flush())
    }
}

pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
