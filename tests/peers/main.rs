//! Dormouse beside real Apache Kafka and real Kafka clients. Run `tests/install-peers` first.

mod clients;
mod cluster;
mod compatibility;
mod differential;
mod faults;
mod lifecycle;
mod main_job;
mod mqtt;
mod security;
mod tools;

const DORMOUSE: &str = env!("CARGO_BIN_EXE_dormouse");
