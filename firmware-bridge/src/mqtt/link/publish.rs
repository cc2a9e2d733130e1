//! Accepts or refuses a PUBLISH. One that is refused reaches no subscriber, and leaves no record and no receipt.

use std::rc::Rc;
use std::time::Instant;

use dormouse_base::Now;
use dormouse_node::Error;

use super::{End, Link, Turn};
use crate::intake::Parcel;
use crate::mqtt::message::{Kept, Message};
use crate::mqtt::output::Step;
use crate::mqtt::packet::{Reason, ensure};
use crate::mqtt::receipts::{MAX_RECEIPTS, RECEIVE_MAX, Receipt};
use crate::mqtt::rules::{Rule, Store};

/// A message of QoS 1 or 2 whose dead letter is in the turn's last parcel. It has been neither routed nor answered.
pub(super) struct Doubtful {
    id: u16,
    message: Kept,
}

impl Link {
    pub(super) fn publish(
        &self,
        id: u16,
        message: &Message,
        (now, time): (Instant, Now),
        turn: &mut Turn,
    ) -> Result<(), Reason> {
        let Self { broker, session, .. } = self;
        let rule = broker.rule_for(&session.state().principal, message.topic);
        let rule = match rule {
            Ok(rule) => rule,
            Err(reason) => return self.refuse(id, message, reason, turn),
        };
        let is_repeat = message.qos == 2 && self.receipt(id).is_some();
        // A persistent session's repeat is made into a record too, since the first may never have been stored.
        let has_record = !matches!(rule.store, Store::Nothing) && (!is_repeat || session.is_persistent);
        if has_record {
            if message.qos == 2 {
                turn.parcels.close_last();
            }
            broker.record(message, rule, time, &mut turn.parcels);
            let is_dead_letter = turn.parcels.list.last().is_some_and(Parcel::is_dead_letter);
            if is_dead_letter && message.qos > 0 && !is_repeat {
                turn.doubtful = Some(Box::new(Doubtful { id, message: message.keep(now) }));
                return Ok(());
            }
        }
        self.accept(id, message, (rule, has_record), now, turn)
    }

    /// Accepts the message if dead letters have room, and else refuses it alone.
    pub(super) async fn settle(&self, doubtful: &Doubtful, turn: &mut Turn) -> Result<(), Error> {
        let has_room = self.broker.node.room_for_dead_letter().await?.is_some();
        let (id, message) = (doubtful.id, doubtful.message.message());
        let outcome = if has_room && self.line.cut.get().is_none() {
            self.accept(id, &message, (self.broker.rules.of(message.topic), true), Instant::now(), turn)
        } else {
            turn.parcels.list.pop();
            self.line.cut.get().map_or_else(|| self.refuse(id, &message, Reason::Quota, turn), Err)
        };
        turn.end = outcome.err().map(End::Closed).or(turn.end);
        Ok(())
    }

    /// Frees a packet id of QoS 2. Returns whether it was in use.
    pub(super) fn release(&self, id: u16) -> bool {
        let Self { broker, session, .. } = self;
        let receipts = &mut session.state().receipts;
        let Some(at) = receipts.iter().position(|receipt| receipt.id == id) else { return false };
        receipts.remove(at).release(&broker.stamps, broker.shelf(session));
        true
    }

    /// Routes and answers a message. Its record, if it has one, is in the last parcel, and at QoS 2 is alone there.
    fn accept(
        &self,
        id: u16,
        message: &Message,
        (rule, has_record): (&Rule, bool),
        now: Instant,
        turn: &mut Turn,
    ) -> Result<(), Reason> {
        let Self { broker, session, .. } = self;
        let mut is_repeat = false;
        if message.qos == 2 {
            let known = self.receipt(id);
            is_repeat = known.is_some();
            let receipt = known.map_or_else(|| self.new_receipt(id), Ok);
            let receipt = receipt.inspect_err(|_| _ = turn.parcels.list.pop_if(|_| has_record))?;
            turn.must_save |= session.is_persistent;
            if session.is_persistent && has_record {
                turn.parcels.close_last();
                turn.receipts.push((turn.parcels.list.len() - 1, receipt));
            }
        }
        let is_saved = !is_repeat && broker.route(message, rule, session, now);
        if message.qos > 0 {
            turn.must_save |= is_saved;
            if let Some(parcel) = turn.parcels.list.last_mut().filter(|_| has_record) {
                parcel.is_owed = true;
            }
            turn.out.step(answer_to(message), id, 0);
        }
        Ok(())
    }

    fn refuse(&self, id: u16, message: &Message, reason: Reason, turn: &mut Turn) -> Result<(), Reason> {
        // Version 3 has no way to refuse one message, and an acknowledgement would say that it is stored.
        ensure(self.is_v5 && message.qos > 0, reason)?;
        if message.qos == 2 {
            // No PUBREL follows a refusal, so an earlier try's receipt would swallow the next message of this id.
            self.release(id);
            turn.must_save |= self.session.is_persistent;
        }
        turn.out.step(answer_to(message), id, reason as u8);
        Ok(())
    }

    fn receipt(&self, id: u16) -> Option<Rc<Receipt>> {
        self.session.state().receipts.iter().find(|receipt| receipt.id == id).cloned()
    }

    fn new_receipt(&self, id: u16) -> Result<Rc<Receipt>, Reason> {
        let Self { broker, session, .. } = self;
        let receipts = &mut session.state().receipts;
        let limit = if self.is_v5 { RECEIVE_MAX.into() } else { MAX_RECEIPTS };
        ensure(receipts.len() < limit, Reason::ReceiveMaximum)?;
        let share = if session.is_persistent { &broker.shares.receipts } else { &broker.shares.passing };
        let receipt = Receipt::new(id, None, share).ok_or(Reason::Quota)?;
        receipt.save(broker.shelf(session));
        receipts.push(receipt.clone());
        Ok(receipt)
    }
}

fn answer_to(message: &Message) -> Step {
    if message.qos == 2 { Step::Received } else { Step::Ack }
}
