//! Dormouse beside real Apache Kafka and real Kafka clients. Run `tests/install-peers` first.

mod clients;
mod compatibility;
mod faults;
mod main_job;
mod mqtt;
mod security;

const DORMOUSE: &str = env!("CARGO_BIN_EXE_dormouse");
