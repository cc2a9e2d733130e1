//! A leader's view of its followers: the high watermark, and who is in sync.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dormouse_base::time::{self, Timer};
use dormouse_base::{LeaderEpoch, LogId, NodeId, Offset, ProducerId, throttled};
use dormouse_cluster::{Command, Leadership};

use super::position::Position;
use super::watch::TICK;
use crate::partition::Obstacle;
use crate::{Node, Partition};

/// A follower that takes longer than this to flush a record is out of sync. Cards stall for a few seconds at times.
const MAX_LAG: Duration = Duration::from_secs(5);

/// What a leader knows in one epoch.
#[derive(Debug)]
pub(crate) struct Reign {
    pub(super) epoch: LeaderEpoch,
    /// Earlier leaders may have acknowledged anything before this. Nobody is served until all in sync have it.
    inherited_end: Offset,
    pub(super) is_established: bool,
    pub(super) followers: BTreeMap<NodeId, Follower>,
    /// The version at which a new in-sync set was last proposed. Until that changes, it may yet be committed.
    proposed_at: Option<u32>,
    /// A replica in sync that has more than this leader, whose card may have lost its last write unnoticed.
    pub(super) successor: Option<NodeId>,
}

#[derive(Debug)]
pub(super) struct Follower {
    /// Where it last said that it was.
    pub(super) position: Option<Position>,
    /// How much of the leader's log it is known to have flushed.
    pub(super) flushed: Option<Offset>,
    /// It is not in sync, but the high watermark waits for it already, so that it can be.
    pub(super) is_joining: bool,
    /// The next page of producers that it needs.
    pub(super) producers_from: Option<ProducerId>,
    /// It must have flushed this much by then.
    due: (Offset, Instant),
}

impl Partition {
    pub(super) fn forget_follower(&self, node: NodeId) {
        self.reign().as_mut().and_then(|reign| reign.followers.remove(&node));
    }

    /// Whether the high watermark waits for a node.
    pub(super) fn waits_for(&self, node: NodeId) -> bool {
        let is_joining =
            self.reign().as_ref().is_some_and(|it| it.followers.get(&node).is_some_and(|it| it.is_joining));
        is_joining || self.leadership().in_sync.contains(&node)
    }
}

impl Node {
    /// Begins or ends a reign, as the metadata has it.
    pub(crate) fn take_role(&self, partition: &Partition) {
        let (log, leadership) = (partition.log(), partition.leadership());
        if partition.is_held() {
            let span = self.store().span(log);
            self.store_mut().settle(log, Some(span.settled));
        }
        let leads = self.is_registered() && leadership.leader == Some(self.id());
        let mut reign = partition.reign();
        reign.take_if(|reign| !leads || reign.epoch != leadership.epoch);
        if !leads {
            return partition.set_leading(None);
        }
        let end = self.store().span(log).end;
        let reign_now = reign.get_or_insert_with(|| {
            partition.set_leading(None);
            self.store_mut().end_doubt(log);
            Box::new(Reign {
                epoch: leadership.epoch,
                inherited_end: end.max(leadership.floor),
                is_established: false,
                followers: BTreeMap::new(),
                proposed_at: None,
                successor: None,
            })
        });
        let count = reign_now.followers.len();
        reign_now.followers.retain(|node, _| leadership.replicas.contains(node));
        let mut has_news = !reign_now.is_established || reign_now.followers.len() < count;
        for &node in leadership.replicas.iter().filter(|&&node| node != self.id()) {
            let follower = reign_now.followers.entry(node).or_insert_with(|| {
                has_news = true;
                let due = (end, time::now() + MAX_LAG);
                Follower { position: None, flushed: None, is_joining: false, producers_from: None, due }
            });
            follower.is_joining &= !leadership.in_sync.contains(&node);
        }
        drop(reign);
        if has_news {
            self.tell_peers(partition);
        }
    }

    /// Moves the high watermark of a partition that this node leads as far as all in sync have flushed.
    pub(crate) fn advance_reign(&self, partition: &Partition) {
        let (leadership, mut slot) = (partition.leadership(), partition.reign());
        let Some(reign) = slot.as_mut() else { return };
        let span = self.store().span(leadership.log);
        let counted =
            reign.followers.iter().filter(|(node, it)| it.is_joining || leadership.in_sync.contains(node));
        let reached = counted.map(|(_, it)| it.flushed).fold(Some(span.flushed), Option::min);
        let reached = reached.filter(|_| leadership.in_sync.len() >= partition.min_in_sync());
        let is_newly_established = !reign.is_established && reached >= Some(reign.inherited_end);
        if is_newly_established {
            reign.is_established = true;
            partition.set_proven();
            partition.set_leading(Some(reign.epoch));
        }
        let is_established = reign.is_established;
        drop(slot);
        if is_established
            && partition.set_marks(span.start, reached.unwrap_or_default()) | is_newly_established
        {
            self.store_mut().settle(leadership.log, Some(partition.high_watermark()));
            self.tell_peers(partition);
            if self.has_waiting_appends() {
                self.0.storage_progress.notify(usize::MAX);
            }
        }
    }

