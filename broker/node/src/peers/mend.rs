//! Copying stored batches, and getting from other replicas those that are damaged here.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use dormouse_base::time::{self, Timer};
use dormouse_base::{LogId, Offset, throttled};
use dormouse_records::{Batch, Batches, Excerpt};
use dormouse_storage::{Damage, Query};
use serde::{Deserialize, Serialize};

use super::messages::Request;
use super::position::epoch_span;
use crate::read::push_empty_batch;
use crate::{Error, Node, Partition};

const LOAN_BYTES: usize = 256 << 10;
const MEND_INTERVAL: Duration = Duration::from_secs(2);

/// What a replica has of some offsets.
#[derive(Serialize, Deserialize)]
pub(crate) enum Loan {
    /// Consecutive batches, from the first offset on.
    Batches(Bytes),
    /// Nothing before this offset.
    LostUntil(Offset),
}

impl Node {
    /// Batches that span every offset from the first of `query` on: where there are no records, empty ones that
    /// name the epoch. So a copy knows just where each epoch starts, whatever has been compacted away.
    pub(super) async fn copy(&self, partition: &Partition, query: Query) -> Result<Vec<u8>, Error> {
        let found = self.find(partition, query).await?;
        self.fill(partition.log(), query, found)
    }

    fn fill(&self, log: LogId, Query { from, until, .. }: Query, found: Vec<u8>) -> Result<Vec<u8>, Error> {
        let follows = |at, batch: Batch<'_>| (batch.base_offset() == at).then(|| batch.end_offset());
        if Batches::new(&found).try_fold(from, follows).is_some_and(|end| end > from || from == until) {
            return Ok(found);
        }
        let (store, mut out, mut at) = (self.store(), Vec::with_capacity(found.len()), from);
        let mut push = |offsets: Range<Offset>, batch: &[u8]| {
            while at < offsets.start {
                let (epoch, next_epoch) = epoch_span(store.epochs(log), at);
                at = push_empty_batch(&mut out, at..offsets.start.min(next_epoch), epoch);
            }
            out.extend_from_slice(batch);
            at = offsets.end;
        };
        let mut keep =
            |batch: &[u8]| Batch::first(batch).map(|it| push(it.base_offset()..it.end_offset(), batch));
        for batch in Batches::new(&found).filter(|batch| batch.header().record_count > 0) {
            if batch.base_offset() >= from {
                keep(batch.bytes())?;
                continue;
            }
            let (_turn, mut excerpt) = (batch.turn_to_inflate(), Excerpt::of(batch.header()));
            let mut records = batch.records()?;
            while let Some(record) = records.next_record()? {
                let finished = (record.offset >= from).then(|| excerpt.push(&record, LOAN_BYTES)).flatten();
                finished.map_or(Ok(()), |batch| keep(&batch))?;
            }
            excerpt.finish().map_or(Ok(()), |batch| keep(&batch))?;
        }
        let end = Batches::new(&found).last().map_or(until, |last| last.end_offset());
        push(end..end, &[]);
        Ok(out)
    }

    /// The first damage among `offsets` that another replica might make good.
    pub(crate) fn damage_to_borrow(
        &self,
        partition: &Partition,
        offsets: Range<Offset>,
    ) -> Option<Range<Offset>> {
        self.cluster().filter(|_| partition.leadership().replicas.len() > 1)?;
        self.first_damage(partition.log(), offsets)
    }

    fn first_damage(&self, log: LogId, within: Range<Offset>) -> Option<Range<Offset>> {
        let store = self.store();
        let own = store.damage().iter().filter(|damage| damage.log == log);
        let parts =
            own.map(|damage| damage.offsets.start.max(within.start)..damage.offsets.end.min(within.end));
        parts.filter(|part| !part.is_empty()).min_by_key(|part| part.start)
    }

