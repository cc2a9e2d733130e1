//! The brokers that are compared, and their settings.

use std::net::SocketAddr;
use std::path::Path;

use clap::ValueEnum;
use dormouse_harness::{Client, Gateway, Kafka};

use crate::TOPIC;

#[derive(Clone, Copy, ValueEnum)]
pub enum Contender {
    /// Dormouse on its defaults: it flushes before it acknowledges
    Dormouse,
    /// Apache Kafka on its defaults: it does not
    Kafka,
    /// Apache Kafka, set to flush before it acknowledges
    KafkaFlushing,
}

/// By default, Kafka holds a new group's first member for 3 s.
const NO_GROUP_DELAY: &str = "group.initial.rebalance.delay.ms=0";
/// Each flush blocks an I/O thread, so Kafka gets one for every partition of the fleet.
const FLUSHING: [&str; 3] = [NO_GROUP_DELAY, "log.flush.interval.messages=1", "num.io.threads=32"];

pub enum Broker {
    Dormouse(Gateway),
    Kafka(Kafka),
}

impl Broker {
    /// Starts a broker with no data, in a folder of its own inside `folder`.
    pub fn start(contender: Contender, dormouse: &Path, folder: &Path) -> Self {
        match contender {
            Contender::Dormouse => Self::Dormouse(Gateway::new_in(dormouse, folder).started()),
            Contender::Kafka => Self::Kafka(Kafka::start_in(folder, &[NO_GROUP_DELAY])),
            Contender::KafkaFlushing => Self::Kafka(Kafka::start_in(folder, &FLUSHING)),
        }
    }

    pub fn address(&self) -> SocketAddr {
        match self {
            Self::Dormouse(gateway) => gateway.address(),
            Self::Kafka(kafka) => kafka.address(),
        }
    }

    pub fn process_id(&self) -> u32 {
        match self {
            Self::Dormouse(gateway) => gateway.process().id(),
            Self::Kafka(kafka) => kafka.process().id(),
        }
    }

    /// The folder that holds its data.
    pub fn folder(&self) -> &Path {
        match self {
            Self::Dormouse(gateway) => gateway.folder(),
            Self::Kafka(kafka) => kafka.folder(),
        }
    }

    /// Where the next record of each partition will go.
    pub fn end_offsets(&self, partitions: i32) -> Vec<i64> {
        let mut client = Client::connect(self.address());
        (0..partitions).map(|partition| client.end_offset(TOPIC, partition).unwrap()).collect()
    }
}
