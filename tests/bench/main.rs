//! Runs the same workloads against Dormouse and Apache Kafka. `docs/performance.md` gives the method.

mod brokers;
mod bulk;
mod fleet;
mod groups;
mod meter;
mod report;

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use dormouse_harness::{Client, Reading, memory_mib};
use dormouse_records::Codec;

use crate::brokers::{Broker, Contender};
use crate::fleet::Shape;
use crate::meter::Sample;
use crate::report::Report;

const TOPIC: &str = "readings";
const GENERATED_READINGS: usize = 20_000;
const PASSES: u16 = 10;

/// Runs the same workloads against Dormouse and Apache Kafka (which tests/install-peers fetches).
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench workloads --")]
struct Options {
    /// A JSON Lines file of office readings [default: generated office readings]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// A folder on the SD card, for the fleet workloads and `group` [default: the same as --disk]
    #[arg(long, value_name = "DIR")]
    card: Option<PathBuf>,
    /// A folder on the machine's own disk, for the other workloads
    #[arg(long, value_name = "DIR", default_value = env!("CARGO_TARGET_TMPDIR"))]
    disk: PathBuf,
    /// The workloads to run
    #[arg(long, value_delimiter = ',', default_value = "fleet,fleet-franz,bulk,bulk-zstd,group-read,group")]
    workloads: Vec<Workload>,
    /// The brokers to run them against
    #[arg(long, value_delimiter = ',', default_value = "dormouse,kafka,kafka-flushing")]
    brokers: Vec<Contender>,
    /// The Dormouse binary to measure
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_dormouse"))]
    binary: PathBuf,
    /// Rounds that are run first and not counted, so that the JVM has compiled its hot code
    #[arg(long, value_name = "N", default_value_t = 4)]
    warm_ups: u32,
    /// Rounds that are counted
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// The length of a round of a fleet workload, or of commits
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = humantime::parse_duration)]
    fleet_time: Duration,
    /// The records in a round of a bulk workload
    #[arg(long, value_name = "N", default_value_t = 4_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    bulk_records: u32,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// 200 connections that each send one reading and wait for its acknowledgement
    Fleet,
    /// The same, sent by the franz-go client
    FleetFranz,
    /// The fleet, with no keys
    FleetUnkeyed,
    /// The fleet, over 1,000 partitions
    FleetWide,
    /// 50 connections that each send one reading a second
    Trickle,
    /// One batching producer, then one consumer
    Bulk,
    /// The same, compressed by the producer
    BulkZstd,
    /// A group that follows the bulk producer, then one that reads it all from a cold disk
    GroupRead,
    /// 100 groups that commit at once, a consumer that waits, and one that starts
    Group,
}

impl Workload {
    /// The fleet that it is, if it is one.
    fn fleet(self) -> Option<Shape> {
        match self {
            Self::Fleet | Self::FleetFranz => Some(Shape::FLEET),
            Self::FleetUnkeyed => Some(Shape { is_keyed: false, ..Shape::FLEET }),
            Self::FleetWide => Some(Shape { partitions: 1_000, ..Shape::FLEET }),
            Self::Trickle => Some(Shape { senders: 50, every: Some(Duration::from_secs(1)), ..Shape::FLEET }),
            Self::Bulk | Self::BulkZstd | Self::GroupRead | Self::Group => None,
        }
    }
}

fn main() {
    let options = Options::parse();
    let lines = Reading::shifted(&Reading::lines(options.data.as_deref(), GENERATED_READINGS), PASSES);
    let mut report = Report::default();
    for &workload in &options.workloads {
        for &contender in &options.brokers {
            measure(&options, &lines, workload, contender, &mut report);
        }
    }
    report.print();
}

/// Runs every round of one workload on a newly started broker.
fn measure(
    options: &Options,
    lines: &[String],
    workload: Workload,
    contender: Contender,
    report: &mut Report,
) {
    let card = options.card.as_ref().unwrap_or(&options.disk);
    let (folder, partitions) = match workload.fleet() {
        Some(shape) => (card, shape.partitions),
        None if matches!(workload, Workload::Group) => (card, bulk::PARTITIONS),
        None => (&options.disk, bulk::PARTITIONS),
    };
    let broker = Broker::start(contender, &options.binary, folder);
    sleep(Duration::from_secs(1));
    let idle_mib = memory_mib(broker.process_id(), "VmRSS");
    Client::connect(broker.address()).create_topic(TOPIC, partitions);

    for round in 0..options.warm_ups + options.repeats {
        let samples: Vec<(&str, Sample)> = match (workload, workload.fleet()) {
            (Workload::FleetFranz, _) => vec![("", fleet::run_on_franz(&broker, lines, options.fleet_time))],
            (_, Some(shape)) => vec![("", fleet::run(&broker, shape, lines, options.fleet_time))],
            (Workload::GroupRead, _) => groups::read(&broker, lines, options.bulk_records),
            (Workload::Group, _) => groups::coordinate(&broker, lines, options.fleet_time),
            (Workload::BulkZstd, _) => bulk::run(&broker, lines, options.bulk_records, Codec::Zstd),
            (_, None) => bulk::run(&broker, lines, options.bulk_records, Codec::None),
        };
        for (phase, sample) in samples {
            let (row, broker_name) = (name_of(workload) + phase, name_of(contender));
            let counted = round >= options.warm_ups;
            eprintln!(
                "{row}, {broker_name} (process {}), {}: {:.0} records/s, {:.3} µs of CPU each",
                broker.process_id(),
                if counted { "counted" } else { "warm-up" },
                sample.records_per_second,
                sample.cpu_us_per_record,
            );
            if counted {
                report.add(row, broker_name, idle_mib, sample);
            }
        }
    }
}

fn name_of(choice: impl ValueEnum) -> String {
    choice.to_possible_value().expect("no choice is hidden").get_name().to_owned()
}
