//! Why the node cannot do what was asked.

use std::io;
use std::sync::Arc;

use dormouse_cluster::{Refusal, Unreadable};

/// A failure or a refusal.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The topic has been deleted.
    #[error("the topic has been deleted")]
    Deleted,
    /// This node does not lead the partition, or stopped leading it before the records were acknowledged.
    #[error("this gateway does not lead the partition")]
    NotLeader,
    /// This node cannot reach the leader, the controller or most of its cluster.
    #[error("this gateway cannot reach the others of its cluster")]
    OutOfTouch,
    /// Fewer replicas than `min.insync.replicas` are keeping up.
    #[error("too few replicas are in sync")]
    TooFewReplicas {
        /// Whether the leader has the records, which may then be committed later.
        is_stored: bool,
    },
    /// Consensus has stopped on this node, which must be started again.
    #[error("this node can take no further part in its cluster: {0}")]
    Consensus(String),
    /// The offset has been deleted, or has not been reached.
    #[error("the offset is outside the partition")]
    OffsetOutOfRange,
    /// The batch does not follow the producer's last one.
    #[error("the batch does not follow the producer's last one")]
    OutOfOrder,
    /// The producer has moved on to a later epoch.
    #[error("the producer's epoch is out of date")]
    StaleProducerEpoch,
    /// Nothing was stored. It can be tried again.
    #[error("the disk is full of records that may not be deleted yet")]
    DiskFull,
    /// Deleting it would lose records that have not reached the centre.
    #[error(
        "{0} records have not been mirrored yet; wait for the uplink, or lose them with `dormouse topics delete --force`"
    )]
    StillOwed(i64),
    /// A state table would pass the memory budget, or one write to it the size of a batch.
    #[error("the gateway's own state does not fit in its memory budget")]
    TableFull,
    /// The metadata's rules forbid it.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// A stored batch cannot be read.
    #[error(transparent)]
    Batch(#[from] dormouse_records::Error),
    /// The disk failed. If it was a write, the node takes no more.
    #[error("storage failed: {0}")]
    Storage(Arc<io::Error>),
    /// The node has been stopped.
    #[error("the gateway is stopping")]
    Stopped,
    /// The data folder cannot be opened.
    #[error(transparent)]
    Open(#[from] dormouse_storage::Error),
    /// The data folder is from a later release.
    #[error(transparent)]
    Newer(#[from] Unreadable),
}

impl Error {
    /// Whether the same call may succeed once the cluster has settled. A write may have been stored all the same.
    pub fn is_retriable(&self) -> bool {
        matches!(self, Self::NotLeader | Self::OutOfTouch | Self::TooFewReplicas { .. })
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Storage(Arc::new(error))
    }
}
