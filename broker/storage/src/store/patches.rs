//! Mends damage with batches from another replica. They go to a new segment, which splits the damaged one.

use std::ops::Range;

use dormouse_base::{LogId, Offset};
use dormouse_records::Batches;

use super::Store;
use super::copies::bequeath;
use crate::Damage;
use crate::archive::{Job, Spill};
use crate::segment::Segment;
use crate::tail::Tail;

#[derive(Debug)]
pub(super) struct Patch {
    pub(super) log: LogId,
    offsets: Range<Offset>,
    /// Empty once they are with the archive.
    batches: Tail,
}

impl Store {
    /// Whether damage that ends at `end` can be patched now. In the tail, it must wait until that has been spilled.
    pub fn can_patch(&self, id: LogId, end: Offset) -> bool {
        let is_before_tail = self.state.logs.get(&id).is_some_and(|log| {
            let first = log.tail.pieces_from(Offset(0)).next();
            end <= log.settled_end() && first.is_none_or(|piece| end <= piece.offsets.start)
        });
        is_before_tail && !self.is_patching() && !self.space.is_refusing
    }

    /// Whether a patch is still being written.
    pub fn is_patching(&self) -> bool {
        self.patch.is_some()
    }

    /// Puts consecutive `batches` in the place of damaged offsets, if it [can](Self::can_patch).
    /// It lasts from the next checkpoint; until then a power cut brings the damage back.
    pub fn patch(&mut self, id: LogId, batches: &[u8]) {
        let ends = Batches::new(batches).next().zip(Batches::new(batches).last());
        let offsets = ends.map(|(first, last)| first.base_offset()..last.end_offset());
        if let Some(offsets) = offsets.filter(|offsets| self.can_patch(id, offsets.end)) {
            let mut tail = Tail::default();
            Batches::new(batches).for_each(|batch| tail.push(batch.bytes().to_vec(), &self.limits));
            self.patch = Some(Patch { log: id, offsets, batches: tail });
        }
    }

    pub(super) fn patch_job(&mut self) -> Option<Job> {
        let patch = self.patch.as_mut()?;
        let (id, start) = (patch.log, patch.offsets.start);
        let pieces = std::mem::take(&mut patch.batches).pieces_from(start).cloned().collect();
        // A long repair adds to its own segment, rather than make a file for each piece.
        let open = self.state.logs.get(&id).and_then(|log| {
            let before = log.segments.iter().find(|segment| segment.offsets.end == start);
            before.filter(|it| !it.is_sealed && it.bytes < log.full_segment_bytes(&self.limits)).cloned()
        });
        let segment = open.unwrap_or_else(|| Segment::empty(self.new_file(), start));
        self.stop_compacting(id);
        self.busy_logs.push(id);
        Some(Job::Patch(Spill { log: id, segment, pieces }))
    }

    pub(super) fn patched(&mut self, id: LogId, segment: Result<Segment, Segment>) {
        let Patch { offsets, .. } = self.patch.take().expect("a patch was given out");
        let (new, log) = match (segment, self.state.logs.get_mut(&id)) {
            (Ok(new), Some(log)) => (new, log),
            (Ok(new), None) => return self.space.doomed.push((new.name(id), 0)),
            (Err(unchanged), _) => return self.refused(id, &unchanged),
        };
        let (mut gone, mut before) = (Vec::new(), Segment::empty(new.file, offsets.start));
        for old in std::mem::take(&mut log.segments) {
            let part = |offsets: Range<Offset>| {
                (!offsets.is_empty()).then(|| Segment { offsets, is_sealed: true, ..old.clone() })
            };
            let (front, back) = (part(old.offsets.start..offsets.start), part(offsets.end..old.offsets.end));
            if old.file == new.file {
                before = old;
            } else if old.offsets.end <= offsets.start || offsets.end <= old.offsets.start {
                log.segments.push(old);
            } else if front.is_none() && back.is_none() {
                gone.push(old);
            } else {
                let is_borrowed = old.is_borrowed || back.is_some();
                log.segments
                    .extend(front.map(|front| Segment { is_borrowed, ..front }).into_iter().chain(back));
            }
        }
        gone.iter_mut().for_each(|segment| bequeath(log, segment));
        self.space.file_bytes += new.disk_bytes() - before.disk_bytes();
        self.unflushed.entry((id, new.file)).or_insert(before.bytes);
        log.segments.insert(log.segments.partition_point(|it| it.offsets.start < new.offsets.start), new);
        for segment in gone.iter().filter(|segment| !segment.is_borrowed) {
            self.supersede(segment.file, segment.name(id), segment.disk_bytes());
        }
        self.forget_damage(id, offsets);
        self.drop_deleted(id);
    }

    pub(super) fn forget_damage(&mut self, id: LogId, mended: Range<Offset>) {
        for Damage { log, offsets } in std::mem::take(&mut self.state.damage) {
            let (start, end) =
                if log == id { (mended.start, mended.end) } else { (offsets.end, offsets.end) };
            let parts = [offsets.start..offsets.end.min(start), offsets.start.max(end)..offsets.end];
            let left = parts.into_iter().filter(|offsets| !offsets.is_empty());
            self.state.damage.extend(left.map(|offsets| Damage { log, offsets }));
        }
    }
}
