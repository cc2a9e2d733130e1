//! What the commands that talk to a broker share.

use std::io;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use bytes::Bytes;
use dormouse_net::client::{Address, Client, Error, Reply, ResponseError, TopicInfo};
use smol::Timer;

use crate::credentials::Credentials;

/// How long a broker may stay silent.
const PATIENCE: Duration = Duration::from_secs(8);
/// Room for the metadata of a large cluster, or a batch far above Kafka's default limit.
const MAX_RESPONSE_BYTES: usize = 64 << 20;
/// How long a command that has begun its work waits for a broker that is restarting.
pub const MAX_OUTAGE: Duration = Duration::from_secs(60);
/// How long a topic may take to get its leaders.
const MAX_CREATION: Duration = Duration::from_secs(5);
/// The pause between attempts.
pub const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// The `--broker` option, and how to get in there.
#[derive(Debug, clap::Args)]
pub struct Broker {
    /// The broker to talk to: Dormouse or Apache Kafka
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT",
        env = "DORMOUSE_BROKER",
        default_value = "127.0.0.1:9092"
    )]
    broker: Address,
    #[command(flatten, next_help_heading = "Reaching the broker")]
    credentials: Credentials,
}

impl Broker {
    pub fn client(&self) -> anyhow::Result<Client> {
        Ok(Client::new(self.broker.clone(), PATIENCE, MAX_RESPONSE_BYTES)
            .with_security(self.credentials.for_command()?))
    }
}

/// Asks the part of a running gateway that answers `subject`. If that part is off, the error is `absent`.
pub async fn ask(client: &Client, subject: &str, body: &[u8], absent: &str) -> anyhow::Result<Bytes> {
    match client.ask(subject, body).await {
        Ok(Reply::Answer(answer)) => Ok(answer),
        Ok(Reply::Refusal(reason)) => Err(anyhow!(reason)),
        Ok(Reply::NobodyThere) => Err(anyhow!("{absent}")),
        Err(Error::Unsupported { broker, .. }) => Err(anyhow!("{broker} is not a Dormouse; check --broker")),
        Err(error) => Err(explain_connection(error)),
    }
}

/// Describes a topic at the start of a command, when an unreachable broker is not worth waiting for.
pub async fn open_topic(client: &Client, name: &str, create: bool) -> anyhow::Result<TopicInfo> {
    let began = Instant::now();
    loop {
        let error = match client.topic(name, create).await {
            Ok(topic) => return Ok(topic),
            Err(error) => error,
        };
        let being_created = match error.code() {
            Some(ResponseError::UnknownTopicOrPartition) => create,
            code => code == Some(ResponseError::LeaderNotAvailable),
        };
        if !being_created || began.elapsed() > MAX_CREATION {
            return Err(explain(error, name));
        }
        Timer::after(RETRY_PAUSE).await;
    }
}

/// Rides out the failures of work in progress on one topic.
#[derive(Default)]
pub struct Outage {
    began: Option<Instant>,
}

impl Outage {
    /// The work has moved on.
    pub fn end(&mut self) {
        self.began = None;
    }

    /// Waits until `topic` can be described again, unless `error` is final or the outage is too long.
    pub async fn wait(
        &mut self,
        client: &Client,
        name: &str,
        topic: &mut TopicInfo,
        mut error: Error,
    ) -> anyhow::Result<()> {
        let began = *self.began.get_or_insert_with(Instant::now);
        while error.is_transient() && began.elapsed() < MAX_OUTAGE {
            Timer::after(RETRY_PAUSE).await;
            match client.topic(name, false).await {
                Ok(fresh) if fresh.id != topic.id || fresh.partitions.len() < topic.partitions.len() => {
                    return Err(made_again(name));
                }
                Ok(fresh) => {
                    *topic = fresh;
                    return Ok(());
                }
                // A broker that has only just started may not know its topics yet.
                Err(gone)
                    if is_unknown_topic(&gone)
                        && began.elapsed() > MAX_CREATION
                        && is_unknown_topic(&error) =>
                {
                    break;
                }
                Err(latest) => error = latest,
            }
        }
        Err(explain(error, name))
    }
}

/// The error for a topic that is no longer the one with which the command began.
pub fn made_again(topic: &str) -> anyhow::Error {
    anyhow!("topic {topic:?} was deleted and made again; run the command again")
}

fn is_unknown_topic(error: &Error) -> bool {
    error.code() == Some(ResponseError::UnknownTopicOrPartition)
}

/// Adds what to do next to an error about `topic`.
pub fn explain(error: Error, topic: &str) -> anyhow::Error {
    match error.code() {
        Some(ResponseError::UnknownTopicOrPartition) => anyhow!(
            "there is no topic {topic:?}; `dormouse topics list` shows the topics, and `dormouse topics create` makes one"
        ),
        Some(ResponseError::TopicAlreadyExists) => {
            anyhow!("topic {topic:?} already exists; `dormouse topics describe` shows it")
        }
        Some(ResponseError::InvalidTopicException) => anyhow!(
            "{topic:?} cannot be used as a topic name ({error}); use up to 249 letters, digits, '.', '_' and '-'"
        ),
        Some(ResponseError::MessageTooLarge) => {
            anyhow!("topic {topic:?} refuses a batch this large; raise its max.message.bytes")
        }
        Some(_) => anyhow!("topic {topic:?}: {error}"),
        None => explain_connection(error),
    }
}

/// Adds what to do next to an error that concerns no topic.
pub fn explain_connection(error: Error) -> anyhow::Error {
    match error {
        Error::Unreachable { .. } => {
            anyhow!("{error}; start a broker with `dormouse serve`, or name one with --broker HOST:PORT")
        }
        Error::Disconnected { .. } => anyhow!(
            "{error}; if it demands a login, give --user, and if it has peers, see `dormouse cluster status`"
        ),
        Error::Malformed { .. } => anyhow!("{error}; check the port in --broker"),
        _ => error.into(),
    }
}

/// A reader that has seen enough, such as `head`, is not a failure.
pub fn ignore_closed_pipe(result: anyhow::Result<()>) -> anyhow::Result<()> {
    match result {
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => Ok(()),
        result => result,
    }
}

/// Reads `--key-separator`, in which `\t` stands for a tab, since a real one is awkward to type.
pub fn parse_separator(text: &str) -> Result<String, &'static str> {
    if text.is_empty() || text.contains(['\n', '\r']) {
        return Err("a separator needs at least one character, and no line break");
    }
    Ok(text.replace("\\t", "\t"))
}
