//! What nodes say to one another. A request is a version byte, then postcard. A reply is a zero and postcard,
//! or a one and the reason for a refusal.

use std::ops::Range;

use bytes::Bytes;
use dormouse_base::{LeaderEpoch, LogId, NodeId, Offset, ProducerId};
use dormouse_cluster::{Incarnation, Start};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smol::future::FutureExt;
use uuid::Uuid;

use super::Peer;
use super::forward::Errand;
use super::send::Part;
use crate::{Error, Node, Question};

const VERSION: u8 = 1;
/// No request or reply is larger.
pub const MAX_PEER_MESSAGE_BYTES: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Envelope {
    /// Nil until the sender has joined.
    cluster: Uuid,
    from: NodeId,
    to: NodeId,
    /// Only that incarnation may answer, so that a wiped node cannot vote or vouch in its old name.
    incarnation: Option<Incarnation>,
    request: Request,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Asks whether the node is in a cluster yet.
    Hello,
    /// From the coordinator, it may say how far each partition is mirrored.
    Ping(Vec<(LogId, Option<Offset>)>),
    Raft(Bytes),
    /// Has the controller commit a node's start. The flag says that the node has no Raft state.
    Join(Start, bool),
    /// Has the controller commit a command.
    Propose(Bytes),
    /// From a leader, which has applied the metadata up to this index.
    Replicate(u64, Vec<Part>),
    /// For a leader, which is to flush within this many milliseconds.
    Forward(Vec<Errand>, Option<u32>),
    /// Reads from the leader.
    Read {
        log: LogId,
        epoch: LeaderEpoch,
        from: Offset,
        max_bytes: usize,
        since_ms: i64,
    },
    /// Asks any replica for records that are damaged on the asker's disk.
    Lend(LogId, Range<Offset>, Offset),
    /// A [`Question`] on a subject.
    Ask(String, Bytes, bool),
}

/// An [`Error`] that a leader passes back.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Failure {
    NotLeader,
    TooFewReplicas,
    OffsetOutOfRange,
    OutOfOrder,
    StaleProducerEpoch,
    DiskFull,
    /// The leader's own trouble, which it logs.
    Other,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::NotLeader | Error::Deleted => Self::NotLeader,
            Error::TooFewReplicas { .. } => Self::TooFewReplicas,
            Error::OffsetOutOfRange => Self::OffsetOutOfRange,
            Error::OutOfOrder => Self::OutOfOrder,
            Error::StaleProducerEpoch => Self::StaleProducerEpoch,
            Error::DiskFull => Self::DiskFull,
            _ => Self::Other,
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NotLeader => Self::NotLeader,
            Failure::TooFewReplicas => Self::TooFewReplicas { is_stored: false },
            Failure::OffsetOutOfRange => Self::OffsetOutOfRange,
            Failure::OutOfOrder => Self::OutOfOrder,
            Failure::StaleProducerEpoch => Self::StaleProducerEpoch,
            Failure::DiskFull => Self::DiskFull,
            Failure::Other => Self::OutOfTouch,
        }
    }
}

/// What a leader says of a producer: its last sequence number and batch, and whether it could have been forgotten.
pub(super) type Written = (Option<(i32, Range<Offset>)>, Option<ProducerId>);

impl Node {
    /// Answers what another node sent through its [`Network`](super::Network).
    pub async fn answer_peer(&self, request: Bytes) -> Vec<u8> {
        let envelope = request.strip_prefix(&[VERSION]).and_then(|body| postcard::from_bytes(body).ok());
        drop(request);
        let reply = match envelope {
            Some(envelope) => self.answer_envelope(envelope).await,
            None => Err("it runs another release of Dormouse".into()),
        };
        reply.unwrap_or_else(|reason| [&[1], reason.as_bytes()].concat())
    }

