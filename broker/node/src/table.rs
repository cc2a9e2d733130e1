//! Durable keys and values, held in memory and kept in an internal partition.
//!
//! A table is either the coordinator's own, which changes as it is written, or shared, in which case every node that
//! has it open follows its log.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::rc::Rc;
use std::time::Duration;

use dormouse_base::time::{Timer, within};
use dormouse_base::{Budget, Grant, LeaderEpoch, Offset, Turn};
use dormouse_cluster::Metadata;
use dormouse_records::{BatchBuilder, Codec, MAX_BATCH_BYTES, ValidBatch};
use event_listener::{Event, EventListener};
use smol::Task;

use crate::read::Scanned;
use crate::sequence::Order;
use crate::{Error, Node, Partition};

/// What an entry costs beside its key and value.
const ENTRY_BYTES: usize = 112;
/// The size of the batches in which the table is written out again, and the least that is worth replacing.
const REWRITE_BYTES: usize = 32 << 10;
const RETRY: Duration = Duration::from_millis(200);

type Change = (Vec<u8>, Option<Vec<u8>>);
/// Tells by its key whether an entry takes access away.
type IsDenial = fn(&[u8]) -> bool;

/// A table of the gateway's own state. Its log never grows much past twice its contents.
pub struct StateTable {
    table: Rc<Table>,
    _following: Option<Task<()>>,
}

struct Table {
    node: Node,
    partition: Partition,
    /// The epoch in which the coordinator opened it, unless it is shared.
    owned_in: Option<LeaderEpoch>,
    is_denial: Option<IsDenial>,
    contents: RefCell<Contents>,
    memory: RefCell<Grant>,
    /// Keeps writes out of a rewrite.
    turn: Turn,
    changed: Event,
}

#[derive(Default)]
struct Contents {
    entries: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The offset of the first record that they do not reflect.
    next: Offset,
    bytes: usize,
    /// Roughly the size of the log.
    logged_bytes: usize,
    is_damaged: bool,
}

impl Node {
    /// Whether a table of this name has been made. [`topics_changed`](Self::topics_changed) tells when one is.
    pub fn has_table(&self, name: &str) -> bool {
        self.0.topics.borrow().contains_key(&*format!("{}_{name}", Metadata::INTERNAL_PREFIX))
    }

    /// Opens the coordinator's table of this name, which is made if need be. Open each once in a
    /// [term](Self::while_coordinator).
    pub async fn table(&self, name: &str) -> Result<StateTable, Error> {
        self.table_within(name, &self.memory().sessions).await
    }

    /// The same, for a table that is charged to `pool`, so that it can grow however many peers are connected.
    pub async fn table_within(&self, name: &str, pool: &Budget) -> Result<StateTable, Error> {
        let partition = self.internal_partition(name).await?;
        // What earlier writers left in the log counts, once it is committed.
        while partition.leader_epoch().is_err() || partition.high_watermark() < self.log_end(&partition) {
            self.check_running()?;
            if self.coordinator() != Some(self.id()) {
                return Err(Error::NotLeader);
            }
            self.commit_by(dormouse_base::time::now());
            within(RETRY, partition.changed()).await;
        }
        let table = Table::load(self, Some(partition.leader_epoch()?), None, partition, pool).await?;
        Ok(StateTable { table, _following: None })
    }

    /// Opens a table whose entries grant access. Any node can read and write it. Damaged records may have revoked
    /// any entry that is older than they are, so those are all dropped.
    pub async fn access_table(&self, name: &str) -> Result<StateTable, Error> {
        self.access_table_with_denials(name, None).await
    }

    /// The same, for a table in which some entries deny. Those are kept, since dropping one would grant access.
    pub(crate) async fn access_table_with_denials(
        &self,
        name: &str,
        is_denial: Option<IsDenial>,
    ) -> Result<StateTable, Error> {
        let partition = self.internal_partition(name).await?;
        let table = Table::load(self, None, is_denial, partition, &self.memory().sessions).await?;
        Ok(StateTable { _following: self.spawn(table.clone().follow()), table })
    }
}

impl StateTable {
    /// Whether writes were missing when the table was opened, so that an entry may be older than it should be.
    pub fn is_damaged(&self) -> bool {
        self.table.contents.borrow().is_damaged
    }

    /// Completes when an entry changes, whichever node changed it.
    pub fn changed(&self) -> EventListener {
        self.table.changed.listen()
    }

    /// Rises when an entry changes.
    pub(crate) fn edition(&self) -> u64 {
        self.table.contents.borrow().next.0.cast_unsigned()
    }

