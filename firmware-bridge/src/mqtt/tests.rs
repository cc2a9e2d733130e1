//! The broker on a real node and a simulated disk, with clients that are only packets.

mod exactly_once;
mod protocol;
mod refusals;

use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::{Memory, Offset};
use dormouse_node::{Config, Node, Principal};
use dormouse_records::Batches;
use dormouse_storage::{Limits, SimDisk};
use mqtt_proto::v5::{self, Packet, PublishProperties};
use mqtt_proto::{Pid, QoS, QosPid};
use smol::{LocalExecutor, Task};

use super::broker::Broker;
use super::link::{End, Link, Turn};
use super::packet::{Frame, Reason, size_of_next};
use super::{RuleSettings, Rules};

/// More than any test needs a session to last.
const LASTING: u32 = 1000;

struct Gateway {
    broker: Rc<Broker>,
    _saving: Task<()>,
    executor: Rc<LocalExecutor<'static>>,
    disk: SimDisk,
    rules: Vec<RuleSettings>,
}

/// A connection, and what it has been sent.
struct Client {
    link: Link,
    inbox: Vec<Packet>,
    end: Option<End>,
}

impl Gateway {
    fn new(rules: &str) -> Self {
        Self::start(SimDisk::new(1), serde_json::from_str(rules).unwrap())
    }

    fn start(disk: SimDisk, rules: Vec<RuleSettings>) -> Self {
        let config = Config {
            gateway_name: Some("pi".into()),
            memory: Memory::new(Memory::MIN_BYTES),
            disk_bytes: Limits::MIN_DISK_BYTES,
            default_partitions: 2,
            commit_interval: Duration::ZERO,
            ..Config::default()
        };
        let executor = Rc::new(LocalExecutor::new());
        let broker = Rc::new(smol::block_on(executor.run(async {
            let node = Node::open(disk.mount(), config, &executor).await.unwrap();
            Broker::restore(node, Rules::new(&rules).unwrap().into()).await.unwrap()
        })));
        let saver = broker.clone();
        let _saving = executor.spawn(async move {
            saver.saved.run().await;
            saver.close();
        });
        Self { broker, _saving, executor, disk, rules }
    }

    fn cut_power(&mut self) {
        self.disk.cut_power();
        self.broker.close();
        *self = Self::start(self.disk.clone(), self.rules.clone());
    }

    fn run<T>(&self, future: impl Future<Output = T>) -> T {
        smol::block_on(self.executor.run(future))
    }

    /// Has the clock seem to move on.
    fn wait(&self, seconds: u64) {
        self.broker.tick(Instant::now() + Duration::from_secs(seconds));
    }

    fn connect(&self, client_id: &str, expiry_s: u32) -> Client {
        self.connect_as(Principal::Anonymous, connect(client_id, expiry_s)).unwrap()
    }

    fn connect_as(&self, principal: Principal, connect: v5::Connect) -> Result<Client, Reason> {
        let bytes = Packet::Connect(connect).encode().unwrap();
        let (connect, _) = Frame::take(&mut bytes.as_ref())?.unwrap().connect(true)?;
        let (link, turn) = Link::open(self.broker.clone(), connect, principal)?;
        let mut client = Client { link, inbox: Vec::new(), end: None };
        self.finish(&mut client, turn);
        Ok(client)
    }

    /// Passes on `packets`, and returns all that the client has been sent since the last time.
    fn send(&self, client: &mut Client, packets: &[Packet]) -> Vec<Packet> {
        let bytes = encode(packets);
        let mut input = &bytes[..];
        loop {
            let turn = client.link.take(&mut input);
            self.finish(client, turn);
            if input.is_empty() && !client.link.line.has_news.get() || client.end.is_some() {
                return std::mem::take(&mut client.inbox);
            }
        }
    }

    fn finish(&self, client: &mut Client, mut turn: Turn) {
        self.run(client.link.store(&mut turn));
        self.run(client.link.flush(&mut turn));
        self.run(client.link.deliver(&mut turn));
        let mut bytes = &turn.out.bytes[..];
        while let Some(size) = size_of_next(bytes).unwrap() {
            client.inbox.push(Packet::decode(bytes.split_off(..size).unwrap()).unwrap().unwrap());
        }
        client.end = turn.end;
    }

    /// The key and value of the topic's records, partition by partition.
    fn stored(&self, topic: &str) -> Vec<(String, String)> {
        let node = &self.broker.node;
        self.run(node.flushed()).unwrap();
        let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap()).into_owned();
        let mut stored = Vec::new();
        for partition in node.topic(topic).iter().flat_map(|topic| topic.partitions()) {
            let mut offset = Offset(0);
            while offset < partition.high_watermark() {
                for batch in Batches::new(&self.run(node.read(partition, offset, 1 << 20)).unwrap()) {
                    let mut records = batch.records().unwrap();
                    while let Some(record) = records.next_record().unwrap() {
                        stored.push((text(record.key), text(record.value)));
                    }
                    offset = batch.end_offset();
                }
            }
        }
        stored
    }
}

fn encode(packets: &[Packet]) -> Vec<u8> {
    packets.iter().flat_map(|packet| packet.encode().unwrap().as_ref().to_vec()).collect()
}

fn pid(id: u16) -> Pid {
    id.try_into().unwrap()
}

fn connect(client_id: &str, expiry_s: u32) -> v5::Connect {
    let mut connect = v5::Connect::new(client_id.into(), 0);
    (connect.clean_start, connect.properties.session_expiry_interval) = (false, Some(expiry_s));
    connect
}

fn message(topic: &str, qos: u8, id: u16, payload: impl Into<Vec<u8>>) -> v5::Publish {
    let qos_pid = [QosPid::Level0, QosPid::Level1(pid(id)), QosPid::Level2(pid(id))][usize::from(qos)];
    let (topic_name, payload) = (topic.try_into().unwrap(), payload.into().into());
    v5::Publish {
        dup: false,
        retain: false,
        qos_pid,
        topic_name,
        payload,
        properties: PublishProperties::default(),
    }
}

fn publish(topic: &str, qos: u8, payload: impl Into<Vec<u8>>) -> Packet {
    message(topic, qos, 1, payload).into()
}

fn retained(topic: &str, payload: impl Into<Vec<u8>>) -> Packet {
    v5::Publish { retain: true, ..message(topic, 1, 1, payload) }.into()
}

/// The messages among `packets`, as `topic=payload`.
fn messages(packets: Vec<Packet>) -> Vec<String> {
    let show = |packet| match packet {
        Packet::Publish(it) => Some(format!("{}={}", it.topic_name, it.payload.escape_ascii())),
        _ => None,
    };
    packets.into_iter().filter_map(show).collect()
}

fn subscribe(filter: &str, qos: u8) -> Packet {
    let options = v5::SubscriptionOptions::new(QoS::from_u8(qos).unwrap());
    v5::Subscribe::new(pid(1), vec![(filter.try_into().unwrap(), options)]).into()
}
