//! The cluster's metadata, as a state machine of commands. A single gateway is a cluster of one.
//!
//! Applying a command reads no clock and draws no random number, so any node that applies the same commands in
//! the same order holds the same metadata.

mod command;
mod leadership;
mod members;
mod metadata;
mod placement;
mod refusal;
mod settings;
#[cfg(test)]
mod tests;

pub use command::{Command, Unreadable, decode, encode};
pub use leadership::{Leadership, Move};
pub use members::{Incarnation, MAX_NODES, Member, Start};
pub use metadata::{MAX_PARTITIONS, MAX_TOPICS, Metadata, TopicMetadata};
pub use placement::{Moves, Replicas};
pub use refusal::Refusal;
pub use settings::{Setting, SettingChanges, TopicSettings, Values};
