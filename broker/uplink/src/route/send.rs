//! Builds a round's batches, makes their intents durable, and sends them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_base::throttled;
use dormouse_net::client::{Error, OffsetQuery, ResponseError, ip_bytes};

use super::{DISK_PAUSE, LegId, Route};
use crate::corrections::Corrections;
use crate::lane::{Lane, SourceError};
use crate::pack::{Method, Unstamped};
use crate::position::{Intent, Kept};
use crate::rebatch::{ORIGIN_HEADER, Recipe, Room};
use crate::stream::{Need, Outcome};

/// A round should take a few seconds, so that a priority topic never waits long behind a backlog. A link that
/// cannot move the first window in that time counts as slow.
pub(super) const FIRST_WINDOW_BYTES: usize = 256 << 10;
const MIN_WINDOW_BYTES: usize = 16 << 10;
const QUICK_ROUND: Duration = Duration::from_secs(2);
const SLOW_ROUND: Duration = Duration::from_secs(6);
/// The most that a batch inflates to, which the centre and its consumers may have to hold. A partition moves
/// one batch in each round trip, so where that is long, batches are larger.
const MAX_PLAIN_BYTES: usize = 4_000_000;
const MAX_FAR_PLAIN_BYTES: usize = 12_000_000;
const FAR: Duration = Duration::from_millis(200);
/// So few records, in a round so empty, are always worth compressing thoroughly.
const FEW_RECORDS: i64 = 128;
const EMPTY_ROUND_BYTES: usize = 16 << 10;
/// More than a request and its response take for each batch.
const ENTRY_BYTES: usize = 256;
/// Each batch counts for this much more in a round, for its intent and its place in the request.
const BATCH_OVERHEAD_BYTES: usize = 2 << 10;

/// The batches of one round.
#[derive(Default)]
struct Cargo {
    legs: Vec<LegId>,
    batches: Vec<Unstamped>,
    size_bytes: usize,
    /// What will go over the link.
    wire_bytes: usize,
}

impl Cargo {
    fn add(&mut self, leg: LegId, batch: Unstamped) {
        self.size_bytes += batch.size_bytes() + BATCH_OVERHEAD_BYTES;
        self.wire_bytes += batch.size_bytes() + ENTRY_BYTES;
        self.legs.push(leg);
        self.batches.push(batch);
    }
}

impl Route {
    pub(super) async fn send(&mut self) {
        let (began, allowance) = (Instant::now(), self.allowance());
        let corrections = self.shared.timekeeper.corrections(&self.shared.table).await;
        let link_bytes = self.window_bytes.min(clamp(allowance.bytes_in(QUICK_ROUND.as_secs())));
        let max_plain_bytes =
            if self.round_trip > FAR && !self.is_frugal() { MAX_FAR_PLAIN_BYTES } else { MAX_PLAIN_BYTES };
        let (mut cargo, mut visited, mut backlog) = (Cargo::default(), 0, false);
        while visited < self.lanes.len()
            && cargo.size_bytes < self.round_bytes()
            && cargo.wire_bytes < link_bytes
        {
            let left_bytes = clamp(allowance.left_bytes(self.lanes[visited].has_priority, began));
            // Compression is not counted on to stay within the quota. The rate is kept by the pause that follows.
            let plain_bytes =
                left_bytes.saturating_sub(cargo.wire_bytes + ENTRY_BYTES).min(clamp(allowance.bytes_in(20)));
            let room = Room {
                plain_bytes: plain_bytes.min(max_plain_bytes),
                packed_bytes: link_bytes.min(self.round_bytes()),
            };
            match self.load(visited, room, &corrections, &mut cargo).await {
                Ok(more) => backlog |= more,
                Err(error) => self.lanes[visited].report_unreadable(&error, Instant::now() + DISK_PAUSE),
            }
            visited += 1;
        }
        if self.next_span_at <= began && !cargo.legs.is_empty() && !backlog && visited == self.lanes.len() {
            self.next_span_at = began + self.settings.delay;
        }
        self.issue_tickets(&cargo.legs).await;
        // Bytes are paid for before they are sent, so that a power cut cannot give them back.
        let must_save = allowance.is_limited() && !cargo.legs.is_empty()
            || cargo.legs.iter().any(|leg| matches!(self.leg(*leg), Some((_, Need::Save))));
        if !must_save || self.save(ip_bytes(cargo.wire_bytes)).await {
            self.deliver(cargo).await;
        }
        // The lanes that did not fit go first next time, among those of their rank.
        let (urgent, others) = {
            let urgent = self.lanes.partition_point(|lane| lane.has_priority);
            self.lanes.split_at_mut(urgent)
        };
        others.rotate_left(visited.saturating_sub(urgent.len()));
        urgent.rotate_left(visited.min(urgent.len()));
    }

