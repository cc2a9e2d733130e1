//! What the controller does. It is whichever node leads Raft.

use std::collections::BTreeSet;
use std::time::Duration;

use dormouse_base::NodeId;
use dormouse_base::time::{Timer, within};
use dormouse_cluster::{Command, Member, Metadata, encode};
use dormouse_consensus::Voter;
use smol::future::FutureExt;

use super::watch::{TICK, Vigil};
use super::{PATIENCE, voter};
use crate::Node;

/// How long a node that was down must be fit before it may lead, and before its partitions return to it.
const UP_AFTER: Duration = Duration::from_millis(600);
const RETURN_AFTER: Duration = Duration::from_secs(5);

impl Node {
    pub(super) async fn control(self) {
        // Apart, so that a change of voters that cannot finish does not keep a dead leader in place.
        self.control_partitions().or(self.control_voters()).await;
    }

    async fn control_partitions(&self) {
        let (cluster, mut planned_at) = (self.peers(), None);
        loop {
            self.next_tick_in_control().await;
            let has_news = planned_at.replace(cluster.applied.get()) != Some(cluster.applied.get());
            let Some(command) = self.next_duty(has_news) else { continue };
            let is_committed = self.commit_here(encode(&command).into()).await.is_some();
            if let (Command::SetUp(node, is_up), true) = (command, is_committed) {
                log::info!("node {node} is {}", if is_up { "up" } else { "down" });
            }
            planned_at = None;
        }
    }

    fn next_duty(&self, has_news: bool) -> Option<Command> {
        let metadata = self.0.metadata.borrow();
        for (&node, member) in metadata.nodes.iter().filter(|(_, member)| member.incarnation.is_some()) {
            let should_be_up = |vigil: &Vigil| {
                if member.is_up { !vigil.is_unfit() } else { vigil.has_been_fit_for(UP_AFTER) }
            };
            if self.vigil_says(node, should_be_up) != member.is_up {
                return Some(Command::SetUp(node, !member.is_up));
            }
        }
        let moves = if has_news { metadata.needed_moves() } else { Vec::new() };
        if !moves.is_empty() {
            return Some(Command::Move { moves, is_assigned: false });
        }
        // The coordinator is left where it is, since moving it disturbs every group and session.
        let returns = metadata
            .leaderships()
            .skip(1)
            .filter_map(|it| Some((it.log, it.epoch, it.preferred_successor()?)));
        let is_steady =
            |node| metadata.is_up(node) && self.vigil_says(node, |it| it.has_been_fit_for(RETURN_AFTER));
        let leaders: Vec<_> = returns.filter(|&(.., node)| is_steady(node)).collect();
        (!leaders.is_empty()).then_some(Command::Elect(leaders))
    }

    async fn control_voters(&self) {
        let cluster = self.peers();
        let Some(consensus) = cluster.consensus.get() else { return };
        loop {
            self.next_tick_in_control().await;
            let (wanted, departed) = wanted_voters(&self.0.metadata.borrow());
            if !wanted.contains(&cluster.voter()) || cluster.vigil.is_unfit() {
                self.pass_on_control().await;
            } else if let Some(change) = consensus.converge(&wanted) {
                within(PATIENCE, change).await;
            } else if let Some(node) = departed.filter(|_| consensus.voters().is_subset(&wanted)) {
                self.commit_here(encode(&Command::ForgetNode(node)).into()).await;
            }
        }
    }

    /// Asks a fit voter to become the controller. False if there is none.
    pub(super) async fn pass_on_control(&self) -> bool {
        let cluster = self.peers();
        let Some(consensus) = cluster.consensus.get() else { return false };
        let candidates = &consensus.voters() & &wanted_voters(&self.0.metadata.borrow()).0;
        let fit = cluster.all_peers().into_iter().filter(|peer| !peer.vigil.is_suspect());
        let fit = &fit.map(|peer| voter(peer.id, peer.incarnation)).collect() & &candidates;
        consensus.hand_over(&fit).await;
        !fit.is_empty()
    }

    async fn next_tick_in_control(&self) {
        let cluster = self.peers();
        loop {
            Timer::after(TICK).await;
            // One that is out of touch could commit nothing, and would take all others for gone.
            if cluster.controller() == Some(self.id()) && cluster.is_serving() {
                return;
            }
        }
    }

    fn vigil_says(&self, node: NodeId, test: impl Fn(&Vigil) -> bool) -> bool {
        let cluster = self.peers();
        if node == self.id() {
            test(&cluster.vigil)
        } else {
            cluster.peer(node).is_some_and(|peer| test(&peer.vigil))
        }
    }
}

/// Those that should vote, and a node that is leaving and has nothing left to hand over.
fn wanted_voters(metadata: &Metadata) -> (BTreeSet<Voter>, Option<NodeId>) {
    let has_departed = |node, member: &Member| member.is_leaving && !metadata.has_replicas_on(node);
    let staying = metadata.nodes.iter().filter(|&(&node, member)| !has_departed(node, member));
    let departed = metadata.nodes.iter().find(|&(&node, member)| has_departed(node, member));
    (
        staying.filter_map(|(&node, member)| Some(voter(node, member.incarnation?))).collect(),
        departed.map(|(&node, _)| node),
    )
}