    /// Asks the other replicas for damaged offsets. Those count as lost only when all in sync have said so.
    pub(crate) async fn borrow(&self, partition: &Partition, offsets: Range<Offset>) -> Result<Loan, Error> {
        let (leadership, mut lost_until) = (partition.leadership().clone(), Ok(offsets.end));
        for peer in leadership.replicas.iter().filter_map(|&node| self.peers().peer(node)) {
            let request = Request::Lend(leadership.log, offsets.clone());
            let loan =
                if peer.is_heard() { self.call_peer(&peer, request).await.ok().flatten() } else { None };
            let is_leaving = self.0.metadata.borrow().nodes.get(&peer.id).is_none_or(|it| it.is_leaving);
            match loan {
                Some(Loan::Batches(batches)) => {
                    let follows = |at, batch: Batch<'_>| {
                        (batch.base_offset() == at && batch.verify().is_ok()).then(|| batch.end_offset())
                    };
                    let end = Batches::new(&batches).try_fold(offsets.start, follows);
                    if end.is_some_and(|end| offsets.start < end && end <= offsets.end) {
                        return Ok(Loan::Batches(batches));
                    }
                }
                Some(Loan::LostUntil(end)) => {
                    lost_until = lost_until.map(|it: Offset| it.min(end).max(offsets.start + 1))
                }
                None if leadership.in_sync.contains(&peer.id) && !is_leaving => {
                    lost_until = Err(Error::OutOfTouch)
                }
                None => {}
            }
        }
        lost_until.map(Loan::LostUntil)
    }

    /// `None` if it cannot say yet.
    pub(super) async fn lend(&self, log: LogId, offsets: Range<Offset>) -> Option<Loan> {
        let (partition, from) = (self.partition(log)?, offsets.start);
        loop {
            let span = self.store().span(log);
            let until = self.store().doubted_from(log).unwrap_or(span.settled).min(offsets.end);
            let damage = self.first_damage(log, from..until);
            if from < span.start {
                return Some(Loan::LostUntil(span.start));
            } else if from >= until {
                return None;
            } else if let Some(damage) = damage.as_ref().filter(|damage| damage.start == from) {
                return Some(Loan::LostUntil(damage.end));
            }
            let query = Query::new(from, damage.map_or(until, |damage| damage.start), LOAN_BYTES);
            let Some(found) = self.find_undamaged(&partition, query).await.ok()? else { continue };
            let batches = self.fill(log, query, found).ok()?;
            // In a compacted log, having no records is an answer. Elsewhere it is a copy of the same loss.
            let has_records =
                partition.is_compacted() || Batches::new(&batches).any(|it| it.header().record_count > 0);
            let end = Batches::new(&batches).last()?.end_offset();
            return Some(if has_records { Loan::Batches(batches.into()) } else { Loan::LostUntil(end) });
        }
    }

    /// Patches damage as it is found.
    pub(super) async fn mend(self) {
        loop {
            Timer::after(MEND_INTERVAL).await;
            let damage = self.store().damage().to_vec();
            for Damage { log, offsets } in damage.clone() {
                if let Some(partition) = self.partition(log).filter(|_| log != LogId::METADATA) {
                    self.patch(&partition, offsets).await.ok();
                }
            }
            if self.store().damage() != damage {
                self.store_mut().request_checkpoint();
            }
        }
    }

    async fn patch(&self, partition: &Partition, mut offsets: Range<Offset>) -> Result<(), Error> {
        let log = partition.log();
        loop {
            offsets.start = offsets.start.max(self.store().span(log).start);
            let Some(damage) = self.damage_to_borrow(partition, offsets.clone()) else { return Ok(()) };
            if !self.store().can_patch(log, damage.end) {
                return Ok(());
            }
            let batches = match self.borrow(partition, damage.clone()).await? {
                Loan::Batches(batches) => batches,
                Loan::LostUntil(end) => {
                    offsets.start = end;
                    continue;
                }
            };
            offsets.start = Batches::new(&batches).last().map_or(damage.end, |last| last.end_offset());
            // The log may have been truncated meanwhile.
            if self.first_damage(log, damage.clone()) == Some(damage) {
                self.store_mut().patch(log, &batches);
                throttled!(Info, "mending {} from another replica", self.name_of(log));
            }
            while self.store().is_patching() {
                self.check_running()?;
                self.flush_by(time::now());
                self.0.storage_progress.listen().await;
            }
        }
    }
}
