//! Where a session's readings are stored, and how far it has got.
//!
//! A session is a producer id, and a reading's number is its producer sequence, so the record of what
//! is stored commits with the data. The gateway keeps nothing else: the ticket carries the rest.

use dormouse_base::ProducerId;
use dormouse_client::wire::{Hello, Resume, SESSION_READINGS, Ticket};
use dormouse_node::{DEAD_LETTERS, Error, Node, Partition, Pending};
use dormouse_records::{BatchBuilder, Codec, Producer, partition_for_key};

use super::convert::Destination;
use super::tickets::{self, Tickets};

/// Why a session cannot be carried on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unknown {
    #[error("it was granted by another cluster, or before this gateway's data was wiped")]
    Cluster,
    #[error("its topic was deleted, or it was not granted to this device")]
    NotGranted,
    #[error("it has been silent for so long that what it last wrote is forgotten")]
    Forgotten,
}

pub(crate) struct Ledger {
    ticket: Ticket,
    /// Fixed for the session: on another partition its sequence would mean nothing.
    partition: Partition,
    written: u32,
    /// The batch that ends at `written`, until it is known to be flushed.
    unflushed: Option<(Destination, Pending)>,
}

impl Ledger {
    /// Grants a new session.
    pub(crate) async fn open(node: &Node, tickets: &Tickets, hello: &Hello<'_>) -> Result<Self, Error> {
        let topic = node.topic_or_create(hello.topic).await?;
        let producer = node.new_producer_id().await?;
        let index = partition_for_key(hello.device.as_bytes(), topic.partitions().len());
        let ticket = tickets.grant(&topic, hello.device, producer, index);
        Ok(Self { ticket, partition: topic.partitions()[index].clone(), written: 0, unflushed: None })
    }

    /// Carries on a session, if this cluster granted it and can tell what became of its readings.
    pub(crate) async fn resume(
        node: &Node,
        tickets: &Tickets,
        hello: &Hello<'_>,
        resume: Resume,
    ) -> Result<Result<Self, Unknown>, Error> {
        let presented = resume.ticket;
        if !tickets.names_this_cluster(&presented) {
            return Ok(Err(Unknown::Cluster));
        }
        if node.topic(hello.topic).is_none() {
            // Another node may have made it a moment ago.
            node.refresh().await?;
        }
        let producer = tickets::producer(&presented);
        let partition = node
            .topic(hello.topic)
            .filter(|topic| tickets.was_granted(&presented, topic, hello.device))
            .and_then(|topic| topic.partitions().get(tickets::partition(&presented)).cloned());
        let Some(partition) = partition.filter(|_| resume.first <= SESSION_READINGS) else {
            return Ok(Err(Unknown::NotGranted));
        };
        // Even with nothing in doubt: the greeting may be a recording, with its readings behind it.
        if node.last_written(&partition, producer).await?.is_none() && node.may_have_forgotten(producer) {
            return Ok(Err(Unknown::Forgotten));
        }
        let mut ledger = Self { ticket: presented, partition, written: resume.first, unflushed: None };
        ledger.catch_up(node).await?;
        Ok(Ok(ledger))
    }

    pub(crate) fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// How many readings are known to be written, though perhaps not flushed.
    pub(crate) fn written(&self) -> u32 {
        self.written
    }

    /// Learns what other links have written.
    pub(crate) async fn catch_up(&mut self, node: &Node) -> Result<(), Error> {
        let dead_letters = node.topic(DEAD_LETTERS);
        let dead_letters =
            dead_letters.as_ref().map(|topic| (Destination::DeadLetters, &topic.partitions()[0]));
        for (destination, partition) in
            dead_letters.into_iter().chain([(Destination::Topic, &self.partition)])
        {
            if let Some((last, pending)) = node.last_written(partition, self.producer()).await?
                && last as u32 >= self.written
            {
                (self.written, self.unflushed) = (last as u32 + 1, Some((destination, pending)));
            }
        }
        Ok(())
    }

    /// Writes the readings that come next, unless another link gets there first.
    pub(crate) async fn append(
        &mut self,
        node: &Node,
        destination: Destination,
        batch: BatchBuilder,
    ) -> Result<(), Error> {
        // The highest number in either partition vouches for all below it, so none may overtake.
        if let Some((_, pending)) = self.unflushed.as_ref().filter(|(last, _)| *last != destination) {
            pending.committed().await?;
        }
        let partition = match destination {
            Destination::Topic => self.partition.clone(),
            Destination::DeadLetters => {
                Box::pin(node.room_for_dead_letter()).await?.ok_or(Error::DiskFull)?
            }
        };
        let (first, end) = (self.written, self.written + batch.record_count() as u32);
        let producer = Producer { id: self.producer(), epoch: 0, base_sequence: first as i32 };
        let batch = batch.finish(Codec::None, Some(producer));
        let appended = match self.unflushed.as_ref().filter(|(last, _)| *last == destination) {
            Some((_, pending)) => pending.append_next(batch).await,
            None => node.append_ascending(&partition, batch).await,
        };
        match appended {
            Ok(pending) => (self.written, self.unflushed) = (end, Some((destination, pending))),
            Err(Error::OutOfOrder) => {
                Box::pin(self.catch_up(node)).await?;
                // Unless that explains it, trying again would never end.
                if self.written == first {
                    return Err(Error::OutOfOrder);
                }
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Whether all that is known to be written is known to be flushed.
    pub(crate) fn is_flushed(&self) -> bool {
        self.unflushed.is_none()
    }

    /// Waits until it is.
    pub(crate) async fn flush(&mut self) -> Result<(), Error> {
        if let Some((_, pending)) = &self.unflushed {
            pending.committed_in_time().await?;
        }
        self.unflushed = None;
        Ok(())
    }

    fn producer(&self) -> ProducerId {
        tickets::producer(&self.ticket)
    }
}
