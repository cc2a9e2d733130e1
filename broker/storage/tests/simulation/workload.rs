//! Random work, with the three threads' steps in random order, ended by a random failure.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use dormouse_base::{LeaderEpoch, LogId, Offset, ProducerId};
use dormouse_records::{BatchBuilder, Batches, Codec, Producer, ValidBatch};
use dormouse_storage::{
    Commit, CompactionPolicy, Done, Limits, Query, Rank, Retention, Room, SimDisk, Storage, Task, Written,
    open,
};
use fastrand::Rng;

use crate::model::{Fault, Model, read_all};

const LOGS: usize = 4;
const MAX_STEPS: u64 = 1_500;

#[derive(Debug, Default)]
pub struct Counts {
    pub cuts: u64,
    pub kills: u64,
    pub clean_stops: u64,
    pub batches: u64,
    pub records_compacted: usize,
    pub failures_during: BTreeMap<String, u64>,
}

/// One folder, over many starts.
pub struct Run {
    disk: SimDisk,
    random: Rng,
    logs: BTreeMap<LogId, Model>,
    removed: Vec<LogId>,
    last_log: u64,
}

/// Work that is with another thread, before and after it has been done.
enum Away<Job, Outcome> {
    Job(Job),
    Outcome(Outcome),
}

/// Each log's start, or `None` if it has been removed.
type Starts = BTreeMap<LogId, Option<Offset>>;

struct Life {
    storage: Storage,
    /// With each log's start when it was taken.
    commit: Option<(Away<Commit, Written>, Starts)>,
    task: Option<Away<Task, Done>>,
}

pub fn random_batch(random: &mut Rng) -> ValidBatch {
    let mut builder = BatchBuilder::new();
    let (count, max_bytes) = [(1, 60), (1, 60), (1, 60), (5, 40), (12, 400)][random.usize(..5)];
    for _ in 0..random.usize(1..=count) {
        let mut value = vec![b'v'; random.usize(..max_bytes)];
        if random.bool() {
            random.fill(&mut value);
        }
        builder.push(
            random.i64(0..10_000),
            Some(&[random.u8(..60)]),
            (random.u8(..8) > 0).then_some(&value),
            &[],
        );
    }
    let producer =
        Producer { id: ProducerId(random.i64(0..40)), epoch: 0, base_sequence: random.i32(0..1_000) };
    builder.finish(
        if random.u8(..8) == 0 { Codec::Snappy } else { Codec::None },
        random.bool().then_some(producer),
    )
}

impl Run {
    pub fn new(disk: SimDisk, seed: u64) -> Self {
        Self { disk, random: Rng::with_seed(seed), logs: BTreeMap::new(), removed: Vec::new(), last_log: 0 }
    }

    /// Opens the folder, checks it, works on it, and ends one way or another.
    pub fn live(&mut self, counts: &mut Counts) -> Result<(), Fault> {
        while self.random.u8(..5) == 0 {
            self.disk.fail_after(self.random.u64(..60));
            if open(self.disk.mount(), Limits::SMALL).is_err() {
                *counts.failures_during.entry("recovery".into()).or_default() += 1;
            }
            self.end(counts);
        }
        let storage =
            open(self.disk.mount(), Limits::SMALL).map_err(|error| format!("it did not open: {error}"))?;
        let mut life = Life { storage, commit: None, task: None };
        self.verify(&mut life.storage, counts)?;

        self.disk.fail_after(self.random.u64(..700));
        let failing_flush_step = self.random.u64(..8 * MAX_STEPS);
        for step in 0..MAX_STEPS {
            if step == failing_flush_step {
                self.disk.fail_next_flush_of("");
            }
            life.storage.store.set_uptime(Duration::from_millis(100 * step));
            self.step(&mut life, counts)?;
            let store = &life.storage.store;
            if store.failure().is_some() {
                break;
            }
            if life.commit.is_none() && life.task.is_none() && self.random.u16(..400) == 0 {
                life.storage.store.request_final_checkpoint();
                if life.storage.settle().is_ok() {
                    assert!(life.storage.store.is_settled());
                    self.promise(&life.storage, &self.starts(&life.storage));
                    counts.clean_stops += 1;
                }
                break;
            }
        }
        self.end(counts);
        Ok(())
    }

    fn end(&mut self, counts: &mut Counts) {
        if self.random.u8(..4) == 0 {
            self.disk.repair();
            counts.kills += 1;
        } else {
            self.disk.cut_power();
            counts.cuts += 1;
        }
    }

    fn verify(&mut self, storage: &mut Storage, counts: &mut Counts) -> Result<(), Fault> {
        let present: Vec<LogId> = storage.store.logs().collect();
        if let Some(log) = self.removed.iter().find(|log| present.contains(log)) {
            return Err(format!("log {log} came back"));
        }
        self.logs.retain(|log, model| !model.is_being_removed || present.contains(log));
        for (&log, model) in &mut self.logs {
            model.recovered(storage, log)?;
            let read = read_all(storage, log, model.starts.0, 5_000).unwrap();
            counts.records_compacted += model.check(&read, model.starts.0, model.promised)?;
            for (id, base) in model.producers().into_iter().filter(|_| self.random.u8(..4) == 0) {
                if storage.producer(log, id).unwrap().map(|state| state.latest().base_offset) != Some(base) {
                    return Err(format!("producer {id} of log {log} was forgotten"));
                }
            }
        }
        storage.store.damage().first().map_or(Ok(()), |damage| Err(format!("{damage:?}")))
    }

