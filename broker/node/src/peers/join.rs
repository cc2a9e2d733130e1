//! Founding a cluster, joining one at each start, and leaving it in good order at a stop.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use dormouse_base::time::{self, Timer, within};
use dormouse_base::{NodeId, Turn, throttled};
use dormouse_cluster::{Command, Incarnation, Member, Metadata, Refusal, Start, encode};
use dormouse_consensus::{Consensus, Stored};
use serde::{Deserialize, Serialize};

use super::host::Committed;
use super::messages::Request;
use super::watch::{SILENCE, Vigil};
use super::{Cluster, RETRY, voter};
use crate::commands::Membership;
use crate::{Error, Node, identity};

/// How long a stop waits for other nodes to take over.
const HAND_OVER: Duration = Duration::from_secs(2);
/// Nodes rarely start at the same moment, so the first attempts to find the others are not worth a log line.
const QUIET_ATTEMPTS: u32 = 30;

#[derive(Serialize, Deserialize)]
pub(super) enum Hello {
    /// It has never been in a cluster, and waits for this node to found one.
    Empty {
        founder: Option<NodeId>,
        incarnation: Incarnation,
    },
    Member,
}

impl Node {
    /// Turns a lone gateway into a cluster of one that `others` may join. It goes on serving meanwhile.
    pub(crate) async fn grow(&self, address: String, others: BTreeMap<NodeId, String>) -> Result<(), Error> {
        self.network()?;
        let (mut metadata, membership) = (self.0.metadata.borrow().clone(), Membership::new(self.id()));
        let own =
            Member { address, incarnation: Some(membership.incarnation), is_up: true, ..Member::default() };
        metadata.nodes.insert(self.id(), own);
        others.into_iter().try_for_each(|(node, address)| metadata.apply(Command::AddNode(node, address)))?;
        let stored = self.found(&metadata, &membership).await?;
        self.enter_cluster(membership, stored, BTreeMap::new())
    }

    /// Starts the tasks of a node in a cluster. It serves once it has joined.
    pub(crate) fn enter_cluster(
        &self,
        membership: Membership,
        stored: Stored,
        addresses: BTreeMap<NodeId, String>,
    ) -> Result<(), Error> {
        let cluster = Cluster {
            membership,
            network: self.network()?,
            consensus: OnceCell::new(),
            addresses: RefCell::new(addresses),
            peers: RefCell::default(),
            applied: Cell::new(0),
            is_registered: Cell::new(false),
            is_stopping: Cell::new(false),
            in_touch_until: Cell::new(None),
            was_serving: Cell::new(false),
            behind: Cell::new(None),
            vigil: Vigil::default(),
            needs_tidying: Cell::new(false),
            catch_up_turn: Turn::default(),
            forgotten_up_to: Cell::new(None),
        };
        self.0.cluster.get_or_init(|| Box::new(cluster));
        self.follow_metadata();
        let node = self.clone();
        self.detach(async move {
            if let Err(error) = node.join(stored).await {
                node.fail(error.to_string());
            }
        });
        Ok(())
    }

    async fn join(&self, mut stored: Stored) -> Result<(), Error> {
        let cluster = self.peers();
        if stored.state().is_none() && self.cluster_id().is_nil() && self.founder() == Some(self.id()) {
            stored = self.found_if_all_are_empty().await?.unwrap_or(stored);
        }
        let consensus =
            Consensus::start(cluster.voter(), stored, Rc::new(self.clone()), self.0.tasks.clone());
        let consensus = consensus.await?;
        cluster.consensus.get_or_init(|| consensus);
        self.detach(self.clone().watch());
        self.detach(self.clone().control());

        let index = self.register().await;
        self.has_applied(index).await;
        cluster.is_registered.set(true);
        self.follow_metadata();
        self.look_around();
        self.detach(self.clone().tend_in_sync_sets());
        self.detach(self.clone().mend());
        self.detach(self.clone().patrol());
        Ok(())
    }

    /// A majority is not enough: the one that does not answer may hold a cluster whose other nodes were wiped.
    async fn found_if_all_are_empty(&self) -> Result<Option<Stored>, Error> {
        let (membership, peers) = (&self.peers().membership, &self.0.config.peers);
        for attempt in 0.. {
            let mut empty = BTreeMap::from([(self.id(), membership.incarnation)]);
            for &node in peers.keys().filter(|&&node| node != self.id()) {
                let reason = match within(SILENCE, self.call(node, None, Request::Hello)).await {
                    Some(Ok(Hello::Member)) => return Ok(None),
                    Some(Ok(Hello::Empty { founder, incarnation })) if founder == Some(self.id()) => {
                        empty.insert(node, incarnation);
                        continue;
                    }
                    Some(Ok(Hello::Empty { .. })) => "it was given other --peers".into(),
                    Some(Err(reason)) => reason,
                    None => "it does not answer".into(),
                };
                if attempt >= QUIET_ATTEMPTS {
                    throttled!(
                        Warn,
                        "a new cluster needs all of its nodes, and waits for node {node}: {reason}"
                    );
                }
            }
            if empty.len() == peers.len() {
                let mut metadata = Metadata::default();
                identity::claim(&mut metadata, None, None);
                for (node, incarnation) in empty {
                    let (address, incarnation) = (peers[&node].clone(), Some(incarnation));
                    metadata
                        .nodes
                        .insert(node, Member { address, incarnation, is_up: true, ..Member::default() });
                }
                metadata.appoint_coordinators();
                return self.found(&metadata, membership).await.map(Some);
            }
            Timer::after(RETRY).await;
        }
        unreachable!("the attempts do not end")
    }