    /// Notes which followers are keeping up, and whether anything keeps the partition from acknowledging.
    pub(super) fn review(&self, partition: &Partition) {
        let (cluster, leadership) = (self.peers(), partition.leadership());
        let mut in_step = 1;
        let (mut has_dropped_one, mut could_join) = (false, false);
        if let Some(reign) = partition.reign().as_mut() {
            // Records are sent only when the leader flushes them.
            let (now, end) = (time::now(), self.store().span(leadership.log).flushed);
            for (&node, follower) in &mut reign.followers {
                if follower.flushed >= Some(follower.due.0) {
                    follower.due = (end, now + MAX_LAG);
                }
                if self.keeps_up(node, follower) {
                    let is_in_sync = leadership.in_sync.contains(&node);
                    in_step += usize::from(is_in_sync);
                    could_join |= !is_in_sync && !follower.is_joining && follower.flushed >= Some(end);
                } else if reign.proposed_at != Some(leadership.version) {
                    has_dropped_one |= std::mem::take(&mut follower.is_joining);
                }
            }
        }
        partition.set_obstacle(match leadership.leader {
            _ if !cluster.was_serving.get() => Some(Obstacle::OutOfTouch),
            Some(leader) if leader != self.id() => {
                cluster.peer(leader).is_none_or(|peer| !peer.is_heard()).then_some(Obstacle::OutOfTouch)
            }
            Some(_) if in_step < partition.min_in_sync() => Some(Obstacle::TooFewReplicas),
            _ => None,
        });
        if has_dropped_one {
            self.advance_reign(partition);
        }
        if could_join {
            self.tell_peers(partition);
        }
    }

    fn keeps_up(&self, node: NodeId, follower: &Follower) -> bool {
        time::now() < follower.due.1
            && self.is_up(node)
            && self.peers().peer(node).is_some_and(|peer| !peer.vigil.is_unfit())
    }

    pub(super) async fn tend_in_sync_sets(self) {
        loop {
            Timer::after(TICK).await;
            if !self.is_serving() {
                continue;
            }
            let (mut sets, mut successors) = (Vec::new(), Vec::new());
            let (internal, users): (Vec<_>, Vec<_>) =
                self.all_partitions().into_iter().partition(Partition::is_internal);
            let coordination = self.0.metadata.borrow().coordination.clone();
            let mut consider = |leadership: &Leadership, partitions: &[Partition], least| {
                let Leadership { log, epoch, version, leader, .. } = *leadership;
                if leader == Some(self.id()) {
                    let successor = partitions.iter().find_map(|it| it.reign().as_mut()?.successor.take());
                    successors.extend(successor.map(|node| (log, epoch, node)));
                    sets.extend(
                        self.new_in_sync(leadership, partitions, least).map(|set| (log, version, set)),
                    );
                }
            };
            consider(&coordination, &internal, coordination.min_in_sync(None));
            for partition in &users {
                consider(&partition.leadership(), std::slice::from_ref(partition), partition.min_in_sync());
            }
            if !successors.is_empty() {
                self.propose_to_cluster(&Command::Elect(successors)).await.ok();
            }
            if !sets.is_empty() {
                self.propose_to_cluster(&Command::SetInSync(sets)).await.ok();
            }
        }
    }

    /// The set to propose for `partitions`, which share a leadership.
    fn new_in_sync(
        &self,
        leadership: &Leadership,
        partitions: &[Partition],
        least: usize,
    ) -> Option<Vec<NodeId>> {
        let Leadership { log, replicas, in_sync, version, .. } = leadership;
        let qualifies = |&node: &NodeId| {
            let is_member = in_sync.contains(&node);
            let is_fit = |partition: &Partition| {
                let reign = partition.reign();
                let Some((reign, follower)) =
                    reign.as_ref().and_then(|it| Some((it, it.followers.get(&node)?)))
                else {
                    return is_member;
                };
                let has_all = follower.flushed >= Some(partition.high_watermark().max(reign.inherited_end));
                self.keeps_up(node, follower) && (is_member || follower.is_joining && has_all)
            };
            node == self.id() || (is_member || self.is_up(node)) && partitions.iter().all(is_fit)
        };
        let is_unresolved =
            |it: &Partition| it.reign().as_ref().is_some_and(|it| it.proposed_at == Some(*version));
        if !partitions.iter().any(is_unresolved)
            && replicas.iter().all(|it| qualifies(it) == in_sync.contains(it))
        {
            return None;
        }
        let (mut wanted, lagging): (Vec<_>, Vec<_>) = replicas.iter().partition(|node| qualifies(node));
        let spare = least.saturating_sub(wanted.len());
        wanted.extend(lagging.into_iter().filter(|node| in_sync.contains(node)).take(spare));
        let is_same = wanted.len() == in_sync.len() && wanted.iter().all(|node| in_sync.contains(node));
        if is_same && !partitions.iter().any(is_unresolved) {
            return None;
        }
        // One that is silent has been reported already.
        let is_slow = |&&node: &&NodeId| self.peers().peer(node).is_some_and(|peer| !peer.vigil.is_unfit());
        if let Some(node) = in_sync.iter().filter(|node| !wanted.contains(node)).find(is_slow) {
            let place =
                if *log == LogId::METADATA { "the gateway's own state".into() } else { self.name_of(*log) };
            throttled!(Warn, "node {node} is not keeping up with {place}, which goes on without it");
        }
        partitions.iter().for_each(|it| _ = it.reign().as_mut().map(|it| it.proposed_at = Some(*version)));
        Some(wanted)
    }
}
