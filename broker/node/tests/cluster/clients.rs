//! Clients that write and read through any node, and note what they are told.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use dormouse_base::{Offset, ProducerId};
use dormouse_harness::{History, Log, Value};
use dormouse_node::{Error, Node, Partition, Pending};
use dormouse_records::{BatchBuilder, Batches, Codec, Producer, ValidBatch};

use crate::world::{World, sleep};

pub const READINGS: &str = "readings";
pub const PARTITIONS: usize = 3;
/// A compacted topic, whose oldest records are also deleted as it goes.
pub const STATE: &str = "state";
const KEYS: u32 = 6;
/// More than a simulated node has memory for.
const SLEEPERS: u32 = 50;

#[derive(Default)]
pub struct Notes {
    pub histories: [RefCell<History>; PARTITIONS],
    /// Set when clients should finish what they have begun, and end.
    pub is_ending: Cell<bool>,
    producer_ids: RefCell<BTreeSet<ProducerId>>,
    /// The highest count that a coordinator was told is stored.
    pub count: Cell<u32>,
    /// The last acknowledged number of each key in [`STATE`], and in the shared table.
    pub state: RefCell<BTreeMap<u8, u32>>,
    pub shared: RefCell<BTreeMap<u8, u32>>,
    /// Batches of producers that then fell silent, and where they are.
    pub sleepers: RefCell<Vec<(ValidBatch, Offset)>>,
}

#[derive(Clone)]
pub struct Client {
    pub world: Rc<World>,
    pub notes: Rc<Notes>,
}

pub fn partition(node: &Node, topic: &str, index: usize) -> Result<Partition, Error> {
    node.check_serving()?;
    Ok(node.topic(topic).ok_or(Error::OutOfTouch)?.partitions()[index].clone())
}

pub fn batch(key: u8, values: impl IntoIterator<Item = Value>, producer: Option<Producer>) -> ValidBatch {
    let mut builder = BatchBuilder::new();
    for value in values {
        let padding: String = (0..value.number * 37 % 150)
            .map(|at| char::from(b'a' + (at * at * (value.number | 1) % 26) as u8))
            .collect();
        builder.push(0, Some(&[key]), Some(format!("{value} {padding}").as_bytes()), &[]);
    }
    builder.finish(Codec::None, producer)
}

/// The records from `from` on, with their keys, and where the next read starts.
pub fn records(batches: &[u8], from: Offset) -> (Vec<(i64, u8, Value)>, Offset) {
    let (mut all, mut next) = (Vec::new(), from);
    for batch in Batches::new(batches) {
        let mut records = batch.records().unwrap();
        while let Some(record) = records.next_record().unwrap() {
            let value = str::from_utf8(record.value.unwrap()).unwrap().parse().unwrap();
            all.extend((record.offset >= from).then_some((record.offset.0, record.key.unwrap()[0], value)));
        }
        next = batch.end_offset();
    }
    (all, next)
}

pub fn log_of(records: &[(i64, u8, Value)]) -> Log {
    records.iter().map(|&(offset, _, value)| (offset, value)).collect()
}

impl Client {
    fn any_node(&self) -> i32 {
        fastrand::choice(self.world.peers.borrow().iter().copied()).unwrap_or(1)
    }

