//! What a person can do to a cluster, and see of it.

use dormouse_base::NodeId;
use dormouse_base::time::within;
use dormouse_cluster::{Command, Leadership, Refusal};
use serde::{Deserialize, Serialize};

use super::PATIENCE;
use crate::{Error, Node, Partition};

/// A cluster, as one node sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterReport {
    /// The node that reports.
    pub node: NodeId,
    /// Whether it is in touch with a majority. If not, the rest may be out of date.
    pub is_serving: bool,
    /// The node that changes the metadata.
    pub controller: Option<NodeId>,
    /// The node that runs groups, sessions and the uplink.
    pub coordinator: Option<NodeId>,
    /// Every node.
    pub nodes: Vec<NodeReport>,
    /// How many partitions there are. The gateway's own state counts as one.
    pub partitions: usize,
    /// Those that have no leader.
    pub offline: usize,
    /// Those that have a replica that is down or behind.
    pub under_replicated: usize,
    /// Those that are being given other replicas.
    pub moving: usize,
    /// Those that have only one replica.
    pub unreplicated: usize,
}

impl ClusterReport {
    /// What keeps the cluster from being whole, if anything does.
    pub fn problems(&self) -> Vec<String> {
        if !self.is_serving {
            return vec![format!("node {} is out of touch with its cluster", self.node)];
        }
        let nodes =
            self.nodes.iter().filter_map(|NodeReport { id, state, votes, trouble, .. }| match trouble {
                _ if state != "up" => Some(format!("node {id} is {state}")),
                Some(_) => Some(format!("node {id} cannot be reached")),
                None => (!votes).then(|| format!("node {id} does not vote yet")),
            });
        let counts = [
            (self.offline, "have no leader"),
            (self.under_replicated, "lack a replica"),
            (self.moving, "are being moved"),
        ];
        let counts = counts.into_iter().filter(|&(count, _)| count > 0);
        nodes
            .chain(counts.map(|(count, what)| format!("{count} of {} partitions {what}", self.partitions)))
            .collect()
    }
}

/// One node of a [`ClusterReport`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    /// Its id.
    pub id: NodeId,
    /// Where other nodes reach it.
    pub address: String,
    /// `up`, `down`, `leaving`, or `expected` until it first joins.
    pub state: String,
    /// Whether it votes.
    pub votes: bool,
    /// How many partitions it leads.
    pub leads: usize,
    /// How many it stores.
    pub replicas: usize,
    /// In how many of those it is behind.
    pub behind: usize,
    /// Why the reporting node cannot reach it.
    pub trouble: Option<String>,
}

impl Node {
    /// The nodes that clients should be told of, each with its address, unless it is a lone gateway.
    pub fn brokers(&self) -> Vec<(NodeId, Option<String>)> {
        let metadata = self.0.metadata.borrow();
        let up = metadata.nodes.iter().filter(|&(&id, member)| member.is_up || id == self.id());
        up.map(|(&id, member)| {
            (id, self.cluster().and(member.advertised.clone().or_else(|| self.address_of(id))))
        })
        .collect()
    }

