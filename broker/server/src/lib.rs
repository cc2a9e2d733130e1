//! Kafka's API, served from a [`Node`]. `docs/kafka.md` lists what is supported.

mod api;
mod codes;
mod connection;
mod fault;
mod groups;
mod login;
mod rights;
mod wire;

use std::io;
use std::rc::Rc;

use dormouse_net::client::Address;
use dormouse_net::{Listener, Secret};
use dormouse_node::Node;
use smol::LocalExecutor;
use smol::future::FutureExt;

pub use crate::groups::{GroupLag, group_lags};

/// How a listener's clients prove who they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Authentication {
    /// They do not, and no rule binds them.
    #[default]
    None,
    /// By SCRAM, or inside TLS by PLAIN too.
    Password,
    /// By the certificate that the listener's TLS asks for.
    Certificate,
}

/// How one listener serves.
#[derive(Debug, Default)]
pub struct Options {
    /// Each client is told to keep using the address that it dialled, unless this is given.
    pub advertised: Option<Address>,
    /// How clients log in.
    pub authentication: Authentication,
    /// What another node must prove that it knows.
    pub cluster_secret: Option<Secret>,
}

/// Serves Kafka's clients, and returns only if the system fails.
pub async fn serve(
    node: Node,
    listeners: Vec<(Listener, Options)>,
    executor: &LocalExecutor<'_>,
) -> io::Error {
    let groups = groups::Groups::new(&node);
    let mut failure = executor.spawn(groups.clone().run()).boxed_local();
    for (listener, options) in listeners {
        let listener = listener.with_login(options.authentication != Authentication::None);
        let (node, groups, options) = (&node, &groups, Rc::new(options));
        let run = move |socket| connection::run(node.clone(), groups.clone(), socket, options.clone());
        failure = async move { listener.serve(executor, &node.memory().sessions, run).await }
            .or(failure)
            .boxed_local();
    }
    failure.await
}
