//! Writing to a partition, and waiting for the write to be safe.

use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::task::Poll;

use dormouse_base::{LeaderEpoch, Offset, ProducerId, throttled, time};
use dormouse_records::ValidBatch;
use dormouse_storage::{ColdProducer, ProducerState, Room};

use crate::partition::Obstacle;
use crate::sequence::{self, Order};
use crate::{Error, Node, Partition};

/// Records that have their offsets, but must not be acknowledged yet.
#[derive(Clone)]
#[must_use = "the records are not safe until they are committed"]
pub struct Pending {
    node: Node,
    partition: Partition,
    epoch: LeaderEpoch,
    offsets: Range<Offset>,
}

impl Pending {
    /// Asks for a flush now, and waits as [`committed_in_time`](Self::committed_in_time) does.
    pub async fn committed(&self) -> Result<Offset, Error> {
        if self.partition.high_watermark() < self.offsets.end {
            self.node.commit_by(time::now());
        }
        self.committed_in_time().await
    }

    /// Waits until the high watermark has passed the records, and returns the offset of the first.
    /// That happens within the commit interval, or by the time given to [`Node::commit_by`].
    pub fn committed_in_time(&self) -> impl Future<Output = Result<Offset, Error>> {
        poll_fn(|context| {
            // Under another leader, these offsets may come to hold other records.
            self.partition.check_exists()?;
            if self.partition.leadership().epoch != self.epoch {
                return Poll::Ready(Err(Error::NotLeader));
            }
            if self.partition.high_watermark() >= self.offsets.end {
                return Poll::Ready(Ok(self.offsets.start));
            }
            self.node.check_running()?;
            match self.partition.obstacle() {
                Some(Obstacle::OutOfTouch) => return Poll::Ready(Err(Error::OutOfTouch)),
                Some(Obstacle::TooFewReplicas) => {
                    return Poll::Ready(Err(Error::TooFewReplicas { is_stored: true }));
                }
                None => self.partition.wake_appender(context.waker()),
            }
            Poll::Pending
        })
    }

    /// The partition that the records went to.
    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// Like [`Node::append_ascending`], for the batch that follows these records in their partition. It fails if
    /// the leader has changed, since they may then be lost, and the new batch would vouch for them.
    pub async fn append_next(&self, batch: ValidBatch) -> Result<Pending, Error> {
        self.node.append_in_order(&self.partition, batch, Order::Ascending, Some(self.epoch)).await
    }

    pub(crate) fn offsets_in(self, epoch: LeaderEpoch) -> Result<Range<Offset>, Error> {
        if self.epoch == epoch { Ok(self.offsets) } else { Err(Error::NotLeader) }
    }
}

enum Attempt {
    Done(Pending),
    NoRoom(Room),
    Cold(ColdProducer),
}

impl Node {
    /// Appends a batch once there is room. A batch that its producer has sent before is not stored again,
    /// and commits with its original. If another node leads the partition, the batch is sent there.
    pub async fn append(&self, partition: &Partition, batch: ValidBatch) -> Result<Pending, Error> {
        self.append_in_order(partition, batch, Order::Consecutive, None).await
    }

    /// Like [`append`](Self::append), for a client that finds the leader itself.
    pub async fn append_as_leader(&self, partition: &Partition, batch: ValidBatch) -> Result<Pending, Error> {
        self.append_here(partition, batch, Order::Consecutive, None).await
    }

    /// Like [`append`](Self::append), for a producer that spreads one sequence over several partitions:
    /// the batch need only start above its last one here. If that is not yet committed, use [`Pending::append_next`].
    pub async fn append_ascending(&self, partition: &Partition, batch: ValidBatch) -> Result<Pending, Error> {
        self.append_in_order(partition, batch, Order::Ascending, None).await
    }

