//! Who is there. Each node pings every other, so that a new controller knows at once which are gone.

use std::cell::Cell;
use std::cmp::Reverse;
use std::rc::Rc;
use std::time::Duration;

use dormouse_base::time::{self, Timer, within};
use dormouse_base::{LogId, NodeId, Offset, throttled};
use dormouse_cluster::Member;
use dormouse_storage::Cut;
use serde::{Deserialize, Serialize};

use super::messages::Request;
use super::{PATIENCE, Peer, node_of};
use crate::{Error, Node};

pub(super) const TICK: Duration = Duration::from_millis(100);
const PING_INTERVAL: Duration = Duration::from_millis(200);
/// A node that is silent for this long is taken to be gone. It outlasts a second's pause between two pings.
pub(super) const SILENCE: Duration = Duration::from_millis(1_500);
/// A node whose metadata is behind another's for this long may have lost the controller.
const STALENESS: Duration = Duration::from_secs(1);
/// A node whose card has not finished a flush in this long is unfit to lead.
const STALL: Duration = Duration::from_secs(10);
/// A follower whose disk is full refuses large requests, so those are not repeated at every tick.
const CATCH_UP_RETRY_TICKS: u32 = 5;
const PINS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub(super) struct Pong {
    applied: u64,
    is_fit: bool,
}

/// How long a node has been fit or unfit. It is counted in ticks, so that a node's own pause condemns no other.
#[derive(Default)]
pub(super) struct Vigil {
    since_fit: Cell<u32>,
    fit_for: Cell<u32>,
    was_up: Cell<bool>,
}

impl Vigil {
    pub(super) fn heard_fit(&self) {
        self.since_fit.set(0);
    }

    /// What was heard before a node was marked down does not count towards its return.
    pub(super) fn follow(&self, member: &Member) {
        if self.was_up.replace(member.is_up) && !member.is_up {
            self.fit_for.set(0);
        }
    }

    pub(super) fn is_unfit(&self) -> bool {
        TICK * self.since_fit.get() >= SILENCE
    }

    /// Whether it has missed a ping.
    pub(super) fn is_suspect(&self) -> bool {
        TICK * self.since_fit.get() > 2 * PING_INTERVAL
    }

    pub(super) fn has_been_fit_for(&self, duration: Duration) -> bool {
        TICK * self.fit_for.get() >= duration
    }

    fn tick(&self) {
        self.since_fit.update(|ticks| ticks.saturating_add(1));
        self.fit_for.update(|ticks| if self.is_suspect() { 0 } else { ticks.saturating_add(1) });
    }
}

impl Peer {
    pub(super) fn is_heard(&self) -> bool {
        self.heard_at.get().is_some_and(|at| time::now() < at + SILENCE)
    }
}

impl Node {
    /// Waits a moment if a leader has missed a ping, so that a client is told of its successor rather than of it.
    pub async fn leaders_settled(&self) {
        let Some(cluster) = self.cluster() else { return };
        let is_in_doubt = |peer: &Rc<Peer>| {
            let metadata = self.0.metadata.borrow();
            (peer.vigil.is_suspect() || peer.trouble.borrow().is_some())
                && metadata.leaderships().any(|it| it.leader == Some(peer.id))
        };
        let settle = async {
            while cluster.is_serving() && cluster.all_peers().iter().any(is_in_doubt) {
                within(TICK, self.0.cluster_changed.listen()).await;
            }
        };
        within(SILENCE + 5 * TICK, settle).await;
    }

    /// Waits until this node knows all that the controller did when this was called.
    pub async fn refresh(&self) -> Result<(), Error> {
        let Some(cluster) = self.cluster() else { return Ok(()) };
        self.check_serving()?;
        let controller = cluster.controller().ok_or(Error::OutOfTouch)?;
        if controller == self.id() {
            // It may have been replaced unawares.
            let consensus = cluster.consensus.get().ok_or(Error::OutOfTouch)?;
            within(PATIENCE, consensus.confirm_lead())
                .await
                .filter(|&leads| leads)
                .ok_or(Error::OutOfTouch)?;
        } else {
            let pong: Pong =
                self.call(controller, None, Request::Ping(Vec::new())).await.or(Err(Error::OutOfTouch))?;
            within(PATIENCE, self.has_applied(pong.applied)).await.ok_or(Error::OutOfTouch)?;
        }
        Ok(())
    }

    pub(super) async fn ping(self, peer: Rc<Peer>) {
        let (cluster, mut pins_due) = (self.peers(), time::now());
        loop {
            let (sent_at, mut pins) = (time::now(), Vec::new());
            if sent_at >= pins_due && self.0.config.mirrored && self.coordinator() == Some(self.id()) {
                pins.extend(
                    self.all_partitions().iter().map(|partition| (partition.log(), partition.mirrored())),
                );
                pins_due = sent_at + PINS_INTERVAL;
            }
            let pong = within(SILENCE, self.call_peer::<Pong>(&peer, Request::Ping(pins))).await;
            match pong.unwrap_or_else(|| Err("it does not answer".into())) {
                Ok(Pong { applied, is_fit }) => {
                    peer.heard_at.set(Some(sent_at));
                    peer.trouble.take();
                    if is_fit {
                        peer.vigil.heard_fit();
                    }
                    if applied > cluster.applied.get() && cluster.behind.get().is_none() {
                        cluster.behind.set(Some((applied, time::now())));
                    }
                    self.look_around();
                }
                Err(reason) => {
                    peer.trouble.replace(Some(reason));
                    if !peer.is_heard() {
                        peer.fell_silent.notify(usize::MAX);
                    }
                }
            }
            Timer::at(sent_at + PING_INTERVAL).await;
        }
    }

