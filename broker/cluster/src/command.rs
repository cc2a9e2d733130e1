//! The changes that metadata takes, and how they are stored: a version byte, then postcard.

use dormouse_base::{LogId, NodeId, ProducerId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Metadata, SettingChanges, TopicSettings};

const VERSION: u8 = 1;

/// One change. A variant's position is part of the stored format, so new ones go last.
///
/// Each names what it uses, not the next free number, so that losing one cannot change the meaning of another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Replaces everything. It founds a cluster, and lets the commands before it be deleted.
    Restore(Metadata),
    /// Makes a topic.
    CreateTopic {
        /// Its name.
        name: String,
        /// Tells it from earlier topics of that name.
        id: Uuid,
        /// The log of its first partition. The others follow.
        first_log: LogId,
        /// The replicas of each partition, leader first.
        replicas: Vec<Vec<NodeId>>,
        /// What its creator set.
        settings: TopicSettings,
        /// Whether it holds the gateway's own state.
        is_internal: bool,
    },
    /// Deletes the topic with this id.
    DeleteTopic(Uuid),
    /// Hands the producer ids before this one to the node that asked.
    ReserveProducerIds(ProducerId),
    /// A node has started. It may have lost unflushed records, so what it leads gets a new epoch.
    NodeStarted(NodeId),
    /// Gives a partition a new leader, or none.
    Elect {
        /// The partition's log.
        log: LogId,
        /// One of its in-sync replicas.
        leader: Option<NodeId>,
    },
    /// Changes some of a topic's settings, and leaves the others as they are.
    AlterTopic {
        /// The topic's id.
        id: Uuid,
        /// What to set, and what to return to its default.
        changes: SettingChanges,
    },
    /// Gives a topic more partitions.
    AddPartitions {
        /// The topic's id.
        id: Uuid,
        /// The number of the first new partition, which is how many the topic has.
        first_index: usize,
        /// The log of that partition. The others follow.
        first_log: LogId,
        /// The replicas of each new partition, leader first.
        replicas: Vec<Vec<NodeId>>,
    },
}

/// A stored command that this release does not know.
#[derive(Debug, thiserror::Error)]
#[error("the metadata was written by a newer release; upgrade Dormouse")]
pub struct UnreadableCommand;

impl Command {
    /// The bytes to store.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![VERSION]).expect("a command is plain data")
    }

    /// Reads what [`encode`](Self::encode) made.
    pub fn decode(bytes: &[u8]) -> Result<Self, UnreadableCommand> {
        bytes
            .strip_prefix(&[VERSION])
            .and_then(|body| postcard::from_bytes(body).ok())
            .ok_or(UnreadableCommand)
    }
}
