//! Mirrors every user topic to a central Kafka cluster, exactly once.
//!
//! Before a batch is sent, an intent from which it can be rebuilt is made durable. When no clear answer
//! comes, the centre is asked what it holds. `stream` makes these decisions for one source partition, with
//! no I/O; `route` carries them out for all partitions together. `docs/uplink.md` has the reasoning.

mod backoff;
mod centre;
mod lane;
mod position;
mod rebatch;
mod route;
mod stream;
mod trouble;

use std::convert::Infallible;

use dormouse_net::client::Address;
use dormouse_node::Node;

/// Why the uplink cannot run. Trouble with the link or the centre is logged and waited out instead.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The table of positions cannot be opened.
    #[error("cannot open the uplink's positions: {0}")]
    Table(#[from] dormouse_node::Error),
    /// A guess in its place would lose or repeat records.
    #[error("cannot read the uplink's position in topic {topic:?}: {cause}")]
    Position {
        /// The local topic.
        topic: String,
        /// What is wrong with the position.
        cause: position::Unreadable,
    },
}

/// Mirrors the topics of `node` to the cluster at `upstream` for as long as it is polled. It is safe to
/// drop at any moment.
pub async fn run(node: Node, upstream: Address) -> Result<Infallible, Error> {
    route::Route::open(node, upstream).await?.run().await
}
