//! Real Apache Kafka as a cluster whose brokers can be killed.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::kafka::{format_storage, spawn_node};
use crate::{Link, Port, Process};

/// Some brokers, each with a direct address and a [`Link`]. The first is also the only controller.
pub struct KafkaCluster {
    // First, so that they die before their folder is removed.
    brokers: Vec<Broker>,
    _controller_port: Port,
    _folder: TempDir,
}

struct Broker {
    process: Option<Process>,
    properties: PathBuf,
    link: Link,
    ports: [Port; 2],
}

impl KafkaCluster {
    /// Starts `size` brokers with these `name=value` settings. New topics are on all of them.
    pub fn start(size: usize, settings: &[&str]) -> Self {
        let (folder, controller_port) = (TempDir::with_prefix("kafka-").unwrap(), Port::reserve());
        let controller = controller_port.address();
        let broker = |id: usize| {
            let ports = [(); 2].map(|()| Port::reserve());
            let [direct, linked] = ports.each_ref().map(Port::address);
            let (link, properties) = (Link::to(linked), folder.path().join(format!("{id}.properties")));
            let (role, listener) = if id == 0 {
                (",controller", format!(",CONTROLLER://{controller}"))
            } else {
                ("", String::new())
            };
            let text = format!(
                "process.roles=broker{role}\nnode.id={id}\ncontroller.quorum.voters=0@{controller}\n\
                 controller.listener.names=CONTROLLER\ninter.broker.listener.name=DIRECT\n\
                 listener.security.protocol.map=DIRECT:PLAINTEXT,LINKED:PLAINTEXT,CONTROLLER:PLAINTEXT\n\
                 listeners=DIRECT://{direct},LINKED://{linked}{listener}\n\
                 advertised.listeners=DIRECT://{direct},LINKED://{}\nlog.dirs={}\n\
                 default.replication.factor={size}\nmin.insync.replicas={}\n\
                 broker.heartbeat.interval.ms=500\nbroker.session.timeout.ms=3000\n{}",
                link.address(),
                properties.with_extension("data").display(),
                size / 2 + 1,
                settings.join("\n"),
            );
            fs::write(&properties, text).unwrap();
            format_storage(&properties);
            Broker { process: Some(spawn_node(&properties)), properties, link, ports }
        };
        let mut cluster = Self {
            brokers: (0..size).map(broker).collect(),
            _controller_port: controller_port,
            _folder: folder,
        };
        (0..size).for_each(|id| cluster.revive(id));
        cluster
    }

    /// The address for clients that no outage should touch.
    pub fn address(&self, id: usize) -> SocketAddr {
        self.brokers[id].ports[0].address()
    }

    /// The way in for clients that should suffer outages.
    pub fn link(&self, id: usize) -> &Link {
        &self.brokers[id].link
    }

    /// The folder that holds a broker's logs.
    pub fn folder(&self, id: usize) -> PathBuf {
        self.brokers[id].properties.with_extension("data")
    }

    /// Ends a broker with SIGKILL.
    pub fn kill(&mut self, id: usize) {
        self.brokers[id].process = None;
    }

    /// Starts a broker unless it is running, and waits until it serves.
    pub fn revive(&mut self, id: usize) {
        let Broker { process, properties, .. } = &mut self.brokers[id];
        process.get_or_insert_with(|| spawn_node(properties)).wait_for_log("Kafka Server started");
    }
}
