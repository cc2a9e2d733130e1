//! A follower does what its leaders send, flushes, and only then says where it is.

use std::time::Duration;

use dormouse_base::time::{self, within};
use dormouse_base::{LeaderEpoch, NodeId, Offset, throttled};
use dormouse_records::{Batch, Batches, MAX_BATCH_BYTES};
use dormouse_storage::Room;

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
    async fn take(&self, Part { log, marks, step, .. }: Part) -> Result<Position, Error> {
        let Self { node, partition, .. } = self;
        let position = || Position::of(&node.store(), log);
        self.check()?;
        if let Some((start, high_watermark)) = marks {
            partition.set_marks(start, high_watermark);
        }
        if !partition.is_held() {
            return if step.is_none() { Ok(position()) } else { Err(Error::NotLeader) };
        }
        let doubted_from = node.store().doubted_from(log);
        if let Some(from) = doubted_from {
            self.truncate(position(), from).await?;
        }
        match step.filter(|&(expected, _)| expected == position()) {
            None => {}
            Some((expected, Step::Correct(correction))) => {
                let span = node.store().span(log);
                let end = correction.end(node.store().epochs(log), span);
                if end < span.settled {
                    log::warn!(
                        "{} goes back from offset {} to {end}, to match its leader",
                        node.name_of(log),
                        span.settled
                    );
                }
                self.truncate(expected, end).await?;
            }
            Some((_, Step::Append(batches))) => {
                for batch in Batches::new(&batches) {
                    self.append(batch).await?;
                }
                if let Some((start, high_watermark)) = marks {
                    let end = high_watermark.min(node.log_end(partition));
                    let mut store = node.store_mut();
                    store.settle(log, Some(end));
                    store.trim(log, start);
                    if end == high_watermark {
                        partition.set_proven();
                    }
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

    async fn append(&self, batch: Batch<'_>) -> Result<(), Error> {
        batch.verify()?;
        // A batch that compaction has cut can be a header larger than any that a producer sends.
        if batch.bytes().len() > MAX_BATCH_BYTES + 1024 || batch.end_offset() <= batch.base_offset() {
            return Err(dormouse_records::Error::OVERSIZED.into());
        }
        self.room(batch.bytes().len()).await?;
        if batch.base_offset() != self.node.log_end(&self.partition) {
            return Err(Error::OutOfOrder);
        }
        self.node.store_mut().append_placed(self.partition.log(), batch.bytes().to_vec());
        Ok(())
    }

    async fn truncate(&self, expected: Position, end: Offset) -> Result<(), Error> {
        let log = self.partition.log();
        while Position::of(&self.node.store(), log) == expected {
            if self.node.store_mut().truncate(log, end) {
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
