//! The real client against a real node, on a simulated disk.

mod drivers;
mod faults;
mod hogs;
mod keys;
mod sessions;
mod sockets;
mod spool;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_base::{Clock, Offset, SimTime};
use dormouse_client::wire::MAX_REPLY_BYTES;
use dormouse_client::{Protection, Refusal, Schema, Session};
use dormouse_node::{Config, DEAD_LETTERS, Node};
use dormouse_records::Batches;
use dormouse_storage::{Disk, SimDisk};
use serde::Serialize;
use serde_json::Value;
use smol::LocalExecutor;

use super::{Admission, Bridge, Link};
use crate::seeds;

const NOW_MS: i64 = 1_800_000_000_000;
const KEY: [u8; 16] = *b"sixteen byte key";
const TOPIC: &str = "readings";

/// One that is not `whole` leaves a field out, which its schema knows nothing of: a dead letter.
#[derive(Serialize, Schema)]
struct Reading {
    count: u32,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    whole: bool,
}

fn whole(count: u32) -> Reading {
    Reading { count, whole: true }
}

#[derive(Debug, PartialEq)]
struct Stored {
    partition: i32,
    key: String,
    timestamp_ms: i64,
    json: String,
}

impl Stored {
    /// The reading's count, from its JSON or from a dead letter's payload.
    fn count(&self) -> u32 {
        let json: Value = serde_json::from_str(&self.json).unwrap();
        let Some(hex) = json["payload"].as_str() else { return json["count"].as_u64().unwrap() as u32 };
        let bytes: Vec<u8> =
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect();
        postcard::from_bytes(&bytes).unwrap()
    }
}

pub(super) struct Gateway {
    executor: Rc<LocalExecutor<'static>>,
    disk: SimDisk,
    files: Arc<dyn Disk>,
    config: Config,
    node: Node,
    pub(super) bridge: Rc<Bridge>,
}

impl Gateway {
    fn start(disk: SimDisk, config: Config) -> Self {
        let executor = Rc::new(LocalExecutor::new());
        let named = Config { gateway_name: Some("pi".into()), ..config.clone() };
        let files = disk.mount();
        let node = smol::block_on(executor.run(Node::open(files.clone(), named, &executor))).unwrap();
        Self { executor, disk, files, config, bridge: Bridge::new(node.clone()).unwrap(), node }
    }

    pub(super) fn new() -> Self {
        Self::start(SimDisk::new(1), Self::config())
    }

    /// The smallest journal, which makes a power cut quick.
    fn config() -> Config {
        let time = SimTime { booted_ms: NOW_MS.into(), is_synchronised: true.into(), ..SimTime::default() };
        Config {
            clock: Clock::new(Rc::new(time)),
            disk_bytes: dormouse_storage::Limits::MIN_DISK_BYTES,
            ..Config::default()
        }
    }

    fn cut_power(&mut self) {
        self.disk.cut_power();
        *self = Self::start(self.disk.clone(), self.config.clone());
    }

    fn run<T>(&self, future: impl Future<Output = T>) -> T {
        smol::block_on(self.executor.run(future))
    }

    fn set_key(&self, device: &str, key: Option<[u8; 16]>) {
        let entry = key.map(|key| super::keys::Entry { key, topics: vec!["read*".into()] });
        self.run(self.bridge.keys.set(device, entry)).unwrap();
    }

    fn link(&self) -> Link {
        Link::new(self.bridge.clone(), Admission::Anyone)
    }

    fn receive(&self, link: &mut Link, frames: &[u8]) {
        // The flush is left to `reply`, so that a power cut can come between the two.
        self.run(link.receive(&mut frames.to_vec(), Instant::now() + Duration::from_secs(60)));
    }

    fn reply(&self, link: &mut Link) -> Vec<u8> {
        if link.owes_reply() {
            self.node.commit_by(Instant::now());
        }
        self.run(link.flushed());
        link.reply(&mut [0; MAX_REPLY_BYTES]).to_vec()
    }

    /// Passes frames both ways until the device has no more to say.
    fn converse<T: Serialize + Schema + ?Sized, const QUEUE: usize, const FRAME: usize, K: Protection>(
        &self,
        link: &mut Link,
        device: &mut Session<T, QUEUE, FRAME, K>,
    ) -> Result<(), Refusal> {
        while let Some(frames) = device.transmit(0) {
            self.receive(link, frames);
            device.receive(&self.reply(link), 0)?;
        }
        Ok(())
    }

    /// The topic's flushed records, partition by partition.
    fn stored(&self, topic: &str) -> Vec<Stored> {
        let text = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap().to_vec()).unwrap();
        let mut stored = Vec::new();
        for partition in self.node.topic(topic).iter().flat_map(|topic| topic.partitions()) {
            let mut offset = Offset(0);
            while offset < partition.high_watermark() {
                for batch in Batches::new(&self.run(self.node.read(partition, offset, 1 << 20)).unwrap()) {
                    let mut records = batch.records().unwrap();
                    while let Some(record) = records.next_record().unwrap() {
                        let (key, json) = (text(record.key), text(record.value));
                        stored.push(Stored {
                            partition: partition.index(),
                            key,
                            timestamp_ms: record.timestamp_ms,
                            json,
                        });
                    }
                    offset = batch.end_offset();
                }
            }
        }
        stored
    }

    fn counts(&self, topic: &str) -> Vec<u32> {
        self.stored(topic).iter().map(Stored::count).collect()
    }
}