    async fn found(&self, metadata: &Metadata, membership: &Membership) -> Result<Stored, Error> {
        let voters =
            metadata.nodes.iter().filter_map(|(&node, member)| Some(voter(node, member.incarnation?)));
        let founder = voter(self.id(), membership.incarnation);
        let stored = Stored::founded(founder, voters.collect(), encode(metadata).into());
        self.store_membership(Some(membership), stored.records()).await?;
        // Were the journal's one copy lost, this node would take itself for a lone gateway.
        self.store_mut().request_checkpoint();
        while !self.store().is_checkpointed() {
            self.check_running()?;
            self.flush_by(time::now());
            self.0.storage_progress.listen().await;
        }
        Ok(stored)
    }

    fn founder(&self) -> Option<NodeId> {
        self.0.config.peers.keys().next().copied()
    }

    pub(super) fn hello(&self) -> Hello {
        let incarnation = self.peers().membership.incarnation;
        if self.cluster_id().is_nil() {
            Hello::Empty { founder: self.founder(), incarnation }
        } else {
            Hello::Member
        }
    }

    /// Has this start committed, however long that takes, and returns its index.
    async fn register(&self) -> u64 {
        let (cluster, config) = (self.peers(), &self.0.config);
        let start = Start {
            node: self.id(),
            incarnation: cluster.membership.incarnation,
            has_data: cluster.membership.has_data,
            address: config.peers.get(&self.id()).cloned(),
            advertised: config.advertised.clone(),
        };
        for attempt in 0.. {
            let is_newcomer = self.0.metadata.borrow().nodes.is_empty();
            let known: BTreeSet<_> =
                config.peers.keys().chain(cluster.addresses.borrow().keys()).copied().collect();
            // The controller that it remembers may be long gone, and a newcomer knows of none.
            let others = known.iter().copied().cycle().nth(attempt as usize % known.len().max(1));
            for node in cluster.controller().into_iter().chain(others) {
                let committed = if node == self.id() {
                    Ok(self.admit(start.clone(), is_newcomer).await)
                } else {
                    self.call(node, None, Request::Join(start.clone(), is_newcomer)).await
                };
                let reason = match committed {
                    Ok(Some((index, Ok(())))) => return index,
                    Ok(Some((_, Err(refusal)))) => format!("{refusal}"),
                    Ok(None) => continue,
                    Err(reason) => format!("node {node}: {reason}"),
                };
                if attempt >= QUIET_ATTEMPTS {
                    throttled!(Warn, "waiting to join the cluster: {reason}");
                }
            }
            Timer::after(RETRY).await;
        }
        unreachable!("the attempts do not end")
    }

    /// On the controller, commits a node's start, unless that would let an impostor or a ghost take its place.
    pub(super) async fn admit(&self, start: Start, is_newcomer: bool) -> Committed {
        let (cluster, node) = (self.peers(), start.node);
        cluster.controller().filter(|&controller| controller == self.id())?;
        let known = self.0.metadata.borrow().nodes.get(&node).map(|member| member.incarnation);
        let is_running = node == self.id() || cluster.peer(node).is_some_and(|peer| peer.is_heard());
        let reason = match known {
            Some(incarnation) if incarnation == Some(start.incarnation) => None,
            _ if !is_newcomer => {
                Some("has been removed or replaced; to join again, it needs an empty data folder")
            }
            None => Some("has not been added; run `dormouse cluster add` against a node of the cluster"),
            Some(_) if is_running => Some("is running elsewhere; give this one another --node-id"),
            Some(_) => None,
        };
        match reason {
            Some(reason) => Some((0, Err(Refusal::Node(format!("node {node} {reason}"))))),
            None => self.commit_here(encode(&Command::NodeStarted(start)).into()).await,
        }
    }

    /// Has other nodes take over what this one leads, if there are any that can.
    pub(crate) async fn hand_over(&self) {
        let Some(cluster) = self.cluster().filter(|cluster| cluster.is_serving()) else { return };
        cluster.is_stopping.set(true);
        let leave = async {
            self.propose_to_cluster(&Command::SetUp(self.id(), false)).await.ok();
            while cluster.controller() == Some(self.id()) && self.pass_on_control().await {
                Timer::after(RETRY).await;
            }
        };
        within(HAND_OVER, leave).await;
    }

    fn network(&self) -> Result<Rc<dyn super::Network>, Error> {
        let absent =
            || Refusal::Node("this data folder belongs to a cluster, whose other nodes are needed".into());
        Ok(self.0.config.network.clone().ok_or_else(absent)?)
    }
}
