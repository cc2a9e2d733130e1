//! The state that all connections share, and the way of a message to its subscribers. It lives on the coordinator.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Instant;

use dormouse_base::{Now, throttled};
use dormouse_node::{Node, Operation, Principal, Resource};
use event_listener::Event;
use mqtt_proto::v5::{RetainHandling, SubscriptionOptions};

use super::filter::is_filter;
use super::memory::{Share, Shares};
use super::message::Message;
use super::packet::{Reason, ensure};
use super::queue::{Content, Terms};
use super::receipts::Stamps;
use super::retained::RetainedMessages;
use super::rules::{Rule, Rules, Store};
use super::saved::{Kind, Saved, Shelf};
use super::session::{Session, State, Will};
use super::subscriptions::{Options, Subscriptions};
use crate::intake::{Origin, Parcels, Shaper};

/// The field, or header, that holds the MQTT topic when the device's name is only a part of it.
const TOPIC_FIELD: &str = "mqtt_topic";

pub(super) struct Broker {
    pub(super) node: Node,
    pub(super) rules: Rc<Rules>,
    pub(super) shares: Shares,
    pub(super) saved: Saved,
    pub(super) sessions: RefCell<HashMap<Rc<str>, Rc<Session>>>,
    pub(super) next_session: Cell<u64>,
    pub(super) subscriptions: RefCell<Subscriptions>,
    pub(super) retained: RefCell<RetainedMessages>,
    pub(super) stamps: Stamps,
    /// Wills that subscribers have had, and that have yet to become records.
    pub(super) unstored_wills: RefCell<Vec<Will>>,
    pub(super) will_published: Event,
    shaper: RefCell<Shaper>,
    /// Every connection is read into this.
    pub(super) read_buffer: Cell<Vec<u8>>,
}

impl Broker {
    pub(super) fn new(node: Node, rules: Rc<Rules>, saved: Saved) -> Self {
        Self {
            shares: Shares::new(&node.memory().sessions),
            shaper: Shaper::new(node.gateway_name()).into(),
            node,
            rules,
            saved,
            sessions: RefCell::default(),
            next_session: Cell::new(0),
            subscriptions: RefCell::default(),
            retained: RefCell::default(),
            stamps: Stamps::default(),
            unstored_wills: RefCell::default(),
            will_published: Event::new(),
            read_buffer: Cell::default(),
        }
    }

