//! *fleet* in MQTT 3.1.1 at QoS 1, and Mosquitto.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use dormouse_harness::mqtt::Connection;
use dormouse_harness::{Client, Port, Process};
use tempfile::TempDir;

use crate::TOPIC;
use crate::brokers::{Broker, Peer};
use crate::fleet::{PARTITIONS, SENDERS, Sender, drive};
use crate::meter::Sample;

const PUBACK: u8 = 0x40;

/// Its queue is unlimited, so that it keeps every reading as the others do.
pub fn start_mosquitto_in(parent: &Path) -> Peer {
    let (folder, port) = (TempDir::with_prefix_in("mosquitto-", parent).unwrap(), Port::reserve());
    let settings = format!(
        "listener {} 127.0.0.1\nallow_anonymous true\nuser root\nmax_queued_messages 0\n\
         persistence true\npersistence_location {}/\n",
        port.address().port(),
        folder.path().display()
    );
    let file = folder.path().join("mosquitto.conf");
    std::fs::write(&file, settings).unwrap();
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin";
    let mut process = Process::spawn(Command::new("mosquitto").env("PATH", path).arg("-c").arg(file), "");
    process.wait_for_log(" running");
    // With no lasting subscription, Mosquitto would acknowledge readings and drop them.
    Connection::open(port.address(), "reader", false).unwrap().subscribe(&format!("{TOPIC}/#"), 1);
    Peer { process, port, folder }
}

pub fn fleet(broker: &Broker, lines: &[String], duration: Duration) -> Sample {
    let publisher = |number| {
        let name = format!("sensor-{number}");
        let connection = Connection::open(broker.address(), &name, true).unwrap();
        Publisher {
            connection,
            topic: format!("{TOPIC}/{name}"),
            lines,
            first: number * lines.len() / SENDERS,
            sent: 0,
        }
    };
    let mut publishers: Vec<_> = (0..SENDERS).map(publisher).collect();
    let sample = drive(broker, &mut publishers, duration);
    if let Broker::Dormouse(gateway, _) = broker {
        let sent: usize = publishers.iter().map(|publisher| publisher.sent).sum();
        assert_eq!(Client::connect(gateway.address()).total_records(TOPIC, PARTITIONS), sent as i64);
    }
    sample
}

struct Publisher<'a> {
    connection: Connection,
    topic: String,
    lines: &'a [String],
    first: usize,
    sent: usize,
}

impl Sender for Publisher<'_> {
    fn socket(&self) -> BorrowedFd<'_> {
        self.connection.socket()
    }

    fn send(&mut self) {
        let line = &self.lines[(self.first + self.sent) % self.lines.len()];
        self.sent += 1;
        self.connection.publish(&self.topic, 1, 1, line.as_bytes()).unwrap();
    }

    fn receive(&mut self) -> bool {
        assert_eq!(self.connection.receive().unwrap().0, PUBACK);
        true
    }
}