    async fn answer_envelope(&self, envelope: Envelope) -> Result<Vec<u8>, String> {
        let Envelope { cluster: cluster_id, from, to, incarnation, request } = envelope;
        let cluster = self.cluster().ok_or("it is a lone gateway; start it with --node-id and --peers")?;
        let own_id = self.cluster_id();
        if cluster_id != own_id && !cluster_id.is_nil() && !own_id.is_nil() {
            return Err(
                "it belongs to another cluster; only a node with an empty data folder can join".into()
            );
        } else if to != self.id() {
            return Err(format!("it is node {}, not node {to}", self.id()));
        } else if incarnation.is_some_and(|wanted| wanted != cluster.membership.incarnation) {
            return Err("it has lost its data, and has yet to join again".into());
        }
        Ok(match request {
            Request::Hello => reply(&self.hello()),
            Request::Ping(pins) => reply(&self.pong(from, pins)?),
            Request::Raft(message) => {
                reply(&cluster.consensus.get().ok_or("it is starting")?.answer(message).await)
            }
            Request::Join(start, is_newcomer) => reply(&self.admit(start, is_newcomer).await),
            Request::Propose(command) => reply(&self.commit_here(command).await),
            Request::Replicate(applied, parts) => reply(&self.follow(from, applied, parts).await),
            Request::Forward(errands, flush_ms) => reply(&self.do_errands(errands, flush_ms).await),
            Request::Read { log, epoch, from, max_bytes, since_ms } => {
                reply(&self.read_for_peer(log, epoch, from, max_bytes, since_ms).await)
            }
            Request::Lend(log, offsets, agreed) => reply(&self.lend(log, offsets, agreed).await),
            Request::Ask(subject, body, may_change) => {
                let answer = self.ask_here(&subject, Question { body: body.into(), may_change }).await;
                reply(&answer.map(|answer| answer.map(Bytes::from)))
            }
        })
    }

    /// Calls a node, and gives up if it falls silent. The error says why there is no reply.
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        to: NodeId,
        incarnation: Option<Incarnation>,
        request: Request,
    ) -> Result<T, String> {
        let reply = self.exchange(to, incarnation, request).await?;
        match reply.split_first() {
            Some((0, body)) => postcard::from_bytes(body).map_err(|error| error.to_string()),
            _ => Err(String::from_utf8_lossy(reply.get(1..).unwrap_or_default()).escape_debug().to_string()),
        }
    }

    pub(super) async fn call_peer<T: DeserializeOwned>(
        &self,
        peer: &Peer,
        request: Request,
    ) -> Result<T, String> {
        self.call(peer.id, Some(peer.incarnation), request).await
    }

    async fn exchange(
        &self,
        to: NodeId,
        incarnation: Option<Incarnation>,
        request: Request,
    ) -> Result<Bytes, String> {
        let (cluster, address) = (self.peers(), self.address_of(to).ok_or("its address is unknown")?);
        let envelope = Envelope { cluster: self.cluster_id(), from: self.id(), to, incarnation, request };
        let bytes = postcard::to_extend(&envelope, vec![VERSION]).expect("a request is plain data");
        drop(envelope);
        let silence = cluster.peer(to).map(|peer| peer.fell_silent.listen());
        let give_up = async {
            match silence {
                Some(silence) => silence.await,
                None => std::future::pending().await,
            }
            Err("it does not answer".into())
        };
        cluster.network.call(&address, bytes).or(give_up).await
    }

    /// What the user gives comes first, so that nodes can be given new addresses.
    pub(super) fn address_of(&self, node: NodeId) -> Option<String> {
        let given = self.0.config.peers.get(&node).cloned();
        given.or_else(|| self.cluster()?.addresses.borrow().get(&node).cloned())
    }

    /// Puts a question to another node of the cluster.
    pub(crate) async fn ask_peer(
        &self,
        node: NodeId,
        subject: &str,
        question: Question,
    ) -> Option<crate::Answer> {
        let Some(peer) = self.cluster().and_then(|cluster| cluster.peer(node)) else {
            return Some(Err(format!("node {node} is not in the cluster")));
        };
        match self
            .call_peer::<Option<Result<Bytes, String>>>(
                &peer,
                Request::Ask(subject.into(), question.body.into(), question.may_change),
            )
            .await
        {
            Ok(answer) => answer.map(|answer| answer.map(Vec::from)),
            Err(reason) => Some(Err(format!("cannot reach node {node}: {reason}"))),
        }
    }
}

fn reply(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, vec![0]).expect("a reply is plain data")
}
