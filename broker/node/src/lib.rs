//! One gateway's partitions. The Kafka server, the bridge and the uplink each hold the same [`Node`].
//!
//! All of it runs on one thread, without locks. Only storage's I/O happens elsewhere.
//!
//! ```
//! use dormouse_base::Offset;
//! use dormouse_node::{Config, Node};
//! use dormouse_records::{BatchBuilder, Codec};
//! use dormouse_storage::SimDisk;
//!
//! let executor = smol::LocalExecutor::new();
//! smol::block_on(executor.run(async {
//!     let node = Node::open(SimDisk::new(1).mount(), Config::default(), &executor).await?;
//!     let topic = node.topic_or_create("readings").await?;
//!     let partition = &topic.partitions()[0];
//!
//!     let mut batch = BatchBuilder::new();
//!     batch.push(0, None, Some(b"21.5"), &[]);
//!     node.append(partition, batch.finish(Codec::None, None)).await?.committed().await?;
//!     assert_eq!(partition.high_watermark(), Offset(1));
//!     node.stop().await
//! }))?;
//! # Ok::<(), dormouse_node::Error>(())
//! ```

mod access;
mod append;
mod check;
mod commands;
mod coordinator;
mod dead_letters;
mod driver;
mod error;
mod gather;
mod health;
mod identity;
mod node;
mod pace;
mod partition;
mod peers;
mod priority;
mod questions;
mod read;
mod sequence;
mod table;
#[cfg(test)]
mod tests;
mod topics;

pub use access::{
    AccessError, Account, Channel, Credential, ListedUser, MAX_RULES, MAX_USERS, Operation, Principal,
    Remembered, Resource, ResourceKind, Rule, User, UsersRequest, check_user_name,
};
pub use append::Pending;
pub use check::{Report, check};
pub use dead_letters::{DEAD_LETTERS, DeadLetters};
pub use dormouse_cluster::{
    Leadership, MAX_NODES, MAX_PARTITIONS, MAX_TOPICS, Refusal, Replicas, Setting, SettingChanges,
    TopicSettings, Values,
};
pub use dormouse_storage::ProducerState;
pub use driver::Simulation;
pub use error::Error;
pub use health::DiskHealth;
pub use node::{Config, Node};
pub use pace::Pace;
pub use partition::{Partition, Topic};
pub use peers::{ClusterReport, MAX_PEER_MESSAGE_BYTES, Network, NodeReport};
pub use questions::{Answer, Answering, Question};
pub use table::StateTable;
