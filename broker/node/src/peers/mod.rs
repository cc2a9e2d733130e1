//! Being one node of several. `docs/cluster.md` gives the design.
//!
//! Nothing here exists on a lone gateway.

mod admin;
mod control;
mod follow;
mod forward;
mod host;
mod join;
mod lead;
mod mend;
mod messages;
mod position;
mod send;
mod watch;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dormouse_base::{NodeId, Turn, time};
use dormouse_cluster::{Incarnation, Member, Metadata};
use dormouse_consensus::{Consensus, Voter};
use event_listener::Event;
use smol::Task;
use smol::future::BoxedLocal;

pub use self::admin::{ClusterReport, NodeReport};
use self::forward::Errands;
pub(crate) use self::lead::Reign;
pub(crate) use self::mend::Loan;
pub use self::messages::MAX_PEER_MESSAGE_BYTES;
use self::send::Lane;
use self::watch::Vigil;
use crate::commands::Membership;
use crate::{Error, Node};

/// How long a call waits for the cluster to have a leader for it.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(100);

/// How a node reaches the others.
pub trait Network {
    /// Has the node at `address` [answer](Node::answer_peer) a request, or says why it did not.
    /// It must give up in the end.
    fn call(&self, address: &str, request: Vec<u8>) -> BoxedLocal<Result<Bytes, String>>;
}

type PeerTasks = [Task<()>; 4];

pub(crate) struct Cluster {
    pub(crate) membership: Membership,
    network: Rc<dyn Network>,
    consensus: OnceCell<Consensus>,
    /// Raft can need a node before the metadata that names it has been applied.
    addresses: RefCell<BTreeMap<NodeId, String>>,
    /// The other nodes that have joined, and the tasks that talk to each.
    peers: RefCell<BTreeMap<NodeId, (Rc<Peer>, PeerTasks)>>,
    /// The index of the last entry that the metadata holds.
    applied: Cell<u64>,
    /// Whether the metadata knows of this start. Until then it may be old, and the node neither leads nor follows.
    is_registered: Cell<bool>,
    is_stopping: Cell<bool>,
    /// Until when it counts as being in touch with a majority, and whether it did at the last look.
    in_touch_until: Cell<Option<Instant>>,
    was_serving: Cell<bool>,
    /// An index that a peer has applied and this node has not, and since when that is known.
    behind: Cell<Option<(u64, Instant)>>,
    vigil: Vigil,
    needs_tidying: Cell<bool>,
    /// One request at a time catches a follower up, which bounds the memory and the disk time that it takes.
    catch_up_turn: Turn,
    /// Leaders have forgotten producers up to this id.
    forgotten_up_to: Cell<Option<i64>>,
}

struct Peer {
    id: NodeId,
    incarnation: Incarnation,
    /// Its count of starts when it was last seen to change.
    starts: Cell<u32>,
    vigil: Vigil,
    /// When the last ping that it answered was sent.
    heard_at: Cell<Option<Instant>>,
    /// Why the last ping was not answered.
    trouble: RefCell<Option<String>>,
    /// Tells calls that are under way to give up.
    fell_silent: Event,
    in_step: Lane,
    catching_up: Lane,
    errands: Errands,
}

impl Cluster {
    fn peer(&self, id: NodeId) -> Option<Rc<Peer>> {
        self.peers.borrow().get(&id).map(|(peer, _)| peer.clone())
    }

    fn all_peers(&self) -> Vec<Rc<Peer>> {
        self.peers.borrow().values().map(|(peer, _)| peer.clone()).collect()
    }

    fn voter(&self) -> Voter {
        voter(self.membership.node, self.membership.incarnation)
    }

    fn controller(&self) -> Option<NodeId> {
        self.consensus.get()?.leader().map(|leader| node_of(leader).0)
    }

    fn is_serving(&self) -> bool {
        self.is_registered.get() && self.in_touch_until.get().is_some_and(|until| time::now() < until)
    }
}

fn voter(node: NodeId, incarnation: Incarnation) -> Voter {
    u64::from(node.0.cast_unsigned()) << 32 | u64::from(incarnation)
}

fn node_of(voter: Voter) -> (NodeId, Incarnation) {
    (NodeId((voter >> 32) as i32), voter as Incarnation)
}

impl Node {
    /// Whether clients may be served. A node of a cluster must be in touch with most of the others,
    /// or what it knows may be out of date.
    pub fn is_serving(&self) -> bool {
        self.cluster().is_none_or(Cluster::is_serving)
    }

    /// Waits until it [is serving](Self::is_serving).
    pub async fn serving(&self) {
        while !self.is_serving() {
            self.0.cluster_changed.listen().await;
        }
    }

    /// An error unless it [is serving](Self::is_serving).
    pub fn check_serving(&self) -> Result<(), Error> {
        if self.is_serving() { Ok(()) } else { Err(Error::OutOfTouch) }
    }

    pub(crate) fn cluster(&self) -> Option<&Cluster> {
        self.0.cluster.get().map(|cluster| &**cluster)
    }

    /// For code that only runs in a cluster.
    fn peers(&self) -> &Cluster {
        self.cluster().expect("a node never leaves its cluster while it runs")
    }

    /// Whether the metadata is recent enough to say what may be deleted.
    pub(crate) fn is_registered(&self) -> bool {
        self.cluster().is_none_or(|cluster| cluster.is_registered.get())
    }

    /// Brings the peers into line with the metadata.
    pub(crate) fn follow_members(&self, metadata: &Metadata) {
        let Some(cluster) = self.cluster() else { return };
        cluster.needs_tidying.set(true);
        let is_member = |peer: &Peer| {
            metadata.nodes.get(&peer.id).and_then(|it| it.incarnation) == Some(peer.incarnation)
        };
        cluster.peers.borrow_mut().retain(|_, (peer, _)| is_member(peer));
        for (&id, member) in &metadata.nodes {
            if cluster.is_registered.get() || !cluster.addresses.borrow().contains_key(&id) {
                cluster.addresses.borrow_mut().insert(id, member.address.clone());
            }
            if id == self.id() {
                cluster.vigil.follow(member);
            } else if let Some(peer) = cluster.peer(id).or_else(|| self.add_peer(id, member)) {
                peer.vigil.follow(member);
                if peer.starts.replace(member.starts) != member.starts {
                    peer.vigil.heard_fit();
                    self.greet_anew(&peer);
                }
            }
        }
    }

    fn add_peer(&self, id: NodeId, member: &Member) -> Option<Rc<Peer>> {
        let peer = Rc::new(Peer {
            id,
            incarnation: member.incarnation?,
            starts: Cell::new(member.starts),
            vigil: Vigil::default(),
            heard_at: Cell::new(None),
            trouble: RefCell::default(),
            fell_silent: Event::new(),
            in_step: Lane::default(),
            catching_up: Lane::default(),
            errands: Errands::default(),
        });
        let tasks = [
            self.spawn(self.clone().ping(peer.clone()))?,
            self.spawn(self.clone().send(peer.clone(), true))?,
            self.spawn(self.clone().send(peer.clone(), false))?,
            self.spawn(self.clone().run_errands(peer.clone()))?,
        ];
        self.peers().peers.borrow_mut().insert(id, (peer.clone(), tasks));
        // What an earlier incarnation had says nothing of this one.
        self.all_partitions().iter().for_each(|partition| partition.forget_follower(id));
        self.greet_anew(&peer);
        Some(peer)
    }
}
