//! Decides what to do next for one source partition. It has no sockets, disk or clock.
//!
//! A stream takes a *span* of source records at a time and divides it into *legs*, one for each upstream
//! partition that gets a share. A leg is given a ticket, saved, sent, and, if no clear answer comes,
//! looked for by an [`Inquiry`]. The next span starts when every leg is stored, which keeps the order.

mod inquiry;
mod leg;
mod receipts;
mod resend;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::time::Instant;

use dormouse_base::{LeaderEpoch, Offset, ProducerId};
pub use inquiry::{Answer, Header, Question};
use inquiry::{Finding, Inquiry};
use leg::Leg;
pub use receipts::Trail;
use receipts::{MAX_RECEIPTS, RECEIPT_BYTES, Receipts};

use crate::backoff::Backoff;
use crate::position::{Destination, Intent, Kept, Position, Receipt, Ticket};

/// The most that a span's batches take, unless it is a single record. Kafka's default limit is just above.
const MAX_SPAN_BYTES: usize = 1_000_000;
const MIN_SPAN_BYTES: usize = 8 << 10;

/// What a leg is waiting for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// A call of [`Stream::issue_tickets`].
    Ticket,
    /// [`Stream::position`] must be made durable.
    Save,
    Send,
    Ask(Question),
    Pause(Instant),
}

/// What came of sending a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// At this upstream offset.
    Stored(Offset),
    /// This copy was certainly not appended, for a reason that is not in the batch.
    NotStored,
    /// The leader answered with an error that can follow an append.
    Unclear,
    /// No answer came, so the request may even arrive yet.
    Unanswered,
    /// Rejected for its size.
    TooLarge,
    /// Rejected for one of its records.
    Invalid,
    /// Rejected for its producer id or epoch.
    Fenced,
}

/// The next records to read from the source.
#[derive(Debug)]
pub struct Span {
    pub from: Offset,
    pub end: Offset,
    pub max_bytes: usize,
    pub marked: bool,
}

/// The mirroring of one source partition to one upstream topic.
pub struct Stream {
    destination: Option<Destination>,
    reigns: Rc<[LeaderEpoch]>,
    next: Offset,
    marked_below: Offset,
    /// Where the source ended when the position was restored.
    inherited_end: Offset,
    legs: Vec<Leg>,
    sender: Option<String>,
    receipts: Receipts,
    max_receipts: usize,
    /// No audit is tried before this.
    audit_pause: (Option<Instant>, Backoff),
    kept: Option<Kept>,
    marked_batches: u64,
    /// An id, and the epoch of the next tickets. It is not saved, so that copies of one disk never share it.
    producer: Option<(ProducerId, i16)>,
    span_bytes: usize,
    changed: bool,
    jitter: fastrand::Rng,
}

impl Stream {
    /// Carries on from a saved position, in a source that ends at `source_end`. Any batch with a ticket may have
    /// been sent a moment ago.
    pub fn restore(position: Position, source_end: Offset, jitter: fastrand::Rng) -> Self {
        let mut legs: Vec<_> = position.intents.into_iter().map(Leg::new).collect();
        for leg in legs.iter_mut().filter(|leg| leg.intent.ticket.is_some()) {
            leg.saved = true;
            leg.doubt().add_stray();
            // Otherwise a gateway that restarts often might never split the batch.
            leg.broken_uploads = 1;
        }
        Self {
            destination: position.destination,
            reigns: Rc::default(),
            next: Offset(position.next),
            marked_below: Offset(position.marked_below),
            inherited_end: source_end,
            legs,
            sender: position.sender,
            receipts: Receipts::restore(position.receipts),
            max_receipts: MAX_RECEIPTS,
            audit_pause: Default::default(),
            kept: position.kept,
            marked_batches: position.marked_batches,
            producer: None,
            span_bytes: MAX_SPAN_BYTES,
            changed: false,
            jitter,
        }
    }

    pub fn position(&self) -> Position {
        Position {
            destination: self.destination.clone(),
            next: self.next.0,
            marked_below: self.marked_below.0,
            intents: self.legs.iter().map(|leg| leg.intent.clone()).collect(),
            sender: self.sender().map(str::to_owned),
            receipts: self.receipts.list.clone(),
            kept: self.kept,
            marked_batches: self.marked_batches,
        }
    }

    /// Whether the position differs from the saved one. Unless a leg needs it, saving can wait: the old
    /// position leads an inquiry to the same conclusion.
    pub fn is_unsaved(&self) -> bool {
        self.changed
    }

    /// Keeps no more receipts than can be stored in `bytes`, but at least two.
    pub fn limit_receipts(&mut self, bytes: usize) {
        self.max_receipts = (bytes / RECEIPT_BYTES).clamp(2, MAX_RECEIPTS);
    }

    /// The position is durable.
    pub fn saved(&mut self) {
        self.changed = false;
        self.legs.iter_mut().for_each(|leg| leg.saved = true);
    }