    pub(super) fn shelf(&self, session: &Session) -> Shelf<'_> {
        Shelf { saved: session.is_persistent.then_some(&self.saved), session: session.number }
    }

    pub(super) fn share(&self, is_persistent: bool) -> &Share {
        if is_persistent { &self.shares.lasting } else { &self.shares.passing }
    }

    /// The rule for a message to `topic`, if `principal` may publish one.
    pub(super) fn rule_for(&self, principal: &Principal, topic: &str) -> Result<&Rule, Reason> {
        let rule = self.rules.of(topic);
        let may_write = self.node.permits(principal, Operation::Write, Resource::Topic(&rule.topic));
        ensure(may_write, Reason::NotAuthorized).map(|()| rule)
    }

    /// Makes the message's record, unless its rule stores nothing.
    pub(super) fn record(&self, message: &Message, rule: &Rule, now: Now, parcels: &mut Parcels) {
        let (&Message { topic, payload, .. }, device) = (message, rule.device(message.topic));
        let detail = device.map(|_| (TOPIC_FIELD, topic));
        let origin = Origin { device: device.unwrap_or(topic), topic: &rule.topic, detail, now };
        match rule.store {
            Store::Flat => self
                .shaper
                .borrow_mut()
                .shape(parcels, origin, payload, &mut |object| object.put_message(payload)),
            Store::Raw => parcels.push_raw(origin, payload),
            Store::Nothing => {}
        }
    }

    /// Retains the message if it asks for that, and queues it for its subscribers. Returns whether any of that is saved.
    pub(super) fn route(&self, message: &Message, rule: &Rule, sender: &Session, now: Instant) -> bool {
        let subscriptions = self.subscriptions.borrow();
        let mut matches = subscriptions.matching(message.topic);
        matches.retain(|found| !(found.options.no_local && found.session.number == sender.number));
        if matches.is_empty() && !message.retain {
            return false;
        }
        let (kept, mut is_saved) = (message.keep(now), message.retain);
        if message.retain {
            self.retained.borrow_mut().set(&kept, now, &self.shares.retained, &self.saved);
        }
        for found in matches.chunk_by(|one, other| one.session.number == other.session.number) {
            let (session, mut terms) = (&found[0].session, Terms::default());
            for Options { max_qos, retain_as_published, identifier, .. } in found.iter().map(|it| it.options)
            {
                terms.qos = terms.qos.max(max_qos.min(message.qos));
                terms.retain |= retain_as_published && message.retain;
                terms.identifiers.extend(identifier);
            }
            let mut state = session.state();
            if (terms.qos > 0 || state.line.is_some()) && self.may_read(&state.principal, &rule.topic) {
                is_saved |= terms.qos > 0 && session.is_persistent;
                self.enqueue(session, &mut state, Content::Message(kept.clone()), terms);
            }
        }
        is_saved
    }

    /// Returns the QoS that is granted. The search for retained messages is paid for out of `allowance`.
    pub(super) fn subscribe(
        &self,
        session: &Rc<Session>,
        filter: &str,
        asked: SubscriptionOptions,
        identifier: Option<u32>,
        allowance: &mut usize,
    ) -> Result<u8, Reason> {
        ensure(is_filter(filter), Reason::Filter)?;
        ensure(!filter.starts_with("$share/"), Reason::SharedSubscription)?;
        ensure(*allowance > 0, Reason::Quota)?;
        let principal = session.state().principal.clone();
        let may_read = |topic: &str| self.may_read(&principal, topic);
        ensure(self.rules.may_deliver(filter, &may_read), Reason::NotAuthorized)?;

        let SubscriptionOptions { max_qos, no_local, retain_as_published, retain_handling } = asked;
        let options = Options { max_qos: max_qos as u8, no_local, retain_as_published, identifier };
        let share = self.share(session.is_persistent);
        let is_new =
            self.subscriptions.borrow_mut().add(session, filter, options, share).ok_or(Reason::Quota)?;
        self.shelf(session).put(Kind::Subscription, filter.as_bytes(), &options);

        let wants_retained = match retain_handling {
            RetainHandling::SendAtSubscribe => true,
            RetainHandling::SendAtSubscribeIfNotExist => is_new,
            RetainHandling::DoNotSend => false,
        };
        for retained in self.retained.borrow().matching(filter, allowance).take_while(|_| wants_retained) {
            if may_read(&self.rules.of(&retained.topic).topic) {
                let identifiers = identifier.into_iter().collect();
                let terms = Terms { qos: retained.qos.min(options.max_qos), retain: true, identifiers };
                let content = Content::Retained(Rc::downgrade(retained));
                if !self.enqueue(session, &mut session.state(), content, terms) {
                    break;
                }
            }
        }
        Ok(options.max_qos)
    }

    fn may_read(&self, principal: &Principal, topic: &str) -> bool {
        self.node.allows(principal, Operation::Read, Resource::Topic(topic))
    }

    /// Returns whether there was room.
    #[inline(never)]
    fn enqueue(&self, session: &Session, state: &mut State, content: Content, terms: Terms) -> bool {
        let is_queued = state.queue.push(content, terms, &self.shares.queues, self.shelf(session));
        if !is_queued {
            throttled!(Warn, "MQTT client {:?} is too far behind, and misses a message", session.client_id());
        } else if let Some(line) = &state.line {
            line.ring();
        }
        is_queued
    }
}
