//! `dormouse groups`: lists, describes, resets and deletes consumer groups.

mod report;

use std::io::{self, Write};
use std::pin::Pin;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail, ensure};
use dormouse_net::client::{self, Client, Error, ResponseError};
use smol::Timer;

use self::report::{Ends, Report, table};
use crate::consume::{Bounds, Start};
use crate::remote::{self, Broker, RETRY_PAUSE, explain_connection, ignore_closed_pipe, open_topic};

/// How long a command waits for a cluster to have a coordinator.
const MAX_FAILOVER: Duration = Duration::from_secs(20);

/// The arguments of `dormouse groups`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    broker: Broker,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Show each group's state, members and lag
    List,
    /// Show where a group is in each partition, and who reads it
    Describe {
        /// The group's name
        group: String,
    },
    /// Move the offsets of a group that has no members
    Reset(Reset),
    /// Delete a group that has no members, and its offsets
    Delete {
        /// The group's name
        group: String,
    },
}

#[derive(Debug, clap::Args)]
struct Reset {
    /// The group's name
    group: String,
    /// Where to go: earliest, latest, an offset, or a time such as 2026-03-01T12:00:00Z
    #[arg(long, value_name = "WHERE", allow_negative_numbers = true)]
    to: Start,
    /// A topic to move in [default: all that the group has offsets for]
    #[arg(long)]
    topic: Vec<String>,
    /// Move only in this partition
    #[arg(long, value_name = "N", requires = "topic")]
    partition: Option<usize>,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// Runs `dormouse groups`.
pub fn run(args: Args) -> anyhow::Result<()> {
    let text = smol::block_on(act(&args.broker.client()?, &args.action, args.json))?;
    ignore_closed_pipe(writeln!(io::stdout(), "{text}").map_err(Into::into))
}

async fn act(client: &Client, action: &Action, is_json: bool) -> anyhow::Result<String> {
    // A broker that is not there at all is not worth waiting for.
    client.metadata(Some(&[])).await.map_err(explain_connection)?;
    let mut ends = Ends::default();
    Ok(match action {
        Action::List => {
            let mut reports = Vec::new();
            for name in
                persist(MAX_FAILOVER, &|| Box::pin(client.groups())).await.map_err(explain_connection)?
            {
                reports.extend(Report::of(client, &name, &mut ends).await?);
            }
            if is_json { serde_json::to_string(&reports)? } else { report::list(&reports) }
        }
        Action::Describe { group } => {
            let report = Report::of(client, group, &mut ends).await?.ok_or_else(|| no_such_group(group))?;
            if is_json { serde_json::to_string(&report)? } else { report.describe() }
        }
        Action::Reset(reset) => reset.run(client, is_json).await?,
        Action::Delete { group: name } => {
            let group = client.group(name);
            persist(MAX_FAILOVER, &|| Box::pin(group.delete()))
                .await
                .map_err(|error| explain(error, name))?;
            if is_json {
                serde_json::json!({ "deleted": name }).to_string()
            } else {
                format!("deleted group {name:?}")
            }
        }
    })
}

impl Reset {
    async fn run(&self, client: &Client, is_json: bool) -> anyhow::Result<String> {
        let (name, group, fail) =
            (&self.group, client.group(&self.group), |error| explain(error, &self.group));
        let old = persist(MAX_FAILOVER, &|| Box::pin(group.offsets())).await.map_err(fail)?;
        let mut topics: Vec<_> = if self.topic.is_empty() {
            old.keys().map(|(topic, _)| topic).collect()
        } else {
            self.topic.iter().collect()
        };
        topics.dedup();
        ensure!(!topics.is_empty(), "group {name:?} has no offsets; name a topic with --topic");
        let mut new = Vec::new();
        for topic in topics {
            let info = open_topic(client, topic, false).await?;
            if let Some(partition) = self.partition.filter(|&partition| partition >= info.partitions.len()) {
                bail!(
                    "topic {topic:?} has no partition {partition}; `dormouse topics describe` shows those it has"
                );
            }
            let bounds =
                Bounds::of(client, &info, self.to).await.map_err(|error| remote::explain(error, topic))?;
            let wanted =
                bounds.iter().enumerate().filter(|&(at, _)| self.partition.is_none_or(|only| only == at));
            new.extend(wanted.map(|(at, it)| ((topic.clone(), at as i32), it.locate(self.to).min(it.end))));
        }
        if !self.dry_run {
            persist(MAX_FAILOVER, &|| Box::pin(group.commit(&new))).await.map_err(fail)?;
        }
        let moves = new.iter().map(|(key @ (topic, partition), to)| (topic, partition, old.get(key), to));
        if is_json {
            let each = moves.map(|(topic, partition, from, to)| {
                serde_json::json!({ "topic": topic, "partition": partition, "from": from, "to": to })
            });
            return Ok(serde_json::Value::from_iter(each).to_string());
        }
        let rows = moves.map(|(topic, partition, from, to)| {
            vec![topic.clone(), partition.to_string(), report::or_dash(from.map(|it| it.0)), to.to_string()]
        });
        let note = if self.dry_run { "\nnothing was changed" } else { "" };
        Ok(table(&["TOPIC", "PARTITION", "FROM", "TO"], rows.collect()) + note)
    }
}

type Attempt<'a, T> = Pin<Box<dyn Future<Output = client::Result<T>> + 'a>>;

/// Tries again for up to `patience` while the coordinator is away or moving.
pub async fn persist<'a, T>(patience: Duration, attempt: &dyn Fn() -> Attempt<'a, T>) -> client::Result<T> {
    let mut first_failure = None;
    loop {
        match attempt().await {
            Err(error)
                if error.is_transient()
                    && error.code() != Some(ResponseError::UnknownTopicOrPartition)
                    && first_failure.get_or_insert_with(Instant::now).elapsed() < patience => {}
            outcome => return outcome,
        }
        Timer::after(RETRY_PAUSE).await;
    }
}

/// Adds what to do next to an error about `group`.
pub fn explain(error: Error, group: &str) -> anyhow::Error {
    match error.code() {
        Some(ResponseError::GroupIdNotFound) => no_such_group(group),
        Some(ResponseError::NonEmptyGroup | ResponseError::UnknownMemberId) => {
            anyhow!("group {group:?} has members; stop them first. `dormouse groups describe` shows them")
        }
        Some(ResponseError::InconsistentGroupProtocol) => anyhow!(
            "the members of group {group:?} do not use the classic protocol with the range assignor; choose another group"
        ),
        Some(ResponseError::InvalidGroupId) => anyhow!("a group's name has 1 to 255 bytes"),
        Some(ResponseError::CoordinatorNotAvailable) => {
            anyhow!(
                "group {group:?}: the cluster has no coordinator, or no memory for it; see the broker's log"
            )
        }
        Some(_) => anyhow!("group {group:?}: {error}"),
        None => explain_connection(error),
    }
}

fn no_such_group(group: &str) -> anyhow::Error {
    anyhow!("there is no group {group:?}; `dormouse groups list` shows the groups")
}
