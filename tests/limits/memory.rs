//! Each kind of load that could use memory, alone and then all at once, against the budget.

use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use dormouse_harness::{Client, Gateway, Producer, Reading, memory_mib, wait_until};
use dormouse_records::{BatchBuilder, Batches, Codec};
use kafka_protocol::messages::MetadataRequest;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::noise;

const IDLE_LIMIT_MIB: f64 = 5.0;
/// The smallest budget that is promised to hold every load together.
const ALL_AT_ONCE_MIB: u32 = 32;
/// With its framing, one such value makes a batch of nearly Kafka's default maximum.
const LARGEST_VALUE_BYTES: usize = 1_048_000;

#[derive(clap::Parser)]
pub struct Options {
    /// The budgets to try, in MiB
    #[arg(long, value_delimiter = ',', default_value = "16,32")]
    budgets: Vec<u32>,
    /// How many producer ids and keys to use
    #[arg(long, default_value_t = 1_000_000)]
    count: i64,
    /// Only the loads whose names hold this
    #[arg(long, default_value = "")]
    only: String,
}

type Load = fn(SocketAddr, i64);

/// The first is an ordinary site, after which an idle gateway must be small again.
const LOADS: [(&str, Load); 8] = [
    ("200 connections over 32 partitions", |broker, _| _ = send_readings(broker, "site", 200, 32, 1_000)),
    ("2,000 connections over 1,000 partitions", many_connections),
    ("Batches of the largest size, written and read", largest_batches),
    ("Consumers that stop reading", stalled_consumers),
    ("Requests that stop half sent", stalled_producers),
    ("Batches that inflate to 30 MB", inflating_batches),
    ("Producer ids", many_producers),
    ("Compaction of many keys", many_keys),
];

pub fn run(options: &Options, binary: &Path, disk: &Path) {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    println!("| Load | Budget MiB | Peak MiB | Seconds | Idle afterwards MiB |\n|---|--:|--:|--:|--:|");
    let alone = LOADS.iter().map(|load| (load.0, std::slice::from_ref(load)));
    let mut broken = Vec::new();
    for (name, loads) in alone
        .chain([("All the others at once", &LOADS[1..])])
        .filter(|(name, _)| name.contains(&options.only))
    {
        for &budget_mib in &options.budgets {
            let gateway =
                Gateway::new_in(binary, disk).with("--memory", format!("{budget_mib}MiB")).started();
            let (address, id, start) = (gateway.address(), gateway.process().id(), Instant::now());
            scope(|threads| {
                loads.iter().for_each(|(_, load)| _ = threads.spawn(|| load(address, options.count)))
            });
            let (peak_mib, seconds) = (memory_mib(id, "VmHWM"), start.elapsed().as_secs_f64());
            let idle_mib = (loads.len() > 1 || name == LOADS[0].0).then(|| settled_mib(id));
            println!(
                "| {name} | {budget_mib} | {peak_mib:.1} | {seconds:.1} | {} |",
                idle_mib.map_or(String::new(), |mib| format!("{mib:.1}"))
            );
            let limit_mib = if loads.len() > 1 { budget_mib.max(ALL_AT_ONCE_MIB) } else { budget_mib };
            if peak_mib > limit_mib.into() || loads.len() == 1 && idle_mib > Some(IDLE_LIMIT_MIB) {
                broken.push((name, budget_mib));
            }
        }
    }
    assert!(broken.is_empty(), "too much memory was used: {broken:?}");
}

/// Resident memory once it is within the idle limit, or after twenty seconds.
fn settled_mib(process_id: u32) -> f64 {
    let deadline = Instant::now() + Duration::from_secs(20);
    while memory_mib(process_id, "VmRSS") > IDLE_LIMIT_MIB && Instant::now() < deadline {
        sleep(Duration::from_millis(200));
    }
    memory_mib(process_id, "VmRSS")
}

fn topic(broker: SocketAddr, name: &str, partitions: i32) -> Client {
    let mut client = Client::connect(broker);
    client.create_topic(name, partitions);
    client
}

/// Each connection sends a reading in each round. They are left open.
fn send_readings(
    broker: SocketAddr,
    name: &str,
    connections: usize,
    partitions: i32,
    rounds: usize,
) -> Vec<(Client, Producer)> {
    let mut admin = topic(broker, name, partitions);
    let lines = Reading::lines(None, 2_000);
    let mut senders: Vec<_> =
        (0..connections).map(|_| (Client::connect(broker), admin.new_producer())).collect();
    for round in 0..rounds {
        for (number, (client, producer)) in senders.iter_mut().enumerate() {
            let batch = producer.batch(Codec::None, Some("key"), [&*lines[(number + round) % lines.len()]]);
            client.send_batches(name, [(number as i32 % partitions, batch)]);
        }
        senders.iter_mut().for_each(|(client, _)| _ = client.acknowledgement().unwrap());
    }
    senders
}

