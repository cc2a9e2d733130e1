//! *fleet*: many connections that each send one keyed reading, and wait for it to be acknowledged.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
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
pub const SENDERS: usize = 200;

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

/// One connection, in any protocol.
pub trait Sender {
    fn socket(&self) -> BorrowedFd<'_>;
    /// Sends the next reading.
    fn send(&mut self);
    /// Reads what has come, and says whether all that was sent is now acknowledged.
    fn receive(&mut self) -> bool;
}

struct KafkaSender<'a> {
    plan: Plan<'a>,
    client: Client,
    producer: Producer,
    sent: usize,
}

impl Sender for KafkaSender<'_> {
    fn socket(&self) -> BorrowedFd<'_> {
        self.client.socket().as_fd()
    }

    fn send(&mut self) {
        let batch = self.producer.batch(Codec::None, Some(&self.plan.key), [self.plan.reading(self.sent)]);
        self.sent += 1;
        self.client.send_batches(TOPIC, [(self.plan.partition, batch)]);
    }

    fn receive(&mut self) -> bool {
        self.client.acknowledgement().unwrap();
        true
    }
}

/// An epoll whose events carry each sender's index.
pub fn watch(senders: &[impl Sender]) -> OwnedFd {
    let poller = epoll::create(CreateFlags::CLOEXEC).unwrap();
    for (index, sender) in (0..).zip(senders) {
        epoll::add(&poller, sender.socket(), EventData::new_u64(index), EventFlags::IN).unwrap();
    }
    poller
}

/// The indexes of the senders that have something to read, once there are any or `timeout` has passed.
pub fn ready(poller: &OwnedFd, timeout: Duration) -> impl ExactSizeIterator<Item = usize> + use<> {
    let (mut events, timeout) = (Vec::with_capacity(SENDERS), timeout.try_into().unwrap());
    rustix::io::retry_on_intr(|| epoll::wait(poller, spare_capacity(&mut events), Some(&timeout))).unwrap();
    events.into_iter().map(|event| event.data.u64() as usize)
}

/// One round from one thread, at one write and one read a reading.
pub fn drive(broker: &Broker, senders: &mut [impl Sender], duration: Duration) -> Sample {
    let (poller, mut latencies) = (watch(senders), Vec::new());
    let meter = Meter::start(broker, process::id());
    let deadline = Instant::now() + duration;
    let mut sent_at = vec![Instant::now(); senders.len()];
    senders.iter_mut().for_each(Sender::send);
    let mut waiting = senders.len();
    while waiting > 0 {
        let indexes = ready(&poller, PATIENCE);
        assert!(indexes.len() > 0, "the broker stopped answering");
        for index in indexes {
            if senders[index].receive() {
                let now = Instant::now();
                latencies.push(now - std::mem::replace(&mut sent_at[index], now));
                if now < deadline { senders[index].send() } else { waiting -= 1 }
            }
        }
    }
    meter.stop()(latencies.len(), latencies)
}

/// One round in Kafka's protocol.
pub fn run(broker: &Broker, lines: &[String], duration: Duration) -> Sample {
    let starts = broker.end_offsets(PARTITIONS);
    let connect = |number| {
        let mut client = Client::connect(broker.address());
        let producer = client.new_producer();
        KafkaSender { plan: Plan::new(number, lines), client, producer, sent: 0 }
    };
    let mut senders: Vec<_> = (0..SENDERS).map(connect).collect();
    let sample = drive(broker, &mut senders, duration);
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