    /// The last sequence number that a producer wrote to a partition, and the batch that holds it.
    pub async fn last_written(
        &self,
        partition: &Partition,
        id: ProducerId,
    ) -> Result<Option<(i32, Pending)>, Error> {
        if self.must_forward(partition) {
            return Box::pin(self.forward_last_written(partition, id)).await;
        }
        self.last_written_here(partition, id).await
    }

    pub(crate) async fn last_written_here(
        &self,
        partition: &Partition,
        id: ProducerId,
    ) -> Result<Option<(i32, Pending)>, Error> {
        let latest = loop {
            let known =
                self.store().producer(partition.log(), id).map(|state| state.map(ProducerState::latest));
            match known {
                Ok(latest) => break latest,
                Err(cold) => Box::pin(self.load_producer(cold)).await?,
            }
        };
        let epoch = partition.leader_epoch()?;
        Ok(latest.map(|batch| {
            (batch.last_sequence(), self.pending(partition, epoch, batch.base_offset..batch.end_offset()))
        }))
    }

    /// Whether a producer that is unknown could have been forgotten, rather than be new.
    pub fn may_have_forgotten(&self, id: ProducerId) -> bool {
        self.store().may_have_forgotten(id) || self.may_leaders_have_forgotten(id)
    }

    /// The producers of a partition, with their last batches, flushed or not, but for those that have gone to disk.
    pub fn producers(&self, partition: &Partition) -> Vec<(ProducerId, ProducerState)> {
        self.store().producers(partition.log()).map(|(id, state)| (id, *state)).collect()
    }

    /// How many producers [`producers`](Self::producers) lists over all partitions.
    pub fn producers_in_memory(&self) -> usize {
        self.store().producers_in_memory()
    }

    pub(crate) fn has_waiting_appends(&self) -> bool {
        Rc::strong_count(&self.0.waiting_appends) > 1
    }

    pub(crate) fn must_forward(&self, partition: &Partition) -> bool {
        self.cluster().is_some() && partition.leader_epoch().is_err()
    }

    /// With `only_in`, the leader of no other epoch may take it.
    pub(crate) async fn append_in_order(
        &self,
        partition: &Partition,
        batch: ValidBatch,
        order: Order,
        only_in: Option<LeaderEpoch>,
    ) -> Result<Pending, Error> {
        if self.must_forward(partition) {
            check_keys(partition, &batch)?;
            return Box::pin(self.forward_append(partition, batch, order, only_in)).await;
        }
        self.append_here(partition, batch, order, only_in).await
    }

    pub(crate) async fn append_here(
        &self,
        partition: &Partition,
        batch: ValidBatch,
        order: Order,
        only_in: Option<LeaderEpoch>,
    ) -> Result<Pending, Error> {
        check_keys(partition, &batch)?;
        let mut batch = Some(batch);
        // The gateway's own records have a reserve, and do not queue behind users'.
        let may_go_first = partition.is_internal() || !self.has_waiting_appends();
        let appended = match may_go_first.then(|| self.try_append(partition, &mut batch, order, only_in)) {
            Some(Ok(Attempt::Done(pending))) => Ok(pending),
            Some(Err(error)) => Err(error),
            // Boxed, so that every connection's task need not have room for the rare wait.
            _ => Box::pin(self.append_when_room(partition, batch, order, only_in)).await,
        };
        if matches!(appended, Err(Error::OutOfOrder)) && order == Order::Consecutive {
            // A producer gives up on this, so it must not come from a leader that has been replaced unawares.
            Box::pin(self.refresh()).await?;
            partition.leader_epoch()?;
        }
        appended
    }

