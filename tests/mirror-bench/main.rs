//! Mirrors the same readings to Apache Kafka through Dormouse and through MirrorMaker 2.
//! `docs/uplink.md` gives the method.

mod mirrors;
mod readings;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use dormouse_harness::{Client, Kafka, Reading, wait_until};
use dormouse_records::Codec;

use crate::mirrors::{Kind, Mirror};
use crate::readings::{DEVICES, Office};

const BATCH_RECORDS: usize = 500;
const IDLE: Duration = Duration::from_secs(20);
const MONTH: Duration = Duration::from_secs(30 * 86_400);

/// Mirrors the same readings through Dormouse and MirrorMaker 2 (which `tests/install-peers mirror-maker` fetches).
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench mirrors --")]
struct Options {
    /// A JSON Lines file of office readings [default: generated ones]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The scenarios to run
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "one,keyed,metered,many,far-one,far-many,trickle,trickle-keyed"
    )]
    scenarios: Vec<Scenario>,
    /// The mirrors to run them through
    #[arg(long, value_delimiter = ',', default_value = "dormouse,mirror-maker")]
    mirrors: Vec<Kind>,
    /// The Dormouse binary to measure
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_dormouse"))]
    binary: PathBuf,
    /// Dormouse's codec; MirrorMaker 2 uses zstd
    #[arg(long, default_value = "zstd")]
    codec: String,
    /// Dormouse's delay; MirrorMaker 2 lingers for a second
    #[arg(long, default_value = "1s")]
    delay: String,
    /// The readings a second in a trickle
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    trickle_rate: u32,
    /// How long a trickle lasts
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    trickle_seconds: u32,
    /// Dormouse's memory budget
    #[arg(long, default_value = "32MiB")]
    memory: String,
    /// A further line for MirrorMaker 2's properties
    #[arg(long, value_name = "NAME=VALUE")]
    mirror_maker: Vec<String>,
    /// The records in a backlog; metered has a quarter as many
    #[arg(long, value_name = "N", default_value_t = 2_000_000, value_parser = clap::value_parser!(u32).range(500_000..))]
    records: u32,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    /// A backlog in one partition, without keys
    One,
    /// The same, with a key on each record
    Keyed,
    /// One partition without keys, on a route with a quota
    Metered,
    /// A backlog in 32 partitions
    Many,
    /// One partition, through a 600 ms round trip
    FarOne,
    /// 32 partitions, through a 600 ms round trip
    FarMany,
    /// 50 devices that send readings in turn, then silence
    Trickle,
    /// The same, with a key on each record
    TrickleKeyed,
}

impl Scenario {
    fn partitions(self) -> i32 {
        if matches!(self, Self::Many | Self::FarMany) { 32 } else { 1 }
    }
}

fn main() {
    let options = Options::parse();
    let lines = Reading::lines(options.data.as_deref(), 20_000);
    let office = Office(lines.iter().map(|line| Reading::from_json(line)).collect());
    let centre = Kafka::start();
    let edge = options.mirrors.contains(&Kind::MirrorMaker).then(Kafka::start);
    println!(
        "| Scenario | Mirror | Records/s | Bytes each | Peak MiB | Idle MB a month |\n|---|---|---|---|---|---|"
    );
    for (number, &scenario) in options.scenarios.iter().enumerate() {
        for &kind in &options.mirrors {
            let (topic, partitions) = (format!("readings-{number}-{kind:?}"), scenario.partitions());
            let mut mirror = Mirror::new(kind, &options, edge.as_ref());
            Client::connect(mirror.source()).create_topic(&topic, partitions);
            let mut sink = Client::connect(centre.address());
            sink.create_topic(&topic, partitions);
            let mut run = Run { scenario, office: &office, centre: &centre, sink, topic, partitions };
            let figures = match scenario {
                Scenario::Trickle | Scenario::TrickleKeyed => {
                    run.trickle(&mut mirror, options.trickle_rate, options.trickle_seconds)
                }
                Scenario::Metered => run.drain(&mut mirror, options.records as usize / 4),
                _ => run.drain(&mut mirror, options.records as usize),
            };
            println!("| {scenario:?} | {kind:?} | {figures} |");
        }
    }
}

