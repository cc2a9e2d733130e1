//! The changes that metadata takes, and how they are stored: a version byte, then postcard.

use std::ops::Range;

use dormouse_base::{LeaderEpoch, LogId, NodeId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Metadata, Moves, SettingChanges, Start, TopicSettings};

const VERSION: u8 = 1;

/// One change. A variant's position is part of the stored format, so new ones go last.
///
/// Each names what it uses, not the next free number, so that losing one cannot change the meaning of another.
/// Where one names partitions by their logs, [`LogId::METADATA`] stands for all the internal ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Replaces everything. It founds a lone gateway, and lets the commands before it be deleted.
    Restore(Box<Metadata>),
    /// Makes a user's topic.
    CreateTopic {
        /// Its name.
        name: String,
        /// Tells it from earlier topics of that name.
        id: Uuid,
        /// The log of its first partition. The others follow.
        first_log: LogId,
        /// The replicas of each partition, leader first.
        replicas: Vec<Vec<NodeId>>,
        /// Whether their number follows the size of the cluster.
        has_default_factor: bool,
        /// What its creator set.
        settings: TopicSettings,
    },
    /// Makes an internal topic of one partition, which the coordinator leads.
    CreateTable {
        /// Its name.
        name: String,
        /// Its id.
        id: Uuid,
        /// Its log.
        log: LogId,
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
    /// Deletes the topic with this id.
    DeleteTopic(Uuid),
    /// Hands these producer ids to the node that asked.
    ReserveProducerIds(Range<i64>),
    /// A node has started, and may lead from here on.
    NodeStarted(Start),
    /// A node has become fit to lead, or unfit.
    SetUp(NodeId, bool),
    /// Lets a node at this address join.
    AddNode(NodeId, String),
    /// Has a node's replicas moved away.
    RemoveNode(NodeId),
    /// Ends a node's removal.
    ForgetNode(NodeId),
    /// Leaders' new in-sync sets, each for a partition that is still at the given version.
    SetInSync(Vec<(LogId, u32, Vec<NodeId>)>),
    /// Gives partitions that are still in the given epochs to other in-sync replicas.
    Elect(Vec<(LogId, LeaderEpoch, NodeId)>),
    /// Gives partitions that have no leader to replicas that lack some of their records.
    ElectUnclean(Vec<LogId>),
    /// Starts to move partitions to other replicas. A topic whose factor a user changes no longer has the default.
    Move {
        /// Each partition's new replicas.
        moves: Moves,
        /// Whether a user chose them.
        is_assigned: bool,
    },
}

/// Stored metadata that this release does not know.
#[derive(Debug, thiserror::Error)]
#[error("the metadata was written by a newer release; upgrade Dormouse")]
pub struct Unreadable;

/// The bytes in which a command, the metadata or a part of either is stored.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, vec![VERSION]).expect("metadata is plain data")
}

/// Reads what [`encode`] made.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unreadable> {
    bytes.strip_prefix(&[VERSION]).and_then(|body| postcard::from_bytes(body).ok()).ok_or(Unreadable)
}
