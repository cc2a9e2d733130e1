//! A model of one Kafka partition, with the rules for producer state that make forwarding hard.

use std::collections::BTreeMap;

use dormouse_base::{Offset, ProducerId};
use dormouse_net::client::KnownProducer;

use crate::position::Receipt;
use crate::stream::{Answer, Header, Outcome, Question};

pub const EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;

/// A batch that starts at sequence 0, as all of the uplink's do.
#[derive(Clone, Debug)]
pub struct Batch {
    pub producer_id: i64,
    pub epoch: i16,
    /// The source offsets of its records.
    pub records: Vec<i64>,
    pub newest_timestamp_ms: i64,
    pub marked: bool,
}

#[derive(Default)]
pub struct Partition {
    /// Every batch that was not truncated, with its base offset, even if retention has deleted it.
    pub log: Vec<(i64, Batch)>,
    pub start: i64,
    pub high_watermark: i64,
    pub leader_epoch: i32,
    pub max_records: Option<usize>,
    pub rejected_record: Option<i64>,
    pub unreadable: bool,
    /// Where each epoch after the first begins.
    epoch_starts: Vec<i64>,
    producers: BTreeMap<i64, Batch>,
}

impl Partition {
    pub fn end(&self) -> i64 {
        self.log.last().map_or(0, |(base, batch)| base + batch.records.len() as i64)
    }

    /// Appends without replicating.
    pub fn append(&mut self, batch: Batch) -> Outcome {
        if self.max_records.is_some_and(|max| batch.records.len() > max) {
            return Outcome::TooLarge;
        } else if self.rejected_record.is_some_and(|record| batch.records.contains(&record)) {
            return Outcome::Invalid;
        }
        match self.producers.get(&batch.producer_id) {
            Some(last) if (last.epoch, last.records.len()) == (batch.epoch, batch.records.len()) => {
                let is_original =
                    |old: &Batch| (old.producer_id, old.epoch) == (batch.producer_id, batch.epoch);
                Outcome::Stored(Offset(self.log.iter().rfind(|(_, old)| is_original(old)).unwrap().0))
            }
            Some(last) if last.epoch >= batch.epoch => Outcome::Fenced,
            _ => {
                self.producers.insert(batch.producer_id, batch.clone());
                let base = self.end();
                self.log.push((base, batch));
                Outcome::Stored(Offset(base))
            }
        }
    }

    pub fn replicate(&mut self) {
        self.high_watermark = self.end();
    }

    /// Forgets producers by the timestamps of their records, not by when they wrote.
    pub fn sweep(&mut self, now_ms: i64) {
        self.producers.retain(|_, last| now_ms - last.newest_timestamp_ms < EXPIRY_MS);
    }

    /// A follower takes over. It lacks what was not replicated, and rebuilds its producers from its log.
    pub fn fail_over(&mut self) {
        self.leader_epoch += 1;
        self.log.retain(|(base, _)| *base < self.high_watermark);
        let end = self.end();
        self.epoch_starts.push(end);
        self.epoch_starts.iter_mut().for_each(|start| *start = end.min(*start));
        self.producers = self.log.iter().map(|(_, batch)| (batch.producer_id, batch.clone())).collect();
    }

    /// A replica that lacks the last `batches` takes over, though they were acknowledged.
    pub fn lose(&mut self, batches: usize) {
        self.log.truncate(self.log.len().saturating_sub(batches));
        self.high_watermark = self.high_watermark.min(self.end());
        self.fail_over();
    }

    /// What an audit concludes.
    pub fn has_lost(&self, receipt: &Receipt) -> bool {
        let epoch_end = self.epoch_starts.get(receipt.reign as usize).copied().unwrap_or(self.end());
        let is_other =
            !self.headers(Offset(receipt.offset)).next().is_some_and(|found| receipt.is_for(&found));
        epoch_end <= receipt.offset && (self.end() <= receipt.offset || is_other)
    }

    pub fn answer(&self, question: Question, wall_clock_ms: i64) -> Answer {
        match question {
            Question::HighWatermark => Answer::Offset(Offset(self.high_watermark)),
            Question::LogEnd => Answer::Offset(Offset(self.end())),
            Question::Start => Answer::Offset(Offset(self.start)),
            Question::Producers => {
                let known = self.producers.values().filter(|_| !self.unreadable).map(|last| KnownProducer {
                    id: ProducerId(last.producer_id),
                    epoch: last.epoch.into(),
                    last_timestamp_ms: last.newest_timestamp_ms,
                });
                Answer::Producers { known: known.collect(), wall_clock_ms }
            }
            Question::Batches { .. } if self.unreadable => Answer::Unreadable,
            Question::Batches { from, .. } if from.0 < self.start => Answer::Deleted,
            Question::Batches { from, .. } => Answer::Batches(self.headers(from).take(3).collect()),
        }
    }

    /// What a consumer reads from an offset.
    pub fn headers(&self, from: Offset) -> impl Iterator<Item = Header> {
        let headers = self.log.iter().map(|(base, batch)| Header {
            base: Offset(*base),
            end: Offset(base + batch.records.len() as i64),
            producer_id: batch.producer_id,
            epoch: batch.epoch,
            size_bytes: batch.records.len(),
        });
        headers.filter(move |header| header.end > from && header.end.0 <= self.high_watermark)
    }
}
