//! *fleet* against Mosquitto, in just enough MQTT 3.1.1.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use dormouse_harness::{Port, Process};
use tempfile::TempDir;

use crate::TOPIC;
use crate::brokers::Broker;
use crate::fleet::{SENDERS, Sender, drive};
use crate::meter::Sample;

const CONNECT: u8 = 0x10;
const PUBLISH_AT_LEAST_ONCE: u8 = 0x32;
const SUBSCRIBE: u8 = 0x82;
const PACKET_ID: [u8; 2] = [0, 1];

pub struct Mosquitto {
    pub process: Process,
    pub port: Port,
    pub folder: TempDir,
}

impl Mosquitto {
    /// Its queue is unlimited, so that it keeps every reading as the others do.
    pub fn start_in(parent: &Path) -> Self {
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
        subscribe(port.address());
        Self { process, port, folder }
    }
}

/// Leaves a lasting subscription behind. With none, Mosquitto would acknowledge readings and drop them.
fn subscribe(broker: SocketAddr) {
    let mut stream = connect(broker, "reader", false);
    send(&mut stream, SUBSCRIBE, &[&PACKET_ID, &text(&format!("{TOPIC}/#")), &[1]]);
    expect(&mut stream, [0x90, 3, 0, 1, 1]);
}

pub fn fleet(broker: &Broker, lines: &[String], duration: Duration) -> Sample {
    let publisher = |number| {
        let name = format!("sensor-{number}");
        let (stream, topic) = (connect(broker.address(), &name, true), text(&format!("{TOPIC}/{name}")));
        Publisher { stream, topic, lines, next: number * lines.len() / SENDERS }
    };
    drive(broker, &mut (0..SENDERS).map(publisher).collect::<Vec<_>>(), duration)
}

struct Publisher<'a> {
    stream: TcpStream,
    topic: Vec<u8>,
    lines: &'a [String],
    next: usize,
}

impl Sender for Publisher<'_> {
    fn socket(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    fn send(&mut self) {
        let line = &self.lines[self.next % self.lines.len()];
        self.next += 1;
        send(&mut self.stream, PUBLISH_AT_LEAST_ONCE, &[&self.topic, &PACKET_ID, line.as_bytes()]);
    }

    fn receive(&mut self) -> bool {
        expect(&mut self.stream, [0x40, 2, 0, 1]);
        true
    }
}

fn connect(broker: SocketAddr, name: &str, is_clean: bool) -> TcpStream {
    let mut stream = TcpStream::connect(broker).unwrap();
    stream.set_nodelay(true).unwrap();
    send(&mut stream, CONNECT, &[&text("MQTT"), &[4, u8::from(is_clean) << 1, 2, 0], &text(name)]);
    expect(&mut stream, [0x20, 2, 0, 0]);
    stream
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

fn send(stream: &mut TcpStream, kind: u8, fields: &[&[u8]]) {
    let (mut packet, mut length) = (vec![kind], fields.iter().map(|field| field.len()).sum::<usize>());
    while length >= 0x80 {
        packet.push(length as u8 | 0x80);
        length >>= 7;
    }
    packet.push(length as u8);
    packet.extend(fields.iter().copied().flatten());
    stream.write_all(&packet).unwrap();
}

fn expect<const N: usize>(stream: &mut TcpStream, expected: [u8; N]) {
    let mut packet = [0; N];
    stream.read_exact(&mut packet).unwrap();
    assert_eq!(packet, expected);
}
