//! Handles to topics and partitions.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::rc::Rc;
use std::task::Waker;

use dormouse_base::{LeaderEpoch, LogId, NodeId, Offset};
use dormouse_cluster::{Leadership, TopicSettings};
use dormouse_storage::Retention;
use event_listener::{Event, EventListener};
use uuid::Uuid;

use crate::Error;
use crate::peers::Reign;

/// A topic as it was when it was looked up: for later settings and partitions, look it up again.
/// A new one of the same name is another topic.
#[derive(Clone, Debug)]
pub struct Topic(pub(crate) Rc<TopicState>);

#[derive(Debug)]
pub(crate) struct TopicState {
    pub(crate) name: Rc<str>,
    pub(crate) id: Uuid,
    pub(crate) is_internal: bool,
    pub(crate) settings: TopicSettings,
    pub(crate) partitions: Vec<Partition>,
}

impl Topic {
    /// Checks that a user's topic could have this name.
    pub fn check_name(name: &str) -> Result<(), dormouse_cluster::Refusal> {
        dormouse_cluster::Metadata::check_name(name)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Tells it from other topics that have had its name.
    pub fn id(&self) -> Uuid {
        self.0.id
    }

    /// Its settings.
    pub fn settings(&self) -> &TopicSettings {
        &self.0.settings
    }

    /// Its partitions, in order.
    pub fn partitions(&self) -> &[Partition] {
        &self.0.partitions
    }

    /// How many replicas its first partition has, or is on its way to.
    pub fn replication_factor(&self) -> usize {
        self.0.partitions[0].leadership().target().len()
    }

    /// The partition that a client names.
    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.0.partitions.get(usize::try_from(index).ok()?)
    }
}

/// A partition, as this node sees it.
#[derive(Clone, Debug)]
pub struct Partition(Rc<PartitionState>);

/// Why records that wait to be committed will not be soon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    OutOfTouch,
    TooFewReplicas,
}

#[derive(Debug)]
struct PartitionState {
    topic: Rc<str>,
    index: i32,
    node: NodeId,
    /// What its settings allow to be deleted, were nothing owed upstream.
    retention: Cell<Retention>,
    is_internal: bool,
    leadership: RefCell<Leadership>,
    min_in_sync: Cell<Option<usize>>,
    /// In a cluster, while the metadata says that this node leads.
    reign: RefCell<Option<Box<Reign>>>,
    /// The epoch in which this node leads, once it knows all that was committed.
    leading: Cell<Option<LeaderEpoch>>,
    obstacle: Cell<Option<Obstacle>>,
    /// Whether the local log has been seen to be whole since this node started.
    is_proven: Cell<bool>,
    start: Cell<Offset>,
    high_watermark: Cell<Offset>,
    /// None when there is no uplink.
    mirrored: Cell<Option<Offset>>,
    /// The first record that a live reader has yet to read.
    unread: Cell<Option<Offset>>,
    is_deleted: Cell<bool>,
    changed: Event,
    /// Tasks that wait for an append. Unlike a listener, a place here costs no allocation.
    appenders: RefCell<Vec<Waker>>,
}

impl Partition {
    /// A partition of a user's topic with its `settings`, or an internal one.
    pub(crate) fn new(
        topic: Rc<str>,
        index: i32,
        node: NodeId,
        leadership: Leadership,
        settings: Option<&TopicSettings>,
        is_mirrored: bool,
    ) -> Self {
        Self(Rc::new(PartitionState {
            topic,
            index,
            node,
            retention: Cell::new(settings.map_or(Retention::KEEP, retention_of)),
            is_internal: settings.is_none(),
            leadership: RefCell::new(leadership),
            min_in_sync: Cell::default(),
            reign: RefCell::default(),
            leading: Cell::default(),
            obstacle: Cell::default(),
            is_proven: Cell::default(),
            start: Cell::default(),
            high_watermark: Cell::default(),
            mirrored: Cell::new((is_mirrored && settings.is_some()).then_some(Offset(0))),
            unread: Cell::default(),
            is_deleted: Cell::default(),
            changed: Event::new(),
            appenders: RefCell::default(),
        }))
    }

    /// The name of its topic.
    pub fn topic_name(&self) -> &str {
        &self.0.topic
    }

    /// Its number within the topic.
    pub fn index(&self) -> i32 {
        self.0.index
    }

