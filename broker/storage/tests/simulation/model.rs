//! What a log must hold.

use std::collections::BTreeMap;

use dormouse_base::{LogId, Offset, ProducerId};
use dormouse_records::{Batch, Batches};
use dormouse_storage::{Query, Storage};

/// A broken promise.
pub type Fault = String;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

/// A record's time, key and value.
pub type Contents = (i64, Option<Vec<u8>>, Option<Vec<u8>>);

#[derive(Debug, Default)]
pub struct Model {
    pub is_compacted: bool,
    /// Every batch that was appended, by its first offset.
    pub batches: BTreeMap<Offset, Vec<u8>>,
    /// Records before this were acknowledged or shown.
    pub promised: Offset,
    /// Records before the first are gone for good. Those before the second may be.
    pub starts: (Offset, Offset),
    pub is_being_removed: bool,
}

pub fn records(batches: &[u8]) -> BTreeMap<Offset, Contents> {
    let mut all = BTreeMap::new();
    for batch in Batches::new(batches) {
        batch.verify().unwrap();
        let mut records = batch.records().unwrap();
        while let Some(record) = records.next_record().unwrap() {
            let contents = (record.timestamp_ms, record.key.map(Vec::from), record.value.map(Vec::from));
            assert!(all.insert(record.offset, contents).is_none(), "offset {} was read twice", record.offset);
        }
    }
    all
}

/// Every batch from `from` on, read in pieces of `max_bytes`.
pub fn read_all(
    storage: &mut Storage,
    log: LogId,
    mut from: Offset,
    max_bytes: usize,
) -> std::io::Result<Vec<u8>> {
    let (mut batches, until) = (Vec::new(), storage.store.span(log).flushed);
    while from < until {
        let found = storage.read(log, Query::new(from, until, max_bytes))?;
        assert!(found.next > from, "a read from {from} made no progress");
        assert!(found.batches.len() <= max_bytes || Batches::new(&found.batches).count() == 1);
        batches.extend(found.batches);
        from = found.next;
    }
    Ok(batches)
}

impl Model {
    /// Checks a recovered log, and takes what it shows as promised.
    pub fn recovered(&mut self, storage: &Storage, log: LogId) -> Result<(), Fault> {
        let span = storage.store.span(log);
        require!(
            span.flushed >= self.promised,
            "log {log} ends at {}, but {} was promised",
            span.flushed,
            self.promised
        );
        require!(
            (self.starts.0..=self.starts.1).contains(&span.start),
            "log {log} starts at {}, not in {:?}",
            span.start,
            self.starts
        );
        self.batches.split_off(&span.flushed);
        let end =
            self.batches.values().last().map_or(Offset(0), |batch| Batch::first(batch).unwrap().end_offset());
        require!(end == span.end, "log {log} ends at {}, where no batch does", span.end);
        (self.promised, self.starts, self.is_being_removed) = (span.flushed, (span.start, span.start), false);
        Ok(())
    }

    /// Checks the batches that were read from `from` to `until`, and says how many records compaction has removed.
    pub fn check(&self, read: &[u8], from: Offset, until: Offset) -> Result<usize, Fault> {
        let first = self.batches.range(..=from).next_back().map_or(from, |(&base, _)| base);
        let written: Vec<u8> =
            self.batches.range(first..until).flat_map(|(_, batch)| batch.iter().copied()).collect();
        if from >= until || !self.is_compacted {
            require!(
                read == if from < until { &written[..] } else { &[] },
                "offsets {from} to {until} differ from what was written"
            );
            return Ok(0);
        }
        let (written, read) = (records(&written).split_off(&from), records(read).split_off(&from));
        for (offset, contents) in &read {
            require!(written.get(offset) == Some(contents), "offset {offset} has another value");
        }
        let latest = |records: &BTreeMap<Offset, Contents>| {
            let mut table: BTreeMap<_, _> = records
                .iter()
                .map(|(&offset, (_, key, value))| (key.clone(), (offset, value.is_some())))
                .collect();
            table.retain(|_, &mut (_, has_value)| has_value);
            table
        };
        require!(
            latest(&written) == latest(&read),
            "compaction from {from} lost a key's last value or brought one back"
        );
        Ok(written.len() - read.len())
    }

    /// Each producer's last batch.
    pub fn producers(&self) -> BTreeMap<ProducerId, Offset> {
        let headers = self.batches.values().map(|batch| Batch::first(batch).unwrap().header());
        headers.filter_map(|header| Some((header.producer()?.id, header.base_offset))).collect()
    }
}
