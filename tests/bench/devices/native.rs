//! *fleet* and *crowd* in Dormouse's own protocol, from the real client's sessions.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use dormouse_client::wire::MAX_REPLY_BYTES;
use dormouse_client::{Schema, Session};
use dormouse_harness::{Client, PATIENCE};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::TOPIC;
use crate::brokers::Broker;
use crate::fleet::{PARTITIONS, SENDERS, Sender, drive, ready, watch};
use crate::meter::{Meter, Sample};

const CROWD: u32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize, Schema)]
struct Office {
    temperature: f32,
    humidity: f32,
    light: f32,
    co2: f32,
    occupied: bool,
}

struct Device<'a> {
    name: &'a str,
    socket: OwnedFd,
    session: Session<'a, Office>,
    started: Instant,
    readings: &'a [Office],
    first: usize,
    sent: usize,
}

impl Device<'_> {
    fn reading(&self, number: usize) -> Office {
        self.readings[(self.first + number) % self.readings.len()]
    }

    fn transmit(&mut self) {
        while let Some(bytes) = self.session.transmit(self.started.elapsed().as_millis() as u64) {
            assert_eq!(rustix::io::write(&self.socket, bytes), Ok(bytes.len()));
        }
    }
}

impl Sender for Device<'_> {
    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn send(&mut self) {
        self.session.queue(&self.reading(self.sent), self.started.elapsed().as_millis() as u64).unwrap();
        self.sent += 1;
        self.transmit();
    }

    fn receive(&mut self) -> bool {
        let mut buffer = [0; MAX_REPLY_BYTES];
        let length = rustix::io::read(&self.socket, &mut buffer).unwrap();
        assert!(length > 0, "the gateway closed a connection");
        self.session.receive(&buffer[..length], self.started.elapsed().as_millis() as u64).unwrap();
        self.transmit();
        self.session.unacknowledged() == 0
    }
}

pub fn tcp(gateway: SocketAddr) -> OwnedFd {
    let stream = TcpStream::connect(gateway).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.into()
}

pub fn udp(gateway: SocketAddr) -> OwnedFd {
    let socket = UdpSocket::bind((gateway.ip(), 0)).unwrap();
    socket.connect(gateway).unwrap();
    socket.into()
}

pub fn fleet(
    broker: &Broker,
    lines: &[String],
    duration: Duration,
    dial: fn(SocketAddr) -> OwnedFd,
) -> Sample {
    round(broker, lines, SENDERS, dial, |devices| drive(broker, devices, duration))
}

/// Each device sends once a second, whether or not its last reading has been acknowledged.
pub fn crowd(
    broker: &Broker,
    lines: &[String],
    duration: Duration,
    dial: fn(SocketAddr) -> OwnedFd,
) -> Sample {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    round(broker, lines, CROWD as usize, dial, |devices| {
        let (poller, mut latencies) = (watch(devices), Vec::new());
        let mut waiting_since = vec![None; devices.len()];
        let (meter, started) = (Meter::start(broker, std::process::id()), Instant::now());
        for turn in 0.. {
            let (due, index) = (Duration::from_secs(1) * turn / CROWD, (turn % CROWD) as usize);
            while started.elapsed() < due {
                for index in
                    ready(&poller, Duration::from_millis(1)).filter(|&index| devices[index].receive())
                {
                    latencies.extend(waiting_since[index].take().as_ref().map(Instant::elapsed));
                }
            }
            if due < duration {
                waiting_since[index].get_or_insert_with(Instant::now);
                devices[index].send();
            } else if turn % 100 == 0 && waiting_since.iter().all(Option::is_none) {
                break;
            } else {
                assert!(due < duration + PATIENCE, "the gateway stopped answering");
                devices[index].transmit();
            }
        }
        meter.stop()(devices.iter().map(|device| device.sent).sum(), latencies)
    })
}

/// Runs `count` new devices, and checks that the log then holds just what each sent, in order.
fn round(
    broker: &Broker,
    lines: &[String],
    count: usize,
    dial: fn(SocketAddr) -> OwnedFd,
    run: impl FnOnce(&mut [Device]) -> Sample,
) -> Sample {
    let parse = |json: &String| serde_json::from_str::<Office>(json).expect("devices send office readings");
    let readings = &lines.iter().map(parse).collect::<Vec<_>>();
    let names: Vec<_> = (0..count).map(|number| format!("sensor-{number}")).collect();
    let mut devices: Vec<_> = (names.iter().zip(0..))
        .map(|(name, number)| Device {
            name,
            socket: dial(broker.address()),
            session: Session::new(name, TOPIC, fastrand::u32(..)),
            started: Instant::now(),
            readings,
            first: number * readings.len() / count,
            sent: 0,
        })
        .collect();
    let sample = run(&mut devices);

    let Broker::Dormouse(gateway, _) = broker else { unreachable!("only Dormouse takes these devices") };
    let (mut client, mut stored) = (Client::connect(gateway.address()), BTreeMap::<_, Vec<_>>::new());
    for record in (0..PARTITIONS).flat_map(|partition| client.read(TOPIC, partition, 0)) {
        stored.entry(record.key.unwrap()).or_default().push(parse(&record.value));
    }
    for device in &devices {
        let own = stored.remove(device.name).unwrap_or_default();
        assert!(own.into_iter().eq((0..device.sent).map(|number| device.reading(number))), "{}", device.name);
    }
    assert!(stored.is_empty(), "nobody sent these records");
    sample
}
