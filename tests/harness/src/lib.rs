//! Processes, links and data for whole-product tests, the benchmark and the example.
//!
//! Everything here panics when it cannot do its job, and cleans up when it is dropped.

mod batch;
mod check;
mod client;
mod cluster;
mod gateway;
mod gateways;
mod history;
mod kafka;
mod link;
mod member;
pub mod mqtt;
mod outages;
mod packets;
mod port;
mod process;
mod quorum;
mod readings;
pub mod samples;
mod secured;
mod sensors;
mod strangers;
mod usage;
mod wait;

pub use batch::{Producer, Record};
pub use check::{Flaw, once_in_order};
pub use client::Client;
pub use cluster::KafkaCluster;
pub use gateway::{Gateway, READY, dormouse_command};
pub use gateways::Gateways;
pub use history::{Anomaly, History, Log, Value};
pub use kafka::{Kafka, java_tool, peer_path};
pub use link::Link;
pub use member::LoneMember;
pub use outages::Outages;
pub use port::Port;
pub use process::{Outcome, Process, run};
pub use quorum::KafkaQuorum;
pub use readings::Reading;
pub use secured::{Certificates, Secured, own_client};
pub use strangers::beside_strangers;
pub use usage::{folder_bytes, memory_mib};
pub use wait::{PATIENCE, wait_until};
