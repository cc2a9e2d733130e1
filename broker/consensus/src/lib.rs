//! Raft, from openraft, on smol. It agrees on an order of commands, and knows nothing of what they mean.
//!
//! Nothing here is generic, so openraft's code is built once, in this crate.

mod network;
mod runtime;
mod storage;
mod stored;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::{AsyncRuntime, ChangeMembers, Config, EmptyNode, Instant, SnapshotPolicy};
use serde::{Deserialize, Serialize};
use smol::future::BoxedLocal;

use self::network::Network;
pub use self::runtime::Tasks;
use self::runtime::{Smol, among};
use self::storage::Storage;
pub use self::stored::Stored;

const HEARTBEAT_MS: u64 = 150;
/// A follower stands after the longer of these plus a time between them: 1.3 to 1.6 s, which outlasts a second's pause.
const ELECTION_MS: (u64, u64) = (500, 800);
/// After this many commands, a snapshot replaces them.
const COMMANDS_KEPT: u64 = 128;
const QUEUE_LENGTH: u64 = 16;

/// Names a member. One that has lost what it stored must come back under another name.
pub type Voter = u64;

/// What Raft needs of the node that it runs in.
pub trait Host {
    /// Adds records to a log, and flushes them. With `replaces_all`, the earlier ones may then go.
    fn store(&self, records: Vec<Vec<u8>>, replaces_all: bool) -> BoxedLocal<io::Result<()>>;
    /// Has another member [`answer`](Consensus::answer) a message. It must give up in the end.
    fn call(&self, to: Voter, message: Bytes) -> BoxedLocal<Option<Bytes>>;
    /// Applies the committed entry at `index`. Raft's own have no command. An error stops Raft.
    fn apply(&self, index: u64, command: Option<&[u8]>) -> io::Result<Bytes>;
    /// The state that the commands so far have made.
    fn snapshot(&self) -> Bytes;
    /// Takes on the state as of `index`.
    fn restore(&self, index: u64, state: &[u8]) -> io::Result<()>;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Proposal(Bytes);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

openraft::declare_raft_types!(
    Types: D = Proposal, R = Bytes, NodeId = Voter, Node = EmptyNode, AsyncRuntime = Smol
);

type Raft = openraft::Raft<Types, Storage>;

/// One member of a group. It runs for as long as its [`Tasks`] do.
#[derive(Clone)]
pub struct Consensus {
    raft: Raft,
    tasks: Tasks,
}

impl Consensus {
    /// Starts the member `id` from what it has `stored`.
    pub fn start(
        id: Voter,
        stored: Stored,
        host: Rc<dyn Host>,
        tasks: Tasks,
    ) -> BoxedLocal<io::Result<Self>> {
        let config = Config {
            heartbeat_interval: HEARTBEAT_MS,
            election_timeout_min: ELECTION_MS.0,
            election_timeout_max: ELECTION_MS.1,
            enable_pre_vote: Some(true),
            install_snapshot_timeout: 10_000,
            backoff: Some("100ms 100ms 100ms".into()),
            snapshot_policy: SnapshotPolicy::LogsSinceLast(COMMANDS_KEPT),
            max_in_snapshot_log_to_keep: 8,
            max_payload_entries: 8,
            api_channel_size: Some(QUEUE_LENGTH),
            api_batch_capacity: Some(QUEUE_LENGTH),
            notification_channel_size: Some(4 * QUEUE_LENGTH),
            state_machine_channel_size: Some(QUEUE_LENGTH),
            // A card that loses its last write must not leave the leader stuck.
            allow_log_reversion: Some(true),
            ..Config::default()
        };
        Box::pin(among(tasks.clone(), async move {
            let is_alone = stored.members() == BTreeSet::from([id]);
            let (storage, writes) = Storage::open(stored, host.clone())?;
            drop(Smol::spawn(storage::write_in_order(host.clone(), writes)));
            let raft = Raft::new(id, Arc::new(config), Network(host), storage.clone(), storage).await;
            let raft = raft.map_err(|error| io::Error::other(error.to_string()))?;
            if is_alone {
                raft.trigger().elect(false).await.ok();
            }
            Ok(Self { raft, tasks })
        }))
    }

