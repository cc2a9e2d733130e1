//! Reading batches, from memory or from a segment.

use std::io;

use dormouse_base::{LogId, Offset};
use dormouse_records::{Batch, Batches};

use crate::Damage;
use crate::format::{Pack, Packer};
use crate::segment::{BlockHeader, Segment, SegmentReader};
use crate::tail::Tail;

/// Which batches are wanted.
#[derive(Clone, Copy, Debug)]
pub struct Query {
    /// Start with the batch that holds this offset.
    pub from: Offset,
    /// Stop before the batch that passes this one.
    pub until: Offset,
    /// Stop before the batch that passes this size, unless it is the first.
    pub max_bytes: usize,
    /// Start no earlier than the first batch with a timestamp at or after this.
    pub since_ms: i64,
}

/// An answer, or the work that will give one.
#[derive(Debug)]
pub enum Read {
    /// The batches were in memory.
    Found(Found),
    /// They are on disk. Give this to the [`Archive`](crate::Archive) ahead of any task taken later.
    Cold(ColdRead),
}

/// A read that needs the disk.
#[derive(Debug)]
pub struct ColdRead {
    pub(crate) log: LogId,
    pub(crate) segment: Segment,
    pub(crate) query: Query,
}

/// What a read found. It may stop early, and even be empty, while there is more from `next`.
#[derive(Debug)]
pub struct Found {
    /// Whole batches.
    pub batches: Vec<u8>,
    /// Where to read from next.
    pub next: Offset,
    /// What was passed over because it cannot be read.
    pub damage: Vec<Damage>,
}

impl Query {
    /// The batches that hold the offsets `from..until`, up to `max_bytes`.
    pub fn new(from: Offset, until: Offset, max_bytes: usize) -> Self {
        Self { from, until, max_bytes, since_ms: i64::MIN }
    }

    fn is_before_start(&self, batch: &Batch<'_>) -> bool {
        let header = batch.header();
        header.end_offset() <= self.from || header.max_timestamp_ms < self.since_ms
    }

    fn has_room_for(&self, batch: &Batch<'_>, taken_bytes: usize) -> bool {
        batch.end_offset() <= self.until
            && (taken_bytes == 0 || taken_bytes + batch.bytes().len() <= self.max_bytes)
    }

    pub(crate) fn read_tail(&self, tail: &Tail) -> Found {
        let mut found = Found { batches: Vec::new(), next: self.until.max(self.from), damage: Vec::new() };
        let wanted = || tail.batches_from(self.from).skip_while(|batch| self.is_before_start(batch));
        let (mut count, mut bytes) = (0, 0);
        for batch in wanted() {
            if !self.has_room_for(&batch, bytes) {
                found.next = found.next.min(batch.base_offset()).max(self.from);
                break;
            }
            (count, bytes) = (count + 1, bytes + batch.bytes().len());
        }
        found.batches.reserve_exact(bytes);
        wanted().take(count).for_each(|batch| found.batches.extend_from_slice(batch.bytes()));
        found
    }
}

impl ColdRead {
    /// Reads from `position`, or searches when there is none. It also returns where `next` will be found.
    pub(crate) fn run(
        &self,
        reader: &mut SegmentReader,
        position: Option<u64>,
        packer: &mut Packer,
    ) -> io::Result<(Found, u64)> {
        let query = &self.query();
        let is_wanted = |block: &BlockHeader| {
            block.offsets().end > query.from && block.latest_timestamp_ms() >= query.since_ms
        };
        let mut position = position.map_or_else(|| reader.seek(is_wanted), Ok)?;
        let mut found = Found { batches: Vec::new(), next: query.from, damage: Vec::new() };
        // A search by time passes over blocks unseen, so the first gap that it meets proves nothing.
        let mut is_contiguous = query.since_ms == i64::MIN;
        while found.next < query.until {
            let Some(block) = reader.next_header(position)? else {
                if is_contiguous {
                    self.pass_damage(&mut found, self.segment.offsets.end);
                }
                found.next = self.segment.offsets.end;
                break;
            };
            if is_contiguous {
                self.pass_damage(&mut found, block.offsets().start);
            }
            is_contiguous = true;
            if is_wanted(&block) && !self.take_block(reader.body(&block)?, &block, packer, &mut found) {
                position = block.position;
                break;
            }
            (found.next, position) = (found.next.max(block.offsets().end), block.end_position());
        }
        found.next = found.next.min(self.segment.offsets.end);
        Ok((found, position))
    }

    fn query(&self) -> Query {
        let Query { from, until, .. } = self.query;
        let within = &self.segment.offsets;
        Query { from: from.max(within.start), until: until.min(within.end), ..self.query }
    }

    /// Adds the block's batches, and says whether it has got past all of them.
    fn take_block(
        &self,
        pack: Option<&[u8]>,
        block: &BlockHeader,
        packer: &mut Packer,
        found: &mut Found,
    ) -> bool {
        let (query, start) = (&self.query(), found.batches.len());
        if start > 0 && start + pack.and_then(Pack::raw_bytes).unwrap_or(0) > query.max_bytes {
            // The next read starts with this block, which would otherwise be inflated twice.
            return false;
        }
        if start > 0 {
            found.batches.reserve_exact(query.max_bytes.min(4 << 20).saturating_sub(start));
        }
        if pack.and_then(|pack| packer.unpack(pack, &mut found.batches)).is_none() {
            found.next = found.next.max(block.offsets().start);
            self.pass_damage(found, block.offsets().end);
            return true;
        }
        if start == 0 {
            let early = Batches::new(&found.batches).take_while(|batch| query.is_before_start(batch));
            found.batches.drain(..early.map(|batch| batch.bytes().len()).sum::<usize>());
        }
        let mut bytes = start;
        for batch in Batches::new(&found.batches[start..]) {
            if !query.has_room_for(&batch, bytes) {
                found.next = found.next.max(batch.base_offset());
                found.batches.truncate(bytes);
                return false;
            }
            bytes += batch.bytes().len();
        }
        true
    }

    pub(crate) fn pass_damage(&self, found: &mut Found, to: Offset) {
        let to = to.min(self.segment.offsets.end);
        if found.next < to {
            found.damage.push(Damage { log: self.log, offsets: found.next..to });
            found.next = to;
        }
    }
}
