//! A stock producer that keeps writing, whatever happens to the cluster.

use std::process::Command;

use dormouse_harness::{Process, peer_path, wait_until};

use crate::brokers::{Broker, NODES};

/// librdkafka on its defaults, which is given a record for partition 0 every 20 ms.
pub struct Writer(Process);

/// Times are by the wall clock.
pub struct Delivery {
    pub sent_ms: i64,
    pub acknowledged_ms: i64,
}

impl Writer {
    /// Returns once it is well under way.
    pub fn start(broker: &Broker, topic: &str) -> Self {
        let mut command = Command::new("python3");
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bench/cluster/writer.py"));
        command.args([&NODES.map(|id| broker.addresses(id)[0].to_string()).join(","), topic]);
        let writer = Self(Process::spawn(command.env("PYTHONPATH", peer_path("python")), ""));
        wait_until("the writer is under way", || writer.deliveries().len() >= 25);
        writer
    }

    /// Those that have been acknowledged so far. Panics if the client has given up on any.
    pub fn deliveries(&self) -> Vec<Delivery> {
        let delivery = |line: &str| {
            let times = line.split_once(' ').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
            let (sent_ms, acknowledged_ms) = times.unwrap_or_else(|| panic!("a write failed: {line}"));
            Delivery { sent_ms, acknowledged_ms }
        };
        self.0
            .stdout()
            .split_inclusive('\n')
            .filter_map(|line| line.strip_suffix('\n'))
            .map(delivery)
            .collect()
    }
}
