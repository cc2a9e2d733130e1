//! `dormouse uplink`: tells a running gateway to send records again, or to stop keeping them.

use std::time::Duration;

use anyhow::Context;
use dormouse_uplink::{Action, Done, ORDER_SUBJECT, Order};

use crate::remote::{Broker, ask};

/// A route takes orders between rounds, and a round over a bad link is long.
const PATIENCE: Duration = Duration::from_secs(600);

/// The arguments of `dormouse uplink`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// The route, if there are several
    #[arg(long, global = true, value_name = "NAME")]
    route: Option<String>,
    #[command(flatten)]
    broker: Broker,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Send records again, each marked with its origin
    #[command(group = clap::ArgGroup::new("from").required(true))]
    Rewind {
        #[command(flatten)]
        scope: Scope,
        /// From this offset; 0 is all that the gateway still holds
        #[arg(long, group = "from", value_name = "N", value_parser = clap::value_parser!(i64).range(0..))]
        offset: Option<i64>,
        /// From this time, such as 2026-03-01T08:00:00Z
        #[arg(long, group = "from", value_name = "TIME")]
        time: Option<jiff::Timestamp>,
    },
    /// Stop keeping the records that `dormouse status` says are kept
    Release(Scope),
}

#[derive(Debug, clap::Args)]
struct Scope {
    /// The gateway's topic [default: all]
    topic: Option<String>,
    /// Its partition [default: all]
    #[arg(long, value_name = "N", requires = "topic")]
    partition: Option<i32>,
}

/// Runs `dormouse uplink`.
pub fn run(args: Args) -> anyhow::Result<()> {
    let (scope, action, outcome) = match args.command {
        Command::Rewind { scope, offset, time } => {
            let to_time = time.map(|time| Action::RewindToTime(time.as_millisecond()));
            (
                scope,
                to_time.or(offset.map(Action::RewindToOffset)).expect("one is required"),
                "will be sent again",
            )
        }
        Command::Release(scope) => (scope, Action::Release, "are no longer kept"),
    };
    let order = Order { route: args.route, topic: scope.topic, partition: scope.partition, action };
    let client = args.broker.client()?;
    client.set_patience(PATIENCE);
    let answer = smol::block_on(ask(
        &client,
        ORDER_SUBJECT,
        &serde_json::to_vec(&order)?,
        "the gateway has no uplink",
    ))?;
    let Done { records } = serde_json::from_slice(&answer).context("cannot read the gateway's answer")?;
    println!("{records} records {outcome}.");
    Ok(())
}
