//! The state, and the rules by which commands change it.

use std::collections::BTreeMap;

use dormouse_base::{LeaderEpoch, LogId, NodeId, ProducerId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Command, TopicSettings};

/// The most topics that users can have.
pub const MAX_TOPICS: usize = 1_024;
/// The most partitions that their topics can have together.
pub const MAX_PARTITIONS: usize = 2_048;

const MAX_NAME_BYTES: usize = 249;

/// All that the nodes of a cluster agree on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metadata {
    /// Nil until the cluster is founded.
    pub cluster_id: Uuid,
    /// The site's name, unless the user gives one.
    pub gateway_name: String,
    /// The topics, by name.
    pub topics: BTreeMap<String, TopicMetadata>,
    /// The last log that was given to a partition. Log zero holds the commands.
    pub last_log: LogId,
    /// No producer id from here on has been given out.
    pub next_producer_id: ProducerId,
}

/// A topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicMetadata {
    /// Tells it from earlier topics of its name.
    pub id: Uuid,
    /// Whether it holds the gateway's own state.
    pub is_internal: bool,
    /// What was set for it.
    pub settings: TopicSettings,
    /// Its partitions, in order.
    pub partitions: Vec<Leadership>,
}

/// Who holds a partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leadership {
    /// Where its records are stored.
    pub log: LogId,
    /// The node that takes its writes.
    pub leader: Option<NodeId>,
    /// The leader's epoch.
    pub epoch: LeaderEpoch,
    /// The nodes that store it.
    pub replicas: Vec<NodeId>,
    /// Those that have all of its acknowledged records.
    pub in_sync: Vec<NodeId>,
}

/// What a node must look at again after a command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// No topic.
    None,
    /// Every topic.
    AllTopics,
    /// One topic, which is new, or has new settings, partitions or leaders.
    Topic(String),
    /// This topic is gone.
    Deleted(String, TopicMetadata),
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The name breaks Kafka's rules, or is kept for the gateway.
    #[error(
        "a topic's name is 1 to 249 letters, digits, '.', '_' and '-', is not '.' or '..', and does not start with '__dormouse'"
    )]
    Name,
    /// The name is taken.
    #[error("the topic already exists")]
    Exists,
    /// There is no such topic or partition.
    #[error("there is no such topic or partition")]
    Unknown,
    /// A topic needs a partition.
    #[error("a topic needs at least one partition")]
    NoPartitions,
    /// A topic can only gain partitions.
    #[error("the topic has {0} partitions, and that number can only be raised")]
    NotMorePartitions(usize),
    /// There would be too many.
    #[error("a gateway holds at most {MAX_TOPICS} topics and {MAX_PARTITIONS} partitions")]
    Limit,
    /// A setting is not honoured.
    #[error("{0}")]
    Setting(String),
    /// It was made from older metadata, or would elect a replica that is behind.
    #[error("the metadata has changed")]
    Stale,
}

impl Metadata {
    /// What the names of internal topics start with.
    pub const INTERNAL_PREFIX: &str = "__dormouse";

    /// Checks the name of a user's topic.
    pub fn check_name(name: &str) -> Result<(), Refusal> {
        let is_legal = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let is_reserved = matches!(name, "" | "." | "..") || name.starts_with(Self::INTERNAL_PREFIX);
        if is_legal && !is_reserved && name.len() <= MAX_NAME_BYTES { Ok(()) } else { Err(Refusal::Name) }
    }

    /// Checks that a user's topic could be made.
    pub fn check_new_topic(&self, name: &str, partition_count: usize) -> Result<(), Refusal> {
        Self::check_name(name)?;
        if self.topics.contains_key(name) {
            Err(Refusal::Exists)
        } else if partition_count == 0 {
            Err(Refusal::NoPartitions)
        } else if self.users_topics().count() >= MAX_TOPICS {
            Err(Refusal::Limit)
        } else {
            self.check_room(partition_count)
        }
    }

    /// Checks that a user's topic could grow to `partition_count`, and returns how many partitions it has.
    pub fn check_growth(&self, id: Uuid, partition_count: usize) -> Result<usize, Refusal> {
        let present =
            self.users_topics().find(|topic| topic.id == id).ok_or(Refusal::Unknown)?.partitions.len();
        if partition_count <= present {
            return Err(Refusal::NotMorePartitions(present));
        }
        self.check_room(partition_count - present).map(|()| present)
    }

    fn check_room(&self, new_partitions: usize) -> Result<(), Refusal> {
        let present = self.users_topics().map(|topic| topic.partitions.len()).sum();
        if new_partitions > MAX_PARTITIONS.saturating_sub(present) { Err(Refusal::Limit) } else { Ok(()) }
    }

    fn users_topics(&self) -> impl Iterator<Item = &TopicMetadata> {
        self.topics.values().filter(|topic| !topic.is_internal)
    }

    fn topic_mut(&mut self, id: Uuid) -> Result<(&String, &mut TopicMetadata), Refusal> {
        self.topics.iter_mut().find(|(_, topic)| topic.id == id).ok_or(Refusal::Unknown)
    }

    /// Gives out logs from `first_log` on, one for each set of replicas.
    fn new_partitions(
        &mut self,
        first_log: LogId,
        replicas: Vec<Vec<NodeId>>,
    ) -> Result<Vec<Leadership>, Refusal> {
        if first_log <= self.last_log {
            return Err(Refusal::Stale);
        }
        self.last_log = LogId(first_log.0 + replicas.len() as u64 - 1);
        let partitions = replicas.into_iter().zip(first_log.0..).map(|(replicas, log)| Leadership {
            log: LogId(log),
            leader: replicas.first().copied(),
            epoch: LeaderEpoch(0),
            in_sync: replicas.clone(),
            replicas,
        });
        Ok(partitions.collect())
    }

