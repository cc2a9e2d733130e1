//! Which nodes should hold which partitions. Plans are made outside the state machine, and proposed as commands.

use std::collections::{BTreeMap, BTreeSet};

use dormouse_base::{LogId, NodeId};

use crate::{Metadata, Refusal};

/// How many replicas a topic has unless its creator says, given as many nodes.
const DEFAULT_FACTOR: usize = 3;

/// How a new topic, or new partitions, are to be replicated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Replicas {
    /// Three times, or on every node if there are fewer. It follows the cluster as that grows.
    #[default]
    Default,
    /// This many times.
    Factor(usize),
    /// On these nodes for each partition, leader first.
    Assigned(Vec<Vec<NodeId>>),
}

/// Partitions, each with the replicas that it is to have.
pub type Moves = Vec<(LogId, Vec<NodeId>)>;

/// A partition in a plan.
struct Slot {
    log: LogId,
    replicas: Vec<NodeId>,
    factor: usize,
    /// Whether the plan may change it.
    is_open: bool,
}

impl Metadata {
    /// The replication factor of topics that were not given one.
    pub fn default_factor(&self) -> usize {
        self.hosts().count().min(DEFAULT_FACTOR)
    }

    /// The replicas for `count` new partitions.
    pub fn place(&self, count: usize, wanted: &Replicas) -> Result<Vec<Vec<NodeId>>, Refusal> {
        let factor = match wanted {
            Replicas::Default => self.default_factor(),
            Replicas::Factor(factor) => *factor,
            Replicas::Assigned(all)
                if all.len() != count || all.iter().any(|it| it.len() != all[0].len()) =>
            {
                return Err(Refusal::Assignment("each partition needs the same number of replicas".into()));
            }
            Replicas::Assigned(all) => {
                return all.iter().try_for_each(|it| self.check_replicas(it)).map(|()| all.clone());
            }
        };
        let nodes = self.hosts().count();
        if !(1..=nodes).contains(&factor) {
            return Err(Refusal::Factor { nodes });
        }
        let mut slots = self.slots();
        let first = slots.len();
        slots.iter_mut().for_each(|slot| slot.is_open = false);
        slots.extend((0..count).map(|_| Slot { log: LogId(0), replicas: Vec::new(), factor, is_open: true }));
        self.arrange(&mut slots, false);
        Ok(slots.drain(first..).map(|slot| slot.replicas).collect())
    }

    /// Checks that a partition could be given to these nodes.
    pub fn check_replicas(&self, replicas: &[NodeId]) -> Result<(), Refusal> {
        let distinct: BTreeSet<_> = replicas.iter().copied().collect();
        match distinct.iter().find(|&&node| !self.hosts().any(|host| host == node)) {
            Some(node) => Err(Refusal::Assignment(format!("node {node} is not in the cluster"))),
            None if replicas.is_empty() || distinct.len() < replicas.len() => {
                Err(Refusal::Assignment("a partition needs replicas, each on another node".into()))
            }
            None => Ok(()),
        }
    }

    /// The moves that take replicas off nodes that are leaving, and bring topics to the default factor.
    pub fn needed_moves(&self) -> Moves {
        self.plan(false)
    }

    /// Those, and the few more that leave each node with its share of replicas and of leaders.
    pub fn balancing_moves(&self) -> Moves {
        self.plan(true)
    }

    fn plan(&self, balances: bool) -> Moves {
        let mut slots = self.slots();
        slots.iter_mut().for_each(|slot| slot.is_open |= balances);
        self.arrange(&mut slots, balances);
        let moved =
            slots.into_iter().zip(self.leaderships()).filter(|(slot, now)| slot.replicas != now.target());
        moved.map(|(slot, _)| (slot.log, slot.replicas)).collect()
    }

    /// In the order of [`leaderships`](Self::leaderships). Those that must change are open.
    fn slots(&self) -> Vec<Slot> {
        let (hosts, default_factor): (Vec<_>, _) = (self.hosts().collect(), self.default_factor());
        let users = self.users_topics().flat_map(|it| it.partitions.iter().map(|_| it.has_default_factor));
        let slots =
            self.leaderships().zip([true].into_iter().chain(users)).map(|(leadership, is_default)| {
                let target = leadership.target();
                let factor = if is_default { default_factor } else { target.len().min(hosts.len()) };
                let replicas: Vec<_> =
                    target.iter().copied().filter(|it| hosts.contains(it)).take(factor).collect();
                Slot { log: leadership.log, is_open: replicas.len() < factor, replicas, factor }
            });
        slots.collect()
    }

    fn arrange(&self, slots: &mut [Slot], moves_data: bool) {
        let mut held = self.count(slots.iter().flat_map(|slot| &slot.replicas));
        let lightest = |held: &BTreeMap<NodeId, usize>, slot: &Slot| {
            let others = held.iter().filter(|(node, _)| !slot.replicas.contains(node));
            others.min_by_key(|&(&node, &count)| (!self.is_up(node), count)).map(|(&node, _)| node)
        };
        for slot in slots.iter_mut().filter(|slot| slot.is_open) {
            while let Some(node) = lightest(&held, slot).filter(|_| slot.replicas.len() < slot.factor) {
                slot.replicas.push(node);
                *held.entry(node).or_default() += 1;
            }
        }
        until_settled(slots, |slot| {
            let to = lightest(&held, slot).filter(|&node| moves_data && self.is_up(node))?;
            let from = slot.replicas.iter_mut().max_by_key(|node| held[node])?;
            shift(&mut held, *from, to).then(|| *from = to)
        });
        // The coordinator stays where it is, so it does not count as a leader.
        let slots = &mut slots[1..];
        let mut led = self.count(slots.iter().filter_map(|slot| slot.replicas.first()));
        until_settled(slots, |slot| {
            let (at, &to) = slot.replicas.iter().enumerate().min_by_key(|(_, node)| led[node])?;
            shift(&mut led, slot.replicas[0], to).then(|| {
                slot.replicas.swap(0, at);
                // So that a node's partitions do not all fail over to the same one.
                let followers = &mut slot.replicas[1..];
                followers.rotate_left(led[&to] % followers.len());
            })
        });
    }

    fn count<'a>(&self, nodes: impl Iterator<Item = &'a NodeId>) -> BTreeMap<NodeId, usize> {
        let mut counts: BTreeMap<_, _> = self.hosts().map(|node| (node, 0)).collect();
        nodes.for_each(|&node| *counts.entry(node).or_default() += 1);
        counts
    }
}

/// Improves the open slots in turn, until none can be.
fn until_settled(slots: &mut [Slot], mut improve: impl FnMut(&mut Slot) -> Option<()>) {
    while slots.iter_mut().filter(|slot| slot.is_open).filter_map(&mut improve).count() > 0 {}
}

/// Moves one of a count, if that makes the two more even.
fn shift(counts: &mut BTreeMap<NodeId, usize>, from: NodeId, to: NodeId) -> bool {
    let helps = counts[&from] > counts[&to] + 1;
    if helps {
        *counts.entry(from).or_default() -= 1;
        *counts.entry(to).or_default() += 1;
    }
    helps
}
