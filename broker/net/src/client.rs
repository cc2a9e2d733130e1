//! The Kafka client that the uplink and the command line share.
//!
//! A [`Client`] never retries: only its caller knows whether sending again is safe. Each operation on
//! partitions takes a list, asks all their leaders at once and returns one result for each entry, in
//! order. Record batches pass through as raw bytes.

mod address;
mod connection;
mod error;
mod groups;
mod login;
mod membership;
mod metadata;
mod partitions;
mod question;
mod routing;
mod security;
mod settings;
mod token;
mod traffic;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

pub use address::{Address, Bootstrap, InvalidAddress, InvalidBootstrap};
use connection::{Api, Connection};
pub use error::{Error, Result};
pub use groups::{Group, GroupInfo, MemberInfo, TopicPartition};
pub use kafka_protocol::ResponseError;
pub use membership::Joined;
pub use metadata::{Metadata, NewTopic, PartitionInfo, TopicInfo};
pub use partitions::{KnownProducer, OffsetQuery};
pub use question::Reply;
pub use routing::Target;
pub use security::Security;
pub use settings::TopicSetting;
pub use traffic::ip_bytes;

/// Connections to the brokers of one cluster, each opened on first use.
pub struct Client {
    bootstrap: Bootstrap,
    security: Security,
    max_response_bytes: usize,
    patience: Cell<Duration>,
    /// A connection leaves this map while it is in use and returns only after a whole exchange, so a
    /// failed or cancelled call never leaves half a frame for the next one.
    idle: RefCell<HashMap<Address, Connection>>,
    /// The brokers that the cluster last named, which stand in when those given are down.
    brokers: RefCell<Vec<Address>>,
    traffic_bytes: Rc<Cell<u64>>,
}

impl Client {
    /// A client that gives up on a broker after `patience` without a byte moving, and refuses responses
    /// above `max_response_bytes`. It connects to nothing yet.
    pub fn new(bootstrap: impl Into<Bootstrap>, patience: Duration, max_response_bytes: usize) -> Self {
        Self {
            bootstrap: bootstrap.into(),
            security: Security::default(),
            max_response_bytes,
            patience: Cell::new(patience),
            idle: RefCell::default(),
            brokers: RefCell::default(),
            traffic_bytes: Rc::default(),
        }
    }

    /// Uses TLS, or logs in, on every connection.
    pub fn with_security(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// The brokers that the client was given.
    pub fn bootstrap(&self) -> &Bootstrap {
        &self.bootstrap
    }

    /// Changes how long a broker may stay silent.
    pub fn set_patience(&self, patience: Duration) {
        self.patience.set(patience);
    }

    /// Closes every connection, so that the next call looks its broker's name up again.
    pub fn disconnect(&self) {
        self.idle.borrow_mut().clear();
    }

    /// Closes the connections that brokers have left or that have idled too long. Returns whether there were any.
    pub async fn drop_dead_connections(&self) -> bool {
        let idle = self.idle.take();
        let count = idle.len();
        for mut connection in idle.into_values() {
            if connection.is_usable().await {
                self.keep(connection);
            }
        }
        self.idle.borrow().len() < count
    }

    /// About what has been sent and received at the IP layer.
    pub fn traffic_bytes(&self) -> u64 {
        self.traffic_bytes.get()
    }

    /// The same, and counts from zero again.
    pub fn take_traffic_bytes(&self) -> u64 {
        self.traffic_bytes.take()
    }

    /// How long a broker may work on a request: short enough for its own verdict to beat our deadline.
    fn broker_timeout_ms(&self) -> i32 {
        i32::try_from(self.patience.get().as_millis() * 3 / 4).unwrap_or(i32::MAX)
    }

    async fn connect(&self, broker: &Address) -> Result<Connection> {
        let idle = self.idle.borrow_mut().remove(broker);
        if let Some(mut connection) = idle
            && connection.is_usable().await
        {
            return Ok(connection);
        }
        let traffic_bytes = self.traffic_bytes.clone();
        Box::pin(Connection::open(
            broker,
            &self.security,
            self.patience.get(),
            self.max_response_bytes,
            traffic_bytes,
        ))
        .await
    }

    /// Connects to whichever broker is cheapest to reach.
    async fn connect_any(&self) -> Result<Connection> {
        let given = self.bootstrap.addresses();
        let mut candidates = given.to_vec();
        candidates.extend(self.brokers.borrow().iter().filter(|broker| !given.contains(broker)).cloned());
        if let Some(open) = candidates.iter().position(|broker| self.idle.borrow().contains_key(broker)) {
            candidates.swap(0, open);
        }
        let first_failure = match self.connect(&candidates[0]).await {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        for broker in &candidates[1..] {
            if let Ok(connection) = self.connect(broker).await {
                return Ok(connection);
            }
        }
        Err(first_failure)
    }

    async fn call<R: Api>(&self, mut connection: Connection, request: &R) -> Result<R::Response> {
        let response = connection.call(request, self.patience.get()).await?;
        self.keep(connection);
        Ok(response)
    }

    fn keep(&self, connection: Connection) {
        self.idle.borrow_mut().insert(connection.broker().clone(), connection);
    }

    async fn call_any<R: Api>(&self, request: &R) -> Result<R::Response> {
        self.call(self.connect_any().await?, request).await
    }
}

#[cfg(test)]
mod tests;