    /// Answers another member's message.
    pub fn answer(&self, message: Bytes) -> BoxedLocal<Option<Bytes>> {
        self.run(async move |raft| network::answer(&raft, &message).await)
    }

    /// Commits a command, and gives its index and outcome. `None` unless this member leads, and went on leading
    /// until the command was applied; it may then have been committed all the same.
    pub fn propose(&self, command: Bytes) -> BoxedLocal<Option<(u64, Bytes)>> {
        self.run(async move |raft| {
            let written = raft.client_write(Proposal(command)).await.ok()?;
            Some((written.log_id.index, written.data))
        })
    }

    /// The leader that this member last followed.
    pub fn leader(&self) -> Option<Voter> {
        self.raft.metrics().borrow_watched().current_leader
    }

    /// Whether a majority says, from now on, that this member leads. If so, it has applied all that is committed.
    pub fn confirm_lead(&self) -> BoxedLocal<bool> {
        self.run(async |raft| raft.ensure_linearizable(openraft::ReadPolicy::ReadIndex).await.is_ok())
    }

    /// How long ago this member last heard from its leader, or as the leader from a majority.
    pub fn silence(&self) -> Duration {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        metrics.last_quorum_acked.or(metrics.last_leader_contact).map_or(Duration::MAX, |at| at.elapsed())
    }

    /// The members that vote.
    pub fn voters(&self) -> BTreeSet<Voter> {
        self.raft.voter_ids().collect()
    }

    /// Why this member has stopped, if it has.
    pub fn failure(&self) -> Option<String> {
        self.raft.metrics().borrow_watched().running_state.as_ref().err().map(ToString::to_string)
    }

    /// On the leader, takes one step towards a group of just the `wanted`. A newcomer votes once it has every entry.
    pub fn converge(&self, wanted: &BTreeSet<Voter>) -> Option<BoxedLocal<()>> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let (members, progress) = (metrics.membership_config.membership(), metrics.replication.as_ref()?);
        let (voters, all): (BTreeSet<_>, BTreeSet<_>) =
            (members.voter_ids().collect(), members.nodes().map(|(&id, _)| id).collect());
        let is_ready = |id: &Voter| {
            voters.contains(id) || progress.get(id).is_some_and(|at| *at >= metrics.last_applied)
        };
        let ready: BTreeSet<_> = wanted.iter().copied().filter(is_ready).collect();
        let change = if !wanted.is_subset(&all) {
            ChangeMembers::AddNodes((wanted - &all).into_iter().map(|id| (id, EmptyNode {})).collect())
        } else if ready != voters || members.get_joint_config().len() > 1 {
            ChangeMembers::ReplaceAllVoters(ready)
        } else if all != *wanted {
            ChangeMembers::RemoveNodes(&all - wanted)
        } else {
            return None;
        };
        Some(self.run(async move |raft| _ = raft.change_membership(change, false).await))
    }

    /// On the leader, asks one of the `fit` voters to take over, if any has every entry. Another would refuse.
    pub fn hand_over(&self, fit: &BTreeSet<Voter>) -> BoxedLocal<()> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let whole = metrics
            .replication
            .iter()
            .flatten()
            .filter(|(_, at)| at.map(|it| it.index) >= metrics.last_log_index);
        let successor = whole.map(|(&id, _)| id).find(|id| fit.contains(id));
        self.run(async move |raft| {
            if let Some(successor) = successor {
                raft.trigger().transfer_leader(successor).await.ok();
            }
        })
    }

    fn run<T: 'static>(&self, work: impl AsyncFnOnce(Raft) -> T + 'static) -> BoxedLocal<T> {
        let raft = self.raft.clone();
        Box::pin(among(self.tasks.clone(), async move { work(raft).await }))
    }
}
