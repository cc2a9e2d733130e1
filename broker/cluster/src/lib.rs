//! The cluster's metadata, as a state machine of commands. A single gateway is a cluster of one.
//!
//! Applying a command reads no clock and draws no random number, so any node that applies the same commands in
//! the same order holds the same metadata.

mod command;
mod metadata;
mod settings;

pub use command::{Command, UnreadableCommand};
pub use metadata::{Effect, Leadership, MAX_PARTITIONS, MAX_TOPICS, Metadata, Refusal, TopicMetadata};
pub use settings::{Setting, SettingChanges, TopicSettings, Values};