    async fn append_when_room(
        &self,
        partition: &Partition,
        mut batch: Option<ValidBatch>,
        order: Order,
        only_in: Option<LeaderEpoch>,
    ) -> Result<Pending, Error> {
        let bytes = batch.as_ref().map_or(0, |batch| batch.batch().bytes().len());
        let _waiting = self.0.waiting_appends.clone();
        let _turn = if partition.is_internal() { None } else { Some(self.0.append_turn.take().await) };
        loop {
            match self.try_append(partition, &mut batch, order, only_in)? {
                Attempt::Done(pending) => return Ok(pending),
                Attempt::Cold(producer) => {
                    self.load_producer(producer).await?;
                    continue;
                }
                Attempt::NoRoom(Room::Full) if self.sweep_for_room(bytes, self.rank(partition)) => {
                    continue;
                }
                Attempt::NoRoom(Room::Full) => break,
                Attempt::NoRoom(_) => self.flush_by(time::now()),
            }
            self.0.storage_progress.listen().await;
        }
        throttled!(Warn, "refusing records for {:?}: {}", partition.topic_name(), Error::DiskFull);
        Err(self.turn_away(partition, batch.as_ref(), Error::DiskFull))
    }

    fn turn_away(&self, partition: &Partition, batch: Option<&ValidBatch>, error: Error) -> Error {
        if let Some(producer) = batch.and_then(|batch| batch.batch().header().producer()) {
            self.0.refused_firsts.borrow_mut().remember(partition.log(), producer);
        }
        error
    }

    /// The checks and the write happen together, since anything may change while a batch waits for room.
    fn try_append(
        &self,
        partition: &Partition,
        batch: &mut Option<ValidBatch>,
        order: Order,
        only_in: Option<LeaderEpoch>,
    ) -> Result<Attempt, Error> {
        self.check_accepting()?;
        let epoch = match partition.leader_epoch() {
            Ok(epoch) if only_in.is_some_and(|wanted| wanted != epoch) => Err(Error::NotLeader),
            Ok(_) if partition.obstacle().is_some() => Err(Error::TooFewReplicas { is_stored: false }),
            epoch => epoch,
        };
        let epoch = epoch.map_err(|error| self.turn_away(partition, batch.as_ref(), error))?;
        if matches!(order, Order::At(end) if end != self.log_end(partition)) {
            return Err(Error::OutOfOrder);
        }
        let view = batch.as_ref().expect("a batch is appended once").batch();
        let (bytes, header) = (view.bytes().len(), view.header());
        let is_far_ahead = self.store().is_far_ahead(partition.log());
        let room = if is_far_ahead { Room::Wait } else { self.store().room(bytes, self.rank(partition)) };
        let original = match header.producer() {
            None => None,
            Some(producer) => match self.store().producer(partition.log(), producer.id) {
                Ok(Some(state)) => sequence::check(state, &header, order)?,
                Ok(None) if order == Order::Ascending => None,
                Ok(None) => self.0.refused_firsts.borrow().check(partition.log(), producer).map(|()| None)?,
                // On a full disk, producers that are loaded cannot be moved out of memory again.
                Err(_) if room == Room::Full => return Ok(Attempt::NoRoom(room)),
                Err(cold) => return Ok(Attempt::Cold(cold)),
            },
        };
        if let Some(original) = original {
            return Ok(Attempt::Done(self.pending(partition, epoch, original)));
        }
        let Some(batch) = batch.take_if(|_| room == Room::Ready) else { return Ok(Attempt::NoRoom(room)) };
        let offsets = self.store_mut().append(partition.log(), epoch, batch);
        self.commit_in_time();
        Ok(Attempt::Done(self.pending(partition, epoch, offsets)))
    }

    pub(crate) fn pending(
        &self,
        partition: &Partition,
        epoch: LeaderEpoch,
        offsets: Range<Offset>,
    ) -> Pending {
        Pending { node: self.clone(), partition: partition.clone(), epoch, offsets }
    }
}

fn check_keys(partition: &Partition, batch: &ValidBatch) -> Result<(), dormouse_records::Error> {
    if !partition.is_compacted() {
        return Ok(());
    }
    let _turn = batch.batch().turn_to_inflate();
    let mut records = batch.batch().records()?;
    while let Some(record) = records.next_record()? {
        record.key.ok_or(dormouse_records::Error::Invalid("each record of a compacted topic needs a key"))?;
    }
    Ok(())
}