    /// The value last written for `key`. It is durable once that write has returned.
    pub fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.table.contents.borrow().entries.get(key).cloned()
    }

    /// Shows `visit` each key that begins with `prefix`, and its value.
    pub fn visit(&self, prefix: &[u8], visit: &mut dyn FnMut(&[u8], &[u8])) {
        (self.table.contents.borrow().entries.range::<[u8], _>((Included(prefix), Unbounded)))
            .take_while(|(key, _)| key.starts_with(prefix))
            .for_each(|(key, value)| visit(key, value));
    }

    /// A copy of every key and value.
    pub fn entries(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        self.table.contents.borrow().entries.clone().into_iter().collect()
    }

    /// A copy of the keys that are `wanted`.
    pub fn keys(&self, wanted: impl Fn(&[u8]) -> bool) -> Vec<Vec<u8>> {
        self.table.contents.borrow().entries.keys().filter(|key| wanted(key)).cloned().collect()
    }

    /// Sets each key to its value, or deletes it, and waits for the flush. All of the changes last, or none does.
    pub async fn write(&self, changes: impl IntoIterator<Item = Change>) -> Result<(), Error> {
        let changes: Vec<_> = changes.into_iter().collect();
        match self.table.owned_in {
            _ if changes.is_empty() => Ok(()),
            Some(epoch) => self.table.write_own(changes, epoch).await,
            None => Box::pin(self.table.write_shared(changes, Order::Consecutive)).await,
        }
    }

    /// The value of `key` in a shared table. If it has none, it gets `value`, unless another node is first.
    pub async fn get_or_insert(&self, key: &[u8], value: Vec<u8>) -> Result<Vec<u8>, Error> {
        loop {
            if let Some(value) = self.get(key) {
                return Ok(value);
            }
            let order = Order::At(self.table.contents.borrow().next);
            match self.table.write_shared(vec![(key.into(), Some(value.clone()))], order).await {
                Err(Error::OutOfOrder) => Timer::after(RETRY).await,
                written => written?,
            }
        }
    }
}

impl Table {
    async fn load(
        node: &Node,
        owned_in: Option<LeaderEpoch>,
        is_denial: Option<IsDenial>,
        partition: Partition,
        pool: &Budget,
    ) -> Result<Rc<Self>, Error> {
        let table = Rc::new(Self {
            node: node.clone(),
            partition,
            owned_in,
            is_denial,
            contents: RefCell::default(),
            memory: RefCell::new(pool.try_take(0).ok_or(Error::TableFull)?),
            turn: Turn::default(),
            changed: Event::new(),
        });
        table.reload().await?;
        table.charge(0)?;
        Ok(table)
    }