    /// Whether bytes cost more than work does.
    fn is_frugal(&self) -> bool {
        self.allowance().is_limited() || self.window_bytes < FIRST_WINDOW_BYTES
    }

    fn leg(&self, leg: LegId) -> Option<(&Intent, Need)> {
        self.lanes[leg.lane]
            .stream
            .needs(Instant::now())
            .find(|(intent, _)| intent.partition == leg.partition)
    }

    /// Adds what the lane at `at` has to send. Returns whether it had to leave records behind.
    async fn load(
        &mut self,
        at: usize,
        room: Room,
        corrections: &Arc<Corrections>,
        cargo: &mut Cargo,
    ) -> Result<bool, SourceError> {
        let (lane, now) = (&self.lanes[at], Instant::now());
        if !self.is_open(lane, now)
            || room.plain_bytes == 0
            || lane.due(now, self.next_span_at).is_none_or(|due| now < due)
        {
            return Ok(false);
        }
        let is_small = lane.partition.high_watermark() - lane.stream.owed_from() <= FEW_RECORDS
            && cargo.size_bytes < EMPTY_ROUND_BYTES;
        let is_thorough = is_small || self.is_frugal();
        let node = &self.shared.node;
        let recipe = Recipe {
            source_partition: lane.partition.index(),
            origin: lane.origin(node),
            marks_all: self.settings.origin_header,
            method: Method { codec: self.settings.codec, is_thorough },
            corrections: corrections.clone(),
            buffer_bytes: (self.round_bytes() / 2).min(512 << 10),
        };
        let mut add = |lane: &mut Lane, intent: Intent, batch| {
            if let Some(reason) = self.centre.would_delete(&lane.remote, &intent, &batch, node.clock().now())
            {
                lane.keep(Kept { from: intent.from, to: intent.end, reason });
            }
            cargo.add(LegId { lane: at, partition: intent.partition }, batch);
        };
        let lane = &mut self.lanes[at];
        if let Some((span, upstream)) = lane.span().zip(self.centre.upstream(&lane.remote)) {
            let (available, partitions) = (span.end, upstream.reigns.len() as i32);
            for (intent, batch) in lane.begin(node, span, room, partitions, recipe).await? {
                add(lane, intent, batch);
            }
            return Ok(lane.stream.next() < available);
        }
        let ready =
            lane.stream.needs(now).filter(|(_, need)| matches!(need, Need::Ticket | Need::Save | Need::Send));
        for intent in ready.map(|(intent, _)| intent.clone()).collect::<Vec<_>>() {
            match lane.rebuild(node, &intent, recipe.clone()).await? {
                Some(batch) => add(lane, intent, batch),
                None => lane.stream.pass_over(intent.partition),
            }
        }
        Ok(false)
    }

