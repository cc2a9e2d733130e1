//! Real Apache Kafka as a small site would run it: each node is both a broker and a controller.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::{DescribeQuorumRequest, TopicName};
use tempfile::TempDir;

use crate::kafka::{format_storage, spawn_node};
use crate::{Client, Port, Process, wait_until};

/// Nodes whose ids start at 1, on Kafka's default timers.
pub struct KafkaQuorum(Vec<Node>);

struct Node {
    // First, so that it dies before its folder is removed.
    process: Option<Process>,
    /// The broker's and the controller's.
    ports: [Port; 2],
    folder: TempDir,
}

impl Node {
    fn properties(&self) -> PathBuf {
        self.folder.path().join("server.properties")
    }
}

impl KafkaQuorum {
    /// Formats a node inside each of `parents`, with these `name=value` settings. It starts none.
    pub fn new(parents: &[PathBuf], settings: &[&str]) -> Self {
        let node = |parent| Node {
            process: None,
            ports: [(); 2].map(|()| Port::reserve()),
            folder: TempDir::with_prefix_in("kafka-", parent).unwrap(),
        };
        let nodes: Vec<_> = parents.iter().map(node).collect();
        let voters: Vec<_> =
            (1..).zip(&nodes).map(|(id, it)| format!("{id}@{}", it.ports[1].address())).collect();
        for (id, node) in (1..).zip(&nodes) {
            let [broker, controller] = node.ports.each_ref().map(Port::address);
            let text = format!(
                "process.roles=broker,controller\nnode.id={id}\ncontroller.quorum.voters={}\n\
                 controller.listener.names=CONTROLLER\nlisteners=PLAINTEXT://{broker},CONTROLLER://{controller}\n\
                 log.dirs={}\n{}",
                voters.join(","),
                node.folder.path().join("data").display(),
                settings.join("\n"),
            );
            fs::write(node.properties(), text).unwrap();
            format_storage(&node.properties());
        }
        Self(nodes)
    }

    /// Starts a node. It does not wait, since a node serves only once most are running.
    pub fn spawn(&mut self, id: i32) {
        self.0[id as usize - 1].process = Some(spawn_node(&self.node(id).properties()));
    }

    /// Waits until each running node serves.
    pub fn wait_until_serving(&mut self) {
        let running = self.0.iter_mut().filter_map(|node| node.process.as_mut());
        running.for_each(|process| process.wait_for_log("Kafka Server started"));
    }

    /// Ends a node with SIGKILL.
    pub fn kill(&mut self, id: i32) {
        self.0[id as usize - 1].process = None;
    }

    /// The id of the active controller. Metadata names a random broker instead.
    pub fn controller(&self) -> i32 {
        let topic = TopicData::default().with_topic_name(TopicName("__cluster_metadata".into()));
        let topics = vec![topic.with_partitions(vec![PartitionData::default()])];
        let (request, mut id) = (DescribeQuorumRequest::default().with_topics(topics), -1);
        wait_until("there is a controller", || {
            let answer = Client::connect(self.addresses(1)[0]).call(&request, 0);
            let quorum =
                answer.topics.iter().flat_map(|topic| &topic.partitions).find(|it| it.error_code == 0);
            id = quorum.map_or(-1, |it| it.leader_id.0);
            id > 0
        });
        id
    }

    /// Where a node's broker and its controller listen.
    pub fn addresses(&self, id: i32) -> [SocketAddr; 2] {
        self.node(id).ports.each_ref().map(Port::address)
    }

    /// The folder that holds a node's data.
    pub fn folder(&self, id: i32) -> &Path {
        self.node(id).folder.path()
    }

    /// A node's running process.
    pub fn process(&self, id: i32) -> &Process {
        self.node(id).process.as_ref().expect("the node is running")
    }

    fn node(&self, id: i32) -> &Node {
        &self.0[id as usize - 1]
    }
}
