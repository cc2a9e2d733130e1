//! Who holds a partition, and the rules by which that changes.

use dormouse_base::{LeaderEpoch, LogId, NodeId, Offset};
use serde::{Deserialize, Serialize};

/// How many offsets a partition gives up when records were lost with every replica that had them.
/// It is more than a gateway will ever use, so no offset comes to hold a second value.
const LOST_OFFSETS: i64 = 1 << 40;

/// Who holds a partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leadership {
    /// Where its records are stored.
    pub log: LogId,
    /// The node that takes its writes.
    pub leader: Option<NodeId>,
    /// The leader's epoch.
    pub epoch: LeaderEpoch,
    /// Rises with every change, so that a leader's proposal fails if it was made from an older state.
    pub version: u32,
    /// The nodes that store it. The first should lead.
    pub replicas: Vec<NodeId>,
    /// Those that have all of its acknowledged records. It is not shrunk below the least that may acknowledge,
    /// since nothing is acknowledged without them anyway, and any of them can still be elected.
    pub in_sync: Vec<NodeId>,
    /// A reassignment that is under way.
    pub moving: Option<Move>,
    /// New records start no lower than this.
    pub floor: Offset,
}

/// A change of a partition's replicas.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    /// Those that it had.
    pub from: Vec<NodeId>,
    /// Those that it will have, once the new ones are in sync.
    pub to: Vec<NodeId>,
}

impl Leadership {
    /// An empty partition, which all of its replicas therefore have whole.
    pub fn new(log: LogId, replicas: Vec<NodeId>) -> Self {
        Self {
            log,
            leader: replicas.first().copied(),
            in_sync: replicas.clone(),
            replicas,
            ..Self::default()
        }
    }

    /// The replicas that it has, or is on its way to.
    pub fn target(&self) -> &[NodeId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.to)
    }

    /// How many replicas must have a record for it to be acknowledged: the topic's `setting`, or a majority.
    /// Replicas that are still being added do not count.
    pub fn min_in_sync(&self, setting: Option<usize>) -> usize {
        least_of(self.moving.as_ref().map_or(&self.replicas, |moving| &moving.from), setting)
    }

    /// The replica that should lead, if it could take over now and does not lead yet.
    pub fn preferred_successor(&self) -> Option<NodeId> {
        let preferred = self.target().first().copied();
        preferred.filter(|node| self.in_sync.contains(node) && self.leader != preferred)
    }

    pub(crate) fn elect(&mut self, leader: Option<NodeId>) {
        (self.leader, self.epoch.0) = (leader, self.epoch.0 + 1);
        self.version += 1;
    }

    /// Makes `leader` the only replica in sync, though it lacks records.
    pub(crate) fn elect_unclean(&mut self, leader: NodeId) {
        (self.in_sync, self.floor) = (vec![leader], self.floor + LOST_OFFSETS);
        self.elect(Some(leader));
    }

    pub(crate) fn move_to(&mut self, to: Vec<NodeId>) {
        let from = self.moving.take().map_or_else(|| self.replicas.clone(), |moving| moving.from);
        self.replicas
            .retain(|node| !to.contains(node) && (from.contains(node) || self.in_sync.contains(node)));
        self.replicas.splice(..0, to.iter().copied());
        self.moving = Some(Move { from, to });
        self.version += 1;
    }

    /// A replica has lost records: some of them if it `has_data`, or else all.
    pub(crate) fn distrust(&mut self, node: NodeId, has_data: bool) {
        if self.in_sync == [node] && (has_data || self.replicas == [node]) {
            self.elect_unclean(node);
        } else if self.replicas.contains(&node) {
            self.in_sync.retain(|&other| other != node);
            self.version += 1;
        }
    }

    /// Draws the consequences of any change: drops replicas that are down, ends a move, and elects a leader.
    pub(crate) fn tend(&mut self, setting: Option<usize>, is_up: impl Fn(NodeId) -> bool) {
        while self.in_sync.len() > self.min_in_sync(setting)
            && let Some(down) = self.in_sync.iter().position(|&node| !is_up(node))
        {
            self.in_sync.remove(down);
            self.version += 1;
        }
        let has_arrived = |Move { from, to }: &mut Move| {
            let in_sync = || to.iter().filter(|node| self.in_sync.contains(node));
            to.iter().all(|node| from.contains(node) || self.in_sync.contains(node))
                && in_sync().count() >= least_of(to, setting)
                && in_sync().any(|&node| is_up(node))
        };
        if let Some(Move { to, .. }) = self.moving.take_if(has_arrived) {
            self.in_sync.retain(|node| to.contains(node));
            self.replicas = to;
            self.version += 1;
        }
        let can_lead = |node: &NodeId| self.in_sync.contains(node) && is_up(*node);
        let leader = self.leader.filter(can_lead).or_else(|| self.replicas.iter().copied().find(can_lead));
        if leader != self.leader {
            self.elect(leader);
        }
    }
}

fn least_of(replicas: &[NodeId], setting: Option<usize>) -> usize {
    setting.unwrap_or(replicas.len() / 2 + 1).min(replicas.len()).max(1)
}