    /// Applies a committed command.
    pub fn apply(&mut self, command: Command) -> Result<Effect, Refusal> {
        match command {
            Command::Restore(metadata) => {
                *self = metadata;
                Ok(Effect::AllTopics)
            }
            Command::CreateTopic { name, id, first_log, replicas, settings, is_internal } => {
                if !is_internal {
                    self.check_new_topic(&name, replicas.len())?;
                }
                if self.topics.contains_key(&name) {
                    return Err(Refusal::Stale);
                }
                let partitions = self.new_partitions(first_log, replicas)?;
                self.topics.insert(name.clone(), TopicMetadata { id, is_internal, settings, partitions });
                Ok(Effect::Topic(name))
            }
            Command::AlterTopic { id, changes } => {
                let (name, topic) = self.topic_mut(id)?;
                topic.settings = topic.settings.with(&changes)?;
                Ok(Effect::Topic(name.clone()))
            }
            Command::AddPartitions { id, first_index, first_log, replicas } => {
                if self.check_growth(id, first_index + replicas.len())? != first_index {
                    return Err(Refusal::Stale);
                }
                let partitions = self.new_partitions(first_log, replicas)?;
                let (name, topic) = self.topic_mut(id)?;
                topic.partitions.extend(partitions);
                Ok(Effect::Topic(name.clone()))
            }
            Command::DeleteTopic(id) => {
                let name = self.topic_mut(id)?.0.clone();
                let (name, topic) = self.topics.remove_entry(&name).ok_or(Refusal::Unknown)?;
                Ok(Effect::Deleted(name, topic))
            }
            Command::ReserveProducerIds(end) if end <= self.next_producer_id => Err(Refusal::Stale),
            Command::ReserveProducerIds(end) => {
                self.next_producer_id = end;
                Ok(Effect::None)
            }
            Command::NodeStarted(node) => {
                let partitions = self.topics.values_mut().flat_map(|topic| &mut topic.partitions);
                partitions
                    .filter(|partition| partition.leader == Some(node))
                    .for_each(|partition| partition.epoch.0 += 1);
                Ok(Effect::AllTopics)
            }
            Command::Elect { log, leader } => {
                let mut partitions = self
                    .topics
                    .iter_mut()
                    .flat_map(|(name, topic)| topic.partitions.iter_mut().map(move |each| (name, each)));
                let (name, partition) =
                    partitions.find(|(_, partition)| partition.log == log).ok_or(Refusal::Unknown)?;
                if leader.is_some_and(|leader| !partition.in_sync.contains(&leader)) {
                    return Err(Refusal::Stale);
                }
                (partition.leader, partition.epoch.0) = (leader, partition.epoch.0 + 1);
                Ok(Effect::Topic(name.clone()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create(name: &str, first_log: u64, partitions: usize) -> Command {
        Command::CreateTopic {
            name: name.into(),
            id: Uuid::from_u128(first_log.into()),
            first_log: LogId(first_log),
            replicas: vec![vec![NodeId(1)]; partitions],
            settings: TopicSettings::default(),
            is_internal: false,
        }
    }

    fn grow(first_index: usize, first_log: u64, partitions: usize) -> Command {
        let replicas = vec![vec![NodeId(1)]; partitions];
        Command::AddPartitions { id: Uuid::from_u128(1), first_index, first_log: LogId(first_log), replicas }
    }

    #[test]
    fn a_refused_command_changes_nothing() {
        let mut metadata = Metadata::default();
        metadata.apply(create("a", 1, 2)).unwrap();
        let before = metadata.clone();
        for (command, refusal) in [
            (create("a", 3, 1), Refusal::Exists),
            (create("../b", 3, 1), Refusal::Name),
            (create("__dormouse_uplink", 3, 1), Refusal::Name),
            (create("b", 3, 0), Refusal::NoPartitions),
            (create("b", 3, MAX_PARTITIONS - 1), Refusal::Limit),
            (create("b", 2, 1), Refusal::Stale),
            (grow(1, 3, 1), Refusal::NotMorePartitions(2)),
            (grow(3, 3, 1), Refusal::Stale),
            (grow(2, 2, 1), Refusal::Stale),
            (grow(2, 3, MAX_PARTITIONS - 1), Refusal::Limit),
            (Command::DeleteTopic(Uuid::nil()), Refusal::Unknown),
            (Command::Elect { log: LogId(1), leader: Some(NodeId(2)) }, Refusal::Stale),
        ] {
            assert_eq!(metadata.apply(command), Err(refusal));
            assert_eq!(metadata, before);
        }
    }

    #[test]
    fn stored_commands_and_a_snapshot_give_the_same_metadata() {
        let commands = [
            create("a", 1, 2),
            create("b", 3, 1),
            Command::NodeStarted(NodeId(1)),
            Command::Elect { log: LogId(2), leader: None },
            Command::NodeStarted(NodeId(1)),
            Command::DeleteTopic(Uuid::from_u128(3)),
        ];
        let mut metadata = Metadata::default();
        commands
            .iter()
            .for_each(|command| drop(metadata.apply(Command::decode(&command.encode()).unwrap()).unwrap()));
        let leaders: Vec<_> =
            metadata.topics["a"].partitions.iter().map(|each| (each.leader, each.epoch.0)).collect();
        assert_eq!(
            (leaders, metadata.topics.len(), metadata.last_log),
            (vec![(Some(NodeId(1)), 2), (None, 2)], 1, LogId(3))
        );

        let mut restored = Metadata::default();
        restored.apply(Command::decode(&Command::Restore(metadata.clone()).encode()).unwrap()).unwrap();
        assert_eq!(restored, metadata);
        assert!(Command::decode(&[2, 0]).is_err());
    }
}
