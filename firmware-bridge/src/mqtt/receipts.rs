//! Stores a message of QoS 2 exactly once.
//!
//! A receipt stands for a packet id from the first PUBLISH until its release. In a persistent session it is saved,
//! but in another partition than the record, so either write could outlast the other. Therefore the receipt goes
//! first, and names a producer id and a sequence number that the record's batch then carries. When the PUBLISH comes
//! again, the partition itself says whether it has that batch.
//!
//! A producer id serves one receipt at a time. So its last batch is the only one that can be in doubt, and the order
//! in which a client resends does not matter.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use dormouse_base::{ProducerId, throttled};
use dormouse_node::{Error, Node, Partition, Pending};
use dormouse_records::Producer;
use serde::{Deserialize, Serialize};

use super::memory::{Charge, SAVED_BYTES, Share};
use super::saved::{Kind, Shelf};

/// How many messages a client of version 5 is told that it may have unacknowledged.
pub(super) const RECEIVE_MAX: u16 = 128;
/// Version 3 cannot be told, so it is allowed more.
pub(super) const MAX_RECEIPTS: usize = 1024;
/// With a topic's name of the usual length, here and in the table.
const RECEIPT_BYTES: usize = SAVED_BYTES + 200;

pub(super) struct Receipt {
    pub(super) id: u16,
    claim: RefCell<Option<Claim>>,
    /// A connection that has been replaced may still hold it.
    is_released: Cell<bool>,
    _memory: Charge,
}

/// Where a receipt's record is, if it is anywhere.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Claim {
    stamp: Stamp,
    topic: Box<str>,
    partition: i32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Stamp {
    producer: i64,
    sequence: i32,
}

/// The stamps of producers that no receipt holds. They are forgotten at a restart, and new producers take their place.
#[derive(Default)]
pub(super) struct Stamps(RefCell<Vec<Stamp>>);

/// What to do with a receipt's record.
pub(super) enum Verdict {
    /// It has been appended before.
    Written(Pending),
    /// Append it as this producer, once the receipt is durable.
    Write(Producer),
    /// The exchange is over, or its session is, whether or not the record was written.
    Released,
}

impl Receipt {
    pub(super) fn new(id: u16, claim: Option<Claim>, share: &Share) -> Option<Rc<Self>> {
        let _memory = share.take(RECEIPT_BYTES)?;
        Some(Rc::new(Self { id, claim: claim.into(), is_released: false.into(), _memory }))
    }

    pub(super) fn save(&self, shelf: Shelf) {
        shelf.put(Kind::Receipt, &self.id.to_be_bytes(), &*self.claim.borrow());
    }

    /// Finds the record, or else claims a place for it in `partition`.
    pub(super) async fn claim(
        &self,
        node: &Node,
        partition: &Partition,
        stamps: &Stamps,
        shelf: Shelf<'_>,
    ) -> Result<Verdict, Error> {
        let earlier = self.claim.borrow().clone();
        // A change of the rules, or of the number of partitions, may have sent it elsewhere that time.
        if let Some(Claim { stamp, topic, partition }) = &earlier
            && let Some(partition) = node.topic(topic).and_then(|topic| topic.partition(*partition).cloned())
        {
            let producer = ProducerId(stamp.producer);
            match node.last_written(&partition, producer).await? {
                Some((last, pending)) if last == stamp.sequence => return Ok(Verdict::Written(pending)),
                // A duplicate is the lesser harm.
                None if node.may_have_forgotten(producer) => throttled!(
                    Warn,
                    "a message of QoS 2 may be stored twice in {topic:?}: its first try is too old to be looked up"
                ),
                _ => {}
            }
        }
        if earlier.is_none() && stamps.0.borrow().is_empty() {
            let producer = node.new_producer_id().await?.0;
            stamps.0.borrow_mut().push(Stamp { producer, sequence: 0 });
        }
        if self.is_released.get() {
            return Ok(Verdict::Released);
        }
        let claimed = self.claim.take().map(|claim| claim.stamp);
        let stamp = claimed.or_else(|| stamps.0.borrow_mut().pop()).expect("one was added just now");
        self.claim.replace(Some(Claim {
            stamp,
            topic: partition.topic_name().into(),
            partition: partition.index(),
        }));
        self.save(shelf);
        Ok(Verdict::Write(Producer {
            id: ProducerId(stamp.producer),
            epoch: 0,
            base_sequence: stamp.sequence,
        }))
    }

    /// Its producer can be used again at once, since the next claim cannot become durable before this deletion.
    pub(super) fn release(&self, stamps: &Stamps, shelf: Shelf) {
        self.is_released.set(true);
        shelf.delete(Kind::Receipt, &self.id.to_be_bytes());
        let stamp = self.claim.take().map(|claim| claim.stamp).filter(|stamp| stamp.sequence < i32::MAX);
        stamps.0.borrow_mut().extend(stamp.map(|stamp| Stamp { sequence: stamp.sequence + 1, ..stamp }));
    }
}
