//! *bulk*: one batching producer, then one consumer that reads it all.

use std::collections::VecDeque;
use std::process;
use std::time::{Duration, Instant};

use dormouse_harness::{Client, Producer, once_in_order};
use dormouse_records::{Batches, Codec};

use crate::TOPIC;
use crate::brokers::Broker;
use crate::meter::{Meter, Sample};

pub const PARTITIONS: i32 = 8;
/// A request holds a batch for each partition. With office readings that is just under 1 MiB, the most that
/// stock producers send.
const BATCH_RECORDS: usize = 900;
const REQUEST_RECORDS: usize = BATCH_RECORDS * PARTITIONS as usize;
/// The most that an idempotent producer may have.
const REQUESTS_IN_FLIGHT: usize = 5;
/// One pass over compressed batches is too short to time, so passes are repeated for this long.
const SHORTEST_READ: Duration = Duration::from_secs(1);

/// The data cut into batches, which the requests go round and round.
pub struct Plan<'a> {
    batches: Vec<Vec<&'a str>>,
    requests: usize,
}

impl<'a> Plan<'a> {
    /// A plan for at least `records` records.
    pub fn new(lines: &'a [String], records: u32) -> Self {
        let mut endless = lines.iter().map(String::as_str).cycle();
        let batches =
            (0..lines.len().div_ceil(BATCH_RECORDS)).map(|_| endless.by_ref().take(BATCH_RECORDS).collect());
        Self { batches: batches.collect(), requests: (records as usize).div_ceil(REQUEST_RECORDS) }
    }

    pub fn records(&self) -> usize {
        self.requests * REQUEST_RECORDS
    }

    fn batch_number(&self, request: usize, partition: i32) -> usize {
        (request + partition as usize * self.batches.len() / PARTITIONS as usize) % self.batches.len()
    }
}

/// One round of at least `records` records.
pub fn run(broker: &Broker, lines: &[String], records: u32, codec: Codec) -> Vec<(&'static str, Sample)> {
    let (plan, starts) = (Plan::new(lines, records), broker.end_offsets(PARTITIONS));
    let samples =
        vec![(" write", write(broker, &plan, codec, || ())), (" read", read(broker, &plan, &starts))];
    read_back(broker, &plan, &starts);
    samples
}

/// Batches are built and compressed beforehand, so that the producer is not the limit.
/// The round lasts until `finish` has returned.
pub fn write(broker: &Broker, plan: &Plan, codec: Codec, finish: impl FnOnce()) -> Sample {
    let mut client = Client::connect(broker.address());
    let producer = client.new_producer();
    let built = plan.batches.iter().map(|values| producer.clone().batch(codec, None, values.iter().copied()));
    let built: Vec<_> = built.collect();
    // Sequences count in each partition separately.
    let mut producers: Vec<Producer> = vec![producer; PARTITIONS as usize];
    let (mut in_flight, mut latencies) = (VecDeque::new(), Vec::new());

    let meter = Meter::start(broker, process::id());
    while latencies.len() < plan.requests {
        let request = latencies.len() + in_flight.len();
        if request < plan.requests && in_flight.len() < REQUESTS_IN_FLIGHT {
            let batches = (0..).zip(&mut producers).map(|(partition, producer)| {
                (partition, producer.renumbered(&built[plan.batch_number(request, partition)]))
            });
            in_flight.push_back(Instant::now());
            client.send_batches(TOPIC, batches);
        } else {
            client.acknowledgement().unwrap();
            latencies.extend(in_flight.pop_front().map(|sent_at| sent_at.elapsed()));
        }
    }
    finish();
    meter.stop()(plan.records(), latencies)
}

/// Only the headers of batches are looked at, so that the consumer is not the limit.
fn read(broker: &Broker, plan: &Plan, starts: &[i64]) -> Sample {
    let mut client = Client::connect(broker.address());
    let ends = broker.end_offsets(PARTITIONS);
    let (mut passes, mut latencies) = (0, Vec::new());

    let meter = Meter::start(broker, process::id());
    let deadline = Instant::now() + SHORTEST_READ;
    while Instant::now() < deadline {
        read_once(&mut client, starts.to_vec(), &ends, &mut latencies);
        passes += 1;
    }
    meter.stop()(passes * plan.records(), latencies)
}

fn read_once(client: &mut Client, mut positions: Vec<i64>, ends: &[i64], latencies: &mut Vec<Duration>) {
    while positions != ends {
        let before = positions.clone();
        latencies.push(fetch_once(client, &mut positions, ends));
        assert_ne!(positions, before, "a fetch brought nothing");
    }
}

/// Moves `positions` on by one fetch, and returns how long that took.
pub fn fetch_once(client: &mut Client, positions: &mut [i64], ends: &[i64]) -> Duration {
    let unfinished =
        (0..).zip(positions.iter().copied()).filter(|&(partition, at)| at < ends[partition as usize]);
    let asked_at = Instant::now();
    for (partition, bytes) in client.fetch(TOPIC, unfinished) {
        if let Some(last) = Batches::new(&bytes).last() {
            positions[partition as usize] = last.end_offset().0;
        }
    }
    asked_at.elapsed()
}

/// Checks that the log holds, from `starts` on, just what was acknowledged, in order.
fn read_back(broker: &Broker, plan: &Plan, starts: &[i64]) {
    let mut client = Client::connect(broker.address());
    for (partition, &start) in (0..).zip(starts) {
        let sent =
            (0..plan.requests).flat_map(|request| &plan.batches[plan.batch_number(request, partition)]);
        let stored = client.read(TOPIC, partition, start);
        let stored: Vec<_> = stored.iter().map(|record| &*record.value).collect();
        once_in_order(&sent.copied().collect::<Vec<_>>(), &stored).unwrap();
    }
}
