//! Drives a [`Stream`] against the model centre, on virtual time, through seeded faults.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::{LeaderEpoch, Offset, ProducerId};
use fastrand::Rng;
use uuid::Uuid;

use super::centre::{Batch, EXPIRY_MS, Partition};
use crate::position::{Destination, Intent, Placement, Position, decode, encode};
use crate::stream::inquiry::STRAY_LIFE;
use crate::stream::{Need, Outcome, Stream};

/// A centre that went on losing records faster than they are sent would never have them all.
const MAX_LOSSES: u32 = 10;

/// Which faults a run suffers.
#[derive(Clone, Copy, PartialEq)]
pub enum Faults {
    None,
    /// Those that leave the evidence intact.
    Survivable,
    /// Also retention and lost rights at the centre.
    EvidenceLost,
    /// Also elections that lose acknowledged records.
    Truncation,
}

pub struct World {
    pub stream: Stream,
    pub centre: Vec<Partition>,
    pub faults: Faults,
    pub elapsed: Duration,
    pub topic_id: Uuid,
    /// The link breaks during any larger batch.
    pub max_upload_records: usize,
    /// The upstream partition of each source record, and its age when its span begins.
    source: Vec<(i32, i64)>,
    pub disk: Vec<u8>,
    /// The leader epochs in the gateway's metadata.
    reigns: Rc<[LeaderEpoch]>,
    /// Requests still on their way, with the time at which they arrive.
    strays: Vec<(Duration, usize, Batch)>,
    next_producer_id: i64,
    losses: u32,
    began: Instant,
    rng: Rng,
}

impl World {
    /// A source of `records` records; `backdated` is the chance that a run of them is past expiry.
    pub fn new(seed: u64, records: usize, backdated: f64, faults: Faults) -> Self {
        let mut rng = Rng::with_seed(seed);
        let partitions = rng.i32(1..=3);
        let mut age_ms = 0;
        let source = (0..records).map(|offset| {
            if offset % 10 == 0 {
                age_ms = if rng.f64() < backdated { 2 * EXPIRY_MS } else { 0 };
            }
            (rng.i32(0..partitions), age_ms)
        });
        let mut world = Self {
            source: source.collect(),
            stream: Stream::restore(Position::default(), Offset(records as i64), rng.fork()),
            centre: (0..partitions).map(|_| Partition::default()).collect(),
            faults,
            elapsed: Duration::ZERO,
            topic_id: Uuid::nil(),
            max_upload_records: usize::MAX,
            disk: encode(&Position::default()),
            reigns: Rc::default(),
            strays: Vec::new(),
            next_producer_id: 0,
            losses: 0,
            began: Instant::now(),
            rng,
        };
        world.refresh();
        world
    }

    pub fn now(&self) -> Instant {
        self.began + self.elapsed
    }

    fn wall_clock_ms(&self) -> i64 {
        self.elapsed.as_millis() as i64
    }

    fn fault(&mut self, percent: u32) -> bool {
        self.faults != Faults::None && self.rng.u32(0..100) < percent
    }

    pub fn refresh(&mut self) {
        self.reigns = self.centre.iter().map(|partition| LeaderEpoch(partition.leader_epoch)).collect();
        self.stream.aim(
            &Destination { cluster_id: "centre".into(), topic: "t".into(), topic_id: self.topic_id },
            &self.reigns,
        );
    }

    fn save(&mut self) {
        self.disk = encode(&self.stream.position());
        self.stream.saved();
    }

    pub fn reboot(&mut self) {
        let end = Offset(self.source.len() as i64);
        self.stream = Stream::restore(decode(&self.disk).unwrap(), end, self.rng.fork());
        self.refresh();
    }

    pub fn pass(&mut self, time: Duration) {
        self.elapsed += time;
        for (_, partition, batch) in self.strays.extract_if(.., |(arrival, ..)| *arrival <= self.elapsed) {
            self.centre[partition].append(batch);
        }
    }

