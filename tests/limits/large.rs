//! How long a start and a lookup take when much is stored.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use dormouse_harness::{Client, Gateway, Reading, folder_bytes, memory_mib};
use dormouse_records::{Batch, BatchBuilder, Codec};
use rustix::fs::{Advice, fadvise};

const TOPIC: &str = "large";
const PARTITIONS: i32 = 32;
const BATCH_RECORDS: i64 = 120;
const LOOKUPS: usize = 500;
/// Lone readings are the most work to replay, and this many nearly fill the part of the journal between checkpoints.
const REPLAYED_READINGS: usize = 200_000;

#[derive(clap::Args)]
pub struct Options {
    /// How much to store
    #[arg(long, default_value_t = 10.0)]
    gigabytes: f64,
}

pub fn run(options: &Options, binary: &Path, disk: &Path) {
    let mut gateway = Gateway::new_in(binary, disk).with("--disk", "1TB").started();
    let records = fill(&gateway, (options.gigabytes * 1e9) as u64);
    let files = fs::read_dir(gateway.folder()).unwrap().count();
    println!(
        "| With {:.1} GB in {files} files, out of the cache | |\n|---|--:|",
        folder_bytes(gateway.folder()) as f64 / 1e9
    );

    gateway.terminate().success();
    println!("| Ready after a clean stop | {:.0} ms |", timed_start(&mut gateway));
    println!("| Resident straight after it | {:.1} MiB |", memory_mib(gateway.process().id(), "VmRSS"));

    let (mut client, mut random) = (Client::connect(gateway.address()), fastrand::Rng::with_seed(1));
    time_lookups("Fetch of 1 MiB from any offset", || {
        let (partition, offset) = (random.i32(0..PARTITIONS), random.i64(0..records));
        let batches = &client.fetch(TOPIC, [(partition, offset)])[0].1;
        assert_eq!(Batch::first(batches).unwrap().base_offset().0, offset - offset % BATCH_RECORDS);
    });
    time_lookups("Offset for any time", || {
        let time_ms = random.i64(0..records);
        assert_eq!(client.offset_at(TOPIC, random.i32(0..PARTITIONS), time_ms), Ok(time_ms));
    });

    let mut producers = vec![client.new_producer(); PARTITIONS as usize];
    for lines in Reading::lines(None, REPLAYED_READINGS).chunks(500) {
        let partitions = (0..PARTITIONS).cycle();
        let batch = |(partition, line): (i32, &String)| {
            (partition, producers[partition as usize].batch(Codec::None, Some("key"), [&**line]))
        };
        client.send_batches(TOPIC, partitions.zip(lines).map(batch));
        client.acknowledgement().unwrap();
    }
    gateway.kill();
    println!(
        "| Ready after a kill, with {REPLAYED_READINGS} readings since the start | {:.0} ms |",
        timed_start(&mut gateway)
    );
}

/// Stores batches of noise in which each record's timestamp is its offset, and returns the records in each partition.
fn fill(gateway: &Gateway, bytes: u64) -> i64 {
    let mut client = Client::connect(gateway.address());
    client.create_topic(TOPIC, PARTITIONS);
    let (mut random, mut value, mut records, mut sent_bytes) = (fastrand::Rng::with_seed(1), [0; 120], 0, 0);
    while sent_bytes < bytes {
        let mut builder = BatchBuilder::new();
        for time_ms in records..records + BATCH_RECORDS {
            random.fill(&mut value);
            builder.push(time_ms, None, Some(&value), &[]);
        }
        let batch = bytes::Bytes::from(builder.finish(Codec::None, None).into_bytes());
        client.send_batches(TOPIC, (0..PARTITIONS).map(|partition| (partition, batch.clone())));
        client.acknowledgement().unwrap();
        (records, sent_bytes) =
            (records + BATCH_RECORDS, sent_bytes + batch.len() as u64 * PARTITIONS as u64);
    }
    records
}

fn timed_start(gateway: &mut Gateway) -> f64 {
    for entry in fs::read_dir(gateway.folder()).unwrap() {
        let file = File::open(entry.unwrap().path()).unwrap();
        file.sync_data().unwrap();
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    }
    let start = Instant::now();
    gateway.restart();
    Client::connect(gateway.address()).end_offset(TOPIC, 0).unwrap();
    start.elapsed().as_secs_f64() * 1e3
}

fn time_lookups(name: &str, mut look_up: impl FnMut()) {
    let time = |_| {
        let start = Instant::now();
        look_up();
        start.elapsed()
    };
    let mut times: Vec<Duration> = (0..LOOKUPS).map(time).collect();
    times.sort_unstable();
    let [median_ms, p99_ms] = [LOOKUPS / 2, LOOKUPS * 99 / 100].map(|rank| times[rank].as_secs_f64() * 1e3);
    println!("| {name}, median and p99 | {median_ms:.1} and {p99_ms:.1} ms |");
}