    /// Whether a node is up, as far as the metadata knows.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.0.metadata.borrow().is_up(node)
    }

    /// The state of the cluster.
    pub fn cluster_report(&self) -> ClusterReport {
        let (metadata, cluster) = (self.0.metadata.borrow(), self.cluster());
        let voters = cluster.and_then(|it| it.consensus.get()).map(|it| it.voters());
        let count = |test: &dyn Fn(&Leadership) -> bool| metadata.leaderships().filter(|it| test(it)).count();
        let is_behind = |it: &Leadership, node| !it.in_sync.contains(&node) || !metadata.is_up(node);
        let nodes = metadata.nodes.iter().map(|(&id, member)| NodeReport {
            id,
            address: self.address_of(id).or_else(|| self.0.config.address.clone()).unwrap_or_default(),
            state: match member.incarnation {
                _ if member.is_leaving => "leaving",
                None => "expected",
                Some(_) if member.is_up => "up",
                Some(_) => "down",
            }
            .into(),
            votes: voters
                .as_ref()
                .is_none_or(|all| member.incarnation.is_some_and(|it| all.contains(&super::voter(id, it)))),
            leads: count(&|it| it.leader == Some(id)),
            replicas: count(&|it| it.replicas.contains(&id)),
            behind: count(&|it| it.replicas.contains(&id) && is_behind(it, id)),
            trouble: cluster.and_then(|it| it.peer(id)?.trouble.borrow().clone()),
        });
        ClusterReport {
            node: self.id(),
            is_serving: self.is_serving(),
            controller: cluster.map_or(Some(self.id()), |cluster| cluster.controller()),
            coordinator: self.coordinator(),
            nodes: nodes.collect(),
            partitions: count(&|_| true),
            offline: count(&|it| it.leader.is_none()),
            under_replicated: count(&|it| it.replicas.iter().any(|&node| is_behind(it, node))),
            moving: count(&|it| it.moving.is_some()).max(metadata.needed_moves().len()),
            unreplicated: count(&|it| it.replicas.len() == 1),
        }
    }

    /// Lets a node join. A lone gateway becomes a cluster.
    pub async fn add_node(&self, id: NodeId, address: String) -> Result<(), Error> {
        self.change(async move |node| {
            if node.cluster().is_some() {
                return node.propose(Command::AddNode(id, address)).await;
            }
            let own = node.address_of(node.id()).or_else(|| node.0.config.address.clone());
            let unknown =
                "this gateway does not know the address at which others reach it; start it with --peers";
            node.grow(own.ok_or(Refusal::Node(unknown.into()))?, [(id, address)].into()).await
        })
        .await?;
        // A gateway that has just become a cluster must first elect itself.
        within(PATIENCE, self.serving()).await.ok_or(Error::OutOfTouch)
    }

    /// Has a node's replicas moved to others, after which it is no longer of the cluster.
    pub async fn remove_node(&self, id: NodeId) -> Result<(), Error> {
        self.command(Command::RemoveNode(id)).await
    }

    /// Starts the moves that give each node its share of replicas and leaders, and says how many there are.
    pub async fn rebalance(&self) -> Result<usize, Error> {
        let moves = self.0.metadata.borrow().balancing_moves();
        let count = moves.len();
        if count > 0 {
            self.command(Command::Move { moves, is_assigned: false }).await?;
        }
        Ok(count)
    }

    /// Checks that a partition could be given to these nodes.
    pub fn check_replicas(&self, replicas: &[NodeId]) -> Result<(), Error> {
        Ok(self.0.metadata.borrow().check_replicas(replicas)?)
    }

    /// Starts to move partitions to other replicas.
    pub async fn reassign(&self, moves: Vec<(Partition, Vec<NodeId>)>) -> Result<(), Error> {
        let moves = moves.into_iter().map(|(partition, replicas)| (partition.log(), replicas)).collect();
        self.command(Command::Move { moves, is_assigned: true }).await
    }

    /// Gives each partition to its first replica, where that is in sync.
    pub async fn elect_preferred(&self, partitions: &[Partition]) -> Result<(), Error> {
        let successor = |it: &Leadership| Some((it.log, it.epoch, it.preferred_successor()?));
        self.command(Command::Elect(partitions.iter().filter_map(|it| successor(&it.leadership())).collect()))
            .await
    }

    /// Gives each partition that has no leader to a replica that is up, and so gives up the records that it lacks.
    /// The gateway's own state is treated likewise.
    pub async fn elect_unclean(&self, partitions: &[Partition]) -> Result<(), Error> {
        let logs = partitions.iter().map(Partition::log).chain([dormouse_base::LogId::METADATA]);
        self.command(Command::ElectUnclean(logs.collect())).await
    }
}