    fn disturb(&mut self) {
        let at = self.rng.usize(..self.centre.len());
        if self.stream.is_unsaved() && self.fault(5) {
            self.save();
        }
        if self.fault(3) {
            self.reboot();
        }
        if self.fault(1) {
            self.pass(STRAY_LIFE);
            self.pass(Duration::from_millis(2 * EXPIRY_MS as u64));
        }
        if self.fault(3) {
            self.centre[at].fail_over();
        }
        if self.faults == Faults::Truncation && self.losses < MAX_LOSSES && self.fault(2) {
            self.losses += 1;
            self.centre[at].lose(self.rng.usize(1..8));
            // The broker that had them is gone, and its connections with it.
            self.strays.retain(|(_, partition, _)| *partition != at);
            self.refresh();
        }
        if self.fault(5) {
            self.refresh();
        }
        if self.fault(2) {
            self.centre[at].max_records = self.rng.bool().then(|| self.rng.usize(1..5));
        }
        if self.fault(15) {
            let (producer_id, newest_timestamp_ms) = (self.producer_id().0, self.wall_clock_ms());
            let batch =
                Batch { producer_id, epoch: 0, records: vec![-1], newest_timestamp_ms, marked: false };
            self.centre[at].append(batch);
        }
        if self.faults == Faults::EvidenceLost && self.fault(10) {
            self.centre[at].start = self.centre[at].high_watermark;
            self.centre[at].unreadable = self.fault(20);
        }
        if !self.fault(50) {
            self.centre[at].replicate();
        }
        if !self.fault(30) {
            let now_ms = self.wall_clock_ms();
            self.centre[at].sweep(now_ms);
        }
    }

    fn producer_id(&mut self) -> ProducerId {
        self.next_producer_id += 1;
        ProducerId(self.next_producer_id)
    }

    fn plan(&mut self) {
        let Some(span) = self.stream.span(Offset(self.source.len() as i64)) else { return };
        let (from, end) = (span.from.0, span.end.0.min(span.from.0 + self.rng.i64(1..12)));
        let records = &self.source[from as usize..end as usize];
        let intents = records.iter().map(|(partition, _)| *partition).collect::<BTreeSet<_>>().into_iter();
        let oldest_timestamp_ms =
            self.wall_clock_ms() - records.iter().map(|(_, age_ms)| age_ms).max().unwrap();
        let placement = Placement::ByKey { partitions: self.centre.len() as i32 };
        let intents = intents.map(|partition| Intent {
            placement,
            partition,
            from,
            to: end,
            end,
            oldest_timestamp_ms,
            corrections: 0,
            marked: span.marked,
            ticket: None,
        });
        self.stream.begin("g".into(), Offset(end), intents);
    }

    pub fn batch(&self, intent: &Intent) -> Batch {
        let ticket = intent.ticket.unwrap();
        Batch {
            producer_id: ticket.producer_id,
            epoch: ticket.epoch,
            records: (intent.from..intent.to)
                .filter(|at| self.source[*at as usize].0 == intent.partition)
                .collect(),
            newest_timestamp_ms: intent.oldest_timestamp_ms,
            marked: intent.marked,
        }
    }

    fn send(&mut self, intent: &Intent) -> Outcome {
        let (at, batch) = (intent.partition as usize, self.batch(intent));
        if self.fault(5) {
            return Outcome::NotStored;
        } else if self.fault(10) || batch.records.len() > self.max_upload_records {
            return Outcome::Unanswered;
        } else if self.fault(15) {
            self.strays.push((self.elapsed + STRAY_LIFE.mul_f64(self.rng.f64()), at, batch));
            return Outcome::Unanswered;
        }
        let outcome = self.centre[at].append(batch);
        if self.fault(10) {
            return Outcome::Unanswered;
        } else if self.fault(10) {
            return Outcome::Unclear;
        }
        self.centre[at].replicate();
        outcome
    }