    /// Reads the whole log. The entries change only once that is done.
    async fn reload(&self) -> Result<(), Error> {
        loop {
            let (mut contents, mut next) = (Contents::default(), self.partition.start());
            let mut take = |scanned: Scanned<'_>| {
                self.take(&mut contents, scanned);
                Ok(())
            };
            match self.node.scan(&self.partition, &mut next, &mut take).await {
                // It was written out again meanwhile.
                Err(Error::OffsetOutOfRange) => continue,
                scanned => scanned?,
            }
            self.contents.replace(Contents { next, ..contents });
            return Ok(());
        }
    }

    fn take(&self, contents: &mut Contents, scanned: Scanned<'_>) {
        match scanned {
            Scanned::Record(record) => {
                contents.set(record.key.unwrap_or_default().into(), record.value.map(Vec::from))
            }
            Scanned::Gap(_) if self.owned_in.is_some() => contents.is_damaged = true,
            Scanned::Gap(_) => self.drop_grants(contents),
        }
    }

    fn drop_grants(&self, contents: &mut Contents) {
        let before = std::mem::replace(contents, Contents { is_damaged: true, ..Contents::default() });
        let (name, mut dropped) = (self.partition.topic_name(), 0);
        for (key, value) in before.entries {
            if self.is_denial.is_some_and(|is_denial| is_denial(&key)) {
                contents.set(key, Some(value));
            } else {
                dropped += 1;
            }
        }
        if dropped > 0 {
            log::error!("{name} is damaged, so {dropped} entries no longer grant access; add them again");
        }
        if self.is_denial.is_some() {
            log::error!(
                "{name} is damaged, and any rule that denied in the lost part is gone; check the rules"
            );
        }
    }

    async fn follow(self: Rc<Self>) {
        loop {
            let changed = self.partition.changed();
            let is_behind = self.contents.borrow().next < self.partition.high_watermark();
            if is_behind && self.catch_up().await.is_err() {
                Timer::after(RETRY).await;
                continue;
            }
            if let Ok(epoch) = self.partition.leader_epoch() {
                let _turn = self.turn.take().await;
                self.rewrite_if_long(epoch).await.ok();
            }
            changed.await;
        }
    }

    /// Takes in what has been committed to a shared table.
    async fn catch_up(&self) -> Result<(), Error> {
        let _turn = self.turn.take().await;
        let mut next = self.contents.borrow().next;
        let mut take = |scanned: Scanned<'_>| {
            self.take(&mut self.contents.borrow_mut(), scanned);
            self.note_change();
            Ok(())
        };
        // If this is dropped, the same records are taken again, which ends with the same entries.
        let scanned = self.node.scan(&self.partition, &mut next, &mut take).await;
        self.contents.borrow_mut().next = next;
        match scanned {
            Err(Error::OffsetOutOfRange) => self.reload().await.map(|()| self.note_change())?,
            scanned => scanned?,
        }
        // Another node has admitted these entries, and a revocation must not wait for memory.
        self.charge(0).ok();
        Ok(())
    }

    async fn write_shared(&self, changes: Vec<Change>, order: Order) -> Result<(), Error> {
        let batch = batch_of(&changes)?;
        self.charge(cost_of(&changes))?;
        self.node.append_in_order(&self.partition, batch, order, None).await?.committed().await?;
        self.catch_up().await
    }

    async fn write_own(&self, changes: Vec<Change>, epoch: LeaderEpoch) -> Result<(), Error> {
        let batch = batch_of(&changes)?;
        let turn = self.turn.take().await;
        self.rewrite_if_long(epoch).await?;
        self.charge(cost_of(&changes))?;
        let pending = self.node.append_here(&self.partition, batch, Order::Consecutive, Some(epoch)).await;
        if pending.is_ok() {
            let mut contents = self.contents.borrow_mut();
            changes.into_iter().for_each(|(key, value)| contents.set(key, value));
            contents.next = self.node.log_end(&self.partition);
            self.note_change();
        }
        self.charge(0)?;
        drop(turn);
        pending?.committed().await.map(drop)
    }

    /// Writes every entry again, then deletes all that came before. It fails if another node writes meanwhile.
    async fn rewrite_if_long(&self, epoch: LeaderEpoch) -> Result<(), Error> {
        let Contents { next: start, bytes, logged_bytes, .. } = *self.contents.borrow();
        if logged_bytes <= 2 * bytes + REWRITE_BYTES {
            return Ok(());
        }
        let (mut after, mut last, mut end) = (None, None, start);
        while let Some(batch) = self.next_batch(&mut after) {
            last = Some(self.node.append_here(&self.partition, batch, Order::At(end), Some(epoch)).await?);
            end = self.node.log_end(&self.partition);
            if self.owned_in.is_some() {
                self.contents.borrow_mut().next = end;
            }
        }
        if let Some(last) = last {
            last.committed().await?;
        }
        self.node.trim(&self.partition, start);
        // A shared table counts the new records when it reads them.
        self.contents.borrow_mut().logged_bytes = if self.owned_in.is_some() { bytes } else { 0 };
        Ok(())
    }

    fn next_batch(&self, after: &mut Option<Vec<u8>>) -> Option<ValidBatch> {
        let (mut batch, contents) = (BatchBuilder::new(), self.contents.borrow());
        for (key, value) in contents.entries.range((after.clone().map_or(Unbounded, Excluded), Unbounded)) {
            if !batch.is_empty() && batch.size_bytes() + key.len() + value.len() > REWRITE_BYTES {
                break;
            }
            batch.push(0, Some(key), Some(value), &[]);
            *after = Some(key.clone());
        }
        (!batch.is_empty()).then(|| batch.finish(Codec::None, None))
    }

    /// Holds memory for the entries, and `extra_bytes`.
    fn charge(&self, extra_bytes: usize) -> Result<(), Error> {
        let bytes = self.contents.borrow().bytes + extra_bytes;
        if self.memory.borrow_mut().try_resize_with_reserve(bytes) { Ok(()) } else { Err(Error::TableFull) }
    }

    fn note_change(&self) {
        self.changed.notify(usize::MAX);
    }
}

impl Contents {
    fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) {
        self.logged_bytes += cost(&key, Some(value.as_deref().unwrap_or_default()));
        self.bytes =
            self.bytes + cost(&key, value.as_deref()) - cost(&key, self.entries.remove(&key).as_deref());
        self.entries.extend(value.map(|value| (key, value)));
    }
}

fn batch_of(changes: &[Change]) -> Result<ValidBatch, Error> {
    let mut batch = BatchBuilder::new();
    changes.iter().for_each(|(key, value)| batch.push(0, Some(key), value.as_deref(), &[]));
    if batch.size_bytes() > MAX_BATCH_BYTES {
        Err(Error::TableFull)
    } else {
        Ok(batch.finish(Codec::None, None))
    }
}

fn cost_of(changes: &[Change]) -> usize {
    changes.iter().map(|(key, value)| cost(key, value.as_deref())).sum()
}

fn cost(key: &[u8], value: Option<&[u8]>) -> usize {
    value.map_or(0, |value| ENTRY_BYTES + key.len() + value.len())
}