    fn step(&mut self, life: &mut Life, counts: &mut Counts) -> Result<(), Fault> {
        while self.logs.values().filter(|model| !model.is_being_removed).count() < LOGS {
            self.last_log += 1;
            self.logs
                .insert(LogId(self.last_log), Model { is_compacted: self.random.bool(), ..Model::default() });
        }
        let live: Vec<LogId> =
            self.logs.iter().filter(|(_, model)| !model.is_being_removed).map(|(&log, _)| log).collect();
        let log = live[self.random.usize(..live.len()).min(self.random.usize(..live.len()))];
        let (store, model) = (&mut life.storage.store, self.logs.get_mut(&log).unwrap());
        let span = store.span(log);
        match self.random.u16(..1_000) {
            0..300 => {
                let mut batch = random_batch(&mut self.random);
                if store.room(batch.batch().bytes().len(), Rank::Ordinary) == Room::Ready {
                    let base = store.append(log, LeaderEpoch(0), batch.clone()).start;
                    batch.place(base, LeaderEpoch(0));
                    model.batches.insert(base, batch.into_bytes());
                    counts.batches += 1;
                }
            }
            300..500 => self.step_journal(life, counts),
            500..960 => step_archive(life, &self.disk, counts),
            960..980 => _ = store.sweep(u64::MAX, |log| self.retention(log)),
            980..983 => store.trim(log, Offset(self.random.i64(span.start.0..=span.flushed.0))),
            983 if self.random.bool() => {
                store.remove(log);
                model.is_being_removed = true;
            }
            984..987 => store.request_checkpoint(),
            987..989 => store.seal(),
            989 => _ = store.shed_memory(),
            _ => {
                let from = Offset(self.random.i64(span.start.0.max(span.flushed.0 - 300)..=span.flushed.0));
                if let Ok(read) = read_all(&mut life.storage, log, from, self.random.usize(1..9_000)) {
                    model.check(&read, from, span.flushed)?;
                    let since_ms = self.random.i64(9_000..10_100);
                    let expected =
                        Batches::new(&read).find(|batch| batch.header().max_timestamp_ms >= since_ms);
                    if find_by_time(&mut life.storage, log, from, since_ms)
                        .is_ok_and(|found| found != expected.map(|batch| batch.base_offset()))
                    {
                        return Err(format!(
                            "log {log} gave the wrong batch for time {since_ms} from {from}"
                        ));
                    }
                }
            }
        }
        for (&log, model) in &mut self.logs {
            model.starts.1 = model.starts.1.max(life.storage.store.span(log).start);
        }
        Ok(())
    }

    fn retention(&self, log: LogId) -> Retention {
        let (tombstone_age, max_lag) = (Duration::from_secs(15), Duration::from_secs(20));
        let policy =
            CompactionPolicy { min_dirty_ratio: 0.3, min_lag: Duration::ZERO, max_lag, tombstone_age };
        Retention {
            max_age: log.0.is_multiple_of(2).then_some(Duration::from_secs(100)),
            max_bytes: Some(40_000),
            compaction: self.logs.get(&log).is_some_and(|model| model.is_compacted).then_some(policy),
            pinned_from: Offset(i64::MAX),
            ..Retention::KEEP
        }
    }

    fn step_journal(&mut self, life: &mut Life, counts: &mut Counts) {
        life.commit = match life.commit.take() {
            None => {
                life.storage.store.take_commit().map(|commit| (Away::Job(commit), self.starts(&life.storage)))
            }
            Some((Away::Job(commit), starts)) => {
                Some((Away::Outcome(life.storage.journal.write(commit)), starts))
            }
            Some((Away::Outcome(written), starts)) => {
                life.storage.store.commit_done(written);
                match life.storage.store.failure() {
                    Some(_) => *counts.failures_during.entry("commit".into()).or_default() += 1,
                    None => self.promise(&life.storage, &starts),
                }
                None
            }
        };
    }

    fn starts(&self, storage: &Storage) -> Starts {
        self.logs
            .iter()
            .map(|(&log, model)| (log, (!model.is_being_removed).then(|| storage.store.span(log).start)))
            .collect()
    }

    fn promise(&mut self, storage: &Storage, starts: &Starts) {
        for (&log, &start) in starts {
            match (start, self.logs.get_mut(&log)) {
                (Some(start), Some(model)) => {
                    (model.promised, model.starts.0) =
                        (model.promised.max(storage.store.span(log).flushed), start)
                }
                _ => self.removed.extend(self.logs.remove(&log).map(|_| log)),
            }
        }
    }
}

fn step_archive(life: &mut Life, disk: &SimDisk, counts: &mut Counts) {
    life.task = match life.task.take() {
        None => life.storage.store.take_task().map(Away::Job),
        Some(Away::Job(task)) => {
            let (kind, had_failed) = (task.kind(), disk.has_failed());
            let done = life.storage.archive.run(task);
            if !had_failed && disk.has_failed() {
                *counts.failures_during.entry(kind.into()).or_default() += 1;
            }
            Some(Away::Outcome(done))
        }
        Some(Away::Outcome(done)) => {
            life.storage.store.task_done(done);
            None
        }
    };
}

fn find_by_time(
    storage: &mut Storage,
    log: LogId,
    from: Offset,
    since_ms: i64,
) -> io::Result<Option<Offset>> {
    let mut query = Query { since_ms, ..Query::new(from, storage.store.span(log).flushed, 1) };
    while query.from < query.until {
        let found = storage.read(log, query)?;
        if let Some(batch) = Batches::new(&found.batches).next() {
            return Ok(Some(batch.base_offset()));
        }
        query.from = found.next;
    }
    Ok(None)
}
