//! Measures three Dormouse nodes beside three of Apache Kafka. `docs/cluster-figures.md` gives the method.

mod brokers;
mod catch_up;
mod failover;
#[path = "../fleet.rs"]
mod fleet;
mod idle;
#[path = "../meter.rs"]
mod meter;
mod network;
#[path = "../report.rs"]
mod report;
mod writer;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};
use dormouse_harness::{Reading, memory_mib};

use crate::brokers::{Broker, Contender};
use crate::fleet::Shape;
use crate::report::Report;

const TOPIC: &str = "readings";
const GENERATED_READINGS: usize = 20_000;
const PASSES: u16 = 10;

/// Measures three Dormouse nodes beside three of Apache Kafka (which tests/install-peers fetches).
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench cluster --")]
struct Options {
    #[command(subcommand)]
    workload: Workload,
    /// A folder for each node, or one for all three
    #[arg(long, global = true, value_name = "DIR", value_delimiter = ',', default_value = env!("CARGO_TARGET_TMPDIR"))]
    cards: Vec<PathBuf>,
    /// A JSON Lines file of office readings [default: generated office readings]
    #[arg(long, global = true, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The Dormouse binary to measure
    #[arg(long, global = true, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_dormouse"))]
    binary: PathBuf,
    /// Passed by `cargo bench`
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Workload {
    /// How long librdkafka's writes stop when their leader fails. Needs root
    Failover(failover::Options),
    /// 200 connections that each send one reading and wait for its acknowledgement
    Fleet(FleetOptions),
    /// Memory and disk while a wiped node copies everything, beside a live writer
    CatchUp(catch_up::Options),
    /// What the nodes write and use once their work is done
    Idle(idle::Options),
}

#[derive(clap::Args)]
struct FleetOptions {
    /// The clusters to run it against
    #[arg(long, value_delimiter = ',', default_value = "dormouse,kafka-flushing")]
    brokers: Vec<Contender>,
    /// Send with the franz-go client
    #[arg(long)]
    franz: bool,
    /// Rounds that are run first and not counted
    #[arg(long, value_name = "N", default_value_t = 1)]
    warm_ups: u32,
    /// Rounds that are counted
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// The length of a round
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    time: Duration,
}

/// What every workload starts from.
struct Site {
    binary: PathBuf,
    cards: [PathBuf; 3],
    lines: Vec<String>,
}

fn main() {
    let Options { workload, cards, data, binary, .. } = Options::parse();
    let cards = if cards.len() == 1 { vec![cards[0].clone(); 3] } else { cards };
    let site = Site {
        binary,
        cards: cards.try_into().expect("--cards names one folder or three"),
        lines: Reading::shifted(&Reading::lines(data.as_deref(), GENERATED_READINGS), PASSES),
    };
    match workload {
        Workload::Failover(options) => failover::run(&options, &site),
        Workload::Fleet(options) => run_fleet(&options, &site),
        Workload::CatchUp(options) => catch_up::run(&options, &site),
        Workload::Idle(options) => idle::run(&options, &site),
    }
}

fn run_fleet(options: &FleetOptions, site: &Site) {
    let mut report = Report::default();
    for &contender in &options.brokers {
        let broker = Broker::start(contender, site);
        let idle_mib = memory_mib(broker.process_id(), "VmRSS");
        broker.create_topic(TOPIC, Shape::FLEET.partitions, 1);
        for round in 0..options.warm_ups + options.repeats {
            let (workload, sample) = match options.franz {
                true => ("fleet-franz", fleet::run_on_franz(&broker, &site.lines, options.time)),
                false => ("fleet", fleet::run(&broker, Shape::FLEET, &site.lines, options.time)),
            };
            eprintln!("{}: {:.0} records/s", name_of(contender), sample.records_per_second);
            if round >= options.warm_ups {
                report.add(workload.into(), name_of(contender), idle_mib, sample);
            }
        }
    }
    report.print();
    println!("\nCPU, memory and bytes are those of the first node.");
}

fn name_of(choice: impl ValueEnum) -> String {
    choice.to_possible_value().expect("no choice is hidden").get_name().to_owned()
}
