//! `dormouse topics`: lists, creates, describes and deletes topics.

use std::io::{self, Write};

use dormouse_net::client::{Client, NewTopic, OffsetQuery};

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
    List,
    /// Create a topic
    Create {
        /// The topic's name
        topic: String,
        /// How many partitions it has [default: the broker's]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
        partitions: Option<i32>,
        /// One of its settings, such as retention.ms=86400000 or cleanup.policy=compact
        #[arg(long, value_name = "NAME=VALUE", value_parser = setting)]
        config: Vec<(String, String)>,
    },
    /// Show a topic's partitions, leaders and offsets
    Describe {
        /// The topic's name
        topic: String,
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
    ignore_closed_pipe(smol::block_on(act(&args.broker.client(), args.action, &mut io::stdout().lock())))
}

async fn act(client: &Client, action: Action, out: &mut impl Write) -> anyhow::Result<()> {
    match action {
        Action::List => {
            let mut topics = client.metadata(None).await.map_err(explain_connection)?.topics;
            topics.retain(|(_, topic)| !topic.as_ref().is_ok_and(|topic| topic.internal));
            topics.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
            for (name, _) in topics {
                writeln!(out, "{}", name.escape_debug())?;
            }
        }
        Action::Create { topic, partitions, config } => {
            let settings: Vec<_> = config.iter().map(|(name, value)| (&**name, &**value)).collect();
            let new = NewTopic { name: &topic, partitions, settings: &settings };
            client.create_topic(&new).await.map_err(|error| explain(error, &topic))?;
            // Kafka answers before its brokers know the topic, which the next command may need.
            let count = open_topic(client, &topic, true).await?.partitions.len();
            writeln!(out, "created topic {topic} with {}", partitions_text(count))?;
        }
        Action::Describe { topic } => describe(client, &topic, out).await?,
        Action::Delete { topic, force } => {
            client.delete_topic(&topic, force).await.map_err(|error| explain(error, &topic))?;
            writeln!(out, "deleted topic {topic}")?;
        }
    }
    Ok(())
}

async fn describe(client: &Client, name: &str, out: &mut impl Write) -> anyhow::Result<()> {
    let topic = open_topic(client, name, false).await?;
    let targets: Vec<_> = topic.partitions.iter().map(|partition| &partition.target).collect();
    let starts = client.offsets(&targets, OffsetQuery::Start).await;
    let ends = client.offsets(&targets, OffsetQuery::HighWatermark).await;

    writeln!(out, "topic {name} has {}", partitions_text(targets.len()))?;
    let mut row = |[partition, leader, replicas, in_sync, start, end]: [&str; 6]| {
        writeln!(out, "{partition:<9}  {leader:<6}  {replicas:<8}  {in_sync:<8}  {start:>12}  {end:>12}")
    };
    row(["PARTITION", "LEADER", "REPLICAS", "IN-SYNC", "START", "END"])?;
    let nodes = |ids: &[i32]| ids.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
    for (at, partition) in topic.partitions.iter().enumerate() {
        // A partition without a working leader is exactly what someone may be looking for here.
        let [start, end] = [&starts[at], &ends[at]]
            .map(|found| found.as_ref().map_or("?".into(), |offset| offset.0.to_string()));
        let leader = if partition.leader < 0 { "none".into() } else { partition.leader.to_string() };
        row([
            &at.to_string(),
            &leader,
            &nodes(&partition.replicas),
            &nodes(&partition.in_sync),
            &start,
            &end,
        ])?;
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
