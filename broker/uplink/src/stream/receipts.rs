//! Remembers where batches landed, to notice when the centre loses what it had acknowledged.

use dormouse_base::LeaderEpoch;

use crate::position::Receipt;

/// Of the batches whose number is a multiple of one of these, the last two are remembered. So a recent loss
/// is resent precisely, and a deep one from somewhat further back.
const STEPS: [u32; 3] = [1, 32, 1024];
/// They are saved with every intent.
const MAX_RECEIPTS: usize = 64;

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

    /// Numbers `receipt` and adds it.
    pub fn add(&mut self, mut receipt: Receipt) {
        let Receipt { partition, reign, .. } = receipt;
        receipt.number = self.latest(partition).map_or(0, |last| last.number.wrapping_add(1));
        let is_kept = |old: u32| {
            STEPS.iter().any(|&step| old.is_multiple_of(step) && receipt.number.wrapping_sub(old) < 2 * step)
        };
        self.list.retain(|old| old.partition != partition || is_kept(old.number));
        self.list.push(receipt);
        if self.list.len() > MAX_RECEIPTS {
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

    /// Drops the latest receipt of `partition`, and returns the source offset that the one before vouches for.
    pub fn revoke(&mut self, partition: i32) -> i64 {
        if let Some(at) = self.list.iter().rposition(|receipt| receipt.partition == partition) {
            self.list.remove(at);
        }
        self.latest(partition).map_or(0, |receipt| receipt.to)
    }
}
