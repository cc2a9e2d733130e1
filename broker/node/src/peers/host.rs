//! What Raft needs of the node, and how a node has a command committed.

use std::io;

use bytes::Bytes;
use dormouse_base::time::{Timer, within};
use dormouse_cluster::{Command, Refusal, decode, encode};
use dormouse_consensus::{Host, Voter};
use smol::future::BoxedLocal;

use super::messages::Request;
use super::{PATIENCE, RETRY, node_of};
use crate::{Error, Node};

/// A command's index and outcome. `None` from a node that is not the controller, or stopped being so.
pub(super) type Committed = Option<(u64, Result<(), Refusal>)>;

impl Host for Node {
    fn store(&self, records: Vec<Vec<u8>>, replaces_all: bool) -> BoxedLocal<io::Result<()>> {
        let node = self.clone();
        Box::pin(async move {
            let membership = replaces_all.then(|| &node.peers().membership);
            node.store_membership(membership, records).await.map_err(io::Error::other)
        })
    }

    fn call(&self, to: Voter, message: Bytes) -> BoxedLocal<Option<Bytes>> {
        let (node, (to, incarnation)) = (self.clone(), node_of(to));
        Box::pin(async move {
            within(PATIENCE, node.call(to, Some(incarnation), Request::Raft(message))).await?.ok()?
        })
    }

    fn apply(&self, index: u64, command: Option<&[u8]>) -> io::Result<Bytes> {
        let command = command.map(decode).transpose().map_err(io::Error::other)?;
        let outcome = command.map_or(Ok(()), |command| self.apply(command));
        self.note_applied(index);
        Ok(encode(&outcome).into())
    }

    fn snapshot(&self) -> Bytes {
        encode(&*self.0.metadata.borrow()).into()
    }

    fn restore(&self, index: u64, state: &[u8]) -> io::Result<()> {
        self.0.metadata.replace(decode(state).map_err(io::Error::other)?);
        self.follow_metadata();
        self.note_applied(index);
        Ok(())
    }
}

impl Node {
    /// Has the controller commit a command, and waits until this node has applied it.
    /// Without an answer it may be committed all the same, or even twice.
    pub(crate) async fn propose_to_cluster(&self, command: &Command) -> Result<(), Error> {
        let (cluster, command) = (self.peers(), Bytes::from(encode(command)));
        let commit = async {
            loop {
                let committed = match cluster.controller() {
                    Some(node) if node == self.id() => self.commit_here(command.clone()).await,
                    Some(node) => {
                        self.call(node, None, Request::Propose(command.clone())).await.ok().flatten()
                    }
                    None => None,
                };
                if let Some((index, outcome)) = committed {
                    self.has_applied(index).await;
                    return outcome;
                }
                Timer::after(RETRY).await;
            }
        };
        Ok(within(PATIENCE, commit).await.ok_or(Error::OutOfTouch)??)
    }

    pub(super) async fn commit_here(&self, command: Bytes) -> Committed {
        // One that cannot be read would stop every node that applied it.
        decode::<Command>(&command).ok()?;
        let (index, outcome) = within(PATIENCE, self.peers().consensus.get()?.propose(command)).await??;
        Some((index, decode(&outcome).ok()?))
    }

    pub(super) async fn has_applied(&self, index: u64) {
        while self.peers().applied.get() < index {
            self.0.cluster_changed.listen().await;
        }
    }

    fn note_applied(&self, index: u64) {
        self.peers().applied.set(index);
        self.0.cluster_changed.notify(usize::MAX);
    }
}
