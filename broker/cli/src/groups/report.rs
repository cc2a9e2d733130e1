//! What `dormouse groups` shows of a group.

use std::collections::BTreeMap;

use dormouse_net::client::{Client, OffsetQuery, TopicPartition};
use serde::Serialize;

use super::{MAX_FAILOVER, explain, persist};

/// A longer cell juts out of its column, instead of widening every row.
const MAX_WIDTH: usize = 255;

#[derive(Serialize)]
pub struct Report {
    group: String,
    protocol: &'static str,
    state: String,
    /// `None` if it has no offsets, or the end of a partition is not known.
    lag: Option<i64>,
    members: Vec<Member>,
    partitions: Vec<Position>,
}

#[derive(Serialize)]
struct Member {
    id: String,
    client: String,
    host: String,
}

#[derive(Serialize)]
struct Position {
    topic: String,
    partition: i32,
    offset: Option<i64>,
    end: Option<i64>,
    lag: Option<i64>,
    member: Option<String>,
}

/// The ends of the partitions of each topic, asked for once.
#[derive(Default)]
pub struct Ends(BTreeMap<String, Vec<Option<i64>>>);

impl Ends {
    async fn of(&mut self, client: &Client, (name, index): &TopicPartition) -> Option<i64> {
        if !self.0.contains_key(name) {
            let partitions =
                client.topic(name, false).await.map(|topic| topic.partitions).unwrap_or_default();
            let targets: Vec<_> = partitions.iter().map(|partition| &partition.target).collect();
            let ends = client.offsets(&targets, OffsetQuery::HighWatermark).await;
            self.0.insert(name.clone(), ends.into_iter().map(|end| Some(end.ok()?.0)).collect());
        }
        *self.0[name].get(*index as usize)?
    }
}

impl Report {
    /// Looks the group up, if it exists.
    pub async fn of(client: &Client, name: &str, ends: &mut Ends) -> anyhow::Result<Option<Self>> {
        let (group, fail) = (client.group(name), |error| explain(error, name));
        let Some(info) = persist(MAX_FAILOVER, &|| Box::pin(group.describe())).await.map_err(fail)? else {
            return Ok(None);
        };
        let offsets = persist(MAX_FAILOVER, &|| Box::pin(group.offsets())).await.map_err(fail)?;
        let mut readers = BTreeMap::new();
        readers.extend(offsets.keys().map(|key| (key, None)));
        for member in &info.members {
            readers.extend(member.partitions.iter().map(|key| (key, Some(&member.id))));
        }
        let mut partitions = Vec::new();
        for (key @ (topic, partition), member) in readers {
            let (offset, end) = (offsets.get(key).map(|offset| offset.0), ends.of(client, key).await);
            let lag = offset.zip(end).map(|(offset, end)| (end - offset).max(0));
            partitions.push(Position {
                topic: topic.clone(),
                partition: *partition,
                offset,
                end,
                lag,
                member: member.cloned(),
            });
        }
        let lags = partitions.iter().filter(|it| it.offset.is_some()).map(|it| it.lag);
        let members =
            info.members.into_iter().map(|it| Member { id: it.id, client: it.client, host: it.host });
        Ok(Some(Self {
            group: name.to_owned(),
            protocol: info.protocol,
            state: info.state,
            lag: lags.sum::<Option<i64>>().filter(|_| !offsets.is_empty()),
            members: members.collect(),
            partitions,
        }))
    }

    pub fn describe(&self) -> String {
        let Self { group, protocol, state, lag, .. } = self;
        let (state, lag) = (state.escape_debug(), or_dash(*lag));
        let mut text = format!("group {group:?}: {state}, {protocol} protocol, lag {lag}");
        let positions = self.partitions.iter().map(|it| {
            let [offset, end, lag] = [it.offset, it.end, it.lag].map(or_dash);
            vec![
                it.topic.clone(),
                it.partition.to_string(),
                offset,
                end,
                lag,
                it.member.clone().unwrap_or("-".into()),
            ]
        });
        let members = self.members.iter().map(|it| vec![it.id.clone(), it.client.clone(), it.host.clone()]);
        for (heads, rows) in [
            (&["TOPIC", "PARTITION", "OFFSET", "END", "LAG", "MEMBER"][..], positions.collect::<Vec<_>>()),
            (&["MEMBER", "CLIENT", "HOST"], members.collect()),
        ] {
            if !rows.is_empty() {
                text = text + "\n\n" + &table(heads, rows);
            }
        }
        text
    }
}

pub fn list(reports: &[Report]) -> String {
    let row =
        |it: &Report| vec![it.group.clone(), it.state.clone(), it.members.len().to_string(), or_dash(it.lag)];
    table(&["GROUP", "STATE", "MEMBERS", "LAG"], reports.iter().map(row).collect())
}

pub fn or_dash(number: Option<i64>) -> String {
    number.map_or("-".into(), |number| number.to_string())
}

/// Aligned columns. Any client can choose the names in them, so control characters are escaped.
pub fn table(heads: &[&str], mut rows: Vec<Vec<String>>) -> String {
    rows.iter_mut().flatten().for_each(|cell| *cell = cell.escape_debug().to_string());
    rows.insert(0, heads.iter().map(|&head| head.to_owned()).collect());
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..heads.len()).map(|column| width(column).min(MAX_WIDTH)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_cell_does_not_widen_the_other_rows() {
        let text = table(&["A", "B"], vec![vec!["\u{1}".repeat(20_000), "b".into()]]);
        assert_eq!(text.lines().map(str::len).collect::<Vec<_>>(), [MAX_WIDTH + 3, 100_003]);
    }
}
