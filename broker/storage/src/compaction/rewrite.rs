//! Copies a window's segments without their marked records. Small neighbours become one.

use std::io;

use dormouse_base::Offset;
use dormouse_records::{Batch, Excerpt};

use super::survey::Window;
use super::{Cursor, Replacement, Step};
use crate::archive::Spill;
use crate::segment::Segment;
use crate::tail::{Piece, Tail};

#[derive(Debug)]
pub(super) struct Rewrite {
    window: Window,
    cursor: Cursor,
    /// The segment being written, and how many of the inputs it replaces.
    output: Option<(Segment, usize)>,
    /// What has been kept and not yet written.
    kept: Tail,
}

impl Rewrite {
    pub(super) fn new(window: Window) -> Self {
        Self { window, cursor: Cursor::default(), output: None, kept: Tail::default() }
    }

    pub(super) fn output(&self) -> Option<&Segment> {
        self.output.as_ref().map(|(segment, _)| segment)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.window.ends.is_empty()
    }

    /// Copies a little. Inputs that are done are taken from the front of `inputs`.
    pub(super) fn step(
        &mut self,
        step: &mut Step<'_>,
        inputs: &mut Vec<Segment>,
        spare_file: u64,
    ) -> io::Result<Option<Replacement>> {
        let Some((_, count)) = self.output else {
            self.start_output(step, inputs, spare_file);
            return Ok(None);
        };
        let mut from = self.cursor.offset;
        let is_last =
            step.read(&inputs[self.cursor.segment], &mut from, |step, batch| self.copy(step, batch))?;
        self.cursor.offset = from;
        if is_last {
            self.window.check(&self.cursor)?;
            self.cursor.segment += 1;
        }
        if self.cursor.segment < count {
            return Ok(None);
        }
        // The last block answers for all the offsets, even if their records are gone.
        self.write(step, Some(inputs[count - 1].offsets.end))?;
        self.window.ends.drain(..count);
        self.cursor.segment = 0;
        Ok(self.output.take().map(|(new, _)| Replacement {
            old: inputs.drain(..count).collect(),
            new: Segment { is_sealed: true, ..new },
        }))
    }

    fn start_output(&mut self, step: &Step<'_>, inputs: &mut Vec<Segment>, file: u64) {
        let mut bytes = 0;
        let fitting = inputs.iter().take(self.window.ends.len()).take_while(|segment| {
            bytes += segment.bytes;
            bytes <= step.limits.compacted_segment_bytes()
        });
        let (count, end) = (fitting.count().max(1), self.window.ends[0]);
        if count > 1 || self.window.has_marks(self.cursor.ordinal..end) {
            self.output = Some((Segment::empty(file, inputs[0].offsets.start), count));
        } else {
            inputs.remove(0);
            self.window.ends.pop_front();
            self.cursor.ordinal = end;
        }
    }

    /// Returns how much it inflated.
    fn copy(&mut self, step: &mut Step<'_>, batch: Batch<'_>) -> io::Result<usize> {
        let first = self.cursor.ordinal;
        self.cursor.ordinal += batch.header().record_count as u32;
        if !self.window.has_marks(first..self.cursor.ordinal) {
            return self.keep(step, batch.bytes().to_vec()).map(|()| 0);
        }
        let (mut records, mut ordinal) = (batch.records().map_err(io::Error::other)?, first);
        let mut excerpt = Excerpt::of(batch.header());
        while let Some(record) = records.next_record().map_err(io::Error::other)? {
            // A batch can inflate to more than fits in memory, so what is left of it may become several.
            let finished = if self.window.is_marked(ordinal) {
                None
            } else {
                excerpt.push(&record, step.limits.block_bytes)
            };
            finished.map_or(Ok(()), |batch| self.keep(step, batch))?;
            ordinal += 1;
        }
        excerpt.finish().map_or(Ok(()), |batch| self.keep(step, batch))?;
        Ok(records.inflated_bytes())
    }

    fn keep(&mut self, step: &mut Step<'_>, batch: Vec<u8>) -> io::Result<()> {
        self.kept.push(batch, step.limits);
        if self.kept.raw_bytes() >= step.limits.block_bytes { self.write(step, None) } else { Ok(()) }
    }

    fn write(&mut self, step: &mut Step<'_>, up_to: Option<Offset>) -> io::Result<()> {
        let Some((segment, _)) = &mut self.output else { return Ok(()) };
        let pieces = std::mem::take(&mut self.kept)
            .pieces_from(Offset(0))
            .cloned()
            .chain(up_to.map(Piece::empty))
            .collect();
        *segment = step.archive.spill(&Spill { log: step.log, segment: segment.clone(), pieces })?;
        Ok(())
    }
}
