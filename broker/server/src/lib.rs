//! Kafka's API, served from a [`Node`]. `docs/kafka.md` lists what is supported.

mod api;
mod codes;
mod connection;
mod fault;
mod groups;
mod rights;
mod wire;

use std::io;
use std::rc::Rc;

use dormouse_net::Listener;
use dormouse_net::client::Address;
use dormouse_node::Node;
use smol::LocalExecutor;
use smol::future::FutureExt;

/// Serves Kafka's clients, and returns only if the system fails.
///
/// Each is told to keep using the address that it dialled, unless another is `advertised`.
pub async fn serve(
    node: Node,
    listener: Listener,
    advertised: Option<Address>,
    executor: &LocalExecutor<'_>,
) -> io::Error {
    let advertised = advertised.map(Rc::new);
    let groups = groups::Groups::new(&node);
    let coordinator = executor.spawn(groups.clone().run());
    listener
        .serve(executor, &node.memory().sessions, |socket| {
            connection::run(node.clone(), groups.clone(), socket, advertised.clone())
        })
        .or(coordinator)
        .await
}
