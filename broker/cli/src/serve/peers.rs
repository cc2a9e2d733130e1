//! The settings of a cluster, and the connections to its other nodes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use dormouse_base::NodeId;
use dormouse_net::client::{Address, Client, Security};
use dormouse_node::{Config, MAX_NODES, MAX_PEER_MESSAGE_BYTES, Network};
use smol::future::BoxedLocal;

use super::Args;
use crate::cluster::{node_at, node_id};

/// How long a node may take over one request. Whether it is there at all is found out much sooner, by pings.
const PATIENCE: Duration = Duration::from_secs(15);
/// As many as replication, forwarding, pings and Raft use at once.
const IDLE_PER_NODE: usize = 8;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterSettings {
    /// This gateway's number in its cluster [default: the one that it had, or 1]
    #[arg(long, env = "DORMOUSE_NODE_ID", value_name = "N", value_parser = node_id)]
    node_id: Option<NodeId>,
    /// The cluster's nodes, this one too, each with its --listen address
    #[arg(long, env = "DORMOUSE_PEERS", value_name = "N@HOST:PORT,...", value_parser = peers)]
    peers: Option<BTreeMap<NodeId, Address>>,
}

/// A configuration that has only what concerns the cluster. `has_tls` is that of `--listen`.
pub fn plan(args: &Args, has_tls: bool) -> Result<Config> {
    let (ClusterSettings { node_id, peers }, secret) = (&args.cluster, args.protection.cluster_secret());
    if let Some(peers) = peers {
        let id = node_id.context("--peers needs --node-id, to say which of them this is")?;
        ensure!(peers.contains_key(&id), "--peers must list this node too, as {id}@HOST:PORT");
        let is_private = args.listen.ip().to_canonical().is_loopback();
        ensure!(
            secret.is_some() || is_private && !has_tls && args.protection.auth == Default::default(),
            "nodes that listen beyond loopback, or use TLS or authentication, need --cluster-secret-file, to know one another"
        );
    }
    let security = secret.map_or_else(Security::default, |secret| Security::peer(secret, has_tls));
    let is_specific = |address: &SocketAddr| !address.ip().is_unspecified() && address.port() != 0;
    let advertised = args.advertise.as_ref().map(Address::to_string);
    Ok(Config {
        node_id: *node_id,
        peers: peers.iter().flatten().map(|(&node, address)| (node, address.to_string())).collect(),
        address: Some(args.listen).filter(is_specific).map(|it| it.to_string()).or(advertised.clone()),
        advertised,
        network: Some(Rc::new(Connections { security, idle: Rc::default() })),
        ..Config::default()
    })
}

/// Each call has a connection to itself, so that a slow one holds up no other.
struct Connections {
    security: Security,
    idle: Rc<RefCell<BTreeMap<String, Vec<Client>>>>,
}

impl Network for Connections {
    fn call(&self, address: &str, request: Vec<u8>) -> BoxedLocal<Result<Bytes, String>> {
        let (address, idle, security) = (address.to_owned(), self.idle.clone(), self.security.clone());
        Box::pin(async move {
            let known = idle.borrow_mut().get_mut(&address).and_then(Vec::pop);
            let new = || {
                address
                    .parse::<Address>()
                    .map(|it| Client::new(it, PATIENCE, MAX_PEER_MESSAGE_BYTES).with_security(security))
            };
            let client = known.map_or_else(new, Ok).map_err(|error| error.to_string())?;
            let reply = client.call_peer(request).await.map_err(|error| error.to_string())?;
            let mut idle = idle.borrow_mut();
            let clients = idle.entry(address).or_default();
            clients.truncate(IDLE_PER_NODE - 1);
            clients.push(client);
            Ok(reply)
        })
    }
}

fn peers(text: &str) -> Result<BTreeMap<NodeId, Address>> {
    let mut peers = BTreeMap::new();
    for (node, address) in text.trim().split_terminator(',').map(node_at).collect::<Result<Vec<_>>>()? {
        ensure!(!peers.values().any(|known| *known == address), "{address} is listed twice");
        ensure!(peers.insert(node, address).is_none(), "node {node} is listed twice");
    }
    ensure!((1..=MAX_NODES).contains(&peers.len()), "a cluster has 1 to {MAX_NODES} nodes");
    Ok(peers)
}