    /// Who holds it.
    pub fn leadership(&self) -> Ref<'_, Leadership> {
        self.0.leadership.borrow()
    }

    /// The first offset that has not been deleted.
    pub fn start(&self) -> Offset {
        self.0.start.get()
    }

    /// Records before this are flushed on every in-sync replica. Only they are acknowledged or read.
    pub fn high_watermark(&self) -> Offset {
        self.0.high_watermark.get()
    }

    /// Completes when the high watermark or the leader changes, or the partition is deleted.
    pub fn changed(&self) -> EventListener {
        self.0.changed.listen()
    }

    /// Says that the records before `offset` are at the centre, and so may be deleted. This is not stored.
    pub fn set_mirrored(&self, offset: Offset) {
        self.0.mirrored.set(Some(offset));
    }

    /// Says that no route carries the partition, so that only its own settings decide what is deleted.
    pub fn set_unmirrored(&self) {
        self.0.mirrored.set(None);
    }

    /// Says where the slowest live reader is. From there on, being mirrored does not make records give way on a
    /// full disk. This is not stored.
    pub fn set_unread(&self, offset: Option<Offset>) {
        self.0.unread.set(offset);
    }

    /// How many of the records before `end` have yet to reach the centre.
    pub fn owed_before(&self, end: Offset) -> i64 {
        self.0.mirrored.get().map_or(0, |mirrored| (end - mirrored.max(self.start())).max(0))
    }

    /// The epoch in which this node leads it.
    pub fn leader_epoch(&self) -> Result<LeaderEpoch, Error> {
        self.check_exists()?;
        self.0.leading.get().filter(|_| self.obstacle() != Some(Obstacle::OutOfTouch)).ok_or(Error::NotLeader)
    }

    /// How many replicas must have a record before it is acknowledged.
    pub fn min_in_sync(&self) -> usize {
        self.leadership().min_in_sync(self.0.min_in_sync.get())
    }

    pub(crate) fn check_exists(&self) -> Result<(), Error> {
        if self.0.is_deleted.get() { Err(Error::Deleted) } else { Ok(()) }
    }

    pub(crate) fn node(&self) -> NodeId {
        self.0.node
    }

    /// Whether this node is one of its replicas.
    pub(crate) fn is_held(&self) -> bool {
        self.leadership().replicas.contains(&self.0.node)
    }

    pub(crate) fn reign(&self) -> RefMut<'_, Option<Box<Reign>>> {
        self.0.reign.borrow_mut()
    }

    pub(crate) fn obstacle(&self) -> Option<Obstacle> {
        self.0.obstacle.get()
    }

    pub(crate) fn is_proven(&self) -> bool {
        self.0.is_proven.get()
    }

    pub(crate) fn mirrored(&self) -> Option<Offset> {
        self.0.mirrored.get()
    }

    pub(crate) fn log(&self) -> LogId {
        self.leadership().log
    }

    pub(crate) fn is_internal(&self) -> bool {
        self.0.is_internal
    }

    pub(crate) fn is_compacted(&self) -> bool {
        self.0.retention.get().compaction.is_some()
    }

    pub(crate) fn retention(&self) -> Retention {
        let mut own = self.0.retention.get();
        let is_whole = self.leadership().in_sync.len() == self.leadership().replicas.len();
        if let Some(policy) = own.compaction.as_mut().filter(|_| !is_whole) {
            // A replica that missed a tombstone would keep its key for ever.
            policy.tombstone_age = std::time::Duration::MAX;
        }
        let Some(mirrored) = self.0.mirrored.get() else { return own };
        // A compacted topic is state: its oldest records may be the only ones of their keys.
        let expendable = if self.is_compacted() { Offset(0) } else { mirrored };
        let expendable = self.0.unread.get().map_or(expendable, |unread| unread.min(expendable));
        Retention {
            pinned_from: mirrored,
            copied_before: mirrored,
            expendable_before: own.expendable_before.max(expendable),
            ..own
        }
    }

    /// Returns whether either has changed. The high watermark never falls.
    pub(crate) fn set_marks(&self, start: Offset, high_watermark: Offset) -> bool {
        let has_risen = high_watermark > self.high_watermark();
        if has_risen {
            self.0.high_watermark.set(high_watermark);
            self.notify();
        }
        has_risen | (self.0.start.replace(start) != start)
    }

    pub(crate) fn set_leading(&self, epoch: Option<LeaderEpoch>) {
        if self.0.leading.replace(epoch) != epoch {
            self.notify();
        }
    }

    pub(crate) fn set_obstacle(&self, obstacle: Option<Obstacle>) {
        if self.0.obstacle.replace(obstacle) != obstacle {
            self.notify();
        }
    }

    pub(crate) fn set_proven(&self) {
        self.0.is_proven.set(true);
    }

    pub(crate) fn set_leadership(&self, leadership: &Leadership) {
        if *self.leadership() != *leadership {
            if self.leadership().epoch != leadership.epoch {
                // It was the last leader's.
                self.0
                    .obstacle
                    .set(self.obstacle().filter(|_| self.leadership().leader == leadership.leader));
            }
            self.0.leadership.borrow_mut().clone_from(leadership);
            self.notify();
        }
    }

    pub(crate) fn set_settings(&self, settings: &TopicSettings) {
        if !self.is_internal() {
            self.0.retention.set(retention_of(settings));
            self.0.min_in_sync.set(settings.min_in_sync());
        }
    }

    pub(crate) fn mark_deleted(&self) {
        self.0.is_deleted.set(true);
        self.reign().take();
        self.notify();
    }

    /// Wakes a task at the next change. The list cannot grow for long, since a flush is due.
    pub(crate) fn wake_appender(&self, waker: &Waker) {
        let mut appenders = self.0.appenders.borrow_mut();
        if !appenders.last().is_some_and(|last| last.will_wake(waker)) {
            appenders.push(waker.clone());
        }
    }

    pub(crate) fn notify(&self) {
        let mut appenders = self.0.appenders.borrow_mut();
        appenders.drain(..).for_each(Waker::wake);
        appenders.shrink_to(8);
        self.0.changed.notify(usize::MAX);
    }
}

fn retention_of(settings: &TopicSettings) -> Retention {
    Retention {
        max_age: settings.max_age(),
        max_bytes: settings.max_bytes(),
        max_segment_bytes: settings.max_segment_bytes(),
        compaction: settings.compaction(),
        pinned_from: Offset(i64::MAX),
        expendable_before: Offset(if settings.drops_when_full() { i64::MAX } else { 0 }),
        copied_before: Offset(0),
        has_priority: false,
    }
}
