//! The brokers that are compared.

use std::net::SocketAddr;
use std::path::Path;

use dormouse_harness::{Client, Gateway, Port, Process};
use tempfile::{NamedTempFile, TempDir};

use crate::TOPIC;
use crate::fleet::PARTITIONS;

pub enum Broker {
    /// With its port for MQTT, if that is what devices speak.
    Dormouse(Gateway, Option<Port>),
    Peer(Peer),
}

pub struct Peer {
    pub process: Process,
    pub port: Port,
    pub folder: TempDir,
}

impl Broker {
    pub fn start_dormouse_in(binary: &Path, parent: &Path, mqtt: Option<Port>) -> Self {
        let (mut gateway, config) = (Gateway::new_in(binary, parent), NamedTempFile::new().unwrap());
        if let Some(port) = &mqtt {
            std::fs::write(&config, format!("[[mqtt-rule]]\nfilter = '{TOPIC}/+'\ntopic = '{TOPIC}'\n"))
                .unwrap();
            gateway = gateway.with("--mqtt-listen", port.address()).with("--config", config.path().display());
        }
        gateway.restart();
        Client::connect(gateway.address()).create_topic(TOPIC, PARTITIONS);
        Self::Dormouse(gateway, mqtt)
    }

    pub fn process_id(&self) -> u32 {
        match self {
            Self::Dormouse(gateway, _) => gateway.process().id(),
            Self::Peer(peer) => peer.process.id(),
        }
    }

    /// The folder that holds its data.
    pub fn folder(&self) -> &Path {
        match self {
            Self::Dormouse(gateway, _) => gateway.folder(),
            Self::Peer(peer) => peer.folder.path(),
        }
    }

    /// Where devices send.
    pub fn address(&self) -> SocketAddr {
        match self {
            Self::Dormouse(gateway, None) => gateway.device_address(),
            Self::Dormouse(_, Some(port)) | Self::Peer(Peer { port, .. }) => port.address(),
        }
    }
}
