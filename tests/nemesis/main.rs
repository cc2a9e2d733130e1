//! Three real gateways under random faults, and a check of all that their clients were told.
//! `docs/cluster-testing.md` gives the method.

mod audit;
mod card;
mod cluster;
mod devices;
mod faults;
mod ledger;
mod load;
mod log;
mod network;
mod node;
mod sandbox;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs};

use clap::{Parser, ValueEnum};
use dormouse_harness::{Gateway, Kafka};

use crate::cluster::Cluster;
use crate::faults::Nemesis;
use crate::ledger::{SharedLedger, TOPICS};
use crate::load::Load;

/// The faults stop this often for an audit, so that a failure is close to its cause.
const ROUND: Duration = Duration::from_secs(150);

/// Runs three gateways under random faults, and fails if a promise is broken. It needs root.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench nemesis --")]
struct Options {
    /// How long to cause faults for. It goes on until it has caused each kind
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Chooses the faults [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// The Dormouse binary to test. Its clock jumps only if it is linked dynamically
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_dormouse"))]
    binary: PathBuf,
    /// What the uplink mirrors to
    #[arg(long, value_enum, default_value_t = Centre::Kafka)]
    centre: Centre,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Centre {
    Kafka,
    Dormouse,
}

fn main() -> ExitCode {
    let options = Options::parse();
    if !sandbox::is_inside() {
        return sandbox::run_again_inside();
    }
    sandbox::furnish(&options.binary);
    network::build();
    match options.centre {
        Centre::Kafka => {
            // By default, Kafka rejects what a gateway stamps while its clock is an hour ahead.
            let any_time = format!("log.message.timestamp.after.max.ms={}", i64::MAX);
            run(&options, Kafka::start_in(&env::temp_dir(), &[&any_time]).address())
        }
        Centre::Dormouse => run(&options, Gateway::new(&options.binary).started().address()),
    }
    ExitCode::SUCCESS
}

fn run(options: &Options, centre: SocketAddr) {
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let log = log::open(seed);
    println!("Seed {seed}. The log is {}, and stays if the run fails.", log.display());
    let mut cluster = Cluster::found(&options.binary, centre);
    TOPICS.iter().for_each(|&(topic, partitions)| cluster.create_topic(topic, partitions));

    let (ledger, mut nemesis, mut spent) = (SharedLedger::default(), Nemesis::new(seed), Duration::ZERO);
    for round in 1.. {
        let (load, began) = (Load::start(round, &ledger), Instant::now());
        load.wait_for_progress(&mut cluster);
        let length = ROUND.min(options.time.saturating_sub(spent));
        while began.elapsed() < length || !nemesis.has_caused_each_kind() {
            nemesis.strike(&mut cluster);
            load.wait_for_progress(&mut cluster);
        }
        spent += began.elapsed();
        let group = load.finish(&mut cluster);
        let unmended = audit::audit(&mut cluster, centre, &ledger, group);
        println!(
            "Round {round} passed. After {} s: {}; {unmended} records are damaged on one replica.\n  {nemesis}",
            spent.as_secs(),
            ledger.lock().unwrap(),
        );
        if spent >= options.time {
            break;
        }
        cluster.heal();
    }
    fs::remove_file(log).unwrap();
}
