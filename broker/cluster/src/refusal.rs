//! What the rules of the metadata forbid.

use serde::{Deserialize, Serialize};

use crate::{MAX_PARTITIONS, MAX_TOPICS};

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// The name breaks Kafka's rules, or is kept for the gateway.
    #[error(
        "a topic's name is 1 to 249 letters, digits, '.', '_' and '-', is not '.' or '..', and does not start with '__dormouse'"
    )]
    Name,
    /// The name is taken.
    #[error("the topic already exists")]
    Exists,
    /// There is no such topic or partition.
    #[error("there is no such topic or partition")]
    Unknown,
    /// A topic needs a partition.
    #[error("a topic needs at least one partition")]
    NoPartitions,
    /// A topic can only gain partitions.
    #[error("the topic has {0} partitions, and that number can only be raised")]
    NotMorePartitions(usize),
    /// There would be too many.
    #[error("a gateway holds at most {MAX_TOPICS} topics and {MAX_PARTITIONS} partitions")]
    Limit,
    /// A setting is not honoured.
    #[error("{0}")]
    Setting(String),
    /// There are too few nodes for a replication factor.
    #[error("the replication factor must be from 1 to the number of nodes, which is {nodes}")]
    Factor {
        /// How many can hold replicas.
        nodes: usize,
    },
    /// The nodes named for a partition cannot hold it.
    #[error("{0}")]
    Assignment(String),
    /// A node cannot join or leave.
    #[error("{0}")]
    Node(String),
    /// It was made from older metadata.
    #[error("the metadata has changed")]
    Stale,
}
