//! Durable keys and values, held in memory and kept in an internal partition.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use dormouse_base::{Budget, Grant};
use dormouse_cluster::Metadata;
use dormouse_records::{BatchBuilder, Codec, MAX_BATCH_BYTES};
use event_listener::{Event, EventListener};
use smol::lock::Mutex;

use crate::{Error, Node, Partition, Pending};

/// What an entry costs beside its key and value.
const ENTRY_BYTES: usize = 112;
/// The size of the batches in which the table is written out again, and the least that is worth replacing.
const REWRITE_BYTES: usize = 32 << 10;

/// A table of the gateway's own state. Its log never grows much past twice its contents.
pub struct StateTable {
    node: Node,
    partition: Partition,
    entries: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
    memory: RefCell<Grant>,
    /// Roughly the size of the log.
    logged_bytes: Cell<usize>,
    is_damaged: Cell<bool>,
    /// Keeps writes out of a rewrite.
    turn: Mutex<()>,
    changed: Event,
}

impl Node {
    /// Whether a table of this name has been made. [`topics_changed`](Self::topics_changed) tells when one is.
    pub fn has_table(&self, name: &str) -> bool {
        self.0.topics.borrow().contains_key(&*format!("{}_{name}", Metadata::INTERNAL_PREFIX))
    }

    /// Opens the table of this name, which is made if need be. Open each table once.
    pub async fn table(&self, name: &str) -> Result<StateTable, Error> {
        self.table_within(name, &self.memory().sessions).await
    }

    /// The same, for a table that is charged to `pool`, so that it can grow however many peers are connected.
    pub async fn table_within(&self, name: &str, pool: &Budget) -> Result<StateTable, Error> {
        self.open_table(name, pool, |_| {}).await
    }

    /// Opens a table whose entries grant access. Damaged records may have revoked any entry that is older than
    /// they are, so those are all dropped.
    pub async fn access_table(&self, name: &str) -> Result<StateTable, Error> {
        self.open_table(name, &self.memory().sessions, |table| {
            let dropped = table.entries.take().len();
            table.memory.borrow_mut().shrink_to(0);
            if dropped > 0 {
                log::error!("the table {name:?} is damaged, so {dropped} entries no longer grant access; add them again");
            }
        })
        .await
    }

    async fn open_table(
        &self,
        name: &str,
        pool: &Budget,
        at_gap: impl Fn(&StateTable),
    ) -> Result<StateTable, Error> {
        let table = StateTable {
            node: self.clone(),
            partition: self.internal_partition(name).await?,
            entries: RefCell::default(),
            memory: RefCell::new(pool.try_take(0).ok_or(Error::TableFull)?),
            logged_bytes: Cell::new(0),
            is_damaged: Cell::new(false),
            turn: Mutex::new(()),
            changed: Event::new(),
        };
        let at_gap = |table: &StateTable| {
            table.is_damaged.set(true);
            at_gap(table);
        };
        let mut next = table.partition.start();
        self.scan(&table.partition, |record| {
            if record.offset > std::mem::replace(&mut next, record.offset + 1) {
                at_gap(&table);
            }
            let key = record.key.unwrap_or_default();
            let held_bytes = table.memory.borrow().bytes();
            table.charge(held_bytes + cost(key, record.value))?;
            table.set(key.to_vec(), record.value.map(<[u8]>::to_vec));
            Ok(())
        })
        .await?;
        if next < table.partition.high_watermark() {
            at_gap(&table);
        }
        Ok(table)
    }
}

impl StateTable {
    /// Whether writes were missing when the table was opened, so that an entry may be older than it should be.
    pub fn is_damaged(&self) -> bool {
        self.is_damaged.get()
    }

    /// Completes when an entry changes, whichever node changed it.
    pub fn changed(&self) -> EventListener {
        self.changed.listen()
    }

