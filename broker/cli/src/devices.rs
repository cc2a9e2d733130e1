//! `dormouse devices`: manages devices' keys, and shows when each device was last heard.

use std::io::{self, Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use dormouse_bridge::admin::{self, KeyBytes, Listed, Request};
use dormouse_net::client::Client;
use serde::de::DeserializeOwned;

use crate::remote::{Broker, ask, ignore_closed_pipe};

/// Room for a key and any white space around it.
const MAX_KEY_TEXT_BYTES: u64 = 1024;

/// The arguments of `dormouse devices`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    broker: Broker,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Give a device a key, and print it; it is never shown again
    Add {
        /// The device's name
        device: String,
        /// A topic that the key is for; a final * stands for any ending
        #[arg(long, required = true)]
        topic: Vec<String>,
        /// Read the key, 32 hexadecimal digits, from standard input instead of making one
        #[arg(long)]
        key_from_stdin: bool,
    },
    /// Show the devices that have a key or have been heard
    List,
    /// Take a device's key away, and end its connections
    Remove {
        /// The device's name
        device: String,
    },
}

/// Runs `dormouse devices`.
pub fn run(args: Args) -> Result<()> {
    ignore_closed_pipe(smol::block_on(act(&args.broker.client()?, args.action, &mut io::stdout().lock())))
}

async fn act(client: &Client, action: Action, out: &mut impl Write) -> Result<()> {
    match action {
        Action::Add { device, topic, key_from_stdin } => {
            let given = key_from_stdin.then(|| read_key(io::stdin())).transpose()?;
            let key: KeyBytes = request(client, Request::Add(device.clone(), given, topic)).await?;
            if given.is_none() {
                // Not an I/O error any more, lest a closed pipe pass for success.
                writeln!(out, "{:032x}", u128::from_be_bytes(key)).map_err(|error| {
                    anyhow!("cannot print the key of {device:?}: {error}; remove the device and add it again")
                })?;
            }
        }
        Action::List => {
            let devices: Vec<Listed> = request(client, Request::List).await?;
            let width = devices.iter().map(|device| device.name.chars().count()).fold(6, usize::max);
            writeln!(out, "{:width$}  {:29}  KEY FOR", "DEVICE", "LAST HEARD")?;
            for Listed { name, topics, silent_ms } in devices {
                let heard = silent_ms.map_or("not since the gateway started".into(), |ms| {
                    format!("{} ago", humantime::format_duration(Duration::from_secs(ms / 1000)))
                });
                writeln!(
                    out,
                    "{name:width$}  {heard:29}  {}",
                    topics.map_or("no key".into(), |topics| topics.join(" "))
                )?;
            }
        }
        Action::Remove { device } => {
            let () = request(client, Request::Remove(device.clone())).await?;
            writeln!(out, "removed the key of {device}")?;
        }
    }
    Ok(())
}

async fn request<T: DeserializeOwned>(client: &Client, request: Request) -> Result<T> {
    let answer =
        ask(client, admin::SUBJECT, &admin::encode(&request), "the gateway serves no devices").await?;
    admin::decode(&answer).map_err(|reason| anyhow!(reason))
}

/// Reads a key as `add` prints it. The error never quotes it.
fn read_key(source: impl Read) -> Result<KeyBytes> {
    let expected = "expected a key of 32 hexadecimal digits";
    let text = io::read_to_string(source.take(MAX_KEY_TEXT_BYTES)).context(expected)?;
    let digits = text.trim_start_matches('\u{feff}').trim();
    let is_key = digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    Ok(u128::from_str_radix(digits, 16).ok().filter(|_| is_key).context(expected)?.to_be_bytes())
}
