//! Builds a round's batches, makes their intents durable, and sends them.

use std::time::Instant;

use dormouse_net::client::{Error, OffsetQuery, ResponseError};
use log::warn;

use super::{DISK_PAUSE, LINGER, LegId, Route};
use crate::lane::SourceError;
use crate::position::Intent;
use crate::rebatch::{ORIGIN_HEADER, Unstamped};
use crate::stream::{Need, Outcome};

/// Each batch counts for this much more in a round, for its intent and its place in the request.
const BATCH_OVERHEAD_BYTES: usize = 2 << 10;

/// The batches of one round.
#[derive(Default)]
struct Cargo {
    legs: Vec<LegId>,
    batches: Vec<Unstamped>,
    size_bytes: usize,
}

impl Cargo {
    fn add(&mut self, leg: LegId, batch: Unstamped) {
        self.size_bytes += batch.size_bytes() + BATCH_OVERHEAD_BYTES;
        self.legs.push(leg);
        self.batches.push(batch);
    }
}

impl Route {
    pub(super) async fn send(&mut self) {
        let began = Instant::now();
        let (mut cargo, mut visited, mut backlog) = (Cargo::default(), 0, false);
        while visited < self.lanes.len() && cargo.size_bytes < self.round_bytes {
            match self.load(visited, &mut cargo).await {
                Ok(more) => backlog |= more,
                Err(error) => self.lanes[visited].report_unreadable(&error, Instant::now() + DISK_PAUSE),
            }
            visited += 1;
        }
        if self.next_span_at <= began && !cargo.legs.is_empty() && !backlog && visited == self.lanes.len() {
            self.next_span_at = began + LINGER;
        }
        self.issue_tickets(&cargo.legs).await;
        let must_save = cargo.legs.iter().any(|leg| matches!(self.leg(*leg), Some((_, Need::Save))));
        if !must_save || self.save().await {
            self.deliver(cargo).await;
        }
        // The lanes that did not fit go first next time.
        self.lanes.rotate_left(visited);
    }

    fn leg(&self, leg: LegId) -> Option<(&Intent, Need)> {
        self.lanes[leg.lane]
            .stream
            .needs(Instant::now())
            .find(|(intent, _)| intent.partition == leg.partition)
    }

    /// Adds what the lane at `at` has to send. Returns whether it had to leave records behind.
    async fn load(&mut self, at: usize, cargo: &mut Cargo) -> Result<bool, SourceError> {
        let (lane, now) = (&mut self.lanes[at], Instant::now());
        let Some(upstream) = self.centre.upstream(lane.topic.name()) else { return Ok(false) };
        if lane.due(now, self.next_span_at).is_none_or(|due| now < due) {
            return Ok(false);
        }
        if let Some(span) = lane.span() {
            let available = span.end;
            for (partition, batch) in lane.begin(&self.node, span, upstream.reigns.len()).await? {
                cargo.add(LegId { lane: at, partition }, batch);
            }
            return Ok(lane.stream.next() < available);
        }
        let ready =
            lane.stream.needs(now).filter(|(_, need)| matches!(need, Need::Ticket | Need::Save | Need::Send));
        for intent in ready.map(|(intent, _)| intent.clone()).collect::<Vec<_>>() {
            match lane.rebuild(&self.node, &intent).await? {
                Some(batch) => cargo.add(LegId { lane: at, partition: intent.partition }, batch),
                None => lane.stream.sent(intent.partition, Outcome::Stored, now),
            }
        }
        Ok(false)
    }

    async fn issue_tickets(&mut self, legs: &[LegId]) {
        let needs_ticket = |route: &Self, leg: &LegId| matches!(route.leg(*leg), Some((_, Need::Ticket)));
        let lacks_floor =
            |leg: &LegId| self.centre.floor(self.lanes[leg.lane].topic.name(), leg.partition).is_none();
        let floorless: Vec<_> =
            legs.iter().copied().filter(|leg| needs_ticket(self, leg) && lacks_floor(leg)).collect();
        let floors = self.centre.client.offsets(&self.targets(&floorless), OffsetQuery::HighWatermark).await;
        for (leg, floor) in floorless.into_iter().zip(floors) {
            match floor {
                Ok(floor) => self.centre.set_floor(self.lanes[leg.lane].topic.name(), leg.partition, floor),
                Err(error) => self.fail(leg, &error),
            }
        }

        let mut failure = None;
        for leg in legs {
            if !needs_ticket(self, leg) {
                continue;
            }
            let lane = &mut self.lanes[leg.lane];
            if !lane.stream.has_producer() && failure.is_none() {
                match self.centre.client.new_producer_id().await {
                    Ok(id) => lane.stream.set_producer(id),
                    Err(error) => failure = Some(error),
                }
            }
            match &failure {
                Some(error) if !lane.stream.has_producer() => self.fail(*leg, error),
                _ => lane.stream.issue_tickets(Instant::now(), |partition| {
                    self.centre.floor(lane.topic.name(), partition)
                }),
            }
        }
    }

    async fn deliver(&mut self, cargo: Cargo) {
        let (mut legs, mut batches) = (Vec::new(), Vec::new());
        for (leg, batch) in cargo.legs.into_iter().zip(cargo.batches) {
            let Some((intent @ &Intent { ticket: Some(ticket), .. }, Need::Send)) = self.leg(leg) else {
                continue;
            };
            if intent.marked {
                warn!(
                    "{}: the centre may already hold offsets {} to {}; sending them with the header {ORIGIN_HEADER}",
                    self.lanes[leg.lane],
                    intent.from,
                    intent.to - 1
                );
            }
            let (bytes, record_count) = batch.stamp(ticket);
            legs.push((leg, record_count));
            batches.push((self.target(leg), bytes));
        }
        let began = Instant::now();
        let results = self.centre.client.produce(&batches).await;
        if !results.is_empty() && results.iter().all(Result::is_ok) {
            self.centre.answered_in(began.elapsed());
        }
        for ((leg, record_count), result) in legs.into_iter().zip(results) {
            let lane = &mut self.lanes[leg.lane];
            lane.stream.sent(
                leg.partition,
                result.as_ref().map_or_else(outcome, |_| Outcome::Stored),
                Instant::now(),
            );
            match result {
                Ok(base) => {
                    self.centre.set_floor(lane.topic.name(), leg.partition, base + record_count.into())
                }
                Err(error) => {
                    self.centre.suspect(&error);
                    lane.report_failure(&error);
                }
            }
        }
    }
}

/// What an error says about the batch. Any that is not known to precede the append leaves it in doubt.
fn outcome(error: &Error) -> Outcome {
    use ResponseError::*;
    match error {
        Error::Unreachable { .. } | Error::Unsupported { .. } | Error::NoLeader => Outcome::NotStored,
        Error::Refused { code, .. } => match code {
            NotEnoughReplicas | TopicAuthorizationFailed | ClusterAuthorizationFailed => Outcome::NotStored,
            MessageTooLarge | RecordListTooLarge => Outcome::TooLarge,
            InvalidRecord | InvalidTimestamp | CorruptMessage => Outcome::Invalid,
            OutOfOrderSequenceNumber | InvalidProducerEpoch | UnknownProducerId => Outcome::Fenced,
            _ => Outcome::Unclear,
        },
        _ => Outcome::Unanswered,
    }
}
