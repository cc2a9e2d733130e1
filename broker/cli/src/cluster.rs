//! `dormouse cluster`: shows a cluster's nodes, and adds and removes them.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dormouse_base::NodeId;
use dormouse_net::client::{Address, Client};
use dormouse_node::{Answering, ClusterReport, Config, Node, NodeReport, Question};
use dormouse_storage::{Disk, Folder, is_ours};
use serde::{Deserialize, Serialize};
use smol::LocalExecutor;

use crate::remote::{Broker, ask, ignore_closed_pipe};

const SUBJECT: &str = "cluster";

/// The arguments of `dormouse cluster`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    broker: Broker,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Show the nodes. It fails unless all are up and every replica is in sync
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Let a node join. Start it with an empty data folder, before or after this
    Add {
        /// Its number and its --listen address
        #[arg(value_name = "N@HOST:PORT", value_parser = node_at)]
        node: (NodeId, Address),
    },
    /// Move a node's replicas to the others, and then forget it. It need not be running
    Remove {
        /// Its number
        #[arg(value_name = "N", value_parser = node_id)]
        node: NodeId,
    },
    /// Give each node its share of replicas and leaders
    Rebalance,
    /// Make a stopped node a lone gateway, when most of its cluster is lost for good
    Salvage {
        /// Its data folder
        #[arg(value_name = "DIR")]
        data_dir: PathBuf,
        /// Confirm that the other nodes will never again run with the data that they have
        #[arg(long, required = true)]
        others_are_gone: bool,
    },
}

/// Each is answered with the number of partitions that it moves, and a [`ClusterReport`].
#[derive(Serialize, Deserialize)]
enum Request {
    Report,
    Add(NodeId, String),
    Remove(NodeId),
    Rebalance,
}

/// Runs `dormouse cluster`.
pub fn run(Args { action, broker }: Args) -> Result<()> {
    ignore_closed_pipe(smol::block_on(act(&broker.client()?, action, &mut io::stdout().lock())))
}

async fn act(client: &Client, action: Action, out: &mut impl Write) -> Result<()> {
    let request = async |request: Request| -> Result<(usize, ClusterReport)> {
        let answer = ask(client, SUBJECT, &postcard::to_stdvec(&request)?, "the gateway is starting").await?;
        postcard::from_bytes(&answer).context("the command and the gateway are of different releases")
    };
    let progress = "`dormouse cluster status` shows how far that has got";
    match action {
        Action::Status { json } => {
            let (_, report) = request(Request::Report).await?;
            if json {
                writeln!(out, "{}", serde_json::to_string(&report)?)?;
            } else {
                write_nodes(&report, out)?;
            }
            let problems = report.problems();
            ensure!(problems.is_empty(), "{}", problems.join("; "));
        }
        Action::Add { node: (node, address) } => {
            request(Request::Add(node, address.to_string())).await?;
            writeln!(out, "node {node} may join and copy its replicas; {progress}")?;
        }
        Action::Remove { node } => {
            request(Request::Remove(node)).await?;
            writeln!(
                out,
                "node {node} is handing its replicas over, and can be stopped once it is gone; {progress}"
            )?;
        }
        Action::Rebalance => match request(Request::Rebalance).await?.0 {
            0 => writeln!(out, "each node has its share already")?,
            count => writeln!(out, "moving {count} partitions; {progress}")?,
        },
        Action::Salvage { data_dir, .. } => {
            let node = salvage(&data_dir).await.with_context(|| format!("cannot salvage {data_dir:?}"))?;
            writeln!(
                out,
                "node {node} is now a lone gateway; empty the others' data folders before they join it"
            )?;
        }
    }
    Ok(())
}

fn write_nodes(report: &ClusterReport, out: &mut impl Write) -> Result<()> {
    let width = report.nodes.iter().map(|node| node.address.len()).fold("ADDRESS".len(), usize::max);
    writeln!(out, "NODE  {:width$}  STATE     LEADS  REPLICAS  BEHIND  NOTES", "ADDRESS")?;
    for NodeReport { id, address, state, votes, leads, replicas, behind, trouble } in &report.nodes {
        let notes = [
            (report.controller == Some(*id)).then_some("controller"),
            (report.coordinator == Some(*id)).then_some("coordinator"),
            (!votes).then_some("does not vote"),
            trouble.as_deref(),
        ];
        let notes = notes.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let line =
            format!("{:4}  {address:width$}  {state:8}  {leads:5}  {replicas:8}  {behind:6}  {notes}", id.0);
        writeln!(out, "{}", line.trim_end())?;
    }
    if report.nodes.len() > 1 && report.unreplicated > 0 {
        writeln!(out, "{} partitions have only one replica", report.unreplicated)?;
    }
    Ok(())
}

async fn salvage(data_dir: &std::path::Path) -> Result<NodeId> {
    let (folder, executor) = (Folder::open(data_dir)?, LocalExecutor::new());
    ensure!(folder.list()?.iter().any(|(name, _)| is_ours(name)), "it holds no gateway's data");
    // With nothing mirrored, nothing expires meanwhile.
    let config = Config { salvage: true, mirrored: true, ..Config::default() };
    let open_and_stop = async {
        let node = Node::open(Arc::new(folder), config, &executor).await?;
        node.stop().await.map(|()| node.id())
    };
    Ok(executor.run(open_and_stop).await?)
}

/// Has a running gateway answer these commands.
pub fn answer(node: &Node) -> Answering {
    let own = node.clone();
    node.answer(SUBJECT, async move |Question { body, may_change }| {
        let moves = match postcard::from_bytes(&body).map_err(|error| error.to_string())? {
            Request::Report => Ok(0),
            _ if !may_change => return Err(Question::NOT_AN_ADMINISTRATOR.into()),
            Request::Add(id, address) => {
                node_at(&format!("{id}@{address}")).map_err(|error| error.to_string())?;
                own.add_node(id, address).await.map(|()| 0)
            }
            Request::Remove(id) => own.remove_node(id).await.map(|()| 0),
            Request::Rebalance => own.rebalance().await,
        };
        let moves = moves.map_err(|error| error.to_string())?;
        postcard::to_stdvec(&(moves, own.cluster_report())).map_err(|error| error.to_string())
    })
}

pub fn node_id(text: &str) -> Result<NodeId> {
    text.trim()
        .parse()
        .ok()
        .filter(|&id| id >= 0)
        .map(NodeId)
        .context("a node's id is a whole number, such as 1")
}

pub fn node_at(text: &str) -> Result<(NodeId, Address)> {
    let (node, address) =
        text.split_once('@').context("expected N@HOST:PORT, such as 2@192.168.1.12:9092")?;
    Ok((node_id(node)?, address.parse()?))
}
