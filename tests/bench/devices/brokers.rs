//! The two brokers that are compared.

use std::path::Path;

use dormouse_harness::Gateway;

use crate::mqtt::Mosquitto;

pub enum Broker {
    Dormouse(Gateway),
    Mosquitto(Mosquitto),
}

impl Broker {
    pub fn process_id(&self) -> u32 {
        match self {
            Self::Dormouse(gateway) => gateway.process().id(),
            Self::Mosquitto(mosquitto) => mosquitto.process.id(),
        }
    }

    /// The folder that holds its data.
    pub fn folder(&self) -> &Path {
        match self {
            Self::Dormouse(gateway) => gateway.folder(),
            Self::Mosquitto(mosquitto) => mosquitto.folder.path(),
        }
    }

    /// Where devices send.
    pub fn address(&self) -> std::net::SocketAddr {
        match self {
            Self::Dormouse(gateway) => gateway.device_address(),
            Self::Mosquitto(mosquitto) => mosquitto.port.address(),
        }
    }
}
