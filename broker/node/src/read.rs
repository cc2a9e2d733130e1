//! Reading a partition. Nothing at or past the high watermark is ever shown.

use std::ops::Range;

use dormouse_base::{LeaderEpoch, Offset};
use dormouse_records::{Batch, Batches, Header, Record};
use dormouse_storage::{Query, Read, Span};

use crate::peers::Loan;
use crate::{Error, Node, Partition};

const SCAN_BYTES: usize = 256 << 10;

impl Node {
    /// Whole batches, from the one that holds `from`: the first whatever its size, then more up to `max_bytes`.
    ///
    /// It is empty only at the high watermark. Offsets that have no records are spanned by an empty batch,
    /// so a reader moves on by each batch's end offset.
    pub async fn read(
        &self,
        partition: &Partition,
        from: Offset,
        max_bytes: usize,
    ) -> Result<Vec<u8>, Error> {
        self.query(partition, Query::new(from, Offset(i64::MAX), max_bytes)).await
    }

    /// Reads this node's own copy if that has the records, or else the leader's.
    async fn query(&self, partition: &Partition, query: Query) -> Result<Vec<u8>, Error> {
        let mut until = partition.high_watermark();
        if self.must_forward(partition) {
            let Span { start, settled, .. } = self.store().span(partition.log());
            until = until.min(self.store().doubted_from(partition.log()).unwrap_or(settled));
            if !partition.is_held() || !(start.max(partition.start())..until).contains(&query.from) {
                return Box::pin(self.forward_read(partition, query)).await;
            }
        }
        self.read_here(partition, Query { until, ..query }).await
    }

    pub(crate) async fn read_here(&self, partition: &Partition, query: Query) -> Result<Vec<u8>, Error> {
        partition.check_exists()?;
        let (Query { from, until, .. }, log) = (query, partition.log());
        if from > until && self.cluster().is_some() {
            // The reader has been further under a later leader, of which this one has yet to hear.
            return Err(Error::NotLeader);
        } else if !(self.store().span(log).start..=until).contains(&from) {
            return Err(Error::OffsetOutOfRange);
        }
        let mut batches = self.find(partition, query).await?;
        let Span { start, end, .. } = self.store().span(log);
        if from < start {
            // Retention overtook a read from disk.
            return Err(Error::OffsetOutOfRange);
        } else if end < until {
            // The partition has been moved away.
            return Err(Error::NotLeader);
        }
        if batches.is_empty() && from < until {
            push_empty_batch(&mut batches, from..until, Header::EMPTY.leader_epoch);
        }
        Ok(batches)
    }

    /// The size of all that could be read from `from` on. `None` if some is on disk, which means that there is plenty.
    pub fn readable_bytes(&self, partition: &Partition, from: Offset) -> Option<usize> {
        self.store().bytes_in_memory(partition.log(), from..partition.high_watermark())
    }

    /// The first record whose timestamp is at least `timestamp_ms`: its offset, its timestamp and its leader's epoch.
    pub async fn find_by_time(
        &self,
        partition: &Partition,
        timestamp_ms: i64,
    ) -> Result<Option<(Offset, i64, LeaderEpoch)>, Error> {
        let mut query =
            Query { since_ms: timestamp_ms, ..Query::new(partition.start(), Offset(i64::MAX), 1) };
        while let Ok(batch) = Batch::first(&self.query(partition, query).await?) {
            let _turn = batch.turn_to_inflate();
            let mut records = batch.records()?;
            while let Some(record) = records.next_record()? {
                if record.timestamp_ms >= timestamp_ms && record.offset >= partition.start() {
                    return Ok(Some((record.offset, record.timestamp_ms, batch.header().leader_epoch)));
                }
            }
            query.from = batch.end_offset().max(partition.start());
        }
        Ok(None)
    }

    /// Like [`find_by_time`](Self::find_by_time), for the highest timestamp that any record has.
    pub async fn find_latest(
        &self,
        partition: &Partition,
    ) -> Result<Option<(Offset, i64, LeaderEpoch)>, Error> {
        let mut high = self.store().max_timestamp_ms(partition.log());
        // The first guess is right unless its record is deleted or not yet acknowledged.
        let (mut latest, mut low, mut guess) = (None, -1, high);
        while low < high {
            match self.find_by_time(partition, guess).await? {
                Some(found) => (latest, low) = (Some(found), found.1),
                None => high = guess - 1,
            }
            guess = (low.saturating_add(1)).midpoint(high);
        }
        Ok(latest)
    }

    /// The size of this node's copy of the partition.
    pub fn stored_bytes(&self, partition: &Partition) -> u64 {
        self.store().stored_bytes(partition.log())
    }

