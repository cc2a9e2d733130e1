//! Finds the superseded records, however many keys there are.
//!
//! Each pass reads everything, but notes only the keys whose hashes fall in a range that fits in memory.
//! Two keys are taken for one if 96 bits of a salted hash agree.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::ops::{Range, RangeInclusive};

use dormouse_base::Offset;
use dormouse_records::Record;

use super::{Cursor, Step};
use crate::segment::Segment;

/// The ordinal of every record after the window. They supersede, but are not marked.
const OUTSIDE: u32 = u32::MAX;

/// The oldest segments, and which of their records are to go.
#[derive(Debug, Default)]
pub(super) struct Window {
    /// For each segment, the ordinal after its last record.
    pub(super) ends: VecDeque<u32>,
    marks: Vec<u64>,
}

impl Window {
    pub(super) fn is_marked(&self, ordinal: u32) -> bool {
        self.marks.get(ordinal as usize / 64).is_some_and(|word| word >> (ordinal % 64) & 1 == 1)
    }

    pub(super) fn has_marks(&self, mut ordinals: Range<u32>) -> bool {
        ordinals.any(|ordinal| self.is_marked(ordinal))
    }

    fn mark(&mut self, ordinal: u32) {
        if ordinal != OUTSIDE {
            self.marks.resize(self.marks.len().max(ordinal as usize / 64 + 1), 0);
            self.marks[ordinal as usize / 64] |= 1 << (ordinal % 64);
        }
    }

    /// Ordinals mean the same records in each pass only if no more damage has appeared.
    pub(super) fn check(&self, cursor: &Cursor) -> io::Result<()> {
        if self.ends[cursor.segment] == cursor.ordinal {
            Ok(())
        } else {
            Err(io::Error::other("a segment changed while it was being read"))
        }
    }
}

#[derive(Debug)]
pub(super) struct Survey {
    window: Window,
    /// The first pass adds segments to the window until it is large enough.
    is_window_open: bool,
    hashes: RangeInclusive<u64>,
    /// A key's hash, in two parts, and a record that has it.
    seen: Vec<(u64, u32, u32)>,
    cursor: Cursor,
}

impl Survey {
    pub(super) fn new() -> Self {
        Self {
            window: Window::default(),
            is_window_open: true,
            hashes: 0..=u64::MAX,
            seen: Vec::new(),
            cursor: Cursor::default(),
        }
    }

    /// Reads a little, and returns the window after the last pass.
    pub(super) fn step(
        &mut self,
        step: &mut Step<'_>,
        inputs: &[Segment],
        tombstones_expire_before: Offset,
        first_tombstone: &mut Option<Offset>,
    ) -> io::Result<Option<Window>> {
        let is_inside = self.is_window_open || self.cursor.segment < self.window.ends.len();
        let mut salted = DefaultHasher::new();
        salted.write(&step.archive.salt().0);
        let mut from = self.cursor.offset;
        let is_last = step.read(&inputs[self.cursor.segment], &mut from, |step, batch| {
            let mut records = batch.records().map_err(io::Error::other)?;
            while let Some(record) = records.next_record().map_err(io::Error::other)? {
                let ordinal = if is_inside { self.cursor.ordinal } else { OUTSIDE };
                self.cursor.ordinal += u32::from(is_inside);
                match record.value {
                    None if record.offset < tombstones_expire_before => self.window.mark(ordinal),
                    None => {
                        *first_tombstone =
                            Some(first_tombstone.map_or(record.offset, |first| first.min(record.offset)))
                    }
                    Some(_) => {}
                }
                self.note(&record, ordinal, salted.clone(), step.limits.compaction_keys);
            }
            Ok(records.inflated_bytes())
        })?;
        self.cursor.offset = from;
        if is_last {
            self.next_segment(inputs.len(), is_inside, step.limits.compaction_keys)
        } else {
            Ok(None)
        }
    }

    fn note(&mut self, record: &Record<'_>, ordinal: u32, mut hasher: DefaultHasher, capacity: usize) {
        let Some(key) = record.key else { return };
        hasher.write(key);
        let hash = hasher.finish();
        if !self.hashes.contains(&hash) {
            return;
        }
        hasher.write_u8(0);
        self.seen.push((hash, hasher.finish() as u32, ordinal));
        if self.seen.len() >= capacity {
            self.settle();
            // What does not fit is left for the next pass.
            if let Some(&(last_hash, ..)) = self.seen.get(capacity * 3 / 4) {
                self.hashes = *self.hashes.start()..=last_hash;
                self.seen.retain(|&(hash, ..)| hash <= last_hash);
            }
        }
    }

    /// Marks all but the last record of each key, and forgets the marked ones.
    fn settle(&mut self) {
        self.seen.sort_unstable();
        self.seen.dedup_by(|later, earlier| {
            let is_same_key = (later.0, later.1) == (earlier.0, earlier.1);
            if is_same_key {
                self.window.mark(std::mem::replace(&mut earlier.2, later.2));
            }
            is_same_key
        });
        self.seen.retain(|&(.., ordinal)| ordinal != OUTSIDE);
    }

    fn next_segment(
        &mut self,
        segment_count: usize,
        is_inside: bool,
        capacity: usize,
    ) -> io::Result<Option<Window>> {
        if self.is_window_open {
            self.window.ends.push_back(self.cursor.ordinal);
            // The marks then take about half as much memory as the keys.
            self.is_window_open = (self.cursor.ordinal as usize) < capacity * 64;
        } else if is_inside {
            self.window.check(&self.cursor)?;
        }
        self.cursor.segment += 1;
        if self.cursor.segment < segment_count {
            return Ok(None);
        }
        self.settle();
        let (&low, &high) = (self.hashes.start(), self.hashes.end());
        if high == u64::MAX {
            return Ok(Some(std::mem::take(&mut self.window)));
        }
        self.seen.clear();
        (self.hashes, self.cursor, self.is_window_open) =
            (high + 1..=(high + 1).saturating_add(high - low), Cursor::default(), false);
        Ok(None)
    }
}
