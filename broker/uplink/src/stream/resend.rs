//! What a stream does about records that it has already delivered: audits, rewinds, and keeping them.

use std::time::Instant;

use dormouse_base::{LeaderEpoch, Offset};

use super::{Receipts, Stream, Trail};
use crate::position::{Kept, Receipt};

impl Stream {
    /// Nothing is sent during an audit, since a new receipt would hide the loss of an old one.
    pub(super) fn is_in_audit(&self) -> bool {
        self.receipts.doubted().next().is_some()
    }

    pub fn audit_due(&self, now: Instant) -> Option<Instant> {
        self.is_in_audit().then(|| self.audit_pause.0.unwrap_or(now))
    }

    /// The receipts to check now.
    pub fn audits(&self, now: Instant) -> impl Iterator<Item = &Receipt> {
        self.receipts.doubted().filter(move |_| self.audit_pause.0.is_none_or(|until| until <= now))
    }

    /// Has every receipt checked, whatever the leaders' epochs: a centre restored from a backup can repeat one.
    pub fn doubt_receipts(&mut self) {
        self.receipts.doubt_all_but(&[]);
    }

    pub fn audit_failed(&mut self, now: Instant) {
        self.audit_pause.0 = Some(now + self.audit_pause.1.after_fault(&mut self.jitter));
    }

    /// The latest receipt for `partition` holds under the leader of `reign`.
    pub fn confirm(&mut self, partition: i32, reign: LeaderEpoch) {
        self.receipts.trust(partition, reign);
        if !self.is_in_audit() {
            self.audit_pause = Default::default();
        }
    }

    /// The way to a survivor for [`Stream::revoke`], if there can be one.
    pub fn trail(&self, partition: i32) -> Option<Trail> {
        self.receipts.last_but_one(partition).copied().map(Trail::from_receipt)
    }

    /// The batch of the latest receipt for `partition` is lost, but not that of `survivor`.
    /// The source's records begin at `start`.
    pub fn revoke(&mut self, partition: i32, survivor: Option<Receipt>, start: Offset) {
        let vouched_for = Offset(self.receipts.revoke(partition, survivor));
        self.restart_at(vouched_for.max(start).min(self.owed_from()));
    }

    /// Sends again from `offset`, which is below [`Stream::owed_from`].
    pub fn rewind(&mut self, offset: Offset) {
        self.restart_at(offset);
        self.kept = self
            .kept
            .map(|kept| Kept { to: kept.to.min(offset.0), ..kept })
            .filter(|kept| kept.from < kept.to);
    }

    /// Gives up the legs. All that may have been sent before goes marked.
    pub(super) fn restart_at(&mut self, offset: Offset) {
        self.marked_below = self.marked_below.max(self.next);
        self.next = offset;
        self.legs.clear();
        self.receipts.list.iter_mut().for_each(|receipt| receipt.to = receipt.to.min(offset.0));
        self.producer = None;
        self.changed = true;
    }

    /// The restored position may be behind what was delivered, so all that was backlog then goes marked.
    pub fn doubt_position(&mut self) {
        self.marked_below = self.marked_below.max(self.inherited_end);
        self.legs.iter_mut().for_each(|leg| leg.intent.marked = true);
        self.changed = true;
    }

    /// Forgets the upstream topic, between spans.
    pub fn leave(&mut self) {
        (self.destination, self.receipts, self.producer) = (None, Receipts::default(), None);
        self.changed = true;
    }

    /// Adds to what is kept, and returns whether nothing was. No batch goes until that is on disk.
    pub fn keep(&mut self, more: Kept) -> bool {
        let old = self.kept.unwrap_or(more);
        let all = Some(Kept { from: old.from.min(more.from), to: old.to.max(more.to), ..more });
        if self.kept != all {
            self.changed = true;
            self.legs.iter_mut().for_each(|leg| leg.saved = false);
        }
        std::mem::replace(&mut self.kept, all).is_none()
    }

    pub fn release(&mut self) -> Option<Kept> {
        self.changed |= self.kept.is_some();
        self.kept.take()
    }

    pub fn kept(&self) -> Option<Kept> {
        self.kept
    }

    pub fn marked_batches(&self) -> u64 {
        self.marked_batches
    }

    /// The gateway's name when the span in progress began.
    pub fn sender(&self) -> Option<&str> {
        self.sender.as_deref().filter(|_| !self.is_between_spans())
    }
}
