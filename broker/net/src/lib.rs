//! Listeners, sockets and the Kafka client.

pub mod client;

mod listener;
mod reactor;
mod socket;

pub use listener::Listener;
pub use socket::Socket;

/// The tagged field, ours alone, by which DeleteTopics and DeleteRecords delete even records that are owed upstream.
pub const FORCE_TAG: i32 = 10_000;
