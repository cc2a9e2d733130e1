//! The clusters that are compared, and their settings.

use std::net::SocketAddr;
use std::path::Path;

use clap::ValueEnum;
use dormouse_harness::{Client, Gateway, Gateways, KafkaQuorum, Process, wait_until};

use crate::{Site, TOPIC};

pub const NODES: [i32; 3] = [1, 2, 3];

#[derive(Clone, Copy, ValueEnum)]
pub enum Contender {
    /// Dormouse on its defaults: each replica flushes before a record is acknowledged
    Dormouse,
    /// Apache Kafka on its defaults: none does
    Kafka,
    /// Apache Kafka, set to flush on each replica
    KafkaFlushing,
}

/// Each flush blocks a thread, on the leader and on its followers, so Kafka gets one for every partition of the fleet.
const FLUSHING: [&str; 4] = [
    "log.flush.interval.messages=1",
    "min.insync.replicas=2",
    "num.io.threads=32",
    "num.replica.fetchers=11",
];

/// Three nodes. To the fleet and its meter, the first stands for all.
pub enum Broker {
    Dormouse(Gateways),
    Kafka(KafkaQuorum),
}

impl Broker {
    /// Nodes with no data, each in a folder of its own on its card. It starts none.
    pub fn new(contender: Contender, site: &Site) -> Self {
        match contender {
            Contender::Dormouse => Self::Dormouse(Gateways::new(
                site.cards.iter().map(|card| Gateway::new_in(&site.binary, card)),
            )),
            Contender::Kafka => Self::Kafka(KafkaQuorum::new(&site.cards, &[])),
            Contender::KafkaFlushing => Self::Kafka(KafkaQuorum::new(&site.cards, &FLUSHING)),
        }
    }

    pub fn start(contender: Contender, site: &Site) -> Self {
        let mut broker = Self::new(contender, site);
        NODES.into_iter().for_each(|id| broker.spawn(id));
        broker.wait_until_serving();
        broker
    }

    pub fn spawn(&mut self, id: i32) {
        match self {
            Self::Dormouse(nodes) => nodes[id].restart(),
            Self::Kafka(nodes) => nodes.spawn(id),
        }
    }

    pub fn kill(&mut self, id: i32) {
        match self {
            Self::Dormouse(nodes) => nodes[id].kill(),
            Self::Kafka(nodes) => nodes.kill(id),
        }
    }

    pub fn wait_until_serving(&mut self) {
        match self {
            Self::Dormouse(nodes) => drop(nodes.settle()),
            Self::Kafka(nodes) => nodes.wait_until_serving(),
        }
    }

    /// Creates a topic that is on all nodes, which lead its partitions in turn from `first_leader` on.
    pub fn create_topic(&self, topic: &str, partitions: i32, first_leader: i32) {
        let replicas = |partition| NODES.map(|at| (first_leader + partition + at + 1) % 3 + 1).to_vec();
        Client::connect(self.address()).create_topic_on(topic, (0..partitions).map(replicas));
        self.wait_until_in_sync(topic, partitions - 1);
    }

    /// Waits until each node says that all are in sync in a partition.
    pub fn wait_until_in_sync(&self, topic: &str, partition: i32) {
        for mut client in NODES.map(|id| Client::connect(self.addresses(id)[0])) {
            wait_until("all are in sync", || {
                client.partition(topic, partition).is_some_and(|it| it.isr_nodes.len() == NODES.len())
            });
        }
    }

    pub fn controller(&self) -> i32 {
        match self {
            Self::Dormouse(nodes) => nodes.holder_of("controller"),
            Self::Kafka(nodes) => nodes.controller(),
        }
    }

    /// Where a node listens for its peers. Clients use the first.
    pub fn addresses(&self, id: i32) -> Vec<SocketAddr> {
        match self {
            Self::Dormouse(nodes) => vec![nodes[id].address()],
            Self::Kafka(nodes) => nodes.addresses(id).into(),
        }
    }

    pub fn process(&self, id: i32) -> &Process {
        match self {
            Self::Dormouse(nodes) => nodes[id].process(),
            Self::Kafka(nodes) => nodes.process(id),
        }
    }

    pub fn folder_of(&self, id: i32) -> &Path {
        match self {
            Self::Dormouse(nodes) => nodes[id].folder(),
            Self::Kafka(nodes) => nodes.folder(id),
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.addresses(1)[0]
    }

    pub fn process_id(&self) -> u32 {
        self.process(1).id()
    }

    pub fn folder(&self) -> &Path {
        self.folder_of(1)
    }

    /// Where the next record of each partition will go.
    pub fn end_offsets(&self, partitions: i32) -> Vec<i64> {
        let end = |index| Client::connect_to_leader(self.address(), TOPIC, index).end_offset(TOPIC, index);
        (0..partitions).map(|index| end(index).unwrap()).collect()
    }
}
