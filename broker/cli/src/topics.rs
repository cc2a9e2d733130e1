//! `dormouse topics`: lists, creates, describes, alters and deletes topics.

mod description;

use std::io::{self, Write};

use dormouse_net::client::{self, Client, NewTopic, TopicInfo};

use self::description::Description;
use crate::remote::{Broker, explain, explain_connection, ignore_closed_pipe, open_topic};

/// The arguments of `dormouse topics`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    broker: Broker,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Print the topics' names, one a line
    List {
        /// Print one JSON array, with each topic's id and number of partitions
        #[arg(long)]
        json: bool,
    },
    /// Create a topic
    Create {
        /// The topic's name
        topic: String,
        /// How many partitions it has [default: the broker's]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
        partitions: Option<i32>,
        /// How many nodes store each [default: 3, or as many as there are]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
        replication_factor: Option<i16>,
        /// One of its settings, such as retention.ms=86400000 or cleanup.policy=compact
        #[arg(long, value_name = "NAME=VALUE", value_parser = setting)]
        config: Vec<(String, String)>,
    },
    /// Show a topic's settings, partitions, leaders and offsets
    Describe {
        /// The topic's name
        topic: String,
        /// Also show the settings that have their defaults
        #[arg(long)]
        all: bool,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Change a topic's settings, or give it more partitions
    #[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
    Alter {
        /// The topic's name
        topic: String,
        /// How many partitions it has from now on. Records stay where they are, and new ones of a key may go elsewhere
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..), group = "change")]
        partitions: Option<i32>,
        /// A setting to change. It also applies to the records that the topic holds
        #[arg(long, value_name = "NAME=VALUE", value_parser = setting, group = "change")]
        config: Vec<(String, String)>,
        /// A setting to return to its default
        #[arg(long, value_name = "NAME", group = "change")]
        delete_config: Vec<String>,
    },
    /// Delete a topic and all its records
    Delete {
        /// The topic's name
        topic: String,
        /// Delete it even if some records have not been mirrored
        #[arg(long)]
        force: bool,
    },
}

/// Runs `dormouse topics`.
pub fn run(args: Args) -> anyhow::Result<()> {
    ignore_closed_pipe(smol::block_on(act(&args.broker.client()?, args.action, &mut io::stdout().lock())))
}

async fn act(client: &Client, action: Action, out: &mut impl Write) -> anyhow::Result<()> {
    match action {
        Action::List { json } => list(client, json, out).await?,
        Action::Create { topic, partitions, replication_factor, config } => {
            let settings: Vec<_> = config.iter().map(|(name, value)| (&**name, &**value)).collect();
            let new = NewTopic { name: &topic, partitions, replication_factor, settings: &settings };
            client.create_topic(&new).await.map_err(|error| explain(error, &topic))?;
            // Kafka answers before its brokers know the topic, which the next command may need.
            let count = open_topic(client, &topic, true).await?.partitions.len();
            writeln!(out, "created topic {topic} with {}", partitions_text(count))?;
        }
        Action::Describe { topic, all, json } => {
            let description = Description::of(client, &topic, all).await?;
            if json {
                writeln!(out, "{}", serde_json::to_string(&description)?)?
            } else {
                description.write(out)?
            }
        }
        Action::Alter { topic, partitions, config, delete_config } => {
            let sets = config.iter().map(|(name, value)| (&**name, Some(&**value)));
            let changes: Vec<_> = sets.chain(delete_config.iter().map(|name| (name.trim(), None))).collect();
            alter(client, &topic, partitions, &changes, out).await?;
        }
        Action::Delete { topic, force } => {
            client.delete_topic(&topic, force).await.map_err(|error| explain(error, &topic))?;
            writeln!(out, "deleted topic {topic}")?;
        }
    }
    Ok(())
}

async fn list(client: &Client, json: bool, out: &mut impl Write) -> anyhow::Result<()> {
    let mut topics = client.metadata(None).await.map_err(explain_connection)?.topics;
    topics.retain(|(_, topic)| !topic.as_ref().is_ok_and(|topic| topic.internal));
    topics.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    if json {
        let entry = |(name, topic): (String, client::Result<TopicInfo>)| {
            let (id, partitions) = topic.ok().map(|it| (it.id.to_string(), it.partitions.len())).unzip();
            serde_json::json!({ "name": name, "id": id, "partitions": partitions })
        };
        return Ok(writeln!(out, "{}", topics.into_iter().map(entry).collect::<serde_json::Value>())?);
    }
    Ok(topics.iter().try_for_each(|(name, _)| writeln!(out, "{}", name.escape_debug()))?)
}

async fn alter(
    client: &Client,
    topic: &str,
    partitions: Option<i32>,
    changes: &[(&str, Option<&str>)],
    out: &mut impl Write,
) -> anyhow::Result<()> {
    let explain = |error| explain(error, topic);
    let present = open_topic(client, topic, false).await?.partitions.len();
    if changes.iter().any(|(_, value)| value.is_none()) {
        // Brokers pass over a name that they do not know, which would hide a slip of the hand.
        let known = client.settings_of(topic).await.map_err(explain)?;
        if let Some((name, _)) = changes.iter().find(|(name, _)| !known.contains_key(*name)) {
            anyhow::bail!("topics have no setting {name:?}; `dormouse topics describe --all` shows them");
        }
    }
    // Partitions cannot be taken away again, so the settings must be good before any are added.
    if !changes.is_empty() {
        client.alter_topic(topic, changes, true).await.map_err(explain)?;
    }
    if let Some(count) = partitions {
        if count as usize != present {
            client.add_partitions(topic, count).await.map_err(explain)?;
        }
        writeln!(out, "topic {topic} has {}", partitions_text(count as usize))?;
    }
    if !changes.is_empty() {
        client.alter_topic(topic, changes, false).await.map_err(explain)?;
        writeln!(out, "changed the settings of topic {topic}")?;
    }
    Ok(())
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

fn partitions_text(count: usize) -> String {
    format!("{count} partition{}", if count == 1 { "" } else { "s" })
}
