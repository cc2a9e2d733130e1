//! Clients come and go: sessions begin, are taken over and expire, and wills are published.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::throttled;
use dormouse_node::Principal;
use dormouse_records::Codec;
use smol::Timer;

use super::broker::Broker;
use super::message::Kept;
use super::packet::{Connect, Reason};
use super::saved::Kind;
use super::session::{Line, Session, Will};
use crate::intake::Parcels;

/// Or the sessions of clients that never return would fill their share for ever.
pub(super) const MAX_EXPIRY_S: u32 = 30 * 86_400;
/// One timer serves every deadline, since setting one for each packet would cost more than storing it.
const TICK: Duration = Duration::from_secs(1);

impl Broker {
    /// Gives a new connection its session, and says whether that is an old one.
    pub(super) fn attach(
        &self,
        connect: &Connect,
        principal: Principal,
        line: Rc<Line>,
    ) -> Result<(Rc<Session>, bool), Reason> {
        let will = connect.will.as_ref().map(|&(ref encoded, delay_s)| {
            let message = Kept::restore(encoded, Instant::now()).ok_or(Reason::Malformed)?;
            self.rule_for(&principal, message.message().topic)?;
            let _memory =
                self.shares.passing.take(size_of::<Will>() + message.bytes().len()).ok_or(Reason::Quota)?;
            Ok::<_, Reason>(Box::new(Will { message, delay_s, _memory }))
        });
        let will = will.transpose()?;
        let name = format!("{}\0{}", principal.user_name().unwrap_or_default(), connect.client_id);
        let find = || self.sessions.borrow().get(&*name).cloned();
        if let Some(old) = find() {
            self.detach(&old, Reason::TakenOver);
            if connect.clean_start || self.node.is_removed(&old.state().principal) {
                self.end(&old);
            }
        }
        let (resumed, expiry_s) = (find(), connect.expiry_s.min(MAX_EXPIRY_S));
        let is_resumed = resumed.is_some();
        let new = || {
            let number = self.next_session.replace(self.next_session.get() + 1);
            Session::new(number, &name, principal.clone(), expiry_s, self.share(expiry_s > 0))
        };
        let session = resumed.or_else(new).ok_or(Reason::Quota)?;
        self.sessions.borrow_mut().insert(session.name.clone(), session.clone());
        let mut state = session.state();
        let is_changed =
            !is_resumed || state.expiry_s != expiry_s || state.principal.remember() != principal.remember();
        (state.principal, state.expiry_s, state.will, state.line) = (principal, expiry_s, will, Some(line));
        state.queue.rewind();
        drop(state);
        if is_changed {
            self.save(&session);
        }
        Ok((session, is_resumed))
    }

    pub(super) fn save(&self, session: &Session) {
        let state = session.state();
        self.shelf(session).put(
            Kind::Session,
            &[],
            &(&*session.name, state.principal.remember(), state.expiry_s),
        );
    }

    /// Parts a session from its connection, if it has one.
    #[inline(never)]
    pub(super) fn detach(&self, session: &Session, reason: Reason) {
        let now = Instant::now();
        if let Some(line) = session.state().line.take() {
            line.cut.set(Some(reason));
            line.ring();
        } else {
            return self.age(session, now);
        }
        session.state().left = now;
        self.age(session, now);
    }

    /// Lets go of every connection. No wills are published, since it is not the clients that have gone.
    pub(super) fn close(&self) {
        self.saved.close();
        for line in self.sessions.take().values().filter_map(|session| session.state().line.take()) {
            line.cut.set(Some(Reason::Busy));
            line.ring();
        }
    }

    pub(super) async fn keep_time(&self) -> Infallible {
        loop {
            Timer::after(TICK).await;
            self.tick(Instant::now());
        }
    }

    pub(super) fn tick(&self, now: Instant) {
        self.retained.borrow_mut().expire(now, &self.saved);
        let sessions: Vec<_> = self.sessions.borrow().values().cloned().collect();
        for session in sessions {
            let (is_removed, line, has_unsent) = {
                let state = session.state();
                (self.node.is_removed(&state.principal), state.line.clone(), state.queue.has_unsent())
            };
            match line {
                _ if is_removed => {
                    self.detach(&session, Reason::NotAuthorized);
                    self.end(&session);
                }
                Some(line) if line.deadline.get().is_some_and(|deadline| deadline <= now) => {
                    self.detach(&session, Reason::Timeout)
                }
                Some(line) if has_unsent => line.ring(),
                Some(_) => {}
                None => self.age(&session, now),
            }
        }
    }

    /// Stores each will that is published. Nobody could send it again, so a failure is only logged.
    pub(super) async fn store_wills(&self) -> Infallible {
        loop {
            if self.unstored_wills.borrow().is_empty() {
                self.will_published.listen().await;
            }
            for will in self.unstored_wills.take() {
                let (message, mut parcels) = (will.message.message(), Parcels::default());
                self.record(&message, self.rules.of(message.topic), self.node.clock().now(), &mut parcels);
                let Some(parcel) = parcels.list.pop() else { continue };
                let append = async {
                    let partition = parcel.partition(&self.node).await?;
                    self.node.append(&partition, parcel.batch.finish(Codec::None, None)).await
                };
                if let Err(error) = append.await {
                    throttled!(Warn, "the will for {:?} is not stored: {error}", message.topic);
                }
            }
        }
    }

    /// Does what is due for a session without a connection.
    fn age(&self, session: &Session, now: Instant) {
        let state = session.state();
        let has_passed = |seconds: u32| now.duration_since(state.left).as_secs() >= seconds.into();
        let (is_over, is_will_due) =
            (has_passed(state.expiry_s), state.will.as_ref().is_some_and(|will| has_passed(will.delay_s)));
        drop(state);
        if is_over {
            self.end(session);
        } else if is_will_due {
            self.publish_will(session);
        }
    }

    /// Doing so again does nothing.
    #[inline(never)]
    fn end(&self, session: &Session) {
        if self.sessions.borrow_mut().remove(&session.name).is_none() {
            return;
        }
        let shelf = self.shelf(session);
        self.subscriptions.borrow_mut().remove_all(session, shelf);
        self.publish_will(session);
        let mut state = session.state();
        state.queue.clear(shelf);
        state.receipts.drain(..).for_each(|receipt| receipt.release(&self.stamps, shelf));
        shelf.delete(Kind::Session, &[]);
    }

    /// Subscribers have it at once, before anything that the client's next connection publishes.
    #[inline(never)]
    fn publish_will(&self, session: &Session) {
        let Some(will) = session.state().will.take() else { return };
        let message = will.message.message();
        let Ok(rule) = self.rule_for(&session.state().principal, message.topic) else { return };
        self.route(&message, rule, session, Instant::now());
        self.unstored_wills.borrow_mut().push(*will);
        self.will_published.notify(1);
    }
}
