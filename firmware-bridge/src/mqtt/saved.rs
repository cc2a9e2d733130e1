//! What outlasts a restart. Changes are made at once in memory, and written behind, in order, many to a flush.
//!
//! A key is a [`Kind`], then for a session's entries its number, then what tells the entry from its siblings.
//! Values are postcard.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dormouse_base::Budget;
use dormouse_node::{Error, Node, StateTable};
use event_listener::Event;
use serde::Serialize;
use smol::Timer;
use smol::future::FutureExt;

const TABLE: &str = "mqtt";
/// How long a change waits if no acknowledgement depends on it.
const AT_LEISURE: Duration = Duration::from_secs(2);
/// How long a change waits, at most, if one does.
const WHEN_AWAITED: Duration = Duration::from_millis(250);
/// Publishers wait while this much is unwritten.
const BACKLOG_BYTES: usize = 64 << 10;
/// A write ends after this much, so that one more entry still fits in its batch.
const WRITE_BYTES: usize = 500_000;
/// More than a record's framing takes.
const FRAMING_BYTES: usize = 16;

/// What an entry holds, and in which format: a new format takes a new number.
///
/// Changes too many for one write go in this order. So a receipt, which says that a message has been passed on,
/// never lasts without the copies in the queues.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Session = 1,
    Subscription = 2,
    Retained = 3,
    Queued = 4,
    Receipt = 5,
}

impl Kind {
    pub(super) fn key(self, session: u64, rest: &[u8]) -> Vec<u8> {
        [&[self as u8], &session.to_be_bytes()[..], rest].concat()
    }
}

/// The session's number and the rest.
pub(super) fn split_key(key: &[u8]) -> Option<(u64, &[u8])> {
    let (number, rest) = key.get(1..)?.split_first_chunk()?;
    Some((u64::from_be_bytes(*number), rest))
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("plain data can be written to memory")
}

type Changes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

pub(super) struct Saved {
    pub(super) table: StateTable,
    unwritten: RefCell<Changes>,
    unwritten_bytes: Cell<usize>,
    being_written: RefCell<Changes>,
    changes: Cell<u64>,
    durable_changes: Cell<u64>,
    due: Cell<Option<Instant>>,
    is_closed: Cell<bool>,
    hurried: Event,
    progress: Event,
}

impl Saved {
    /// Whoever sets an entry has charged it to a share, so the table needs no limit of its own.
    pub(super) async fn open(node: &Node) -> Result<Self, Error> {
        Ok(Self {
            table: node.table_within(TABLE, &Budget::new(usize::MAX / 2)).await?,
            unwritten: RefCell::default(),
            unwritten_bytes: Cell::new(0),
            being_written: RefCell::default(),
            changes: Cell::new(0),
            durable_changes: Cell::new(0),
            due: Cell::new(None),
            is_closed: Cell::new(false),
            hurried: Event::new(),
            progress: Event::new(),
        })
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        let unwritten = self.unwritten.borrow().get(key).cloned();
        unwritten
            .or_else(|| self.being_written.borrow().get(key).cloned())
            .unwrap_or_else(|| self.table.get(key))
    }

    #[inline(never)]
    pub(super) fn set(&self, key: Vec<u8>, value: Option<Vec<u8>>) {
        let mut unwritten = self.unwritten.borrow_mut();
        // A message that its subscriber takes promptly never reaches the card.
        if value.is_none()
            && !self.being_written.borrow().contains_key(&key)
            && self.table.get(&key).is_none()
        {
            if let Some(never_written) = unwritten.remove(&key) {
                self.unwritten_bytes.update(|bytes| bytes - size_of_change(&key, &never_written));
            }
            return;
        }
        let replaced_bytes = unwritten.get(&key).map_or(0, |old| size_of_change(&key, old));
        self.unwritten_bytes.update(|bytes| bytes + size_of_change(&key, &value) - replaced_bytes);
        unwritten.insert(key, value);
        self.changes.update(|count| count + 1);
        if self.due.get().is_none() {
            self.write_by(Instant::now() + AT_LEISURE);
        }
    }

    pub(super) fn is_backlogged(&self) -> bool {
        self.unwritten_bytes.get() > BACKLOG_BYTES
    }

    /// Waits until every change so far would survive a power cut or a failover. The write starts by `deadline`.
    pub(super) async fn durable(&self, deadline: Instant) -> Result<(), Error> {
        let changes = self.changes.get();
        if self.due.get().is_some() {
            let now = Instant::now();
            self.write_by(if self.is_backlogged() { now } else { deadline.min(now + WHEN_AWAITED) });
        }
        while self.durable_changes.get() < changes && !self.is_closed.get() {
            self.progress.listen().await;
        }
        if self.is_closed.get() { Err(Error::NotLeader) } else { Ok(()) }
    }

    /// Writes changes as they fall due. After a failure it is not known what was written, so this is of no more use.
    pub(super) async fn run(&self) -> Error {
        loop {
            let due = self.due.get();
            if due.is_none_or(|due| due > Instant::now()) {
                let timer = due.map_or_else(Timer::never, Timer::at);
                self.hurried.listen().or(async { _ = timer.await }).await;
            } else if let Err(error) = self.write().await {
                return error;
            }
        }
    }

    pub(super) fn close(&self) {
        self.is_closed.set(true);
        self.progress.notify(usize::MAX);
    }

    async fn write(&self) -> Result<(), Error> {
        let changes = self.changes.get();
        self.due.set(None);
        self.unwritten_bytes.set(0);
        self.being_written.replace(self.unwritten.take());
        loop {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            for (key, value) in self.being_written.borrow().iter() {
                if bytes < WRITE_BYTES {
                    bytes += size_of_change(key, value);
                    batch.push((key.clone(), value.clone()));
                }
            }
            let count = batch.len();
            if count == 0 {
                break;
            }
            self.table.write(batch).await?;
            (0..count).for_each(|_| _ = self.being_written.borrow_mut().pop_first());
        }
        self.durable_changes.set(changes);
        self.progress.notify(usize::MAX);
        Ok(())
    }

    fn write_by(&self, deadline: Instant) {
        if self.due.get().is_none_or(|due| deadline < due) {
            self.due.set(Some(deadline));
            self.hurried.notify(1);
        }
    }
}

fn size_of_change(key: &[u8], value: &Option<Vec<u8>>) -> usize {
    FRAMING_BYTES + key.len() + value.as_ref().map_or(0, Vec::len)
}

/// Where one session's entries go: nowhere, unless it is persistent.
#[derive(Clone, Copy)]
pub(super) struct Shelf<'a> {
    pub(super) saved: Option<&'a Saved>,
    pub(super) session: u64,
}

impl Shelf<'_> {
    pub(super) fn put(self, kind: Kind, name: &[u8], value: &impl Serialize) {
        if let Some(saved) = self.saved {
            saved.set(kind.key(self.session, name), Some(encode(value)));
        }
    }

    pub(super) fn delete(self, kind: Kind, name: &[u8]) {
        if let Some(saved) = self.saved {
            saved.set(kind.key(self.session, name), None);
        }
    }
}
