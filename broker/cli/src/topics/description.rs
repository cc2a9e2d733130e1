//! What `dormouse topics describe` shows.

use std::collections::BTreeMap;
use std::io::{self, Write};

use dormouse_net::client::{Client, OffsetQuery};
use serde::Serialize;

use super::partitions_text;
use crate::remote::open_topic;

/// A topic. What a broker cannot or will not say is `None`, since trouble may be what someone is looking for.
#[derive(Serialize)]
pub struct Description {
    name: String,
    id: String,
    settings: Option<BTreeMap<String, String>>,
    partitions: Vec<Partition>,
}

#[derive(Serialize)]
struct Partition {
    partition: usize,
    leader: Option<i32>,
    replicas: Vec<i32>,
    in_sync: Vec<i32>,
    start: Option<i64>,
    end: Option<i64>,
}

impl Description {
    pub async fn of(client: &Client, name: &str, with_defaults: bool) -> anyhow::Result<Self> {
        let topic = open_topic(client, name, false).await?;
        let settings = client
            .settings_of(name)
            .await
            .inspect_err(|error| log::warn!("cannot read the settings: {error}"));
        let settings = settings.ok().map(|settings| {
            let shown = settings.into_iter().filter(|(_, setting)| with_defaults || setting.is_given);
            shown.map(|(name, setting)| (name, setting.value)).collect()
        });
        let targets: Vec<_> = topic.partitions.iter().map(|partition| &partition.target).collect();
        let starts = client.offsets(&targets, OffsetQuery::Start).await;
        let ends = client.offsets(&targets, OffsetQuery::HighWatermark).await;
        let partitions = topic.partitions.into_iter().enumerate().map(|(at, partition)| {
            let [start, end] =
                [&starts[at], &ends[at]].map(|found| found.as_ref().ok().map(|offset| offset.0));
            let leader = Some(partition.leader).filter(|&leader| leader >= 0);
            Partition {
                partition: at,
                leader,
                replicas: partition.replicas,
                in_sync: partition.in_sync,
                start,
                end,
            }
        });
        Ok(Self {
            name: name.to_owned(),
            id: topic.id.to_string(),
            settings,
            partitions: partitions.collect(),
        })
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "topic {} has {}", self.name, partitions_text(self.partitions.len()))?;
        for (name, value) in self.settings.iter().flatten() {
            writeln!(out, "  {}={}", name.escape_debug(), value.escape_debug())?;
        }
        let mut row = |[partition, leader, replicas, in_sync, start, end]: [String; 6]| {
            writeln!(out, "{partition:<9}  {leader:<6}  {replicas:<8}  {in_sync:<8}  {start:>12}  {end:>12}")
        };
        row(["PARTITION", "LEADER", "REPLICAS", "IN-SYNC", "START", "END"].map(String::from))?;
        let nodes = |ids: &[i32]| ids.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
        let offset = |found: Option<i64>| found.map_or("?".into(), |offset| offset.to_string());
        for Partition { partition, leader, replicas, in_sync, start, end } in &self.partitions {
            let leader = leader.map_or("none".into(), |leader| leader.to_string());
            row([
                partition.to_string(),
                leader,
                nodes(replicas),
                nodes(in_sync),
                offset(*start),
                offset(*end),
            ])?;
        }
        Ok(())
    }
}
