//! A log's newest batches, in memory until there are enough of them to make a block.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use dormouse_base::Offset;
use dormouse_records::{Batch, Batches};

use crate::Limits;
use crate::format::{Pack, Packer};

/// What a piece costs beside its bytes.
pub(crate) const PIECE_OVERHEAD_BYTES: usize = 2 * size_of::<Piece>();

/// One large batch, or a run of small ones. It grows only while no other thread shares it.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) offsets: Range<Offset>,
    pub(crate) batches: Arc<Vec<u8>>,
    pub(crate) is_large: bool,
    /// A large batch as the journal packed it.
    pub(crate) pack: Option<Pack>,
}

#[derive(Debug, Default)]
pub(crate) struct Tail {
    pieces: VecDeque<Piece>,
    /// The last piece may be on its way to a segment, so it takes no more batches.
    is_closed: bool,
    raw_bytes: usize,
    memory_bytes: usize,
}

/// Batches that are ready to be stored as one frame.
pub(crate) struct Block {
    pub(crate) offsets: Range<Offset>,
    pub(crate) max_timestamp_ms: i64,
    pub(crate) pack: Pack,
}

impl Piece {
    /// No batches, up to `end`.
    pub(crate) fn empty(end: Offset) -> Self {
        Self { offsets: end..end, batches: Arc::default(), is_large: false, pack: None }
    }

    fn memory_bytes(&self) -> usize {
        PIECE_OVERHEAD_BYTES
            + self.batches.capacity()
            + self.pack.as_ref().map_or(0, |pack| pack.bytes_beside(&self.batches))
    }
}

impl Tail {
    pub(crate) fn push(&mut self, mut bytes: Vec<u8>, limits: &Limits) {
        let header = Batch::first(&bytes).expect("only whole batches are appended").header();
        self.raw_bytes += bytes.len();
        if let Some(last) = self.pieces.back_mut()
            && last.batches.len() + bytes.len() < limits.large_batch_bytes()
            && !last.is_large
            && !self.is_closed
            && let Some(batches) = Arc::get_mut(&mut last.batches)
        {
            let capacity = batches.capacity();
            if batches.len() + bytes.len() > capacity {
                // Growth by doubling would leave a third of the memory unused.
                batches.reserve_exact(bytes.len().max(capacity / 4));
            }
            batches.extend_from_slice(&bytes);
            self.memory_bytes += batches.capacity() - capacity;
            last.offsets.end = header.end_offset();
            return;
        }
        bytes.shrink_to_fit();
        let is_large = bytes.len() >= limits.large_batch_bytes();
        let piece = Piece {
            offsets: header.base_offset..header.end_offset(),
            batches: Arc::new(bytes),
            is_large,
            pack: None,
        };
        self.memory_bytes += piece.memory_bytes();
        self.pieces.push_back(piece);
        self.is_closed = false;
    }

    /// Makes the next batch start a new piece.
    pub(crate) fn close(&mut self) {
        self.is_closed = true;
    }

    /// Keeps the pack of the large batch at `base`, if that is still here.
    pub(crate) fn keep_pack(&mut self, base: Offset, pack: Pack) {
        let index = self.index_of(base);
        if let Some(piece) =
            self.pieces.get_mut(index).filter(|piece| piece.is_large && piece.offsets.start == base)
        {
            self.memory_bytes += pack.bytes_beside(&piece.batches);
            piece.pack = Some(pack);
        }
    }

    /// Drops the pieces that lie wholly before `offset`.
    pub(crate) fn drop_before(&mut self, offset: Offset) {
        for piece in self.pieces.drain(..self.index_of(offset)) {
            self.raw_bytes -= piece.batches.len();
            self.memory_bytes -= piece.memory_bytes();
        }
        self.pieces.shrink_to(2 * self.pieces.len());
    }

    /// Drops the batches that pass `end`.
    pub(crate) fn truncate(&mut self, end: Offset, limits: &Limits) {
        let dropped = self.pieces.split_off(self.index_of(end));
        for piece in &dropped {
            self.raw_bytes -= piece.batches.len();
            self.memory_bytes -= piece.memory_bytes();
        }
        let batches = dropped.iter().flat_map(|piece| Batches::new(&piece.batches));
        for batch in batches.take_while(|batch| batch.end_offset() <= end) {
            self.push(batch.bytes().to_vec(), limits);
        }
    }

    /// The pieces that hold `offset` or later ones.
    pub(crate) fn pieces_from(&self, offset: Offset) -> impl Iterator<Item = &Piece> {
        self.pieces.range(self.index_of(offset)..)
    }

    /// The batches that hold `offset` or later ones.
    pub(crate) fn batches_from(&self, offset: Offset) -> impl Iterator<Item = Batch<'_>> {
        let batches = self.pieces_from(offset).flat_map(|piece| Batches::new(&piece.batches));
        batches.skip_while(move |batch| batch.end_offset() <= offset)
    }

    pub(crate) fn raw_bytes(&self) -> usize {
        self.raw_bytes
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    fn index_of(&self, offset: Offset) -> usize {
        self.pieces.partition_point(|piece| piece.offsets.end <= offset)
    }
}

/// Takes one block from the front of `pieces`: a large batch, or small ones up to about `max_bytes`.
pub(crate) fn next_block(
    pieces: &mut &[Piece],
    max_bytes: usize,
    packer: &mut Packer,
) -> io::Result<Option<Block>> {
    let Some(first) = pieces.first() else { return Ok(None) };
    let mut bytes = 0;
    let small = pieces.iter().take_while(|piece| {
        bytes += piece.batches.len();
        !piece.is_large && bytes <= max_bytes
    });
    let (taken, rest) = pieces.split_at(small.count().max(1));
    *pieces = rest;
    let runs: Vec<&[u8]> = taken.iter().map(|piece| &piece.batches[..]).collect();
    let pack = match &first.pack {
        Some(pack) => pack.clone(),
        None if first.is_large => packer.pack_large(&first.batches)?,
        None => packer.pack_small(&runs)?,
    };
    let timestamps =
        runs.iter().flat_map(|run| Batches::new(run)).map(|batch| batch.header().max_timestamp_ms);
    let offsets = first.offsets.start..taken[taken.len() - 1].offsets.end;
    Ok(Some(Block { offsets, max_timestamp_ms: timestamps.max().unwrap_or(-1), pack }))
}