    /// The first source offset that no span has covered.
    pub fn next(&self) -> Offset {
        self.next
    }

    pub fn is_between_spans(&self) -> bool {
        self.legs.is_empty()
    }

    /// The first source offset that the centre may lack.
    pub fn owed_from(&self) -> Offset {
        self.legs.iter().map(|leg| Offset(leg.intent.from)).fold(self.next, Offset::min)
    }

    /// Takes fresh metadata: the topic's identity, and its leaders' epochs. Returns whether it is another
    /// topic than before.
    pub fn aim(&mut self, destination: &Destination, reigns: &Rc<[LeaderEpoch]>) -> bool {
        let reign = |leg: &Leg| reigns.get(leg.intent.partition as usize).copied();
        let replaced = self.destination.as_ref().is_some_and(|old| old != destination)
            || self.legs.iter().any(|leg| reign(leg).is_none())
            || self.receipts.list.iter().any(|receipt| receipt.partition as usize >= reigns.len());
        if replaced {
            // The evidence went with the old topic, and the new one may have other partitions.
            self.restart_at(self.owed_from());
            self.leave();
        }
        self.receipts.doubt_all_but(reigns);
        (self.destination, self.reigns) = (Some(destination.clone()), reigns.clone());
        for leg in &mut self.legs {
            let current = reign(leg);
            if std::mem::replace(&mut leg.reign, current) != current {
                match &mut leg.inquiry {
                    Some(inquiry) => inquiry.restart(),
                    // The new leader may have lost records, and the floor with them.
                    None => leg.intent.ticket = None,
                }
            }
        }
        replaced
    }

    /// What to read next from a source that ends at `source_end`, if the last span is done.
    pub fn span(&self, source_end: Offset) -> Option<Span> {
        let marked = self.next < self.marked_below;
        let end = if marked { source_end.min(self.marked_below) } else { source_end };
        (self.is_between_spans() && self.next < end && !self.is_in_audit()).then_some(Span {
            from: self.next,
            end,
            max_bytes: self.span_bytes,
            marked,
        })
    }

    /// Starts on a span that was read up to `end` and divided into `intents`.
    pub fn begin(&mut self, sender: String, end: Offset, intents: impl IntoIterator<Item = Intent>) {
        self.sender = Some(sender);
        self.next = end;
        let reigns = &self.reigns;
        self.legs.extend(
            intents.into_iter().map(|intent| Leg {
                reign: reigns.get(intent.partition as usize).copied(),
                ..Leg::new(intent)
            }),
        );
        self.span_bytes = (self.span_bytes + self.span_bytes / 16).min(MAX_SPAN_BYTES);
        self.changed = true;
    }

    /// Each leg, and what it is waiting for.
    pub fn needs(&self, now: Instant) -> impl Iterator<Item = (&Intent, Need)> {
        let legs = if self.is_in_audit() { &[] } else { &self.legs[..] };
        legs.iter().map(move |leg| (&leg.intent, leg.need(now)))
    }

    /// The source offset of a record that the centre rejects, if there is one.
    pub fn held_at(&self) -> Option<Offset> {
        self.legs.iter().filter(|leg| leg.held).map(|leg| Offset(leg.intent.from)).min()
    }

    /// The source offset of the record that the centre has just rejected for `partition`.
    pub fn rejected(&self, partition: i32) -> Option<Offset> {
        let leg = self.legs.iter().find(|leg| leg.intent.partition == partition)?;
        (leg.held && leg.intent.ticket.is_none()).then_some(Offset(leg.intent.from))
    }

    /// Moves on from the next batch for `partition`: it is stored, has no records, or is a dead letter.
    pub fn pass_over(&mut self, partition: i32) {
        self.legs.iter_mut().filter(|leg| leg.intent.partition == partition).for_each(Leg::advance);
        self.legs.retain(|leg| leg.intent.from < leg.intent.end);
        self.changed = true;
    }

    fn stored(&mut self, partition: i32, offset: Offset, is_exact: bool) {
        let Some(leg) = self.legs.iter().find(|leg| leg.intent.partition == partition) else { return };
        let producer =
            leg.intent.ticket.filter(|_| is_exact).map(|ticket| (ticket.producer_id, ticket.epoch));
        if let Some(LeaderEpoch(reign)) = leg.reign {
            let receipt =
                Receipt { partition, number: 0, reign, offset: offset.0, producer, to: leg.intent.to };
            self.receipts.add(receipt, self.max_receipts);
        }
        self.marked_batches += u64::from(leg.intent.marked);
        self.pass_over(partition);
    }

    /// Whether tickets can be issued without a call of [`Stream::set_producer`].
    pub fn has_producer(&self) -> bool {
        self.producer.is_some()
    }

    /// Takes an id that nobody has used.
    pub fn set_producer(&mut self, id: ProducerId) {
        self.producer = Some((id, 0));
    }

