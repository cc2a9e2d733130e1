//! The three nodes together, as a person would run them.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use dormouse_harness::{Outcome, PATIENCE, dormouse_command, run};

use crate::log::note;
use crate::network::{self, KAFKA_PORT, NODES, address};
use crate::node::Node;

const POLL: Duration = Duration::from_millis(250);

pub struct Cluster {
    pub binary: PathBuf,
    pub nodes: [Node; 3],
    /// The node whose files were damaged since it was last wiped. It may not have come across the damage yet.
    pub scarred: Option<usize>,
}

impl Cluster {
    pub fn found(binary: &Path, centre: SocketAddr) -> Self {
        let nodes = NODES.map(|id| Node::new(id, binary, centre));
        let mut cluster = Self { binary: binary.into(), nodes, scarred: None };
        cluster.heal();
        cluster.wait_until_whole();
        cluster
    }

    pub fn node(&mut self, id: usize) -> &mut Node {
        &mut self.nodes[id - 1]
    }

    pub fn create_topic(&self, topic: &str, partitions: i32) {
        self.command(1, &["topics", "create", topic, "--partitions", &partitions.to_string()]).success();
    }

    /// Ends every fault but the clocks' errors.
    pub fn heal(&mut self) {
        note("nemesis", "healing");
        network::heal();
        self.nodes.iter_mut().for_each(Node::run);
    }

    /// Waits until each node says that all are up and in sync.
    pub fn wait_until_whole(&mut self) {
        let is_whole = |it: &Self| NODES.iter().all(|&id| it.status(id).status.success());
        assert!(self.comes_true(is_whole), "the cluster does not become whole");
        note("nemesis", "the cluster is whole");
    }

    /// Whether something happens within [`PATIENCE`]. If not, the log gets each node's view.
    pub fn comes_true(&mut self, mut has_happened: impl FnMut(&Self) -> bool) -> bool {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            self.assert_none_has_crashed();
            if has_happened(self) {
                return true;
            }
            sleep(POLL);
        }
        for id in NODES {
            for Outcome { stdout, stderr, .. } in [self.status(id), self.command(id, &["status"])] {
                note("nemesis", format_args!("node {id} says:\n{stdout}{stderr}"));
            }
        }
        false
    }

    pub fn assert_none_has_crashed(&mut self) {
        self.nodes.iter_mut().for_each(Node::assert_has_not_crashed);
    }

    fn status(&self, node: usize) -> Outcome {
        self.command(node, &["cluster", "status"])
    }

    fn command(&self, node: usize, arguments: &[&str]) -> Outcome {
        run(dormouse_command(&self.binary).args(arguments).args(["--broker", &address(node, KAFKA_PORT)]), "")
    }
}
