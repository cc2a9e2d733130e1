//! The groups' table, behind a queue. A change is seen at once, and is written in its turn along with all others
//! that have gathered. The table is made by the first write.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Included, Unbounded};

use dormouse_base::Budget;
use dormouse_node::{Error, Node, StateTable};
use event_listener::Event;
use kafka_protocol::ResponseError as Code;

pub(super) const TABLE: &str = "groups";
/// No more changes join a write of this size.
const WRITE_BYTES: usize = 64 << 10;
/// With more than this queued, those that can wait do so.
const QUEUE_BYTES: usize = 4 * WRITE_BYTES;
/// What an entry costs beside its key and value.
pub(super) const ENTRY_BYTES: usize = 112;

/// A key, and its new value or none.
pub(super) type Change = (Vec<u8>, Option<Vec<u8>>);

#[derive(Default)]
struct Write {
    changes: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    bytes: usize,
    has_begun: bool,
}

pub(super) struct Ledger {
    node: Node,
    table: OnceCell<StateTable>,
    /// Measures the table and never refuses it. The coordinator pays, and says no before a change is queued.
    meter: Budget,
    queue: RefCell<VecDeque<Write>>,
    /// How many writes have left the queue.
    written: Cell<u64>,
    is_closed: Cell<bool>,
    queued: Event,
    progress: Event,
}

impl Ledger {
    pub(super) async fn open(node: &Node) -> Result<Self, Error> {
        let ledger = Self {
            node: node.clone(),
            table: OnceCell::new(),
            meter: Budget::new(usize::MAX / 2),
            queue: RefCell::default(),
            written: Cell::new(0),
            is_closed: Cell::new(false),
            queued: Event::new(),
            progress: Event::new(),
        };
        if node.has_table(TABLE) {
            ledger.table().await?;
        }
        Ok(ledger)
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.table.get().is_some_and(StateTable::is_damaged)
    }

    pub(super) fn bytes(&self) -> usize {
        self.queued_bytes() + (self.meter.capacity_bytes() - self.meter.free_bytes())
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        let queued = self.queue.borrow().iter().rev().find_map(|write| write.changes.get(key).cloned());
        queued.unwrap_or_else(|| self.table.get()?.get(key))
    }

    /// Shows each entry whose key starts with `prefix`. They come in order if nothing is queued.
    pub(super) fn scan(&self, prefix: &[u8], visit: &mut dyn FnMut(&[u8], &[u8])) {
        let queue = self.queue.borrow();
        let mut unless_replaced = |later: usize, key: &[u8], value: &[u8]| {
            if !queue.range(later..).any(|write| write.changes.contains_key(key)) {
                visit(key, value);
            }
        };
        self.table
            .get()
            .inspect(|table| table.visit(prefix, &mut |key, value| unless_replaced(0, key, value)));
        for (at, write) in queue.iter().enumerate() {
            let changes = write.changes.range::<[u8], _>((Included(prefix), Unbounded));
            for (key, value) in changes.take_while(|(key, _)| key.starts_with(prefix)) {
                value.as_ref().inspect(|value| unless_replaced(at + 1, key, value));
            }
        }
    }

    /// The deletion of each key that starts with `prefix` and `is_unwanted`.
    pub(super) fn deletions(&self, prefix: &[u8], is_unwanted: &dyn Fn(&[u8]) -> bool) -> Vec<Change> {
        let mut changes = Vec::new();
        self.scan(prefix, &mut |key, _| changes.extend(is_unwanted(key).then(|| (key.to_vec(), None))));
        changes
    }

    /// Queues changes that last together or not at all, but for those that would change nothing.
    pub(super) fn change(&self, mut changes: Vec<Change>) {
        changes.retain(|(key, value)| self.get(key) != *value);
        if changes.is_empty() {
            return;
        }
        let size = |(key, value): &Change| ENTRY_BYTES + key.len() + value.as_ref().map_or(0, Vec::len);
        let (bytes, mut queue) = (changes.iter().map(size).sum::<usize>(), self.queue.borrow_mut());
        let open = queue.back().is_some_and(|last| !last.has_begun && last.bytes + bytes <= WRITE_BYTES);
        let mut write = open.then(|| queue.pop_back()).flatten().unwrap_or_default();
        write.bytes += bytes;
        write.changes.extend(changes);
        queue.push_back(write);
        self.queued.notify(1);
    }

    /// Waits until every change so far is safe. No client may learn of one before that.
    pub(super) async fn settled(&self) -> Result<(), Code> {
        let wanted = self.written.get() + self.queue.borrow().len() as u64;
        self.until(&|| self.written.get() >= wanted).await
    }

    /// Waits until the queue is short.
    pub(super) async fn room(&self) -> Result<(), Code> {
        self.until(&|| self.queued_bytes() <= QUEUE_BYTES).await
    }

    /// Waits for changes, and writes the oldest.
    pub(super) async fn write_next(&self) -> Result<(), Error> {
        while self.queue.borrow().is_empty() {
            self.queued.listen().await;
        }
        let table = self.table().await?;
        let changes = self.queue.borrow_mut().front_mut().map(|write| {
            write.has_begun = true;
            write.changes.iter().map(|(key, value)| (key.clone(), value.clone())).collect::<Vec<_>>()
        });
        table.write(changes.unwrap_or_default()).await?;
        self.queue.borrow_mut().pop_front();
        self.written.set(self.written.get() + 1);
        self.progress.notify(usize::MAX);
        Ok(())
    }

    pub(super) fn close(&self) {
        self.is_closed.set(true);
        self.progress.notify(usize::MAX);
    }

    fn queued_bytes(&self) -> usize {
        self.queue.borrow().iter().map(|write| write.bytes).sum()
    }

    async fn until(&self, is_done: &dyn Fn() -> bool) -> Result<(), Code> {
        while !self.is_closed.get() {
            if is_done() {
                return Ok(());
            }
            self.progress.listen().await;
        }
        Err(Code::NotCoordinator)
    }

    async fn table(&self) -> Result<&StateTable, Error> {
        if let Some(table) = self.table.get() {
            return Ok(table);
        }
        let table = Box::pin(self.node.table_within(TABLE, &self.meter)).await?;
        Ok(self.table.get_or_init(|| table))
    }
}
