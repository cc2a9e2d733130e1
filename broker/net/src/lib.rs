//! Listeners, sockets and the Kafka client.

pub mod client;

mod listener;
mod reactor;
mod socket;

pub use listener::Listener;
pub use socket::Socket;