    async fn issue_tickets(&mut self, legs: &[LegId]) {
        let needs_ticket = |route: &Self, leg: &LegId| matches!(route.leg(*leg), Some((_, Need::Ticket)));
        let lacks_floor =
            |leg: &LegId| self.centre.floor(&self.lanes[leg.lane].remote, leg.partition).is_none();
        let mut floorless: Vec<_> =
            legs.iter().copied().filter(|leg| needs_ticket(self, leg) && lacks_floor(leg)).collect();
        // A round trip that is made anyway also serves the lanes that wait for a later round.
        let waiting: Vec<_> = (self.open_lanes(Instant::now()).filter(|(_, lane)| lane.span().is_some()))
            .filter_map(|(at, lane)| {
                let partitions = self.centre.upstream(&lane.remote)?.reigns.len() as i32;
                Some(LegId { lane: at, partition: lane.partition.index() % partitions })
            })
            .collect();
        if !floorless.is_empty() {
            floorless.extend(waiting.iter().copied().filter(lacks_floor));
        }
        let mut asked = HashSet::new();
        let (floorless, sharing): (Vec<_>, Vec<_>) = floorless
            .into_iter()
            .partition(|leg| asked.insert((&self.lanes[leg.lane].remote, leg.partition)));
        let floors = self.centre.client.offsets(&self.targets(&floorless), OffsetQuery::HighWatermark).await;
        for (leg, floor) in floorless.into_iter().zip(floors) {
            match floor {
                Ok(floor) => self.centre.set_floor(&self.lanes[leg.lane].remote, leg.partition, floor),
                Err(error) => {
                    let alike = sharing.iter().filter(|it| {
                        it.partition == leg.partition
                            && self.lanes[it.lane].remote == self.lanes[leg.lane].remote
                    });
                    alike
                        .copied()
                        .chain([leg])
                        .collect::<Vec<_>>()
                        .into_iter()
                        .for_each(|leg| self.fail(leg, &error));
                }
            }
        }

        let lacks_producer =
            |leg: &&LegId| needs_ticket(self, leg) && !self.lanes[leg.lane].stream.has_producer();
        let mut lanes: Vec<_> = legs.iter().filter(lacks_producer).map(|leg| leg.lane).collect();
        lanes.dedup();
        if !lanes.is_empty() {
            lanes.extend(
                waiting.iter().map(|leg| leg.lane).filter(|lane| !self.lanes[*lane].stream.has_producer()),
            );
        }
        let (ids, failure) = self.centre.client.new_producer_ids(lanes.len()).await;
        lanes.into_iter().zip(ids).for_each(|(lane, id)| self.lanes[lane].stream.set_producer(id));
        for leg in legs {
            if !needs_ticket(self, leg) {
                continue;
            }
            let lane = &mut self.lanes[leg.lane];
            match &failure {
                Some(error) if !lane.stream.has_producer() => self.fail(*leg, error),
                _ => lane
                    .stream
                    .issue_tickets(Instant::now(), |partition| self.centre.floor(&lane.remote, partition)),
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
                throttled!(
                    Warn,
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
        drop(batches);
        let (time, is_answered) = (began.elapsed(), !results.is_empty() && results.iter().all(Result::is_ok));
        if is_answered {
            self.centre.answered_in(time);
            self.round_trip = time;
        }
        if time > SLOW_ROUND && cargo.wire_bytes > MIN_WINDOW_BYTES {
            self.window_bytes = (self.window_bytes.min(cargo.wire_bytes) / 2).max(MIN_WINDOW_BYTES);
        } else if is_answered && time < QUICK_ROUND {
            self.window_bytes = self.window_bytes.max(3 * cargo.wire_bytes);
        }
        for ((leg, record_count), result) in legs.into_iter().zip(results) {
            let lane = &mut self.lanes[leg.lane];
            lane.stream.sent(
                leg.partition,
                result.as_ref().map_or_else(outcome, |base| Outcome::Stored(*base)),
                Instant::now(),
            );
            match result {
                Ok(base) => self.centre.set_floor(&lane.remote, leg.partition, base + record_count.into()),
                Err(error) => {
                    if outcome(&error) == Outcome::Unanswered && cargo.wire_bytes > MIN_WINDOW_BYTES {
                        lane.stream.upload_broke(leg.partition);
                    }
                    if !matches!(outcome(&error), Outcome::TooLarge | Outcome::Invalid) {
                        self.centre.suspect(&error);
                    }
                    if let Err(failure) =
                        lane.bury(&self.shared.node, leg.partition, &error.to_string()).await
                    {
                        throttled!(Warn, "{lane}: cannot write a dead letter: {failure}");
                    }
                    lane.report_failure(&error);
                }
            }
        }
    }
}

fn clamp(bytes: u64) -> usize {
    bytes.try_into().unwrap_or(usize::MAX)
}

/// What an error says about the batch. Any that is not known to precede the append leaves it in doubt.
fn outcome(error: &Error) -> Outcome {
    use ResponseError::*;
    match error {
        Error::Unreachable { .. } | Error::Denied { .. } | Error::Unsupported { .. } | Error::NoLeader => {
            Outcome::NotStored
        }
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
