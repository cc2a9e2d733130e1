//! Runs a fleet of devices against Dormouse, Mosquitto and NATS. `docs/device-figures.md` has the figures.

mod brokers;
mod fleet;
#[path = "../meter.rs"]
mod meter;
mod mqtt;
mod native;
mod nats;
#[path = "../report.rs"]
mod report;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use dormouse_harness::{Port, Reading, memory_mib};

use crate::brokers::Broker;
use crate::report::Report;

const TOPIC: &str = "readings";
const GENERATED_READINGS: usize = 20_000;

/// Runs a fleet of devices against Dormouse, Mosquitto (which tests/install-peers installs) and NATS.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench devices --")]
struct Options {
    /// A JSON Lines file of office readings [default: generated office readings]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The Dormouse binary to measure
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_dormouse"))]
    binary: PathBuf,
    /// A folder on the SD card
    #[arg(long, value_name = "DIR", default_value = env!("CARGO_TARGET_TMPDIR"))]
    card: PathBuf,
    /// The workloads to run
    #[arg(long, value_delimiter = ',', default_value = "udp,tcp,mqtt,mosquitto,udp-crowd,tcp-crowd")]
    workloads: Vec<Workload>,
    /// How many times each is run, in turn with the others and on a new broker
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// The length of a round
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Workload {
    /// 200 devices that each send one reading over UDP and wait for its acknowledgement
    Udp,
    /// The same over TCP
    Tcp,
    /// The same in MQTT, at QoS 1
    Mqtt,
    /// That to Mosquitto
    Mosquitto,
    /// The same to a flushing NATS; nats-server must be on the PATH
    Nats,
    /// 10,000 devices that each send a reading a second over UDP
    UdpCrowd,
    /// The same over TCP
    TcpCrowd,
}

fn main() {
    let Options { data, binary, card, workloads, repeats, time, .. } = Options::parse();
    let lines = &Reading::lines(data.as_deref(), GENERATED_READINGS);
    let mut report = Report::default();
    for &workload in (0..repeats).flat_map(|_| &workloads) {
        let (name, broker) = &match workload {
            Workload::Mosquitto => ("mosquitto", Broker::Peer(mqtt::start_mosquitto_in(&card))),
            Workload::Nats => ("nats-flushing", Broker::Peer(nats::start_in(&card))),
            Workload::Mqtt => ("dormouse", Broker::start_dormouse_in(&binary, &card, Some(Port::reserve()))),
            _ => ("dormouse", Broker::start_dormouse_in(&binary, &card, None)),
        };
        let idle_mib = memory_mib(broker.process_id(), "VmRSS");
        let sample = match workload {
            Workload::Udp => native::fleet(broker, lines, time, native::udp),
            Workload::Tcp => native::fleet(broker, lines, time, native::tcp),
            Workload::Mqtt | Workload::Mosquitto => mqtt::fleet(broker, lines, time),
            Workload::Nats => nats::fleet(broker, lines, time),
            Workload::UdpCrowd => native::crowd(broker, lines, time, native::udp),
            Workload::TcpCrowd => native::crowd(broker, lines, time, native::tcp),
        };
        report.add(
            workload.to_possible_value().unwrap().get_name().into(),
            name.to_string(),
            idle_mib,
            sample,
        );
    }
    report.print();
}
