//! Reading a partition. Nothing at or past the high watermark is ever shown.

use dormouse_base::{LeaderEpoch, Offset};
use dormouse_records::{Batch, Batches, Header, Record};
use dormouse_storage::{Query, Read};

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
        partition.leader_epoch()?;
        let until = partition.high_watermark();
        if !(partition.start()..=until).contains(&from) {
            return Err(Error::OffsetOutOfRange);
        }
        let batches = self.find(partition, Query::new(from, until, max_bytes)).await?;
        if from < partition.start() {
            // Retention overtook a read from disk.
            return Err(Error::OffsetOutOfRange);
        }
        Ok(if batches.is_empty() && from < until { empty_batch(from, until) } else { batches })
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
            Query { since_ms: timestamp_ms, ..Query::new(partition.start(), partition.high_watermark(), 1) };
        while let Ok(batch) = Batch::first(&self.find(partition, query).await?) {
            let _turn = batch.turn_to_inflate();
            let mut records = batch.records()?;
            while let Some(record) = records.next_record()? {
                if record.timestamp_ms >= timestamp_ms && record.offset >= partition.start() {
                    return Ok(Some((record.offset, record.timestamp_ms, batch.header().leader_epoch)));
                }
            }
            query.from = batch.end_offset();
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

    /// Shows every record of an internal partition to `visit`.
    pub(crate) async fn scan(
        &self,
        partition: &Partition,
        mut visit: impl FnMut(Record<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut from = partition.start();
        while from < partition.high_watermark() {
            for batch in Batches::new(&self.read(partition, from, SCAN_BYTES).await?) {
                let mut records = batch.records()?;
                while let Some(record) = records.next_record()? {
                    visit(record)?;
                }
                from = batch.end_offset();
            }
        }
        Ok(())
    }

    /// The first batches that answer `query`, or none if there are none.
    async fn find(&self, partition: &Partition, mut query: Query) -> Result<Vec<u8>, Error> {
        while query.from < query.until {
            partition.leader_epoch()?;
            let read = self.store().read(partition.log(), query);
            let found = match read {
                Read::Found(found) => found,
                Read::Cold(read) => self.read_cold(read).await?,
            };
            if !found.batches.is_empty() || found.next <= query.from {
                return Ok(found.batches);
            }
            query.from = found.next;
        }
        Ok(Vec::new())
    }
}

fn empty_batch(from: Offset, until: Offset) -> Vec<u8> {
    let mut bytes = vec![0; Header::BYTES];
    let last_offset_delta = (until - from - 1).min((i32::MAX - 1).into()) as i32;
    Header { base_offset: from, last_offset_delta, ..Header::EMPTY }.seal(&mut bytes);
    bytes
}
