//! Keeps only the last record of each key, in short steps and fixed memory.
//!
//! It takes the oldest segments as a window, [surveys](survey) them and all later ones to find which of the window's
//! records are superseded, and [rewrites](rewrite) the window without those. Then it takes the next window.

mod rewrite;
mod survey;

use std::io;

use dormouse_base::{LogId, Offset};
use dormouse_records::{Batch, Batches};

use self::rewrite::Rewrite;
use self::survey::Survey;
use crate::segment::Segment;
use crate::{Archive, ColdRead, Damage, Limits, Query};

/// A compaction that is under way. It travels to the archive and back with each step.
#[derive(Debug)]
pub(crate) struct Compaction {
    pub(crate) log: LogId,
    /// The segments that are still to do, oldest first.
    pub(crate) inputs: Vec<Segment>,
    /// Where the last of them ends.
    pub(crate) end: Offset,
    /// The oldest tombstone that is staying.
    pub(crate) first_tombstone: Option<Offset>,
    /// Found since the store last looked.
    pub(crate) damage: Vec<Damage>,
    tombstones_expire_before: Offset,
    limits: Limits,
    phase: Phase,
}

#[derive(Debug)]
enum Phase {
    Survey(Survey),
    Rewrite(Rewrite),
}

/// A new segment that holds what is left of the `old` ones.
#[derive(Debug)]
pub(crate) struct Replacement {
    pub(crate) old: Vec<Segment>,
    pub(crate) new: Segment,
}

/// A place in the inputs.
#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    segment: usize,
    offset: Offset,
    /// How many of the window's records come before it.
    ordinal: u32,
}

/// What a step may use.
struct Step<'a> {
    archive: &'a mut Archive,
    log: LogId,
    limits: &'a Limits,
    damage: &'a mut Vec<Damage>,
}

impl Compaction {
    pub(crate) fn new(
        log: LogId,
        inputs: Vec<Segment>,
        tombstones_expire_before: Offset,
        limits: Limits,
    ) -> Option<Self> {
        let (end, phase) = (inputs.last()?.offsets.end, Phase::Survey(Survey::new()));
        Some(Self {
            log,
            inputs,
            end,
            first_tombstone: None,
            damage: Vec::new(),
            tombstones_expire_before,
            limits,
            phase,
        })
    }

    /// The segment that is half written.
    pub(crate) fn output(&self) -> Option<&Segment> {
        if let Phase::Rewrite(rewrite) = &self.phase { rewrite.output() } else { None }
    }

    /// Does a little. It is finished when no inputs are left. A new segment would get the number `spare_file`.
    pub(crate) fn step(&mut self, archive: &mut Archive, spare_file: u64) -> io::Result<Option<Replacement>> {
        let mut step = Step { archive, log: self.log, limits: &self.limits, damage: &mut self.damage };
        match &mut self.phase {
            Phase::Survey(survey) => {
                if let Some(window) = survey.step(
                    &mut step,
                    &self.inputs,
                    self.tombstones_expire_before,
                    &mut self.first_tombstone,
                )? {
                    self.phase = Phase::Rewrite(Rewrite::new(window));
                }
                Ok(None)
            }
            Phase::Rewrite(rewrite) => {
                let replacement = rewrite.step(&mut step, &mut self.inputs, spare_file)?;
                if rewrite.is_finished() {
                    self.phase = Phase::Survey(Survey::new());
                }
                Ok(replacement)
            }
        }
    }
}

impl Step<'_> {
    /// Shows the next batches of `segment` to `visit`, which says how much it inflated. True if they were its last.
    fn read(
        &mut self,
        segment: &Segment,
        from: &mut Offset,
        mut visit: impl FnMut(&mut Self, Batch<'_>) -> io::Result<usize>,
    ) -> io::Result<bool> {
        let max_bytes = 2 * self.limits.block_bytes;
        let query = Query::new(segment.offsets.start.max(*from), segment.offsets.end, max_bytes);
        let mut found = self.archive.read(&ColdRead { log: self.log, segment: segment.clone(), query })?;
        self.damage.append(&mut found.damage);
        let mut inflated_bytes = 0;
        for batch in Batches::new(&found.batches) {
            // A few kilobytes can inflate to many megabytes, and other tasks are waiting.
            if inflated_bytes > 16 * max_bytes {
                *from = batch.base_offset();
                return Ok(false);
            }
            let _turn = batch.turn_to_inflate();
            inflated_bytes += visit(self, batch)?;
        }
        *from = found.next;
        Ok(found.next >= segment.offsets.end)
    }
}