    /// The offset that the partition's next record gets. It is ahead of the high watermark while a flush is due.
    pub fn log_end(&self, partition: &Partition) -> Offset {
        self.store().span(partition.log()).end
    }

    /// The last epoch up to `epoch` that wrote to the partition, and where the next one starts. A consumer that has
    /// read further in that epoch has seen records that are gone.
    pub fn end_of_epoch(&self, partition: &Partition, epoch: LeaderEpoch) -> (LeaderEpoch, Offset) {
        let store = self.store();
        let epochs = store.epochs(partition.log());
        let (up_to, later) = epochs.split_at(epochs.partition_point(|&(known, _)| known <= epoch));
        let is_current = epoch == partition.leadership().epoch;
        let found = up_to.last().filter(|_| !is_current).map_or(epoch, |&(known, _)| known);
        (
            found,
            later
                .first()
                .map_or(partition.high_watermark(), |&(_, start)| start.min(partition.high_watermark())),
        )
    }

    /// The epoch of the leader that wrote `offset`, or the present one's if nobody has.
    pub fn epoch_at(&self, partition: &Partition, offset: Offset) -> LeaderEpoch {
        let written =
            self.store().epochs(partition.log()).iter().rfind(|&&(_, start)| start <= offset).copied();
        written
            .filter(|_| offset < partition.high_watermark())
            .map_or(partition.leadership().epoch, |(epoch, _)| epoch)
    }

    /// Shows `visit` all that is committed in an internal partition from `next` on, and moves `next` along.
    pub(crate) async fn scan(
        &self,
        partition: &Partition,
        next: &mut Offset,
        visit: &mut dyn FnMut(Scanned<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        loop {
            let batches = self.read(partition, *next, SCAN_BYTES).await?;
            for batch in Batches::new(&batches) {
                let is_empty = batch.header().record_count == 0;
                let missing = if is_empty { batch.end_offset() } else { batch.base_offset() } - *next;
                if missing > 0 {
                    visit(Scanned::Gap(missing))?;
                }
                let mut records = batch.records()?;
                while let Some(record) = records.next_record()? {
                    visit(Scanned::Record(record))?;
                }
                *next = batch.end_offset();
            }
            if batches.is_empty() {
                return Ok(());
            }
        }
    }

    /// The first batches that answer `query`, or none if there are none. Damage is passed over only if no
    /// replica has the records.
    pub(crate) async fn find(&self, partition: &Partition, mut query: Query) -> Result<Vec<u8>, Error> {
        while query.from < query.until {
            let damage = self.damage_to_borrow(partition, query.from..query.until);
            if let Some(damage) = damage.clone().filter(|damage| damage.start == query.from) {
                match Box::pin(self.borrow(partition, damage)).await? {
                    Loan::Batches(batches) => return Ok(batches.into()),
                    Loan::LostUntil(end) => query.from = end,
                }
                continue;
            }
            let until = damage.map_or(query.until, |damage| damage.start);
            match self.find_undamaged(partition, Query { until, ..query }).await? {
                Some(batches) if batches.is_empty() => query.from = until,
                Some(batches) => return Ok(batches),
                None => {}
            }
        }
        Ok(Vec::new())
    }

    /// `None` if it has met damage that another replica might make good.
    pub(crate) async fn find_undamaged(
        &self,
        partition: &Partition,
        mut query: Query,
    ) -> Result<Option<Vec<u8>>, Error> {
        while query.from < query.until {
            partition.check_exists()?;
            let read = self.store().read(partition.log(), query);
            let found = match read {
                Read::Found(found) => found,
                Read::Cold(read) => self.read_cold(read).await?,
            };
            if !found.damage.is_empty() && self.damage_to_borrow(partition, query.from..query.until).is_some()
            {
                return Ok(None);
            }
            if !found.batches.is_empty() || found.next <= query.from {
                return Ok(Some(found.batches));
            }
            query.from = found.next;
        }
        Ok(Some(Vec::new()))
    }
}

/// What a [scan](Node::scan) meets.
pub(crate) enum Scanned<'a> {
    Record(Record<'a>),
    /// This many offsets whose records are lost.
    Gap(i64),
}

/// Adds a batch without records that spans as many of `offsets` as one can, and returns where it ends.
pub(crate) fn push_empty_batch(
    out: &mut Vec<u8>,
    offsets: Range<Offset>,
    leader_epoch: LeaderEpoch,
) -> Offset {
    let mut bytes = [0; Header::BYTES];
    let last_offset_delta = (offsets.end - offsets.start - 1).min((i32::MAX - 1).into()) as i32;
    let header = Header { base_offset: offsets.start, last_offset_delta, leader_epoch, ..Header::EMPTY };
    header.seal(&mut bytes);
    out.extend(bytes);
    header.end_offset()
}
