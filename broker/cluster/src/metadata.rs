//! The state, and the rules by which commands change it.

use std::collections::BTreeMap;

use dormouse_base::{LogId, NodeId, ProducerId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Command, Leadership, Member, Refusal, SettingChanges, TopicSettings};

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
    /// A hash of the serial number of the board that a lone gateway belongs to, or zero.
    pub board: u64,
    /// The nodes.
    pub nodes: BTreeMap<NodeId, Member>,
    /// Who holds the internal partitions. They all follow this, so that one node, the coordinator, leads them all.
    pub coordination: Leadership,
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
    /// Whether its number of replicas follows the size of the cluster.
    pub has_default_factor: bool,
    /// What was set for it.
    pub settings: TopicSettings,
    /// Its partitions, in order.
    pub partitions: Vec<Leadership>,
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

    pub(crate) fn users_topics(&self) -> impl Iterator<Item = &TopicMetadata> {
        self.topics.values().filter(|topic| !topic.is_internal)
    }

    /// The coordination, then each partition of users' topics.
    pub fn leaderships(&self) -> impl Iterator<Item = &Leadership> {
        [&self.coordination].into_iter().chain(self.users_topics().flat_map(|topic| &topic.partitions))
    }

    /// Applies a committed command. One that is refused changes nothing.
    pub fn apply(&mut self, command: Command) -> Result<(), Refusal> {
        match command {
            Command::Restore(metadata) => *self = *metadata,
            Command::CreateTopic { name, id, first_log, replicas, has_default_factor, settings } => {
                self.check_new_topic(&name, replicas.len())?;
                settings.check_factor(replicas[0].len())?;
                let partitions = self.new_partitions(first_log, replicas)?;
                let topic =
                    TopicMetadata { id, is_internal: false, has_default_factor, settings, partitions };
                self.topics.insert(name, topic);
            }
            Command::CreateTable { name, .. } if self.topics.contains_key(&name) => {
                return Err(Refusal::Exists);
            }
            Command::CreateTable { name, id, log } => {
                let (partitions, settings) =
                    (self.new_partitions(log, vec![Vec::new()])?, Default::default());
                let topic =
                    TopicMetadata { id, is_internal: true, has_default_factor: true, settings, partitions };
                self.topics.insert(name, topic);
                // A replica that was about to join the others has not been waited for in this one.
                self.coordination.version += 1;
            }
            Command::AlterTopic { id, changes } => {
                let topic = self.topic_mut(id)?;
                topic.settings = topic.settings_with(&changes)?;
            }
            Command::AddPartitions { id, first_index, first_log, replicas } => {
                if self.check_growth(id, first_index + replicas.len())? != first_index {
                    return Err(Refusal::Stale);
                }
                let partitions = self.new_partitions(first_log, replicas)?;
                self.topic_mut(id)?.partitions.extend(partitions);
            }
            Command::DeleteTopic(id) => {
                self.topic_mut(id)?;
                self.topics.retain(|_, topic| topic.id != id);
            }
            Command::ReserveProducerIds(ids) if ids.start < self.next_producer_id.0 => {
                return Err(Refusal::Stale);
            }
            Command::ReserveProducerIds(ids) => self.next_producer_id = ProducerId(ids.end),
            Command::NodeStarted(start) => self.start_node(start)?,
            Command::SetUp(node, is_up) => self.member_mut(node)?.is_up = is_up,
            Command::AddNode(node, address) => self.add_node(node, address)?,
            Command::RemoveNode(node) => self.remove_node(node)?,
            Command::ForgetNode(node) if self.has_replicas_on(node) => return Err(Refusal::Stale),
            Command::ForgetNode(node) => self.nodes.retain(|&id, member| id != node || !member.is_leaving),
            Command::SetInSync(sets) => {
                let sets = sets.into_iter().map(|(log, version, nodes)| (log, (version, nodes)));
                self.change_each(sets.collect(), |leadership, (version, nodes)| {
                    if leadership.version == version {
                        (leadership.in_sync, leadership.version) = (nodes, version + 1);
                    }
                });
            }
            Command::Elect(leaders) => {
                let fit = leaders.into_iter().filter(|&(.., node)| self.is_up(node));
                let fit = fit.map(|(log, epoch, node)| (log, (epoch, node)));
                self.change_each(fit.collect(), |leadership, (epoch, node)| {
                    if leadership.epoch == epoch && leadership.in_sync.contains(&node) {
                        leadership.elect(Some(node));
                    }
                });
            }
            Command::ElectUnclean(logs) => {
                let leaderless =
                    self.leaderships().filter(|it| it.leader.is_none() && logs.contains(&it.log));
                let chosen = leaderless.filter_map(|it| {
                    Some((it.log, it.replicas.iter().copied().find(|&node| self.is_up(node))?))
                });
                self.change_each(chosen.collect(), Leadership::elect_unclean);
            }
            Command::Move { moves, is_assigned } => {
                moves.iter().try_for_each(|(_, replicas)| self.check_replicas(replicas))?;
                let moves: BTreeMap<_, _> = moves.into_iter().collect();
                for topic in self.topics.values_mut().filter(|_| is_assigned) {
                    let resizes =
                        |it: &Leadership| moves.get(&it.log).is_some_and(|to| to.len() != it.target().len());
                    topic.has_default_factor &= !topic.partitions.iter().any(resizes);
                }
                self.change_each(moves, Leadership::move_to);
            }
        }
        self.tend();
        Ok(())
    }

    pub(crate) fn change_all(&mut self, change: impl FnMut(&mut Leadership)) {
        let users = self.topics.values_mut().filter(|topic| !topic.is_internal);
        let all = [&mut self.coordination].into_iter().chain(users.flat_map(|topic| &mut topic.partitions));
        all.for_each(change);
    }

    /// Draws the consequences of a change for every partition.
    pub(crate) fn tend(&mut self) {
        let is_up = |node| self.nodes.get(&node).is_some_and(|member| member.is_up);
        self.coordination.tend(None, is_up);
        for topic in self.topics.values_mut() {
            let setting = topic.settings.min_in_sync();
            for leadership in &mut topic.partitions {
                if topic.is_internal {
                    *leadership = Leadership { log: leadership.log, ..self.coordination.clone() };
                } else {
                    leadership.tend(setting, is_up);
                }
            }
        }
    }

    /// Logs that are gone are passed over.
    fn change_each<T>(&mut self, mut changes: BTreeMap<LogId, T>, change: impl Fn(&mut Leadership, T)) {
        self.change_all(|leadership| {
            if let Some(value) = changes.remove(&leadership.log) {
                change(leadership, value);
            }
        });
    }

    fn topic_mut(&mut self, id: Uuid) -> Result<&mut TopicMetadata, Refusal> {
        self.topics.values_mut().find(|topic| topic.id == id).ok_or(Refusal::Unknown)
    }

    /// Gives out logs from `first_log` on, one for each set of replicas.
    fn new_partitions(
        &mut self,
        first_log: LogId,
        replicas: Vec<Vec<NodeId>>,
    ) -> Result<Vec<Leadership>, Refusal> {
        let is_gone = |node| !self.nodes.is_empty() && !self.nodes.contains_key(node);
        if first_log <= self.last_log || replicas.iter().flatten().any(is_gone) {
            return Err(Refusal::Stale);
        }
        self.last_log = LogId(first_log.0 + replicas.len() as u64 - 1);
        Ok((first_log.0..)
            .zip(replicas)
            .map(|(log, replicas)| Leadership::new(LogId(log), replicas))
            .collect())
    }
}

impl TopicMetadata {
    /// Its settings after `changes`, unless one of those cannot be honoured.
    pub fn settings_with(&self, changes: &SettingChanges) -> Result<TopicSettings, Refusal> {
        let settings = self.settings.with(changes)?;
        if settings.min_in_sync() != self.settings.min_in_sync() {
            settings.check_factor(self.partitions[0].target().len())?;
        }
        Ok(settings)
    }
}
