//! Processes, links and data for whole-product tests, the benchmark and the example.
//!
//! Everything here panics when it cannot do its job, and cleans up when it is dropped.

mod check;
mod gateway;
mod kafka;
mod link;
mod port;
mod process;
mod readings;
mod wait;

pub use check::{Flaw, once_in_order};
pub use gateway::{Gateway, dormouse_command};
pub use kafka::{Kafka, java_tool, peer_path};
pub use link::Link;
pub use port::Port;
pub use process::{Outcome, Process, run};
pub use readings::Reading;
pub use wait::{PATIENCE, wait_until};