    fn audit(&mut self) {
        let Some(receipt) = self.stream.audits(self.now()).next().copied() else { return };
        let at = receipt.partition as usize;
        if self.fault(5) || self.reigns[at].0 != self.centre[at].leader_epoch {
            self.stream.audit_failed(self.now());
            self.refresh();
        } else if self.centre[at].has_lost(&receipt) {
            let survivor = self.stream.trail(receipt.partition).and_then(|mut trail| {
                self.centre[at].headers(trail.next?).for_each(|header| trail.follow(header));
                trail.survivor
            });
            self.stream.revoke(receipt.partition, survivor, Offset(0));
        } else {
            self.stream.confirm(receipt.partition, self.reigns[at]);
        }
    }

    /// Meets one need of one leg. Returns `false` once everything is delivered.
    pub fn step(&mut self) -> bool {
        self.pass(Duration::from_millis(20));
        self.disturb();
        let now = self.now();
        if self.stream.audit_due(now).is_some() {
            self.audit();
            return true;
        }
        self.plan();
        let needs: Vec<_> = self.stream.needs(now).map(|(intent, need)| (intent.clone(), need)).collect();
        let Some((intent, need)) = self.rng.choice(needs) else { return false };
        let at = intent.partition as usize;
        match need {
            Need::Pause(until) => self.pass((until - now).min(Duration::from_millis(500))),
            Need::Ticket => {
                if !self.stream.has_producer() {
                    let id = self.producer_id();
                    self.stream.set_producer(id);
                }
                self.stream.issue_tickets(now, |at| Some(Offset(self.centre[at as usize].high_watermark)));
            }
            Need::Save => self.save(),
            Need::Send if self.batch(&intent).records.is_empty() => self.stream.pass_over(intent.partition),
            Need::Send => {
                let outcome = self.send(&intent);
                self.stream.sent(intent.partition, outcome, now);
                if outcome == Outcome::Unanswered && self.batch(&intent).records.len() > 2 {
                    self.stream.upload_broke(intent.partition);
                }
            }
            Need::Ask(_) if self.fault(5) || self.reigns[at].0 != self.centre[at].leader_epoch => {
                self.stream.failed(intent.partition, now);
                self.refresh();
            }
            Need::Ask(question) => {
                let answer = self.centre[at].answer(question, self.wall_clock_ms());
                self.stream.answered(intent.partition, answer, now);
            }
        }
        true
    }

    /// Steps until everything is delivered and the last stray has arrived.
    pub fn finish(&mut self) {
        assert!((0..20_000).any(|_| !self.step()), "no progress from {:?}", self.stream.position());
        self.pass(STRAY_LIFE);
    }

    /// Steps until a batch is about to be sent.
    pub fn until_send(&mut self) -> Intent {
        loop {
            if let Some((intent, _)) = self.stream.needs(self.now()).find(|(_, need)| *need == Need::Send) {
                return intent.clone();
            }
            assert!(self.step());
        }
    }

    /// Checks that each record is there, in order, and that each repeat of one is excused.
    pub fn verdict(&self, marked_repeats_allowed: bool) -> Result<(), String> {
        for (at, partition) in self.centre.iter().enumerate() {
            let mut seen = Vec::new();
            for (_, batch) in &partition.log {
                for &record in batch.records.iter().filter(|record| **record >= 0) {
                    match seen.iter().find(|(earlier, _)| *earlier == record) {
                        None => seen.push((record, batch.marked)),
                        Some((_, marked)) if marked_repeats_allowed && (batch.marked || *marked) => {}
                        Some(_) => return Err(format!("record {record} is repeated")),
                    }
                }
            }
            let expected =
                (0..self.source.len() as i64).filter(|record| self.source[*record as usize].0 == at as i32);
            if !expected.eq(seen.iter().map(|(record, _)| *record)) {
                return Err(format!("partition {at} has lost or reordered records: {seen:?}"));
            }
        }
        Ok(())
    }
}
