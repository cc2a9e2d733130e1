//! A follower does what its leaders send, flushes, and only then says where it is.

use std::time::Duration;

use dormouse_base::time::{self, within};
use dormouse_base::{LeaderEpoch, NodeId, Offset, throttled};
use dormouse_records::{Batch, Batches, MAX_BATCH_BYTES};
use dormouse_storage::{Cut, Room};

use super::position::Position;
use super::send::{Part, Step};
use crate::{Error, Node, Partition};

/// A new leader can hear of its election just before its followers do.
const METADATA_WAIT: Duration = Duration::from_millis(300);

/// A partition, for as long as one leader leads it in one epoch.
struct Following<'a> {
    node: &'a Node,
    partition: Partition,
    leader: NodeId,
    epoch: LeaderEpoch,
}

impl Node {
    /// The position in each part's partition, or `None` where the part was refused.
    pub(super) async fn follow(
        &self,
        leader: NodeId,
        applied: u64,
        parts: Vec<Part>,
    ) -> Vec<Option<Position>> {
        let is_news =
            |part: &Part| self.partition(part.log).is_none_or(|it| it.leadership().epoch < part.epoch);
        if parts.iter().any(is_news) {
            within(METADATA_WAIT, self.has_applied(applied)).await;
        }
        let mut followed = Vec::with_capacity(parts.len());
        for part in parts {
            let partition = self.partition(part.log);
            let following =
                partition.map(|partition| Following { node: self, partition, leader, epoch: part.epoch });
            followed.push(match following {
                Some(following) => following.take(part).await.ok().map(|position| (following, position)),
                None => None,
            });
        }
        let is_unflushed = |(it, _): &(Following, _)| self.store().has_unflushed(it.partition.log());
        if followed.iter().flatten().any(is_unflushed) && self.flushed().await.is_err() {
            return Vec::new();
        }
        followed
            .into_iter()
            .map(|it| it.and_then(|(following, position)| following.check().ok().and(Some(position))))
            .collect()
    }
}

impl Following<'_> {
    async fn take(
        &self,
        Part { log, start, settled, is_established, step, .. }: Part,
    ) -> Result<Position, Error> {
        let Self { node, partition, .. } = self;
        let position = || Position::of(&node.store(), log);
        self.check()?;
        // A request that the leader gave up on can arrive after a later one.
        partition.set_marks(start.max(partition.start()), settled);
        if !partition.is_held() {
            return if step.is_none() { Ok(position()) } else { Err(Error::NotLeader) };
        }
        let doubted_from = node.store().doubted_from(log);
        if let Some(from) = doubted_from {
            self.cut(position(), Cut::Truncate(from)).await?;
        }
        match step {
            None => {}
            Some((expected, _)) if expected != position() => return Err(Error::OutOfOrder),
            Some((expected, Step::Correct(correction))) => {
                let span = node.store().span(log);
                let cut @ (Cut::Truncate(end) | Cut::Restart(end)) =
                    correction.cut(node.store().epochs(log), span);
                if end < span.settled {
                    log::warn!(
                        "{} goes back from offset {} to {end}, to match its leader",
                        node.name_of(log),
                        span.settled
                    );
                }
                self.cut(expected, cut).await?;
            }
            Some((_, Step::Append(batches))) => {
                for batch in Batches::new(&batches) {
                    self.append(batch, settled).await?;
                }
                let end = settled.min(node.log_end(partition));
                node.store_mut().settle(log, Some(end));
                node.store_mut().trim(log, start);
                if is_established && end == settled {
                    partition.set_proven();
                }
            }
            Some((_, Step::Adopt(page))) => {
                self.room(0).await?;
                let is_last = page.next.is_none();
                node.store_mut().adopt_producers(log, page);
                while is_last && !node.store().is_checkpointed() {
                    self.progress().await?;
                }
            }
        }
        Ok(position())
    }

    async fn append(&self, batch: Batch<'_>, settled: Offset) -> Result<(), Error> {
        let log = self.partition.log();
        batch.verify()?;
        // A batch that compaction has cut can be a header larger than any that a producer sends.
        if batch.bytes().len() > MAX_BATCH_BYTES + 1024 || batch.end_offset() <= batch.base_offset() {
            return Err(dormouse_records::Error::OVERSIZED.into());
        }
        // A producer that is still sending may repeat its earlier batches too, if this node comes to lead.
        let producer = batch.header().producer().filter(|_| batch.end_offset() > settled);
        loop {
            self.room(batch.bytes().len()).await?;
            let Some(cold) = producer.and_then(|it| self.node.store().producer(log, it.id).err()) else {
                break;
            };
            self.node.load_producer(cold).await?;
            self.check()?;
        }
        if batch.base_offset() != self.node.log_end(&self.partition) {
            return Err(Error::OutOfOrder);
        }
        let mut store = self.node.store_mut();
        store.settle(log, Some(settled.min(batch.end_offset())));
        store.append_placed(log, batch.bytes().to_vec());
        Ok(())
    }

    async fn cut(&self, expected: Position, cut: Cut) -> Result<(), Error> {
        let log = self.partition.log();
        while Position::of(&self.node.store(), log) == expected {
            if self.node.store_mut().cut(log, cut) {
                return Ok(());
            }
            self.progress().await?;
        }
        Err(Error::OutOfOrder)
    }

    async fn room(&self, bytes: usize) -> Result<(), Error> {
        let rank = self.node.rank(&self.partition);
        loop {
            let room = self.node.store().room(bytes, rank);
            match room {
                Room::Ready => return Ok(()),
                Room::Wait => self.progress().await?,
                Room::Full if self.node.sweep_for_room(bytes, rank) => {}
                Room::Full => {
                    throttled!(
                        Warn,
                        "cannot copy records of {:?}: {}",
                        self.partition.topic_name(),
                        Error::DiskFull
                    );
                    return Err(Error::DiskFull);
                }
            }
        }
    }

    async fn progress(&self) -> Result<(), Error> {
        self.node.flush_by(time::now());
        self.node.0.storage_progress.listen().await;
        self.check()
    }

    /// Anything may have changed during a wait.
    fn check(&self) -> Result<(), Error> {
        self.node.check_accepting()?;
        self.partition.check_exists()?;
        let leadership = self.partition.leadership();
        let is_current = (leadership.leader, leadership.epoch) == (Some(self.leader), self.epoch);
        if is_current && self.node.is_registered() { Ok(()) } else { Err(Error::NotLeader) }
    }
}