fn many_connections(broker: SocketAddr, _: i64) {
    let mut senders = send_readings(broker, "wide", 2_000, 1_000, 30);
    // Then all of them wait for records, and some ask about everything.
    (0..)
        .zip(&mut senders)
        .for_each(|(number, (client, _))| client.send_fetch("wide", [(number % 1_000, 60)]));
    senders.iter_mut().for_each(|(client, _)| assert!(client.fetched()[0].1.is_empty()));
    for (client, _) in &mut senders[..20] {
        assert!(!client.call(&MetadataRequest::default().with_topics(None), 9).topics.is_empty());
        assert_eq!(client.fetch("wide", (0..1_000).map(|partition| (partition, 0))).len(), 1_000);
    }
}

fn largest_batches(broker: SocketAddr, _: i64) {
    topic(broker, "largest", 8);
    let value = noise(1, LARGEST_VALUE_BYTES);
    let write_and_read = |number: i32| {
        let mut client = Client::connect(broker);
        let mut producer = client.new_producer();
        (0..4).for_each(|_| {
            _ = client.produce("largest", number % 8, &producer.batch(Codec::None, None, [&*value])).unwrap()
        });
        assert!(client.read("largest", number % 8, 0).iter().all(|record| record.value == value));
    };
    scope(|threads| (0..24).for_each(|number| _ = threads.spawn(move || write_and_read(number))));
}

fn stalled_consumers(broker: SocketAddr, _: i64) {
    let mut honest = topic(broker, "stalled", 1);
    let (mut producer, value) = (honest.new_producer(), noise(2, 100_000));
    (0..50).for_each(|_| {
        _ = honest.produce("stalled", 0, &producer.batch(Codec::None, None, [&*value])).unwrap()
    });
    let mut stalled: Vec<_> = (0..20).map(|_| Client::connect(broker)).collect();
    stalled.iter_mut().for_each(|client| (0..20).for_each(|_| client.send_fetch("stalled", [(0, 0)])));
    sleep(Duration::from_secs(1));
    assert_eq!(honest.read("stalled", 0, 0).len(), 50);
}

fn stalled_producers(broker: SocketAddr, _: i64) {
    let mut honest = topic(broker, "half", 1);
    let batch = honest.new_producer().batch(Codec::None, None, [&*noise(3, LARGEST_VALUE_BYTES)]);
    let request = Client::frame(&Client::produce_request("half", [(0, batch.clone())]), 9, 0);
    let stalled: Vec<_> = (0..20).map(|_| Client::connect(broker)).collect();
    stalled.iter().for_each(|client| client.socket().write_all(&request[..30_000]).unwrap());
    assert_eq!(honest.produce("half", 0, &batch), Ok(0));
}

fn inflating_batches(broker: SocketAddr, _: i64) {
    let mut client = Client::connect(broker);
    client.create_topic_with(
        "inflating",
        1,
        &[("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1")],
    );
    let value = vec![b'0'; 1_000_000];
    for (codec, count) in
        [(Codec::Gzip, 30), (Codec::Snappy, 20), (Codec::Lz4, 30), (Codec::Zstd, 30), (Codec::Zstd, 4)]
    {
        let mut builder = BatchBuilder::new();
        (0..count).for_each(|key: u8| builder.push(0, Some(&[key / 2]), Some(&value), &[]));
        client.produce("inflating", 0, &builder.finish(codec, None).into_bytes().into()).unwrap();
    }
    wait_until("the batches are compacted", || count_records(&mut client, "inflating") == 15);
}

fn many_producers(broker: SocketAddr, count: i64) {
    let mut client = topic(broker, "producers", 1);
    // Far from the ids that the gateway gives out.
    let batch = |number| Producer::new((1 << 40) + number).batch(Codec::None, None, ["21.5"]);
    for first in (0..count).step_by(500) {
        client.send_batches("producers", (first..count.min(first + 500)).map(|number| (0, batch(number))));
        client.acknowledgement().unwrap();
    }
    for number in (0..count).step_by(997) {
        assert_eq!(client.produce("producers", 0, &batch(number)), Ok(number), "a resend was stored again");
    }
}

fn many_keys(broker: SocketAddr, count: i64) {
    let mut client = Client::connect(broker);
    client.create_topic_with("keys", 1, &[("cleanup.policy", "compact"), ("max.compaction.lag.ms", "2000")]);
    for first in (0..2 * count).step_by(5_000) {
        let mut builder = BatchBuilder::new();
        for number in first..(2 * count).min(first + 5_000) {
            builder.push(
                0,
                Some(format!("key-{}", number % count).as_bytes()),
                Some(number.to_string().as_bytes()),
                &[],
            );
        }
        client.produce("keys", 0, &builder.finish(Codec::None, None).into_bytes().into()).unwrap();
    }
    let deadline = Instant::now() + Duration::from_secs(600);
    while count_records(&mut client, "keys") > count {
        assert!(Instant::now() < deadline, "the keys were never compacted");
        sleep(Duration::from_secs(1));
    }
    assert_eq!((count_records(&mut client, "keys"), client.read("keys", 0, 0)[0].offset), (count, count));
}

fn count_records(client: &mut Client, topic: &str) -> i64 {
    let (end, mut next, mut count) = (client.end_offset(topic, 0).unwrap(), 0, 0);
    while next < end {
        for batch in Batches::new(&client.fetch(topic, [(0, next)])[0].1) {
            (next, count) = (batch.end_offset().0, count + i64::from(batch.header().record_count));
        }
    }
    count
}
