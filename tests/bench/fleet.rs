//! *fleet*: many connections that each send one keyed reading, and wait for it to be acknowledged.

use std::process::{self, Command};
use std::time::{Duration, Instant};

use dormouse_harness::{Client, PATIENCE, Process, Producer, once_in_order, peer_path};
use dormouse_records::Codec;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::TOPIC;
use crate::brokers::Broker;
use crate::meter::{Meter, Sample};

pub const PARTITIONS: i32 = 32;
const SENDERS: usize = 200;

/// What one sender sends. `tests/peers/franz/fleet.go` follows the same plan.
struct Plan<'a> {
    key: String,
    partition: i32,
    first_line: usize,
    lines: &'a [String],
}

impl<'a> Plan<'a> {
    fn new(sender: usize, lines: &'a [String]) -> Self {
        // Senders start far apart, so that a compressor finds no copies among neighbouring records.
        let first_line = sender * lines.len() / SENDERS;
        Self { key: format!("sensor-{sender}"), partition: sender as i32 % PARTITIONS, first_line, lines }
    }

    fn reading(&self, number: usize) -> &'a str {
        &self.lines[(self.first_line + number) % self.lines.len()]
    }
}

struct Sender<'a> {
    plan: Plan<'a>,
    client: Client,
    producer: Producer,
    sent: usize,
    sent_at: Instant,
}

impl Sender<'_> {
    fn send(&mut self) {
        let batch = self.producer.batch(Codec::None, Some(&self.plan.key), [self.plan.reading(self.sent)]);
        self.sent += 1;
        self.sent_at = Instant::now();
        self.client.send_batches(TOPIC, [(self.plan.partition, batch)]);
    }
}

/// One round from one thread, at one write and one read a reading.
pub fn run(broker: &Broker, lines: &[String], duration: Duration) -> Sample {
    let starts = broker.end_offsets(PARTITIONS);
    let poller = epoll::create(CreateFlags::CLOEXEC).unwrap();
    let connect = |number| {
        let mut client = Client::connect(broker.address());
        epoll::add(&poller, client.socket(), EventData::new_u64(number as u64), EventFlags::IN).unwrap();
        let producer = client.new_producer();
        Sender { plan: Plan::new(number, lines), client, producer, sent: 0, sent_at: Instant::now() }
    };
    let mut senders: Vec<_> = (0..SENDERS).map(connect).collect();
    let (mut latencies, mut ready) = (Vec::new(), Vec::with_capacity(SENDERS));

    let meter = Meter::start(broker, process::id());
    let deadline = Instant::now() + duration;
    senders.iter_mut().for_each(Sender::send);
    let mut waiting = SENDERS;
    while waiting > 0 {
        let timeout = PATIENCE.try_into().unwrap();
        let count =
            rustix::io::retry_on_intr(|| epoll::wait(&poller, spare_capacity(&mut ready), Some(&timeout)));
        assert!(count.unwrap() > 0, "the broker stopped answering");
        for event in ready.drain(..) {
            let sender = &mut senders[event.data.u64() as usize];
            sender.client.acknowledgement().unwrap();
            let now = Instant::now();
            latencies.push(now - sender.sent_at);
            if now < deadline { sender.send() } else { waiting -= 1 }
        }
    }
    let sample = meter.stop()(latencies.len(), latencies);

    read_back(broker, lines, &starts, senders.iter().map(|sender| sender.sent));
    sample
}

/// One round from a stock client, to confirm that the figures do not depend on our own.
pub fn run_on_franz(broker: &Broker, lines: &[String], duration: Duration) -> Sample {
    let starts = broker.end_offsets(PARTITIONS);
    let mut command = Command::new(peer_path("franz"));
    command.args(["fleet", "-topic", TOPIC, "-broker", &broker.address().to_string()]);
    command.args([format!("-senders={SENDERS}"), format!("-partitions={PARTITIONS}")]);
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
    read_back(broker, lines, &starts, latencies_us.iter().map(|timed| timed.len() + 1));
    let latencies: Vec<_> = latencies_us.into_iter().flatten().map(Duration::from_micros).collect();
    sample(latencies.len(), latencies)
}

/// Checks that the log holds, from `starts` on, just what each sender had acknowledged, in order.
fn read_back(broker: &Broker, lines: &[String], starts: &[i64], acknowledged: impl Iterator<Item = usize>) {
    let plans: Vec<_> =
        acknowledged.enumerate().map(|(sender, count)| (Plan::new(sender, lines), count)).collect();
    let mut client = Client::connect(broker.address());
    for (partition, &start) in (0..).zip(starts) {
        let mut stored = client.read(TOPIC, partition, start);
        for (plan, count) in plans.iter().filter(|(plan, _)| plan.partition == partition) {
            let sent: Vec<_> = (0..*count).map(|number| plan.reading(number)).collect();
            let own: Vec<_> =
                stored.extract_if(.., |record| record.key.as_ref() == Some(&plan.key)).collect();
            once_in_order(&sent, &own.iter().map(|record| &*record.value).collect::<Vec<_>>()).unwrap();
        }
        assert_eq!(stored.first(), None, "nobody sent this record");
    }
}
