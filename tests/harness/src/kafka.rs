//! Real Apache Kafka, from the jars that `tests/install-peers` fetches.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use crate::{Link, Port, Process, run};

/// The path of something that `tests/install-peers` installs. Panics if it is missing.
pub fn peer_path(name: &str) -> PathBuf {
    let default = || env::home_dir().expect("a home folder").join(".cache/dormouse-peers");
    let path = env::var_os("PEERS_DIR").map_or_else(default, PathBuf::from).join(name);
    assert!(path.exists(), "{} is missing: run tests/install-peers", path.display());
    path
}

/// A command for one of Kafka's own tools, such as `org.apache.kafka.tools.TopicCommand`.
pub fn java_tool(class: &str) -> Command {
    // Tools are short-lived, so the optimising compiler only slows them down.
    java(&["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"], class)
}

fn java(options: &[&str], class: &str) -> Command {
    let mut command = Command::new("java");
    command.arg("-cp").arg(peer_path("kafka").join("*"));
    command.arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn").args(options).arg(class);
    command
}

pub(crate) fn format_storage(properties: &Path) {
    let mut format = java_tool("kafka.tools.StorageTool");
    run(format.args(["format", "--cluster-id", "dormouseTestCentre000A", "--config"]).arg(properties), "")
        .success();
}

pub(crate) fn spawn_node(properties: &Path) -> Process {
    let options = ["-Xmx1g", "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info"];
    Process::spawn(java(&options, "kafka.Kafka").arg(properties), "")
}

/// A Kafka cluster of one node.
///
/// Clients go wherever a broker's metadata sends them, so it has two listeners: one that advertises itself,
/// and one that advertises the [`Link`] in front of it.
pub struct Kafka {
    // First, so that it dies before its folder is removed.
    process: Process,
    link: Link,
    direct_port: Port,
    _other_ports: [Port; 2],
    folder: TempDir,
}

impl Kafka {
    /// Starts it on its default settings, and waits until it serves.
    pub fn start() -> Self {
        Self::start_in(&env::temp_dir(), &[])
    }

    /// Like [`Kafka::start`], with its data inside `parent` and these `name=value` settings.
    pub fn start_in(parent: &Path, settings: &[&str]) -> Self {
        let folder = TempDir::with_prefix_in("kafka-", parent).unwrap();
        let ports = [(); 3].map(|()| Port::reserve());
        let [direct, linked, controller] = ports.each_ref().map(Port::address);
        let link = Link::to(linked);
        let properties = [
            "process.roles=broker,controller",
            "node.id=1",
            &format!("controller.quorum.voters=1@{controller}"),
            "controller.listener.names=CONTROLLER",
            "inter.broker.listener.name=DIRECT",
            "listener.security.protocol.map=DIRECT:PLAINTEXT,LINKED:PLAINTEXT,CONTROLLER:PLAINTEXT",
            &format!("listeners=DIRECT://{direct},LINKED://{linked},CONTROLLER://{controller}"),
            &format!("advertised.listeners=DIRECT://{direct},LINKED://{}", link.address()),
            &format!("log.dirs={}", folder.path().join("data").display()),
            "offsets.topic.replication.factor=1",
            "transaction.state.log.replication.factor=1",
            "transaction.state.log.min.isr=1",
            &settings.join("\n"),
        ];
        let file = folder.path().join("server.properties");
        fs::write(&file, properties.join("\n")).unwrap();

        format_storage(&file);
        let mut process = spawn_node(&file);
        process.wait_for_log("Kafka Server started");
        let [direct_port, other_ports @ ..] = ports;
        Self { process, link, direct_port, _other_ports: other_ports, folder }
    }

    /// The address for clients that no outage should touch.
    pub fn address(&self) -> SocketAddr {
        self.direct_port.address()
    }

    /// The way in for clients that should suffer outages.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// The folder that holds its data.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The running process.
    pub fn process(&self) -> &Process {
        &self.process
    }
}
