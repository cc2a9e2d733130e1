//! `dormouse users`: manages who may log in, and the rights that each starts with.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, anyhow, ensure};
use dormouse_net::client::Client;
use dormouse_net::sasl::{HashedPassword, random_text};
use dormouse_node::Operation::{All, Create, DescribeConfigs, Read as ReadRecords, Write as WriteRecords};
use dormouse_node::{Credential, ListedUser, Resource, Rule, UsersRequest};
use dormouse_uplink::STATUS_TOPIC;

use crate::remote::{Broker, ask, ignore_closed_pipe};

const MIN_PASSWORD_BYTES: usize = 8;
/// A login with this much still fits in what a stranger may send.
const MAX_PASSWORD_BYTES: usize = 256;

/// The arguments of `dormouse users`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    broker: Broker,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Add a user, and print its password; that is never shown again
    Add(NewUser),
    /// Show the users and their rights
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a user and its rights, and end its connections
    Remove {
        /// The user's name
        name: String,
    },
}

#[derive(Debug, clap::Args)]
struct NewUser {
    /// The user's name
    name: String,
    /// Let it create and write to a topic; a final * stands for any ending
    #[arg(long, value_name = "TOPIC", value_parser = pattern)]
    producer: Vec<String>,
    /// Let it read a topic, alone or in its groups
    #[arg(long, value_name = "TOPIC", value_parser = pattern)]
    consumer: Vec<String>,
    /// A group that it may consume in [default: the one of its own name]
    #[arg(long, value_name = "GROUP", value_parser = pattern, requires = "consumer")]
    group: Vec<String>,
    /// Let another gateway's uplink mirror a topic here
    #[arg(long, value_name = "TOPIC", value_parser = pattern)]
    uplink: Vec<String>,
    /// Let it do everything, even manage users
    #[arg(long, conflicts_with = "plain_mqtt")]
    admin: bool,
    /// Read the password from standard input instead of making one
    #[arg(long)]
    password_from_stdin: bool,
    /// The password is for MQTT without TLS, and works nowhere else
    #[arg(long)]
    plain_mqtt: bool,
    /// It logs in with a client certificate whose common name is its name, and has no password
    #[arg(long, conflicts_with_all = ["password_from_stdin", "plain_mqtt"])]
    certificate: bool,
}

/// Runs `dormouse users`.
pub fn run(args: Args) -> Result<()> {
    ignore_closed_pipe(smol::block_on(act(&args.broker.client()?, args.action, &mut io::stdout().lock())))
}

async fn act(client: &Client, action: Action, out: &mut impl Write) -> Result<()> {
    let request = async |request: UsersRequest<'_>| {
        ask(client, UsersRequest::SUBJECT, &request.encode(), "the gateway keeps no users").await
    };
    match action {
        Action::Add(user) => {
            let password = if user.password_from_stdin { read_password(io::stdin())? } else { random_text() };
            let (name, rules) = (&user.name, user.rules());
            request(UsersRequest::Add(name, user.credential(&password), rules.clone())).await?;
            if !user.password_from_stdin && !user.certificate {
                // Not an I/O error any more, lest a closed pipe pass for success.
                writeln!(out, "{password}").map_err(|error| {
                    anyhow!(
                        "cannot print the password of {name:?}: {error}; remove the user and add it again"
                    )
                })?;
            }
            let rights: Vec<_> = rules.iter().map(Rule::to_string).collect();
            eprintln!(
                "added {name}: {}",
                if rights.is_empty() { "no rights yet".into() } else { rights.join("; ") }
            );
        }
        Action::List { json } => {
            let users = ListedUser::decode_all(&request(UsersRequest::List).await?);
            let mut users = users.context("the command and the gateway are of different releases")?;
            users.sort_by(|left, right| left.name.cmp(&right.name));
            if json {
                return Ok(writeln!(out, "{}", serde_json::to_string(&users)?)?);
            }
            let width = users.iter().map(|user| user.name.len()).fold(4, usize::max);
            writeln!(out, "{:width$}  LOGIN        RIGHTS", "USER")?;
            for ListedUser { name, login, rights } in users {
                writeln!(out, "{name:width$}  {login:11}  {}", rights.join("; "))?;
            }
        }
        Action::Remove { name } => {
            request(UsersRequest::Remove(&name)).await?;
            writeln!(out, "removed {name}")?;
        }
    }
    Ok(())
}

impl NewUser {
    fn credential(&self, password: &str) -> Credential {
        match self {
            Self { certificate: true, .. } => Credential::Certificate,
            Self { plain_mqtt: true, .. } => Credential::PlainMqtt(HashedPassword::new(password.as_bytes())),
            _ => Credential::Password(HashedPassword::new(password.as_bytes())),
        }
    }

    fn rules(&self) -> Vec<Rule<'_>> {
        let mut rules = Vec::new();
        let mut allow = |operations: &[_], resource| {
            rules.extend(operations.iter().map(|&operation| Rule::allow(&self.name, operation, resource)))
        };
        self.producer.iter().for_each(|topic| allow(&[WriteRecords, Create], Resource::Topic(topic)));
        self.consumer.iter().for_each(|topic| allow(&[ReadRecords], Resource::Topic(topic)));
        let own_group = (self.group.is_empty() && !self.consumer.is_empty()).then_some(&self.name);
        self.group.iter().chain(own_group).for_each(|group| allow(&[ReadRecords], Resource::Group(group)));
        // An uplink reads in order to learn whether a batch arrived.
        for topic in self.uplink.iter().map(String::as_str).chain(self.uplink.first().map(|_| STATUS_TOPIC)) {
            allow(&[ReadRecords, WriteRecords, Create, DescribeConfigs], Resource::Topic(topic));
        }
        if self.admin {
            let any = Rule::ANY;
            for resource in [
                Resource::Cluster,
                Resource::Topic(any),
                Resource::Group(any),
                Resource::TransactionalId(any),
            ] {
                allow(&[All], resource);
            }
        }
        rules
    }
}

/// A name, which may end in `*`.
pub fn pattern(text: &str) -> Result<String> {
    let stem = text.strip_suffix('*').unwrap_or(text);
    ensure!(!text.is_empty() && !stem.contains('*'), "expected a name, or the start of one followed by *");
    Ok(text.to_owned())
}

/// The error never quotes it.
fn read_password(source: impl Read) -> Result<String> {
    let expected =
        || format!("expected a password of {MIN_PASSWORD_BYTES} to {MAX_PASSWORD_BYTES} bytes, on one line");
    let text = io::read_to_string(source.take(2 * MAX_PASSWORD_BYTES as u64)).with_context(expected)?;
    let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    let is_usable = (MIN_PASSWORD_BYTES..=MAX_PASSWORD_BYTES).contains(&password.len());
    ensure!(is_usable && !password.contains(char::is_control), expected());
    Ok(password.to_owned())
}
