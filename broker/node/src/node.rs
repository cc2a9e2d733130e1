//! The handle, and the node's start and end.

use std::cell::{Cell, OnceCell, Ref, RefCell, RefMut};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{Clock, LogId, Memory, NodeId, Offset, Turn, throttled, time};
use dormouse_cluster::{Leadership, Metadata};
use dormouse_consensus::Tasks;
use dormouse_storage::{Disk, Limits, Storage, Store};
use event_listener::{Event, EventListener};
use smol::channel::{self, Sender};
use smol::future::{BoxedLocal, FutureExt};
use smol::{LocalExecutor, Task};
use uuid::Uuid;

use crate::access::Access;
use crate::dead_letters::SharedTally;
use crate::driver::{Driver, Simulation};
use crate::peers::{Cluster, Network};
use crate::priority::PriorityTopics;
use crate::questions::Handlers;
use crate::sequence::RefusedFirsts;
use crate::{Error, Partition, Topic};

const RECOVERY_RETRY: Duration = Duration::from_secs(2);

/// What a node is started with.
#[derive(Clone)]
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
    /// This node's id. Unless given, it is the one in the data folder, or 1.
    pub node_id: Option<NodeId>,
    /// The addresses of a cluster's nodes, this one's included. Once it has joined, a node remembers them.
    pub peers: BTreeMap<NodeId, String>,
    /// Where other nodes would reach a lone gateway, should it gain some.
    pub address: Option<String>,
    /// Where clients reach this node, if not where other nodes do.
    pub advertised: Option<String>,
    /// How to reach other nodes.
    pub network: Option<Rc<dyn Network>>,
    /// Makes a node of a cluster a lone gateway, with what it holds. The other nodes must never run again as they are.
    pub salvage: bool,
    /// A salvage is only a trial, on a copy. So no offsets are given up for records that other nodes may have.
    pub is_trial: bool,
    /// For tests.
    pub simulation: Option<Simulation>,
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
            node_id: None,
            peers: BTreeMap::new(),
            address: None,
            advertised: None,
            network: None,
            salvage: false,
            is_trial: false,
            simulation: None,
        }
    }
}

/// A gateway's storage and metadata. Clones are handles to the same node.
#[derive(Clone)]
pub struct Node(pub(crate) Rc<Shared>);

pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) id: Cell<NodeId>,
    /// The node's own tasks, which end when it closes.
    pub(crate) tasks: Tasks,
    pub(crate) disk: Arc<dyn Disk>,
    store: RefCell<Store>,
    pub(crate) driver: Driver,
    pub(crate) storage_progress: Event,
    pub(crate) failed: Event,
    consensus_failure: OnceCell<String>,
    pub(crate) cluster: OnceCell<Box<Cluster>>,
    /// The metadata has changed, or whether this node is serving.
    pub(crate) cluster_changed: Event,
    /// Held by the first append that waits for room, so that small ones cannot starve a large one.
    pub(crate) append_turn: Turn,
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
    ///
    /// A node of a cluster must then [answer its peers](Self::answer_peer), before it can [serve](Self::serving).
    pub async fn open(
        disk: Arc<dyn Disk>,
        config: Config,
        executor: &LocalExecutor<'_>,
    ) -> Result<Self, Error> {
        if config.simulation.is_none() {
            crate::identity::seed();
        }
        let limits = Limits::new(config.memory.storage_bytes, config.disk_bytes);
        let limits = config.simulation.as_ref().map_or(limits, |simulation| simulation.limits);
        let Storage { store, journal, archive, lost_offsets } = loop {
            match dormouse_storage::open(disk.clone(), limits) {
                Err(error @ dormouse_storage::Error::Full) => {
                    throttled!(Error, "waiting to recover the data folder: {error}")
                }
                opened => break opened?,
            }
            time::Timer::after(RECOVERY_RETRY).await;
        };
        let tasks = Rc::new(LocalExecutor::new());
        let (driver, outcomes) = Driver::start(journal, archive, config.simulation.as_ref(), &tasks)?;
        let (changes, queued_changes) = channel::bounded::<BoxedLocal<()>>(1);

        // Each node writes this log for itself.
        let (own, span) = (Leadership::new(LogId::METADATA, vec![NodeId(0)]), store.span(LogId::METADATA));
        let commands = Partition::new(Metadata::INTERNAL_PREFIX.into(), 0, NodeId(0), own, None, false);
        commands.set_marks(span.start, span.flushed);
        let node = Self(Rc::new(Shared {
            config,
            id: Cell::default(),
            tasks: Rc::downgrade(&tasks),
            disk,
            store: RefCell::new(store),
            driver,
            storage_progress: Event::new(),
            failed: Event::new(),
            consensus_failure: OnceCell::new(),
            cluster: OnceCell::new(),
            cluster_changed: Event::new(),
            append_turn: Turn::default(),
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
        node.advance(&node.0.commands);
        let driving = executor.spawn(node.clone().drive(outcomes));
        executor.spawn(async move { tasks.run(driving).await }).detach();
        let make_changes = async move {
            while let Ok(change) = queued_changes.recv().await {
                change.await;
            }
        };
        executor.spawn(make_changes).detach();
        Box::pin(node.load_metadata(lost_offsets)).await.inspect_err(|_| node.close())?;
        node.log_damage();
        Ok(node)
    }

    /// Hands over what it leads, takes no more records, flushes those that it has, and leaves nothing for the
    /// next start to replay.
    pub async fn stop(&self) -> Result<(), Error> {
        Box::pin(self.hand_over()).await;
        self.0.changes.close();
        self.store_mut().request_final_checkpoint();
        while !self.store().is_settled() && self.store().failure().is_none() && !self.0.driver.is_closed() {
            self.flush_by(time::now());
            self.0.storage_progress.listen().await;
        }
        self.close();
        self.check_storage()
    }

    /// Completes if a write or flush fails. The node then acknowledges nothing more, and must be opened again.
    pub async fn failed(&self) -> Error {
        loop {
            match (self.check_storage(), self.0.consensus_failure.get()) {
                (Err(error), _) => return error,
                (_, Some(reason)) => return Error::Consensus(reason.clone()),
                _ => self.0.failed.listen().await,
            }
        }
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        self.0.id.get()
    }

    /// The cluster's id, chosen when it was first started. It is nil until a new node has joined.
    pub fn cluster_id(&self) -> Uuid {
        let known = Some(self.0.metadata.borrow().cluster_id).filter(|id| !id.is_nil());
        known.or(self.cluster().map(|cluster| cluster.membership.cluster_id)).unwrap_or_default()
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
            self.flush_by(time::now());
            self.0.storage_progress.listen().await;
        }
        Ok(())
    }

    /// Deletes the records before `start`. The next commit makes it last.
    pub(crate) fn trim(&self, partition: &Partition, start: Offset) {
        self.store_mut().trim(partition.log(), start);
        self.advance(partition);
    }

    pub(crate) fn partition(&self, log: LogId) -> Option<Partition> {
        self.0.partitions.borrow().get(&log).cloned()
    }

    /// Those of users' topics and of tables.
    pub(crate) fn all_partitions(&self) -> Vec<Partition> {
        self.0.partitions.borrow().values().filter(|it| it.log() != LogId::METADATA).cloned().collect()
    }

    /// Runs `work` until the task is dropped or the node closes.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + 'static) -> Option<Task<()>> {
        Some(self.0.tasks.upgrade()?.spawn(work.boxed_local()))
    }

    pub(crate) fn detach(&self, work: impl Future<Output = ()> + 'static) {
        self.spawn(work).into_iter().for_each(Task::detach);
    }

    pub(crate) fn fail(&self, reason: String) {
        // A stop takes Raft's log away from under it.
        if self.check_accepting().is_ok() {
            self.0.consensus_failure.get_or_init(|| reason);
            self.0.failed.notify(usize::MAX);
        }
    }

    /// The last checkpoint would never end if records kept coming.
    pub(crate) fn check_accepting(&self) -> Result<(), Error> {
        self.check_running()?;
        if self.0.changes.is_closed() { Err(Error::Stopped) } else { Ok(()) }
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
