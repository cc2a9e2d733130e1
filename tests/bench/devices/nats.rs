//! *fleet* against NATS with JetStream, set to flush before it acknowledges, in its own protocol.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use dormouse_harness::{Port, Process};
use tempfile::TempDir;

use crate::TOPIC;
use crate::brokers::{Broker, Peer};
use crate::fleet::{SENDERS, Sender, drive};
use crate::meter::Sample;

pub fn start_in(parent: &Path) -> Peer {
    let (folder, port) = (TempDir::with_prefix_in("nats-", parent).unwrap(), Port::reserve());
    let (file, address) = (folder.path().join("nats.conf"), port.address());
    let settings =
        format!("listen: {address}\njetstream {{ store_dir: {:?}, sync_interval: always }}\n", folder.path());
    std::fs::write(&file, settings).unwrap();
    let mut process = Process::spawn(Command::new("nats-server").arg("-c").arg(file), "");
    process.wait_for_log("Server is ready");

    let mut admin = Publisher::connect(address, format!("$JS.API.STREAM.CREATE.{TOPIC}"), &[], 0);
    admin.request(&format!(r#"{{"name":"{TOPIC}","subjects":["{TOPIC}.>"],"storage":"file"}}"#));
    while !admin.receive() {}
    Peer { process, port, folder }
}

pub fn fleet(broker: &Broker, lines: &[String], duration: Duration) -> Sample {
    let publisher = |number| {
        Publisher::connect(
            broker.address(),
            format!("{TOPIC}.sensor-{number}"),
            lines,
            number * lines.len() / SENDERS,
        )
    };
    drive(broker, &mut (0..SENDERS).map(publisher).collect::<Vec<_>>(), duration)
}

struct Publisher<'a> {
    stream: BufReader<TcpStream>,
    subject: String,
    inbox: String,
    lines: &'a [String],
    next: usize,
}

impl<'a> Publisher<'a> {
    fn connect(broker: SocketAddr, subject: String, lines: &'a [String], next: usize) -> Self {
        let stream = TcpStream::connect(broker).unwrap();
        stream.set_nodelay(true).unwrap();
        let inbox = format!("inbox.{}", stream.local_addr().unwrap().port());
        let mut publisher = Self { stream: BufReader::new(stream), subject, inbox, lines, next };
        assert!(publisher.line().starts_with("INFO"));
        publisher.write(&format!("CONNECT {{\"verbose\":false}}\r\nSUB {} 1\r\n", publisher.inbox));
        publisher
    }

    fn request(&mut self, body: &str) {
        self.write(&format!("PUB {} {} {}\r\n{body}\r\n", self.subject, self.inbox, body.len()));
    }

    fn write(&mut self, text: &str) {
        self.stream.get_mut().write_all(text.as_bytes()).unwrap();
    }

    fn line(&mut self) -> String {
        (&mut self.stream).lines().next().expect("NATS is still there").unwrap()
    }
}

impl Sender for Publisher<'_> {
    fn socket(&self) -> BorrowedFd<'_> {
        self.stream.get_ref().as_fd()
    }

    fn send(&mut self) {
        self.next += 1;
        self.request(&self.lines[self.next % self.lines.len()]);
    }

    fn receive(&mut self) -> bool {
        let mut is_answered = false;
        loop {
            if self.line() == "PING" {
                self.write("PONG\r\n");
            } else {
                let answer = self.line();
                assert!(answer.contains(TOPIC) && !answer.contains("\"error\""), "{answer}");
                is_answered = true;
            }
            if self.stream.buffer().is_empty() {
                return is_answered;
            }
        }
    }
}
