//! Which listeners beyond loopback are open to anyone. Each kind is opened by its own name, and by no other.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use clap::ValueEnum;

/// A kind of listener.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Kafka,
    Devices,
    Mqtt,
    MqttTls,
    Lines,
}

/// The value of `--allow-anonymous`.
#[derive(Clone)]
pub struct Anonymous(Vec<Kind>);

impl Anonymous {
    /// Reads a list of kinds, or a boolean, which concerns Kafka alone.
    pub fn parse(text: &str) -> Result<Self> {
        let kind = |name: &str| {
            (Kind::from_str(name.trim(), false).ok())
                .context("expected some of kafka, devices, mqtt, mqtt-tls and lines, with commas between")
        };
        Ok(Self(match text.trim().to_ascii_lowercase().replace('_', "-").as_str() {
            "true" | "yes" | "on" | "1" => vec![Kind::Kafka],
            "false" | "no" | "off" | "0" | "" => Vec::new(),
            list => list.split(',').map(kind).collect::<Result<_>>()?,
        }))
    }

    pub fn names(&self, kind: Kind) -> bool {
        self.0.contains(&kind)
    }

    /// Whether a listener of this kind may do without logins at `address`.
    pub fn allows(&self, kind: Kind, address: SocketAddr) -> bool {
        self.names(kind) || is_loopback(address)
    }
}

/// For each listener that asks for no login.
pub fn warn_if_exposed(clients: &str, address: SocketAddr) {
    if !is_loopback(address) {
        log::warn!("{clients} need no login at {address}, so anyone who can reach it is let in");
    }
}

pub fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
