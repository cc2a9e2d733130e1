//! The handle, and the node's start and end.

use std::cell::{Ref, RefCell, RefMut};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_base::{Clock, LeaderEpoch, LogId, Memory, NodeId, Offset, throttled};
use dormouse_cluster::{Leadership, Metadata};
use dormouse_storage::{Disk, Limits, Storage, Store};
use event_listener::{Event, EventListener};
use smol::LocalExecutor;
use smol::channel::{self, Sender};
use smol::future::BoxedLocal;
use smol::lock::Mutex;
use uuid::Uuid;

use crate::access::Access;
use crate::dead_letters::SharedTally;
use crate::driver::Driver;
use crate::priority::PriorityTopics;
use crate::questions::Handlers;
use crate::sequence::RefusedFirsts;
use crate::{Error, Partition, Topic};

const NODE_ID: NodeId = NodeId(1);
const RECOVERY_RETRY: Duration = Duration::from_secs(2);

/// What a node is started with.
#[derive(Clone, Debug)]
pub struct Config {
    /// The memory budget.
    pub memory: Memory,
    /// The most that the data folder may hold.
    pub disk_bytes: u64,
    /// The longest that records wait for others to share their flush.
    pub commit_interval: Duration,
    /// How many partitions a topic gets when it is made on first use.
    pub default_partitions: usize,
    /// Replaces the name that the gateway took when it first started.
    pub gateway_name: Option<String>,
    /// The serial number of the board. On another board, the same data folder takes a new identity.
    pub board: Option<String>,
    /// Whether there is an uplink. If so, records are kept until [`Partition::set_mirrored`] lets them go.
    pub mirrored: bool,
    /// The clock that stamps readings.
    pub clock: Clock,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            memory: Memory::default(),
            disk_bytes: u64::MAX,
            commit_interval: Duration::from_millis(250),
            default_partitions: 1,
            gateway_name: None,
            board: None,
            mirrored: false,
            clock: Clock::default(),
        }
    }
}

/// A gateway's storage and metadata. Clones are handles to the same node.
#[derive(Clone)]
pub struct Node(pub(crate) Rc<Shared>);

pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) disk: Arc<dyn Disk>,
    store: RefCell<Store>,
    pub(crate) driver: Driver,
    pub(crate) storage_progress: Event,
    pub(crate) failed: Event,
    /// Held by the first append that waits for room, so that small ones cannot starve a large one.
    pub(crate) append_turn: Mutex<()>,
    /// Each append that waits holds a clone.
    pub(crate) waiting_appends: Rc<()>,
    pub(crate) refused_firsts: RefCell<RefusedFirsts>,

    pub(crate) metadata: RefCell<Metadata>,
    /// The log of the metadata's commands, and the queue of changes that will add to it.
    pub(crate) commands: Partition,
    pub(crate) changes: Sender<BoxedLocal<()>>,
    pub(crate) producer_ids: RefCell<Range<i64>>,
    pub(crate) topics: RefCell<BTreeMap<Rc<str>, Topic>>,
    pub(crate) partitions: RefCell<BTreeMap<LogId, Partition>>,
    pub(crate) topics_changed: Event,
    pub(crate) handlers: Handlers,
    pub(crate) access: Access,
    pub(crate) dead_letters: SharedTally,
    pub(crate) priority_topics: PriorityTopics,
}

impl Node {
    /// Opens or recovers the data on `disk`. The executor must be running, and keep running until [`stop`](Self::stop).
    pub async fn open(
        disk: Arc<dyn Disk>,
        config: Config,
        executor: &LocalExecutor<'_>,
    ) -> Result<Self, Error> {
        let limits = Limits::new(config.memory.storage_bytes, config.disk_bytes);
        let Storage { store, journal, archive, lost_offsets } = loop {
            match dormouse_storage::open(disk.clone(), limits) {
                Err(error @ dormouse_storage::Error::Full) => {
                    throttled!(Error, "waiting to recover the data folder: {error}")
                }
                opened => break opened?,
            }
            smol::Timer::after(RECOVERY_RETRY).await;
        };
        let (driver, outcomes) = Driver::start(journal, archive)?;
        let (changes, queued_changes) = channel::bounded::<BoxedLocal<()>>(1);

        let alone = Leadership {
            log: LogId::METADATA,
            leader: Some(NODE_ID),
            epoch: LeaderEpoch(0),
            replicas: vec![NODE_ID],
            in_sync: vec![NODE_ID],
        };
        let commands = Partition::new(Metadata::INTERNAL_PREFIX.into(), 0, NODE_ID, alone, None, false);
        commands.advance(store.span(LogId::METADATA));
        let node = Self(Rc::new(Shared {
            config,
            disk,
            store: RefCell::new(store),
            driver,
            storage_progress: Event::new(),
            failed: Event::new(),
            append_turn: Mutex::new(()),
            waiting_appends: Rc::new(()),
            refused_firsts: RefCell::default(),
            metadata: RefCell::default(),
            partitions: RefCell::new([(LogId::METADATA, commands.clone())].into()),
            commands,
            changes,
            producer_ids: RefCell::new(0..0),
            topics: RefCell::default(),
            topics_changed: Event::new(),
            handlers: Handlers::default(),
            access: Access::default(),
            dead_letters: SharedTally::default(),
            priority_topics: PriorityTopics::default(),
        }));
        executor.spawn(node.clone().drive(outcomes)).detach();
        let controller = async move {
            while let Ok(change) = queued_changes.recv().await {
                change.await;
            }
        };
        executor.spawn(controller).detach();
        node.load_metadata(lost_offsets).await.inspect_err(|_| node.close())?;
        node.log_damage();
        Ok(node)
    }

