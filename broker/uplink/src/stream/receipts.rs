//! Remembers where batches landed, to notice when the centre loses what it had acknowledged.

use dormouse_base::{LeaderEpoch, Offset};

use super::Header;
use crate::position::Receipt;

/// Of the batches whose number is a multiple of one of these, the last two are remembered.
const STEPS: [u32; 5] = [1, 1 << 5, 1 << 10, 1 << 15, 1 << 20];
/// They are saved with every intent.
pub const MAX_RECEIPTS: usize = 64;
/// About what one takes when it is stored.
pub const RECEIPT_BYTES: usize = 32;

#[derive(Default)]
pub struct Receipts {
    /// Oldest first.
    pub list: Vec<Receipt>,
    /// The partitions whose latest receipt holds under the leader of this epoch.
    trusted: Vec<(i32, LeaderEpoch)>,
}

impl Receipts {
    pub fn restore(list: Vec<Receipt>) -> Self {
        Self { list, trusted: Vec::new() }
    }

    pub fn latest(&self, partition: i32) -> Option<&Receipt> {
        self.list.iter().rfind(|receipt| receipt.partition == partition)
    }

    /// Numbers `receipt` and adds it, to a list of at most `max_count`.
    pub fn add(&mut self, mut receipt: Receipt, max_count: usize) {
        let Receipt { partition, reign, .. } = receipt;
        receipt.number = self.latest(partition).map_or(0, |last| last.number.wrapping_add(1));
        let is_kept = |old: u32| {
            STEPS.iter().any(|&step| old.is_multiple_of(step) && receipt.number.wrapping_sub(old) < 2 * step)
        };
        self.list.retain(|old| old.partition != partition || is_kept(old.number));
        self.list.push(receipt);
        while self.list.len() > max_count {
            let superseded = self.list.iter().position(|old| self.latest(old.partition) != Some(old));
            self.list.remove(superseded.unwrap_or(0));
        }
        self.trust(partition, LeaderEpoch(reign));
    }

    pub fn trust(&mut self, partition: i32, reign: LeaderEpoch) {
        if !self.trusted.contains(&(partition, reign)) {
            self.trusted.push((partition, reign));
        }
    }

    /// Doubts every partition but those whose leaders have these epochs still.
    pub fn doubt_all_but(&mut self, reigns: &[LeaderEpoch]) {
        self.trusted.retain(|(partition, reign)| reigns.get(*partition as usize) == Some(reign));
    }

    /// The latest receipt of each partition that is in doubt.
    pub fn doubted(&self) -> impl Iterator<Item = &Receipt> {
        let is_doubted =
            |receipt: &&Receipt| self.trusted.iter().all(|(trusted, _)| *trusted != receipt.partition);
        self.list.iter().filter(is_doubted).filter(|receipt| self.latest(receipt.partition) == Some(receipt))
    }

    /// The receipt before the latest of `partition`, if one producer id covers both and so every batch between.
    pub fn last_but_one(&self, partition: i32) -> Option<&Receipt> {
        let mut newest_first = self.list.iter().rev().filter(|receipt| receipt.partition == partition);
        let (id, _) = newest_first.next()?.producer?;
        newest_first.next().filter(|receipt| receipt.producer.is_some_and(|(other, _)| other == id))
    }

    /// Replaces the latest receipt of `partition` with that of a `survivor`, if there is one, and returns the
    /// source offset that is vouched for now.
    pub fn revoke(&mut self, partition: i32, survivor: Option<Receipt>) -> i64 {
        if let Some(at) = self.list.iter().rposition(|receipt| receipt.partition == partition) {
            let lost = self.list.remove(at);
            let survivor =
                survivor.filter(|it| it.offset < lost.offset && self.latest(partition) != Some(it));
            self.list.extend(survivor.map(|it| Receipt { to: it.to.min(lost.to), ..it }));
        }
        self.latest(partition).map_or(0, |receipt| receipt.to)
    }
}

impl Receipt {
    /// Whether `batch` is the one that this is for. After a loss, another of its producer may be there.
    pub fn is_for(&self, batch: &Header) -> bool {
        batch.base.0 == self.offset && self.producer == Some((batch.producer_id, batch.epoch))
    }
}

/// Follows a producer's batches through the centre's log, from that of a receipt to the last that is still there.
pub struct Trail {
    receipt: Receipt,
    /// Where to read on, unless the trail has ended.
    pub next: Option<Offset>,
    /// A receipt for the last batch that was found.
    pub survivor: Option<Receipt>,
}

impl Trail {
    pub fn from_receipt(receipt: Receipt) -> Self {
        Self { receipt, next: Some(Offset(receipt.offset)), survivor: None }
    }

    /// Takes the next batch of the log.
    pub fn follow(&mut self, batch: Header) {
        let Some((id, epoch)) =
            self.survivor.unwrap_or(self.receipt).producer.filter(|_| self.next.is_some())
        else {
            return;
        };
        self.next = Some(batch.end);
        match &mut self.survivor {
            None if self.receipt.is_for(&batch) => self.survivor = Some(self.receipt),
            Some(_) if batch.producer_id != id => {}
            // An epoch that is left out may be a lost batch.
            Some(last) if epoch.checked_add(1) == Some(batch.epoch) => {
                // So many records took at least so many source offsets.
                let (number, to) = (last.number.wrapping_add(1), last.to + (batch.end - batch.base));
                *last =
                    Receipt { number, offset: batch.base.0, producer: Some((id, batch.epoch)), to, ..*last };
            }
            _ => self.next = None,
        }
    }
}