    /// Runs `work` on one node after another, until it succeeds.
    pub async fn insist<T: 'static>(
        &self,
        work: impl AsyncFnOnce(Node) -> Result<T, Error> + Clone + 'static,
    ) -> T {
        loop {
            match self.world.on(self.any_node(), work.clone()).await {
                Ok(outcome) => return outcome,
                Err(error) => assert!(is_passing(&error), "{error}"),
            }
            sleep(fastrand::u64(10..100)).await;
        }
    }

    async fn new_producer_id(&self) -> ProducerId {
        let id = self.insist(async |node| node.new_producer_id().await).await;
        assert!(self.notes.producer_ids.borrow_mut().insert(id), "producer id {id} was given out twice");
        id
    }

    /// Has a few batches in flight, and sends them again until they are acknowledged, as Kafka's producers do.
    pub async fn produce(self, writer: u32, index: usize) {
        let (id, history, mut next) = (self.new_producer_id().await, &self.notes.histories[index], 0);
        while !self.notes.is_ending.get() {
            let (first, size, count) = (next, fastrand::u32(1..4), fastrand::u32(1..4));
            next += size * count;
            history.borrow_mut().sent(Value { writer, number: next - 1 });
            let send = async move |node: Node| {
                let (partition, mut appended) = (partition(&node, READINGS, index)?, Vec::new());
                for start in (0..count).map(|at| first + at * size) {
                    let values = (start..start + size).map(|number| Value { writer, number });
                    let batch =
                        batch(0, values, Some(Producer { id, epoch: 0, base_sequence: start as i32 }));
                    appended.push(node.append_as_leader(&partition, batch).await);
                    sleep(fastrand::u64(..3)).await;
                }
                let mut offsets = Vec::new();
                for pending in appended {
                    offsets.push(pending?.committed().await?);
                }
                Ok(offsets)
            };
            let offsets =
                self.insist(send).await.into_iter().flat_map(|base| base.0..base.0 + i64::from(size));
            for (number, offset) in (first..).zip(offsets) {
                history.borrow_mut().acknowledged(Value { writer, number }, Some(offset));
            }
            sleep(fastrand::u64(..300)).await;
        }
    }

    /// Asks any node what is stored, and sends the rest there, as the bridge does for a device.
    pub async fn be_a_device(self, writer: u32, index: usize) {
        let (id, history, mut first) = (self.new_producer_id().await, &self.notes.histories[index], 0);
        while !self.notes.is_ending.get() {
            let end = first + fastrand::u32(1..8);
            history.borrow_mut().sent(Value { writer, number: end - 1 });
            let send = async move |node: Node| {
                let partition = partition(&node, READINGS, index)?;
                let written = node.last_written(&partition, id).await?;
                let next = written.as_ref().map_or(first, |&(last, _)| first.max(last as u32 + 1));
                let mut last: Option<Pending> = written.map(|(_, pending)| pending);
                for number in next..end {
                    let producer = Producer { id, epoch: 0, base_sequence: number as i32 };
                    let batch = batch(0, [Value { writer, number }], Some(producer));
                    let appended = match &last {
                        Some(last) => last.append_next(batch).await,
                        None => node.append_ascending(&partition, batch).await,
                    };
                    // An earlier attempt of its own has got in first.
                    last =
                        Some(appended.map_err(|it| {
                            if matches!(it, Error::OutOfOrder) { Error::NotLeader } else { it }
                        })?);
                    sleep(fastrand::u64(..40)).await;
                }
                last.expect("it has sent or found something").committed().await
            };
            self.insist(send).await;
            (first..end).for_each(|number| history.borrow_mut().acknowledged(Value { writer, number }, None));
            first = end;
            sleep(fastrand::u64(..300)).await;
        }
    }

    /// Mostly follows the end, and sometimes goes back.
    pub async fn consume(self, index: usize) {
        let mut from = Offset(0);
        while !self.notes.is_ending.get() {
            if fastrand::u8(..12) == 0 {
                from = Offset(fastrand::i64(0..=from.0));
            }
            let read =
                async move |node: Node| node.read(&partition(&node, READINGS, index)?, from, 6_000).await;
            let (found, next) = records(&self.insist(read).await, from);
            self.notes.histories[index].borrow_mut().read(from.0..next.0, &log_of(&found));
            from = next;
            sleep(fastrand::u64(..400)).await;
        }
    }

    /// Writes once as each of many producers, and deletes what they wrote. Then keeps a few keys changing.
    pub async fn keep_state(self, writer: u32) {
        let store = async |batch: ValidBatch| {
            self.insist(async move |node: Node| {
                node.append(&partition(&node, STATE, 0)?, batch).await?.committed().await
            })
            .await
        };
        let mut end = Offset(0);
        for number in 0..fastrand::u32(1..SLEEPERS) {
            let producer = Producer { id: self.new_producer_id().await, epoch: 0, base_sequence: 0 };
            let batch =
                batch(u8::MAX, [0, 1].map(|more| Value { writer, number: number + more }), Some(producer));
            end = store(batch.clone()).await;
            self.notes.sleepers.borrow_mut().push((batch, end));
        }
        // In the middle of a batch.
        self.insist(async move |node: Node| {
            node.delete_records(&partition(&node, STATE, 0)?, end + 1, false)
        })
        .await;
        let id = self.new_producer_id().await;
        for number in (0..).step_by(3).take_while(|_| !self.notes.is_ending.get()) {
            let (key, producer) =
                (fastrand::u32(..KEYS) as u8, Producer { id, epoch: 0, base_sequence: number as i32 });
            store(batch(key, (number..number + 3).map(|number| Value { writer, number }), Some(producer)))
                .await;
            self.notes.state.borrow_mut().insert(key, number + 2);
            sleep(fastrand::u64(..200)).await;
        }
    }

    /// Writes a new key to the shared table through any node.
    pub async fn share(self) {
        for number in (0..u32::from(u8::MAX)).take_while(|_| !self.notes.is_ending.get()) {
            let write = async move |node: Node| {
                node.check_serving()?;
                let table = node.access_table("shared").await?;
                table.write([(b"padding".to_vec(), Some(vec![0; 2_000]))]).await?;
                table.get_or_insert(&[number as u8], fastrand::u32(..).to_le_bytes().into()).await
            };
            let value = u32::from_le_bytes(self.insist(write).await.try_into().unwrap());
            self.notes.shared.borrow_mut().insert(number as u8, value);
            sleep(fastrand::u64(..1_500)).await;
        }
    }

    /// Has every node count in a table for as long as it is the coordinator.
    pub async fn coordinate(self, id: i32) {
        let is_counting = Rc::new(());
        while !self.notes.is_ending.get() {
            let (notes, held) = (self.notes.clone(), is_counting.clone());
            if Rc::strong_count(&is_counting) == 2 {
                self.world.detach_on(id, async move |node| {
                    let _held = held;
                    node.while_coordinator(async || {
                        while let Err(error) = count(&node, &notes).await {
                            assert!(is_passing(&error), "{error}");
                            sleep(100).await;
                        }
                    })
                    .await;
                });
            }
            sleep(500).await;
        }
    }
}

async fn count(node: &Node, notes: &Notes) -> Result<(), Error> {
    let acknowledged = notes.count.get();
    let table = node.table("count").await?;
    let mut count = table.get(b"count").map_or(0, |bytes| u32::from_le_bytes(bytes[..4].try_into().unwrap()));
    // One that has been deposed unawares may see less, but then cannot write.
    let has_lost_some = count < acknowledged;
    while !notes.is_ending.get() {
        count += 1;
        table.write([(b"count".to_vec(), Some([&count.to_le_bytes()[..], &[0; 500]].concat()))]).await?;
        assert!(!has_lost_some, "the coordinator's count went back from {acknowledged} to {}", count - 1);
        notes.count.update(|highest| highest.max(count));
        sleep(fastrand::u64(..300)).await;
    }
    Ok(())
}

fn is_passing(error: &Error) -> bool {
    error.is_retriable() || matches!(error, Error::Stopped | Error::Storage(_))
}
