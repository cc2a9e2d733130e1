//! The nodes of a cluster.

use dormouse_base::{LogId, NodeId};
use serde::{Deserialize, Serialize};

use crate::{Leadership, Metadata, Refusal};

/// The most nodes that a cluster can have.
pub const MAX_NODES: usize = 7;

/// Tells a node from an earlier one of its id, whose card was wiped or damaged. A lone gateway's is zero.
pub type Incarnation = u32;

/// A node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Where other nodes reach it. A lone gateway's is empty.
    pub address: String,
    /// Where clients reach it, if that differs.
    pub advertised: Option<String>,
    /// `None` until it first joins.
    pub incarnation: Option<Incarnation>,
    /// How often it has started.
    pub starts: u32,
    /// Whether it may lead.
    pub is_up: bool,
    /// Its replicas are being moved away, so that it can be removed.
    pub is_leaving: bool,
}

/// What a node says of itself when it starts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// Its id.
    pub node: NodeId,
    /// If this is new, none of its replicas can be trusted.
    pub incarnation: Incarnation,
    /// Whether a new incarnation has kept most of the old one's records.
    pub has_data: bool,
    /// Where other nodes reach it, if it was told.
    pub address: Option<String>,
    /// Where clients reach it, if that differs.
    pub advertised: Option<String>,
}

impl Metadata {
    /// Whether a node may lead.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|member| member.is_up)
    }

    /// Whether a node stores any partition.
    pub fn has_replicas_on(&self, node: NodeId) -> bool {
        self.leaderships().any(|leadership| leadership.replicas.contains(&node))
    }

    /// Makes the node that `was` one of this cluster all of it, under the id `node`.
    /// Partitions of which it lacks records carry on without those.
    /// A trial holds no unclean election.
    pub fn keep_only(&mut self, was: NodeId, node: NodeId, is_trial: bool) {
        let member = Member { incarnation: Some(0), is_up: true, ..Member::default() };
        self.nodes = [(node, member)].into();
        self.change_all(|leadership| {
            if !is_trial && !leadership.replicas.is_empty() && !leadership.in_sync.contains(&was) {
                leadership.elect_unclean(node);
            }
            (leadership.replicas, leadership.in_sync, leadership.moving) = (vec![node], vec![node], None);
            leadership.leader = Some(node);
        });
        self.tend();
    }

    /// Gives the internal partitions of a new cluster to its first nodes.
    pub fn appoint_coordinators(&mut self) {
        self.coordination =
            Leadership::new(LogId::METADATA, self.hosts().take(self.default_factor()).collect());
    }

    /// The nodes that can be given replicas.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = NodeId> {
        let hosts =
            self.nodes.iter().filter(|(_, member)| member.incarnation.is_some() && !member.is_leaving);
        hosts.map(|(&node, _)| node)
    }

    pub(crate) fn start_node(&mut self, start: Start) -> Result<(), Refusal> {
        let Start { node, incarnation, has_data, address, advertised } = start;
        let member = self.member_mut(node)?;
        let is_another = member.incarnation.replace(incarnation).is_some_and(|known| known != incarnation);
        (member.starts, member.is_up, member.advertised) = (member.starts.wrapping_add(1), true, advertised);
        if let Some(address) = address {
            member.address = address;
        }
        self.change_all(|leadership: &mut Leadership| {
            if is_another {
                leadership.distrust(node, has_data);
            }
            // It may have lost records that it had not flushed, though others have them.
            if leadership.leader == Some(node) {
                leadership.elect(Some(node));
            }
        });
        Ok(())
    }

    pub(crate) fn add_node(&mut self, node: NodeId, address: String) -> Result<(), Refusal> {
        let other = self.nodes.iter().find(|&(&id, member)| (id == node) != (member.address == address));
        if let Some((id, member)) = other {
            return Err(Refusal::Node(format!("node {id} is already in the cluster, at {}", member.address)));
        }
        if self.nodes.len() >= MAX_NODES && !self.nodes.contains_key(&node) {
            return Err(Refusal::Node(format!("a cluster has at most {MAX_NODES} nodes")));
        }
        self.nodes.entry(node).or_insert(Member { address, ..Member::default() }).is_leaving = false;
        Ok(())
    }

    pub(crate) fn remove_node(&mut self, node: NodeId) -> Result<(), Refusal> {
        let left = self.hosts().filter(|&other| other != node).count();
        if left == 0 {
            return Err(Refusal::Node(format!("node {node} is the last one")));
        }
        for (name, topic) in self.topics.iter().filter(|(_, topic)| !topic.has_default_factor) {
            if let Some(factor) = topic.partitions.iter().map(|it| it.target().len()).find(|&it| it > left) {
                return Err(Refusal::Node(format!(
                    "topic {name:?} needs {factor} replicas, and {left} nodes would be left; add a node first"
                )));
            }
        }
        self.member_mut(node)?.is_leaving = true;
        Ok(())
    }

    pub(crate) fn member_mut(&mut self, node: NodeId) -> Result<&mut Member, Refusal> {
        self.nodes.get_mut(&node).ok_or_else(|| Refusal::Node(format!("node {node} is not in the cluster")))
    }
}
