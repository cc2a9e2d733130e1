//! Copying stored batches, and getting from other replicas those that are damaged here.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use dormouse_base::time::{self, Timer};
use dormouse_base::{LogId, Offset, throttled};
use dormouse_records::{Batch, Batches, Excerpt};
use dormouse_storage::{Damage, Query, Read};
use serde::{Deserialize, Serialize};

use super::messages::Request;
use super::position::epoch_span;
use crate::read::push_empty_batch;
use crate::{Error, Node, Partition};

const LOAN_BYTES: usize = 256 << 10;
/// Soon enough for a gateway that is seldom up for a week.
const FIRST_PATROL: Duration = Duration::from_secs(600);
const PATROL_INTERVAL: Duration = Duration::from_secs(7 * 86_400);
const PATROL_PAUSE: Duration = Duration::from_millis(100);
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
        if Batches::new(&found)
            .try_fold(from, follows)
            .is_some_and(|end| from < end && end <= until || from == until)
        {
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
        for batch in
            Batches::new(&found).filter(|it| it.header().record_count > 0 && it.base_offset() < until)
        {
            if from <= batch.base_offset() && batch.end_offset() <= until {
                keep(batch.bytes())?;
                continue;
            }
            let (_turn, mut excerpt) = (batch.turn_to_inflate(), Excerpt::of(batch.header()));
            let mut records = batch.records()?;
            while let Some(record) = records.next_record()? {
                let finished = (from..until)
                    .contains(&record.offset)
                    .then(|| excerpt.push(&record, LOAN_BYTES))
                    .flatten();
                finished.map_or(Ok(()), |batch| keep(&batch))?;
            }
            excerpt.finish().map_or(Ok(()), |batch| keep(&batch))?;
        }
        let end = Batches::new(&found).last().map_or(until, |last| last.end_offset().min(until));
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
            let agreed = partition.reign().as_ref().and_then(|reign| reign.followers.get(&peer.id)?.flushed);
            let request = Request::Lend(leadership.log, offsets.clone(), agreed.unwrap_or_default());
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

    /// `None` if it cannot say yet. A leader that asks may know that the two logs have `agreed` beyond what is settled.
    pub(super) async fn lend(&self, log: LogId, offsets: Range<Offset>, agreed: Offset) -> Option<Loan> {
        let (partition, from) = (self.partition(log)?, offsets.start);
        loop {
            let (span, doubted_from) = (self.store().span(log), self.store().doubted_from(log));
            let until = doubted_from.unwrap_or(span.settled.max(agreed.min(span.flushed)));
            let damage = self.first_damage(log, from..until);
            if from < span.start {
                return Some(Loan::LostUntil(span.start));
            } else if from >= until {
                return (from >= span.end && doubted_from.is_none()).then_some(Loan::LostUntil(offsets.end));
            } else if let Some(damage) = damage.as_ref().filter(|damage| damage.start == from) {
                return Some(Loan::LostUntil(damage.end));
            }
            // Replicas compact apart, so a batch here may go on past what is wanted.
            let query = Query::new(from, damage.map_or(until, |damage| damage.start), LOAN_BYTES);
            let Some(found) = self.find_undamaged(&partition, query).await.ok()? else { continue };
            let batches =
                self.fill(log, Query { until: query.until.min(offsets.end), ..query }, found).ok()?;
            // In a compacted log, having no records is an answer. Elsewhere it is a copy of the same loss.
            let has_records =
                partition.is_compacted() || Batches::new(&batches).any(|it| it.header().record_count > 0);
            let end = Batches::new(&batches).last()?.end_offset();
            return Some(if has_records { Loan::Batches(batches.into()) } else { Loan::LostUntil(end) });
        }
    }

    /// Reads all that this node holds, slowly. Nobody else reads a follower's old blocks, so damage to them would
    /// otherwise go unseen until the last good copy was gone.
    pub(super) async fn patrol(self) {
        Timer::after(FIRST_PATROL).await;
        loop {
            for partition in self.all_partitions().iter().filter(|it| it.leadership().replicas.len() > 1) {
                let mut from = Offset(0);
                loop {
                    let query = Query::new(from, self.store().span(partition.log()).settled, LOAN_BYTES);
                    let Read::Cold(read) = self.store().read(partition.log(), query) else { break };
                    match self.read_cold(read).await {
                        Ok(found) if found.next > from => from = found.next,
                        _ => break,
                    }
                    Timer::after(PATROL_PAUSE).await;
                }
            }
            Timer::after(PATROL_INTERVAL).await;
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
