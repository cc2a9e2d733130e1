//! The `dormouse` command: a gateway, and the tools that talk to one.

mod certificate;
mod check;
mod cluster;
mod consume;
mod credentials;
mod devices;
mod groups;
mod produce;
mod remote;
mod reset;
mod serve;
mod simulate;
mod status;
mod topics;
mod uplink;
mod users;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// Kafka for the edge: a small, durable broker that mirrors to Apache Kafka.
#[derive(Parser)]
#[command(name = "dormouse", version)]
enum Command {
    /// Run the gateway
    Serve(Box<serve::Args>),
    /// Send the lines of standard input to a topic
    Produce(produce::Args),
    /// Print a topic's records, one a line
    Consume(consume::Args),
    /// List, create, describe, alter and delete topics
    Topics(topics::Args),
    /// List, describe, reset and delete consumer groups
    Groups(groups::Args),
    /// Show a cluster's nodes, add and remove them, and spread the load
    Cluster(cluster::Args),
    /// Manage devices' keys, and see when each was last heard
    Devices(devices::Args),
    /// Manage who may log in, and what each may do
    Users(users::Args),
    /// Make TLS certificates for a first set-up, and print the clients' settings
    Certificate(certificate::Args),
    /// Show whether a gateway's records are getting through
    Status(status::Args),
    /// Send records to the centre again, or stop keeping them
    Uplink(uplink::Args),
    /// Erase a stopped gateway's data and identity, to make an image of its card
    Reset(reset::Args),
    /// Send readings from simulated devices
    Simulate(simulate::Args),
    /// Verify the data folder of a stopped gateway
    Check(check::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("info"))
        .format_target(false)
        .init();
    match run(std::env::args_os().collect()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Runs a command line, which begins with the program's name. Wrong arguments end the process.
pub fn run(arguments: Vec<OsString>) -> anyhow::Result<()> {
    match Command::parse_from(&arguments) {
        Command::Serve(args) => serve::run(*args, &arguments),
        Command::Produce(args) => produce::run(args),
        Command::Consume(args) => consume::run(args),
        Command::Topics(args) => topics::run(args),
        Command::Groups(args) => groups::run(args),
        Command::Cluster(args) => cluster::run(args),
        Command::Devices(args) => devices::run(args),
        Command::Users(args) => users::run(args),
        Command::Certificate(args) => certificate::run(args),
        Command::Status(args) => status::run(args),
        Command::Uplink(args) => uplink::run(args),
        Command::Reset(args) => reset::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::Check(args) => check::run(args),
    }
}