    /// Takes no more records, flushes those that it has, and leaves nothing for the next start to replay.
    pub async fn stop(&self) -> Result<(), Error> {
        self.0.changes.close();
        self.store_mut().request_final_checkpoint();
        while !self.store().is_settled() && self.store().failure().is_none() && !self.0.driver.is_closed() {
            self.commit_by(Instant::now());
            self.0.storage_progress.listen().await;
        }
        self.close();
        self.check_storage()
    }

    /// Completes if a write or flush fails. The node then acknowledges nothing more, and must be opened again.
    pub async fn failed(&self) -> Error {
        loop {
            match self.check_storage() {
                Ok(()) => self.0.failed.listen().await,
                Err(error) => return error,
            }
        }
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        NODE_ID
    }

    /// The cluster's id, chosen when it was first started.
    pub fn cluster_id(&self) -> Uuid {
        self.0.metadata.borrow().cluster_id
    }

    /// The name that this site goes by.
    pub fn gateway_name(&self) -> String {
        self.0.config.gateway_name.clone().unwrap_or_else(|| self.0.metadata.borrow().gateway_name.clone())
    }

    /// The clock that stamps readings.
    pub fn clock(&self) -> &Clock {
        &self.0.config.clock
    }

    /// How long this node has run, over all of its starts. It can lose what has passed since the last flush.
    pub fn running_ms(&self) -> u64 {
        self.store().running_ms()
    }

    /// Whether there is an uplink.
    pub fn is_mirrored(&self) -> bool {
        self.0.config.mirrored
    }

    /// The memory budget.
    pub fn memory(&self) -> &Memory {
        &self.0.config.memory
    }

    /// How many partitions a topic gets unless its creator says.
    pub fn default_partitions(&self) -> usize {
        self.0.config.default_partitions
    }

    /// Users' topics, by name.
    pub fn topics(&self) -> Vec<Topic> {
        self.0.topics.borrow().values().filter(|topic| !topic.0.is_internal).cloned().collect()
    }

    /// The user's topic of this name.
    pub fn topic(&self, name: &str) -> Option<Topic> {
        self.0.topics.borrow().get(name).filter(|topic| !topic.0.is_internal).cloned()
    }

    /// Completes when a topic is made or deleted, or has new settings, partitions or leaders.
    pub fn topics_changed(&self) -> EventListener {
        self.0.topics_changed.listen()
    }

    /// Deletes the records before `start`. Unless `force` is set, none of them may be owed upstream.
    /// It lasts once [`flushed`](Self::flushed) returns.
    pub fn delete_records(&self, partition: &Partition, start: Offset, force: bool) -> Result<(), Error> {
        partition.leader_epoch()?;
        if !(Offset(0)..=partition.high_watermark()).contains(&start) {
            return Err(Error::OffsetOutOfRange);
        }
        match partition.owed_before(start) {
            owed if owed > 0 && !force => return Err(Error::StillOwed(owed)),
            _ => self.trim(partition, start),
        }
        Ok(())
    }

    /// Waits until every change so far has been flushed.
    pub async fn flushed(&self) -> Result<(), Error> {
        let commit = self.store().next_commit();
        while !self.store().has_flushed(commit) {
            self.check_running()?;
            self.commit_by(Instant::now());
            self.0.storage_progress.listen().await;
        }
        Ok(())
    }

    /// Deletes the records before `start`. The next commit makes it last.
    pub(crate) fn trim(&self, partition: &Partition, start: Offset) {
        self.store_mut().trim(partition.log(), start);
        partition.advance(self.store().span(partition.log()));
    }

    pub(crate) fn check_running(&self) -> Result<(), Error> {
        self.check_storage()?;
        if self.0.driver.is_closed() { Err(Error::Stopped) } else { Ok(()) }
    }

    pub(crate) fn store(&self) -> Ref<'_, Store> {
        self.0.store.borrow()
    }

    pub(crate) fn store_mut(&self) -> RefMut<'_, Store> {
        self.0.store.borrow_mut()
    }

    fn check_storage(&self) -> Result<(), Error> {
        self.store().failure().map_or(Ok(()), |error| Err(Error::Storage(error.clone())))
    }

    pub(crate) fn close(&self) {
        self.0.changes.close();
        self.0.driver.close();
        self.0.access.close();
        self.0.partitions.borrow().values().for_each(Partition::notify);
        self.0.storage_progress.notify(usize::MAX);
    }
}