struct Run<'a> {
    scenario: Scenario,
    office: &'a Office,
    centre: &'a Kafka,
    sink: Client,
    topic: String,
    partitions: i32,
}

impl Run<'_> {
    /// Times the second half, by which MirrorMaker has been compiled and has learned how well records compress.
    fn drain(&mut self, mirror: &mut Mirror, records: usize) -> String {
        let records = records / BATCH_RECORDS * BATCH_RECORDS;
        self.fill(mirror.source(), records);
        mirror.start(self.centre, &self.topic, self.scenario);
        let link = self.centre.link();
        self.wait_for(records / 2);
        if matches!(self.scenario, Scenario::FarOne | Scenario::FarMany) {
            link.set_round_trip(Duration::from_millis(600));
        }
        let (first, began) = (self.arrived(), Instant::now());
        self.wait_for(records);
        let rate = (records - first) as f64 / began.elapsed().as_secs_f64();
        link.set_round_trip(Duration::ZERO);
        assert_eq!(self.arrived(), records, "some records arrived twice");
        format!(
            "{rate:.0} | {:.1} | {:.1} |",
            mirror.sent_bytes(link) as f64 / records as f64,
            mirror.peak_mib()
        )
    }

    fn fill(&self, source: SocketAddr, records: usize) {
        let mut client = Client::connect(source);
        let mut producers: Vec<_> = (0..self.partitions).map(|_| client.new_producer()).collect();
        for number in 0..records / BATCH_RECORDS {
            let (partition, turn) = (number % producers.len(), number / producers.len());
            let device = format!("office-{}", partition + 1);
            let values: Vec<_> =
                (0..BATCH_RECORDS).map(|at| self.office.json(partition, turn * BATCH_RECORDS + at)).collect();
            let key = (self.scenario == Scenario::Keyed).then_some(&*device);
            let batch = producers[partition].batch(Codec::None, key, values.iter().map(String::as_str));
            client.produce(&self.topic, partition as i32, &batch).unwrap();
        }
    }

    fn trickle(&mut self, mirror: &mut Mirror, rate: u32, seconds: u32) -> String {
        mirror.start(self.centre, &self.topic, self.scenario);
        let (mut client, link) = (Client::connect(mirror.source()), self.centre.link());
        let (mut producer, topic, office) = (client.new_producer(), self.topic.clone(), self.office);
        let is_keyed = self.scenario == Scenario::TrickleKeyed;
        let mut send = |number: usize| {
            let (device, value) =
                (format!("office-{}", number % DEVICES + 1), office.json(number % DEVICES, number / DEVICES));
            client
                .produce(&topic, 0, &producer.batch(Codec::None, is_keyed.then_some(&device), [&*value]))
                .unwrap();
        };
        send(0);
        wait_until("the mirror is running", || self.arrived() > 0);
        let (before, began, records) = (link.ip_bytes(), Instant::now(), (rate * seconds) as usize);
        for number in 1..=records {
            sleep((Duration::from_secs(1) * number as u32 / rate).saturating_sub(began.elapsed()));
            send(number);
        }
        wait_until("the trickle has arrived", || self.arrived() > records);
        sleep(Duration::from_millis(300));
        let after = link.ip_bytes();
        let idle = if is_keyed {
            String::new()
        } else {
            sleep(IDLE);
            format!("{:.1}", (link.ip_bytes() - after) as f64 * MONTH.div_duration_f64(IDLE) / 1e6)
        };
        format!(
            "{rate} | {:.1} | {:.1} | {idle}",
            (after - before) as f64 / records as f64,
            mirror.peak_mib()
        )
    }

    fn wait_for(&mut self, records: usize) {
        wait_until("the backlog has arrived", || {
            sleep(Duration::from_millis(20));
            self.arrived() >= records
        });
    }

    fn arrived(&mut self) -> usize {
        self.sink.total_records(&self.topic, self.partitions) as usize
    }
}
