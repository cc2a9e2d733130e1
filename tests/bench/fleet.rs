//! *fleet*: many connections that each send one keyed reading, and wait for it to be acknowledged.

use std::collections::BTreeSet;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use dormouse_harness::{Client, PATIENCE, Process, Producer, once_in_order, peer_path};
use dormouse_records::Codec;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::TOPIC;
use crate::brokers::Broker;
use crate::meter::{Meter, Sample};

#[derive(Clone, Copy)]
pub struct Shape {
    pub senders: usize,
    pub partitions: i32,
    pub is_keyed: bool,
    /// How often each sends, unless that is as soon as it is answered.
    pub every: Option<Duration>,
}

impl Shape {
    pub const FLEET: Shape = Shape { senders: 200, partitions: 32, is_keyed: true, every: None };
}

/// What one sender sends. `tests/peers/franz/fleet.go` follows the same plan.
struct Plan<'a> {
    key: Option<String>,
    /// It has several only if there are more than senders, and then takes them in turn.
    partitions: Vec<i32>,
    first_line: usize,
    lines: &'a [String],
}

impl<'a> Plan<'a> {
    fn new(shape: Shape, sender: usize, lines: &'a [String]) -> Self {
        // Senders start far apart, so that a compressor finds no copies among neighbouring records.
        let first_line = sender * lines.len() / shape.senders;
        let partitions =
            (sender as i32 % shape.partitions..shape.partitions).step_by(shape.senders).collect();
        Self { key: shape.is_keyed.then(|| format!("sensor-{sender}")), partitions, first_line, lines }
    }

    fn reading(&self, number: usize) -> &'a str {
        &self.lines[(self.first_line + number) % self.lines.len()]
    }
}

struct Sender<'a> {
    plan: Plan<'a>,
    client: Client,
    /// One for each of its partitions.
    producers: Vec<Producer>,
    sent: usize,
    sent_at: Instant,
}

impl Sender<'_> {
    fn send(&mut self) {
        let turn = self.sent % self.producers.len();
        let batch =
            self.producers[turn].batch(Codec::None, self.plan.key.as_deref(), [self.plan.reading(self.sent)]);
        self.sent += 1;
        self.sent_at = Instant::now();
        self.client.send_batches(TOPIC, [(self.plan.partitions[turn], batch)]);
    }
}

/// One round from one thread, at one write and one read a reading.
pub fn run(broker: &Broker, shape: Shape, lines: &[String], duration: Duration) -> Sample {
    let starts = broker.end_offsets(shape.partitions);
    let poller = epoll::create(CreateFlags::CLOEXEC).unwrap();
    let connect = |number| {
        let plan = Plan::new(shape, number, lines);
        let mut client = Client::connect_to_leader(broker.address(), TOPIC, plan.partitions[0]);
        epoll::add(&poller, client.socket(), EventData::new_u64(number as u64), EventFlags::IN).unwrap();
        let producers = vec![client.new_producer(); plan.partitions.len()];
        Sender { plan, client, producers, sent: 0, sent_at: Instant::now() }
    };
    let mut senders: Vec<_> = (0..shape.senders).map(connect).collect();
    let (mut latencies, mut ready) = (Vec::new(), Vec::with_capacity(shape.senders));

    let meter = Meter::start(broker, process::id());
    let (start, every) = (Instant::now(), shape.every.unwrap_or_default());
    // Those that wait for their turn, spread evenly over the interval.
    let mut idle: BTreeSet<_> = (0..shape.senders)
        .map(|number| (start + every * number as u32 / shape.senders as u32, number))
        .collect();
    let mut unfinished = shape.senders;
    while unfinished > 0 {
        let pause = idle.first().map_or(PATIENCE, |(at, _)| at.saturating_duration_since(Instant::now()));
        let timeout = pause.try_into().unwrap();
        let count =
            rustix::io::retry_on_intr(|| epoll::wait(&poller, spare_capacity(&mut ready), Some(&timeout)));
        assert!(count.unwrap() > 0 || pause < PATIENCE, "the broker stopped answering");
        for number in ready.drain(..).map(|event| event.data.u64() as usize) {
            let sender = &mut senders[number];
            sender.client.acknowledgement().unwrap();
            let now = Instant::now();
            latencies.push(now - sender.sent_at);
            match shape.every {
                _ if now >= start + duration => unfinished -= 1,
                Some(every) => _ = idle.insert((sender.sent_at + every, number)),
                None => sender.send(),
            }
        }
        while let Some(&(at, number)) = idle.first().filter(|&&(at, _)| at <= Instant::now()) {
            idle.remove(&(at, number));
            senders[number].send();
        }
    }
    let sample = meter.stop()(latencies.len(), latencies);

    read_back(broker, shape, lines, &starts, senders.iter().map(|sender| sender.sent));
    sample
}

/// One round from a stock client, to confirm that the figures do not depend on our own.
pub fn run_on_franz(broker: &Broker, lines: &[String], duration: Duration) -> Sample {
    let shape @ Shape { senders, partitions, .. } = Shape::FLEET;
    let starts = broker.end_offsets(partitions);
    let mut command = Command::new(peer_path("franz"));
    command.args(["fleet", "-topic", TOPIC, "-broker", &broker.address().to_string()]);
    command.args([format!("-senders={senders}"), format!("-partitions={partitions}")]);
    command.arg(format!("-duration={}ms", duration.as_millis()));
    let mut franz = Process::spawn(&mut command, lines.join("\n"));

    franz.wait_for_log("ready");
    let meter = Meter::start(broker, franz.id());
    franz.resume();
    std::thread::sleep(duration);
    franz.wait_for_log("done");
    let sample = meter.stop();
    franz.resume();
    let latencies_us: Vec<Vec<u64>> = serde_json::from_str(&franz.wait().success()).unwrap();

    // Each client's first reading was not timed.
    read_back(broker, shape, lines, &starts, latencies_us.iter().map(|timed| timed.len() + 1));
    let latencies: Vec<_> = latencies_us.into_iter().flatten().map(Duration::from_micros).collect();
    sample(latencies.len(), latencies)
}

/// Checks that the log holds, from `starts` on, just what each sender had acknowledged, in order.
fn read_back(
    broker: &Broker,
    shape: Shape,
    lines: &[String],
    starts: &[i64],
    acknowledged: impl Iterator<Item = usize>,
) {
    let plans: Vec<_> =
        acknowledged.enumerate().map(|(sender, count)| (Plan::new(shape, sender, lines), count)).collect();
    for (partition, &start) in (0..).zip(starts) {
        let mut sent = Vec::new();
        for (plan, count) in &plans {
            let turn = plan.partitions.iter().position(|&own| own == partition).unwrap_or(*count);
            sent.extend(
                (turn..*count)
                    .step_by(plan.partitions.len())
                    .map(|number| (plan.key.as_deref(), plan.reading(number))),
            );
        }
        let stored =
            Client::connect_to_leader(broker.address(), TOPIC, partition).read(TOPIC, partition, start);
        let mut stored: Vec<_> =
            stored.iter().map(|record| (record.key.as_deref(), &*record.value)).collect();
        for records in [&mut sent, &mut stored] {
            // Without keys, senders cannot be told apart, so their order is not checked.
            records.sort_by_key(|&(key, value)| key.unwrap_or(value));
        }
        once_in_order(&sent, &stored).unwrap();
    }
}