    /// Gives a ticket to each leg that needs one and whose partition has a `floor`: an offset that its
    /// high watermark has reached.
    pub fn issue_tickets(&mut self, now: Instant, floor: impl Fn(i32) -> Option<Offset>) {
        let Some((id, epoch)) = self.producer else { return };
        for leg in self.legs.iter_mut().filter(|leg| leg.need(now) == Need::Ticket) {
            let Some(floor) = floor(leg.intent.partition) else { continue };
            leg.intent.ticket = Some(Ticket { producer_id: id.0, epoch, floor: floor.0 });
            leg.saved = false;
            self.changed = true;
            // Kafka keeps the highest epoch for itself.
            self.producer = (epoch < i16::MAX - 1).then_some((id, epoch + 1));
        }
    }

    /// A step for the leg to `partition` failed before any batch was sent.
    pub fn failed(&mut self, partition: i32, now: Instant) {
        let Some(leg) = self.legs.iter_mut().find(|leg| leg.intent.partition == partition) else { return };
        leg.inquiry.iter_mut().for_each(Inquiry::restart);
        leg.paused_until = Some(now + leg.backoff.after_fault(&mut self.jitter));
    }

    /// Takes the answer to the question of the leg to `partition`.
    pub fn answered(&mut self, partition: i32, answer: Answer, now: Instant) {
        let Some(leg) = self.legs.iter_mut().find(|leg| leg.intent.partition == partition) else { return };
        let (Some(inquiry), Some(ticket)) = (&mut leg.inquiry, &mut leg.intent.ticket) else { return };
        let floor = ticket.floor;
        let finding = inquiry.answer(answer, ticket, leg.intent.oldest_timestamp_ms, now);
        // A long scan must not begin again at each restart, or it might never end.
        self.changed |= ticket.floor != floor;
        // A copy must never land below the floor that is on disk.
        leg.saved &= ticket.floor >= floor;
        leg.intent.marked |= inquiry.has_gap();
        match finding {
            Finding::Nothing if leg.must_split && inquiry.is_absent_for_good() => {
                let Intent { from, to, .. } = leg.intent;
                leg.recut(from, from + (to - from) / 2);
                self.span_bytes = (self.span_bytes / 2).max(MIN_SPAN_BYTES);
            }
            Finding::Nothing => {}
            Finding::Stored(end) => {
                let is_overtaken = inquiry.is_overtaken();
                self.stored(partition, end + -1, false);
                if is_overtaken {
                    self.doubt_position();
                }
            }
            Finding::Pause(until) => leg.paused_until = Some(until),
        }
    }

    /// The request that went [`Outcome::Unanswered`] was large. If that happens again, the link may never last for
    /// so much, and the batch is split.
    pub fn upload_broke(&mut self, partition: i32) {
        let Some(leg) = self.legs.iter_mut().find(|leg| leg.intent.partition == partition) else { return };
        leg.broken_uploads += 1;
        if leg.broken_uploads > 1 && leg.intent.to - leg.intent.from > 1 {
            leg.must_split = true;
            leg.doubt().outwait_stray();
        }
    }

    /// Takes the outcome of sending the batch of the leg to `partition`.
    pub fn sent(&mut self, partition: i32, outcome: Outcome, now: Instant) {
        let Some(leg) = self.legs.iter_mut().find(|leg| leg.intent.partition == partition) else { return };
        let Intent { from, to, .. } = leg.intent;
        match outcome {
            Outcome::Stored(base) => self.stored(partition, base, true),
            Outcome::NotStored => self.failed(partition, now),
            Outcome::Unclear => {
                leg.doubt();
                self.failed(partition, now);
            }
            Outcome::Unanswered => {
                leg.doubt().add_stray();
                // What stops a stray is the centre's memory of this batch. A later one under the same id
                // would replace that memory, perhaps with one that is old enough to expire at once.
                self.producer = None;
                self.failed(partition, now);
            }
            // Kafka validates before it looks for duplicates, so a rejection says nothing of other copies.
            _ if leg.inquiry.as_ref().is_some_and(Inquiry::has_stray) => leg.doubt().outwait_stray(),
            Outcome::Fenced => {
                leg.recut(from, to);
                self.producer = None;
                self.failed(partition, now);
            }
            Outcome::TooLarge | Outcome::Invalid if to - from > 1 => {
                leg.recut(from, from + (to - from) / 2);
                if outcome == Outcome::TooLarge {
                    self.span_bytes = (self.span_bytes / 2).max(MIN_SPAN_BYTES);
                }
            }
            Outcome::TooLarge | Outcome::Invalid => {
                // A fresh ticket for each retry keeps the floor close, however long the hold lasts.
                leg.recut(from, to);
                leg.held = true;
                leg.paused_until = Some(now + leg.backoff.after_refusal(&mut self.jitter));
                self.changed = true;
            }
        }
    }
}
