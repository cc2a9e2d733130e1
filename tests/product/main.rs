//! The `dormouse` binary, run as its users run it. These tests need nothing but Rust.

mod administration;
mod bad_requests;
mod cluster;
mod commands;
mod devices;
mod fixture;
mod groups;
mod kafka_api;
mod lifecycle;
mod lines;
mod mqtt_failover;
mod rights;
mod routes;
mod security;
mod settings;
mod storage;
mod uplink;

use std::process::Command;

use dormouse_harness::{Gateway, dormouse_command};

const DORMOUSE: &str = env!("CARGO_BIN_EXE_dormouse");

/// `dormouse` with these arguments, which are split at spaces.
fn dormouse(arguments: &str) -> Command {
    let mut command = dormouse_command(DORMOUSE);
    command.args(arguments.split_whitespace());
    command
}

fn running_gateway() -> Gateway {
    Gateway::new(DORMOUSE).started()
}