    pub(super) fn pong(&self, from: NodeId, pins: Vec<(LogId, Option<Offset>)>) -> Result<Pong, String> {
        if self.is_serving() && !self.0.metadata.borrow().nodes.contains_key(&from) {
            return Err(format!("it says that node {from} is not in the cluster"));
        }
        if !pins.is_empty() && !self.0.config.mirrored {
            throttled!(
                Error,
                "node {from} has an uplink and this node has none; give every node the same routes"
            );
        } else if self.coordinator() == Some(from) {
            for (log, mirrored) in pins {
                let Some(partition) = self.partition(log).filter(|it| !it.is_internal()) else { continue };
                mirrored.map_or_else(|| partition.set_unmirrored(), |offset| partition.set_mirrored(offset));
            }
        }
        Ok(Pong { applied: self.peers().applied.get(), is_fit: self.is_fit() })
    }

    fn is_fit(&self) -> bool {
        self.is_serving() && !self.peers().is_stopping.get() && !self.has_stalled_for(STALL)
    }

    pub(super) async fn watch(self) {
        let cluster = self.peers();
        for tick in (0..CATCH_UP_RETRY_TICKS).cycle() {
            Timer::after(TICK).await;
            if let Some(failure) = cluster.consensus.get().and_then(|consensus| consensus.failure()) {
                return self.fail(failure);
            }
            self.look_around();
            cluster.vigil.tick();
            if self.is_fit() {
                cluster.vigil.heard_fit();
            }
            for peer in cluster.all_peers() {
                let was_unfit = peer.vigil.is_unfit();
                peer.vigil.tick();
                if let Some(reason) =
                    peer.trouble.borrow().as_ref().filter(|_| !was_unfit && peer.vigil.is_unfit())
                {
                    log::warn!("lost touch with node {}: {reason}", peer.id);
                }
                peer.in_step.retry();
                if tick == 0 {
                    peer.catching_up.retry();
                }
            }
            if cluster.is_registered.get() {
                self.all_partitions().iter().for_each(|partition| self.review(partition));
                self.tidy();
            }
        }
    }

    /// Works out whether this node is in touch, and acts on any change.
    pub(super) fn look_around(&self) {
        let (cluster, now) = (self.peers(), time::now());
        let voters = cluster.consensus.get().map(|consensus| consensus.voters()).unwrap_or_default();
        let heard_at = |voter| match node_of(voter) {
            _ if voter == cluster.voter() => Some(now),
            (node, incarnation) => {
                cluster.peer(node).filter(|it| it.incarnation == incarnation)?.heard_at.get()
            }
        };
        let mut heard: Vec<_> = voters.iter().copied().map(heard_at).collect();
        heard.sort_by_key(|&at| Reverse(at));
        cluster.behind.set(cluster.behind.get().filter(|&(index, _)| index > cluster.applied.get()));
        let is_behind = cluster.behind.get().is_some_and(|(_, since)| now >= since + STALENESS);
        // With a slow card it is behind too, but still hears the controller. One that has been away catches up first.
        let is_stale = is_behind && cluster.consensus.get().is_some_and(|it| it.silence() >= STALENESS)
            || !cluster.was_serving.get() && cluster.behind.get().is_some();
        let majority_at = heard.get(voters.len() / 2).copied().flatten().filter(|_| !is_stale);
        cluster.in_touch_until.set(majority_at.map(|at| at + SILENCE));

        let is_serving = cluster.is_serving();
        if cluster.was_serving.replace(is_serving) != is_serving {
            if is_serving {
                log::info!("node {} is in touch with its cluster", self.id());
            } else if !cluster.is_stopping.get() {
                log::warn!(
                    "node {} has lost touch with its cluster, and serves nobody until that ends",
                    self.id()
                );
            }
            self.all_partitions().iter().for_each(|partition| self.review(partition));
            self.0.cluster_changed.notify(usize::MAX);
        }
    }

    /// Deletes the copies that this node no longer holds.
    fn tidy(&self) {
        if !self.peers().needs_tidying.take() {
            return;
        }
        let logs: Vec<_> = self.store().logs().collect();
        for log in logs.into_iter().filter(|&log| log != LogId::METADATA) {
            let mut store = self.store_mut();
            match self.partition(log) {
                None => store.remove(log),
                Some(partition) if partition.is_held() || store.span(log).end == Offset(0) => {}
                // The partition may come back, so its log stays.
                Some(_) => self
                    .peers()
                    .needs_tidying
                    .update(|needs| needs | !store.cut(log, Cut::Restart(Offset(0)))),
            }
        }
    }
}
