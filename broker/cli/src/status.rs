//! `dormouse status`: shows whether a running gateway's data is getting through.

use std::io::{self, Write};

use anyhow::Context;
use dormouse_status::{SUBJECT, Snapshot};

use crate::remote::{Broker, ask, ignore_closed_pipe};

/// The arguments of `dormouse status`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: Broker,
}

/// Runs `dormouse status`.
pub fn run(args: Args) -> anyhow::Result<()> {
    let json = smol::block_on(ask(&args.broker.client()?, SUBJECT, &[], "the gateway gives no status"))?;
    let snapshot: Snapshot = serde_json::from_slice(&json).context("cannot read the gateway's status")?;
    let text = if args.json { format!("{}\n", String::from_utf8_lossy(&json)) } else { snapshot.to_string() };
    ignore_closed_pipe(io::stdout().write_all(text.as_bytes()).map_err(Into::into))
}
