//! Cuts the power to a real filesystem under load, and checks every record that was acknowledged or shown.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use dormouse_harness::{Client, Record, dormouse_command, run as run_program};
use dormouse_records::Codec;

use crate::noise;
use crate::power::{self, Power};

/// One topic keeps everything within a size, so segments are deleted. The other is compacted.
const TOPICS: [(&str, &[(&str, &str)]); 2] = [
    ("kept", &[("retention.bytes", "20000000")]),
    (
        "compacted",
        &[("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1"), ("segment.bytes", "200000")],
    ),
];
const PARTITIONS: i32 = 4;
const LOAD_THREAD: &str = "load";

#[derive(clap::Args)]
pub struct Options {
    /// How many times to cut the power
    #[arg(long, default_value_t = 200)]
    count: u64,
    #[command(flatten)]
    power: power::Options,
}

/// The key and a hash of the value at each offset that has been acknowledged or read, by topic and partition.
type Promises = Mutex<BTreeMap<(&'static str, i32), BTreeMap<i64, (String, u64)>>>;

pub fn run(options: &Options, binary: &Path, disk: &Path) {
    let power = Power::new(&options.power, disk);
    let mut gateway = power.gateway(binary);
    gateway.restart();
    TOPICS.iter().for_each(|(topic, settings)| {
        Client::connect(gateway.address()).create_topic_with(topic, PARTITIONS, settings)
    });

    // The load ends by losing its connection, which the harness's client takes for a failure.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if thread::current().name() != Some(LOAD_THREAD) {
            report_panic(panic)
        }
    }));
    let (promises, conflicts, mut checked) = (Promises::default(), Mutex::default(), 0);
    for seed in 0..options.count {
        let (address, ledger) = (gateway.address(), Ledger { promises: &promises, conflicts: &conflicts });
        thread::scope(|threads| {
            let start = |role| {
                thread::Builder::new()
                    .name(LOAD_THREAD.into())
                    .spawn_scoped(threads, move || load(address, seed * 8 + role, ledger))
                    .unwrap()
            };
            let loads: Vec<_> = (0..6).map(start).collect();
            thread::sleep(Duration::from_millis(fastrand::Rng::with_seed(seed).u64(20..1_400)));
            power.cut();
            gateway.kill();
            loads.into_iter().for_each(|load| drop(load.join()));
        });
        power.boot();
        gateway.restart();
        checked += verify(address, ledger);
        assert_eq!(*conflicts.lock().unwrap(), 0, "after cut {seed}, an offset has had two values");
        assert!(!gateway.process().log().contains("damage"), "after cut {seed}: {}", gateway.process().log());
    }
    gateway.terminate().success();
    print!("{}", run_program(dormouse_command(binary).arg("check").arg(gateway.folder()), "").success());
    println!(
        "{} cuts: {checked} checks of acknowledged or shown records found none lost or changed.",
        options.count
    );
    assert!(checked > 0);
}

#[derive(Clone, Copy)]
struct Ledger<'a> {
    promises: &'a Promises,
    conflicts: &'a Mutex<u64>,
}

impl Ledger<'_> {
    fn note(&self, place: (&'static str, i32), offset: i64, key: &str, value: &str) {
        let contents = (key.to_owned(), BuildHasherDefault::<DefaultHasher>::default().hash_one(value));
        let before = self.promises.lock().unwrap().entry(place).or_default().insert(offset, contents.clone());
        *self.conflicts.lock().unwrap() += u64::from(before.is_some_and(|before| before != contents));
    }

    fn note_read(&self, place: (&'static str, i32), records: &[Record]) {
        records.iter().for_each(|record| {
            self.note(place, record.offset, record.key.as_deref().unwrap(), &record.value)
        });
    }
}

/// Writes lone readings and large batches, and reads what others have just written, until the gateway goes.
fn load(broker: SocketAddr, seed: u64, ledger: Ledger<'_>) {
    let (mut client, mut random) = (Client::connect(broker), fastrand::Rng::with_seed(seed));
    let place @ (topic, partition) = (TOPICS[random.usize(..2)].0, random.i32(0..PARTITIONS));
    let mut producer = client.new_producer();
    loop {
        let (count, bytes) = if random.u8(..20) == 0 { (10, 8_000) } else { (1, 120) };
        let (key, values) = (
            format!("key-{}", random.u8(..50)),
            (0..count).map(|_| noise(random.u64(..), bytes)).collect::<Vec<_>>(),
        );
        let base = client
            .produce(
                topic,
                partition,
                &producer.batch(Codec::None, Some(&key), values.iter().map(String::as_str)),
            )
            .unwrap();
        (base..).zip(&values).for_each(|(offset, value)| ledger.note(place, offset, &key, value));
        if random.u8(..10) == 0 {
            ledger.note_read(place, &client.read(topic, partition, base));
        }
    }
}

/// Reads everything, and returns how many promises it has checked.
fn verify(broker: SocketAddr, ledger: Ledger<'_>) -> usize {
    let (mut client, mut checked) = (Client::connect(broker), 0);
    for place @ (topic, partition) in
        TOPICS.iter().flat_map(|&(topic, _)| (0..PARTITIONS).map(move |partition| (topic, partition)))
    {
        let start = client.offset_at(topic, partition, -2).unwrap();
        let stored = client.read(topic, partition, start);
        let last_of_key: BTreeMap<_, _> =
            stored.iter().map(|record| (record.key.as_deref().unwrap(), record.offset)).collect();
        let stored_bytes: usize = stored.iter().map(|record| record.value.len()).sum();
        assert!(
            start == 0 || stored_bytes > 15_000_000,
            "{place:?} lost records that retention should have kept"
        );
        for (offset, (key, _)) in ledger.promises.lock().unwrap().entry(place).or_default().range(start..) {
            let is_superseded = topic == "compacted" && last_of_key.get(&**key) > Some(offset);
            assert!(
                is_superseded || stored.binary_search_by_key(offset, |record| record.offset).is_ok(),
                "offset {offset} of {place:?} is lost"
            );
            checked += 1;
        }
        ledger.note_read(place, &stored);
    }
    checked
}
