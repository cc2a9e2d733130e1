//! Listeners, sockets and the Kafka client.

pub mod client;
pub mod sasl;
pub mod tls;

mod listener;
mod lobby;
mod ration;
mod reactor;
mod secret;
mod socket;
mod tcp;

pub use listener::Listener;
pub use ration::rationed;
pub use secret::Secret;
pub use socket::Socket;

/// The API key, ours alone, by which a Dormouse is asked something. A broker that offers it is a Dormouse.
pub const QUESTION_KEY: i16 = 25_700;
/// The version of that request in which the nodes of a cluster call one another.
pub const PEER_VERSION: i16 = 1;

/// The tagged field, ours alone, by which DeleteTopics and DeleteRecords delete even records that are owed upstream.
pub const FORCE_TAG: i32 = 10_000;

/// The tagged field, ours alone, by which ListGroups asks for all groups or an error, and its answer says that it has all.
pub const ALL_GROUPS_TAG: i32 = 10_001;

/// The one subject on which any user may ask a question: which of its topics an uplink here would send back to it.
pub const LOOP_SUBJECT: &str = "uplink-loop";
