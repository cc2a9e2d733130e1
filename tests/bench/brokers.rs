//! The brokers that are compared, and their settings.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use dormouse_harness::{Client, Gateway, Kafka};

use crate::TOPIC;
use crate::mqtt::Mosquitto;

#[derive(Clone, Copy, ValueEnum)]
pub enum Contender {
    /// Dormouse on its defaults: it flushes before it acknowledges
    Dormouse,
    /// Apache Kafka on its defaults: it does not
    Kafka,
    /// Apache Kafka, set to flush before it acknowledges
    KafkaFlushing,
    /// Mosquitto, queueing for a subscriber that is away: it does not flush
    Mosquitto,
}

/// Each flush blocks an I/O thread, so Kafka gets one for every partition of the fleet.
const FLUSHING: [&str; 2] = ["log.flush.interval.messages=1", "num.io.threads=32"];

pub struct Broker {
    server: Server,
    folder: PathBuf,
}

enum Server {
    Dormouse(Gateway),
    Kafka(Kafka),
    Mosquitto(Mosquitto),
}

impl Broker {
    /// Starts a broker with no data, in a folder of its own inside `folder`.
    pub fn start(contender: Contender, dormouse: &Path, folder: &Path) -> Self {
        let server = match contender {
            Contender::Dormouse => Server::Dormouse(Gateway::new_in(dormouse, folder).started()),
            Contender::Kafka => Server::Kafka(Kafka::start_in(folder, &[])),
            Contender::KafkaFlushing => Server::Kafka(Kafka::start_in(folder, &FLUSHING)),
            Contender::Mosquitto => Server::Mosquitto(Mosquitto::start_in(folder)),
        };
        Self { server, folder: folder.to_owned() }
    }

    pub fn address(&self) -> SocketAddr {
        match &self.server {
            Server::Dormouse(gateway) => gateway.address(),
            Server::Kafka(kafka) => kafka.address(),
            Server::Mosquitto(mosquitto) => mosquitto.port.address(),
        }
    }

    pub fn device_address(&self) -> SocketAddr {
        let Server::Dormouse(gateway) = &self.server else { panic!("only Dormouse takes devices") };
        gateway.device_address()
    }

    pub fn process_id(&self) -> u32 {
        match &self.server {
            Server::Dormouse(gateway) => gateway.process().id(),
            Server::Kafka(kafka) => kafka.process().id(),
            Server::Mosquitto(mosquitto) => mosquitto.process.id(),
        }
    }

    /// A folder on the filesystem that holds its data.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where the next record of each partition will go.
    pub fn end_offsets(&self, partitions: i32) -> Vec<i64> {
        let mut client = Client::connect(self.address());
        (0..partitions).map(|partition| client.end_offset(TOPIC, partition).unwrap()).collect()
    }
}