    /// The value last written for `key`. It is durable once that write has returned.
    pub fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.entries.borrow().get(key).cloned()
    }

    /// Shows `visit` each key that begins with `prefix`, and its value.
    pub fn visit(&self, prefix: &[u8], visit: &mut dyn FnMut(&[u8], &[u8])) {
        use std::ops::Bound::{Included, Unbounded};
        (self.entries.borrow().range::<[u8], _>((Included(prefix), Unbounded)))
            .take_while(|(key, _)| key.starts_with(prefix))
            .for_each(|(key, value)| visit(key, value));
    }

    /// A copy of every key and value.
    pub fn entries(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        self.entries.borrow().clone().into_iter().collect()
    }

    /// A copy of the keys that are `wanted`.
    pub fn keys(&self, wanted: impl Fn(&[u8]) -> bool) -> Vec<Vec<u8>> {
        self.entries.borrow().keys().filter(|key| wanted(key)).cloned().collect()
    }

    /// Sets each key to its value, or deletes it, and waits for the flush. All of the changes last, or none does.
    pub async fn write(
        &self,
        changes: impl IntoIterator<Item = (Vec<u8>, Option<Vec<u8>>)>,
    ) -> Result<(), Error> {
        let changes: Vec<_> = changes.into_iter().collect();
        let mut batch = BatchBuilder::new();
        changes.iter().for_each(|(key, value)| batch.push(0, Some(key), value.as_deref(), &[]));
        if batch.is_empty() {
            return Ok(());
        }
        if batch.size_bytes() > MAX_BATCH_BYTES {
            return Err(Error::TableFull);
        }
        let turn = self.turn.lock().await;
        if self.logged_bytes.get() > 2 * self.memory.borrow().bytes() + REWRITE_BYTES {
            self.rewrite().await?;
        }
        let held_bytes = self.memory.borrow().bytes();
        self.charge(
            held_bytes + changes.iter().map(|(key, value)| cost(key, value.as_deref())).sum::<usize>(),
        )?;
        let pending =
            self.append(batch).await.inspect_err(|_| self.memory.borrow_mut().shrink_to(held_bytes))?;
        changes.into_iter().for_each(|(key, value)| self.set(key, value));
        self.changed.notify(usize::MAX);
        drop(turn);
        pending.committed().await.map(drop)
    }

    /// Writes every entry again, then deletes all that came before.
    async fn rewrite(&self) -> Result<(), Error> {
        let (start, mut after) = (self.node.log_end(&self.partition), None);
        let mut last = None;
        while let Some(batch) = self.next_batch(&mut after) {
            last = Some(self.append(batch).await?);
        }
        if let Some(last) = last {
            last.committed().await?;
        }
        self.node.trim(&self.partition, start);
        self.logged_bytes.set(self.memory.borrow().bytes());
        Ok(())
    }

    fn next_batch(&self, after: &mut Option<Vec<u8>>) -> Option<BatchBuilder> {
        use std::ops::Bound::{Excluded, Unbounded};
        let (mut batch, entries) = (BatchBuilder::new(), self.entries.borrow());
        for (key, value) in entries.range((after.clone().map_or(Unbounded, Excluded), Unbounded)) {
            if !batch.is_empty() && batch.size_bytes() + key.len() + value.len() > REWRITE_BYTES {
                break;
            }
            batch.push(0, Some(key), Some(value), &[]);
            *after = Some(key.clone());
        }
        (!batch.is_empty()).then_some(batch)
    }

    async fn append(&self, batch: BatchBuilder) -> Result<Pending, Error> {
        self.node.append(&self.partition, batch.finish(Codec::None, None)).await
    }

    fn charge(&self, total_bytes: usize) -> Result<(), Error> {
        if self.memory.borrow_mut().try_resize_with_reserve(total_bytes) {
            Ok(())
        } else {
            Err(Error::TableFull)
        }
    }

    /// The new value has been charged for. This gives back what the old one took.
    fn set(&self, key: Vec<u8>, value: Option<Vec<u8>>) {
        let (mut entries, mut memory) = (self.entries.borrow_mut(), self.memory.borrow_mut());
        self.logged_bytes
            .set(self.logged_bytes.get() + cost(&key, Some(value.as_deref().unwrap_or_default())));
        let held_bytes = memory.bytes() - cost(&key, entries.remove(&key).as_deref());
        memory.shrink_to(held_bytes);
        entries.extend(value.map(|value| (key, value)));
    }
}

fn cost(key: &[u8], value: Option<&[u8]>) -> usize {
    value.map_or(0, |value| ENTRY_BYTES + key.len() + value.len())
}
