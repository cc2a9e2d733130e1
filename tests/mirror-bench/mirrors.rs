//! The two mirrors, each with the broker that it reads.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use clap::ValueEnum;
use dormouse_harness::{Gateway, Kafka, Link, Process, memory_mib, peer_path};
use tempfile::NamedTempFile;

use crate::{Options, Scenario};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Kind {
    Dormouse,
    MirrorMaker,
}

enum Program {
    Dormouse { gateway: Box<Gateway>, settings: String },
    MirrorMaker { edge: SocketAddr, settings: String, process: Option<Process> },
}

pub struct Mirror {
    program: Program,
    settings: NamedTempFile,
    bytes_before: u64,
}

impl Mirror {
    /// Its source takes records, and nothing is mirrored yet.
    pub fn new(kind: Kind, options: &Options, edge: Option<&Kafka>) -> Self {
        let settings = NamedTempFile::new().unwrap();
        let program = match kind {
            Kind::Dormouse => {
                let gateway = Gateway::new(&options.binary).with("--config", settings.path().display());
                let gateway = gateway.with("--memory", &options.memory).started();
                Program::Dormouse {
                    gateway: gateway.into(),
                    settings: format!("codec = '{}'\ndelay = '{}'", options.codec, options.delay),
                }
            }
            Kind::MirrorMaker => Program::MirrorMaker {
                edge: edge.unwrap().address(),
                settings: options.mirror_maker.join("\n"),
                process: None,
            },
        };
        Self { program, settings, bytes_before: 0 }
    }

    pub fn source(&self) -> SocketAddr {
        match &self.program {
            Program::Dormouse { gateway, .. } => gateway.address(),
            Program::MirrorMaker { edge, .. } => *edge,
        }
    }

    pub fn start(&mut self, centre: &Kafka, topic: &str, scenario: Scenario) {
        let (upstream, path) = (centre.link().address(), self.settings.path());
        self.bytes_before = centre.link().ip_bytes();
        match &mut self.program {
            Program::Dormouse { gateway, settings } => {
                let quota = if scenario == Scenario::Metered { "quota = '100GB/month'" } else { "" };
                fs::write(path, format!("[[route]]\nupstream = '{upstream}'\n{settings}\n{quota}")).unwrap();
                gateway.terminate().success();
                gateway.restart();
            }
            Program::MirrorMaker { edge, settings, process } => {
                // The source's alias is new each time, so that no run meets another's state.
                let flow = format!("{topic}->centre");
                let mut text = format!(
                    "clusters={topic},centre\n{topic}.bootstrap.servers={edge}\ncentre.bootstrap.servers={upstream}\n\
                     {flow}.enabled=true\n{flow}.topics={topic}\n\
                     replication.policy.class=org.apache.kafka.connect.mirror.IdentityReplicationPolicy\n\
                     emit.heartbeats.enabled=false\nemit.checkpoints.enabled=false\nsync.topic.configs.enabled=false\n\
                     sync.topic.acls.enabled=false\noffset.storage.partitions=1\nstatus.storage.partitions=1\n\
                     centre.producer.compression.type=zstd\ncentre.producer.batch.size=262144\n\
                     centre.producer.linger.ms=1000\nreplication.factor=1\n"
                );
                for internal in [
                    "offset.storage",
                    "status.storage",
                    "config.storage",
                    "offset-syncs.topic",
                    "heartbeats.topic",
                    "checkpoints.topic",
                ] {
                    text += &format!("{internal}.replication.factor=1\n");
                }
                fs::write(path, text + settings).unwrap();
                // Once many batches wait to be sent, a small heap runs out, so it gets what its start script gives it.
                let heap = if scenario.partitions() > 1 || scenario == Scenario::FarOne {
                    "-Xmx2g"
                } else {
                    "-Xmx256m"
                };
                let mut java = Command::new("java");
                java.arg("-cp").arg(peer_path("mirror-maker").join("*"));
                java.args([heap, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]);
                java.arg("org.apache.kafka.connect.mirror.MirrorMaker")
                    .arg(path)
                    .args(["--clusters", "centre"]);
                *process = Some(Process::spawn(&mut java, ""));
            }
        }
    }

    /// Both ways, since it started.
    pub fn sent_bytes(&self, link: &Link) -> u64 {
        link.ip_bytes() - self.bytes_before
    }

    /// Of the whole gateway, or of MirrorMaker without the broker that it reads.
    pub fn peak_mib(&self) -> f64 {
        let process = match &self.program {
            Program::Dormouse { gateway, .. } => gateway.process(),
            Program::MirrorMaker { process, .. } => process.as_ref().unwrap(),
        };
        memory_mib(process.id(), "VmHWM")
    }
}
