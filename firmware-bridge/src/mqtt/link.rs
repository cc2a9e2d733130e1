//! The gateway's end of one connection, with no socket: packets go in, and what may be sent comes out.
//!
//! A turn has four steps. [`take`](Link::take) acts on packets in memory, without waiting. [`store`](Link::store)
//! writes their records. [`flush`](Link::flush) waits until all that the replies vouch for is durable.
//! [`deliver`](Link::deliver) adds what the client has subscribed to.

mod publish;

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::{Now, throttled};
use dormouse_node::{Error, Pace, Partition, Pending, Principal};
use dormouse_records::Codec;
use mqtt_proto::Protocol;

use self::publish::Doubtful;
use super::broker::Broker;
use super::output::{Output, Step};
use super::packet::{Connect, Frame, Packet, Reason, ensure};
use super::presence::MAX_EXPIRY_S;
use super::queue::{Appetite, MAX_WINDOW, is_full};
use super::receipts::{Receipt, Verdict};
use super::session::{Line, Session};
use crate::intake::Parcels;

const MAX_CLIENT_ID_BYTES: usize = 256;
const PACKET_ID_NOT_FOUND: u8 = 0x92;

pub(super) struct Link {
    pub(super) broker: Rc<Broker>,
    pub(super) session: Rc<Session>,
    pub(super) line: Rc<Line>,
    pub(super) is_v5: bool,
    keep_alive_s: u16,
    appetite: Appetite,
    pace: Pace,
    spare: Cell<(Vec<u8>, Vec<Pending>)>,
}

/// What some packets have led to.
pub(super) struct Turn {
    pub(super) out: Output,
    pub(super) end: Option<End>,
    pub(super) parcels: Parcels,
    /// The records of QoS 2 in a persistent session, by their place among the parcels.
    receipts: Vec<(usize, Rc<Receipt>)>,
    /// The last message, if its record is a dead letter that may find no room.
    doubtful: Option<Box<Doubtful>>,
    unflushed: Vec<Pending>,
    must_save: bool,
    flush_by: Instant,
}

/// Why a connection ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    /// The client has said goodbye, or has gone.
    Left,
    Closed(Reason),
}

impl Link {
    /// The turn holds the CONNACK.
    pub(super) fn open(
        broker: Rc<Broker>,
        mut connect: Connect,
        principal: Principal,
    ) -> Result<(Self, Turn), Reason> {
        let (is_v5, is_unnamed) = (connect.is_v5(), connect.client_id.is_empty());
        let is_valid = connect.client_id.len() <= MAX_CLIENT_ID_BYTES && !connect.client_id.contains('\0');
        ensure(is_valid && (is_v5 || connect.clean_start || !is_unnamed), Reason::ClientId)?;
        if is_unnamed {
            connect.client_id =
                format!("dormouse-{:016x}", getrandom::u64().map_err(|_| Reason::Busy)?).into();
        }
        let (line, now) = (Rc::<Line>::default(), Instant::now());
        let (session, is_resumed) = broker.attach(&connect, principal, line.clone())?;
        let appetite = Appetite {
            window: connect.receive_max.min(MAX_WINDOW),
            max_packet_bytes: connect.max_packet_bytes,
        };
        let (keep_alive_s, pace) = (connect.keep_alive_s, Pace::new(now));
        let link =
            Self { broker, session, line, is_v5, keep_alive_s, appetite, pace, spare: Cell::default() };
        link.heard(now);

        let mut turn = link.new_turn(now);
        // A clean start may have ended a persistent session, whose receipts must not come back.
        turn.must_save = true;
        turn.out.welcome(
            is_resumed && connect.level != Protocol::V310 as u8,
            is_unnamed.then_some(&connect.client_id),
            (connect.expiry_s > MAX_EXPIRY_S).then_some(MAX_EXPIRY_S),
        );
        Ok((link, turn))
    }

    /// Acts on whole packets, until they run out or the turn has had enough.
    pub(super) fn take(&self, input: &mut &[u8]) -> Turn {
        let (now, mut time) = (Instant::now(), None);
        let mut turn = self.new_turn(now);
        turn.end = self.line.cut.get().map(End::Closed);
        while turn.end.is_none() {
            let untaken = *input;
            let packet = match Frame::take(input) {
                Ok(None) => break,
                Ok(Some(frame)) => frame.decode(self.is_v5),
                Err(reason) => Err(reason),
            };
            // A release that does not wait for its PUBREC must still come after the record.
            if let Ok(Packet::Release(id)) = packet
                && turn.receipts.iter().any(|(_, receipt)| receipt.id == id)
            {
                *input = untaken;
                break;
            }
            // A subscription can mean a search of all retained messages.
            let is_costly = matches!(packet, Ok(Packet::Subscribe { .. }));
            let time = *time.get_or_insert_with(|| {
                self.heard(now);
                self.broker.node.clock().now()
            });
            if let Err(reason) = packet.and_then(|packet| self.act(packet, (now, time), &mut turn)) {
                turn.end = Some(End::Closed(reason));
            }
            let must_store = turn.doubtful.is_some() || turn.parcels.are_ample();
            if is_costly || must_store || self.broker.saved.is_backlogged() {
                turn.must_save |= self.broker.saved.is_backlogged();
                break;
            }
        }
        if time.is_some() {
            turn.flush_by = self.pace.sent(now);
        }
        turn
    }

    /// Appends the turn's records.
    pub(super) async fn store(&self, turn: &mut Turn) {
        let node = &self.broker.node;
        if let Some(doubtful) = turn.doubtful.take()
            && let Err(error) = Box::pin(self.settle(&doubtful, turn)).await
        {
            return self.fail(turn, &error);
        }
        let verdicts = match turn.receipts.is_empty() {
            true => Ok(Vec::new()),
            false => Box::pin(self.claim(turn)).await,
        };
        let mut verdicts = match verdicts {
            Ok(verdicts) => verdicts.into_iter().peekable(),
            Err(error) => return self.fail(turn, &error),
        };
        turn.unflushed.reserve_exact(turn.parcels.list.len());
        for (place, parcel) in std::mem::take(&mut turn.parcels.list).into_iter().enumerate() {
            let is_owed = parcel.is_owed;
            let (partition, producer) = match verdicts.next_if(|(claimed, ..)| *claimed == place) {
                Some((_, _, Verdict::Released)) => {
                    // Its record may never have been written, so nothing may vouch for it.
                    turn.out.bytes.clear();
                    turn.end = Some(End::Closed(self.line.cut.get().unwrap_or(Reason::Protocol)));
                    continue;
                }
                Some((_, _, Verdict::Written(pending))) => {
                    turn.unflushed.push(pending);
                    continue;
                }
                Some((_, partition, Verdict::Write(producer))) => (Ok(partition), Some(producer)),
                None => (parcel.partition(node).await, None),
            };
            let append = async {
                let (partition, batch) = (partition?, parcel.batch.finish(Codec::None, producer));
                let is_same = |other: &Partition| {
                    other.index() == partition.index() && other.topic_name() == partition.topic_name()
                };
                // A new leader may lack the earlier record, whose resend would then come after this one.
                match turn.unflushed.iter().rfind(|earlier| is_same(earlier.partition())) {
                    Some(earlier) => Box::pin(earlier.append_next(batch)).await,
                    None => node.append_ascending(&partition, batch).await,
                }
            };
            let appended = append.await;
            match appended {
                Ok(pending) if is_owed => turn.unflushed.push(pending),
                Ok(_unflushed) => {}
                Err(error) if is_owed => return self.fail(turn, &error),
                Err(error) => throttled!(
                    Warn,
                    "a message of QoS 0 from {:?} is not stored: {error}",
                    self.session.client_id()
                ),
            }
        }
        if !turn.unflushed.is_empty() {
            node.commit_by(turn.flush_by);
        }
    }

    /// Waits until the turn's replies are true.
    pub(super) async fn flush(&self, turn: &mut Turn) {
        let mut outcome = match turn.must_save {
            true => Box::pin(self.broker.saved.durable(turn.flush_by)).await,
            false => Ok(()),
        };
        for pending in &turn.unflushed {
            let mut flushed = pin!(pending.committed_in_time());
            let flushed = poll_fn(|context| {
                // Messages for this client must not wait behind a flush that it was in no hurry for.
                if self.line.has_news.get() {
                    self.broker.node.commit_by(Instant::now());
                }
                self.line.listen(context);
                flushed.as_mut().poll(context)
            });
            outcome = outcome.and(flushed.await.map(drop));
        }
        match outcome {
            Err(error) => self.fail(turn, &error),
            Ok(()) if turn.unflushed.is_empty() => {}
            Ok(()) => self.pace.answered(Instant::now()),
        }
    }

    /// Adds the messages that the client can take. All of the output may then be sent.
    pub(super) async fn deliver(&self, turn: &mut Turn) {
        if turn.end.is_none() && self.line.cut.get().is_none() {
            let Broker { shares, saved, .. } = &*self.broker;
            let places = (shares, saved, self.broker.shelf(&self.session));
            let must_save = self.session.state().queue.send(&mut turn.out, self.appetite, places);
            self.line.has_news.set(is_full(&turn.out));
            if must_save && let Err(error) = Box::pin(saved.durable(Instant::now())).await {
                self.fail(turn, &error);
            }
        }
    }

    /// Keeps the turn's buffers for the next, if they are small. A fleet's would otherwise all be allocated, and then
    /// all be freed, around each flush, which is the allocator's slowest case.
    pub(super) fn recycle(&self, turn: Turn) {
        let Turn { out: Output { mut bytes, .. }, mut unflushed, .. } = turn;
        if bytes.capacity() <= 16 && unflushed.capacity() <= 1 {
            bytes.clear();
            unflushed.clear();
            self.spare.set((bytes, unflushed));
        }
    }

    /// Lets go of the session, unless that has let go first.
    pub(super) fn leave(&self) {
        if self.line.cut.get().is_none() {
            self.broker.detach(&self.session, Reason::Timeout);
        }
    }

    /// A client that is silent for one and a half times its keep-alive counts as gone.
    fn heard(&self, now: Instant) {
        let patience = Duration::from_millis(u64::from(self.keep_alive_s) * 1500);
        self.line.deadline.set((self.keep_alive_s > 0).then(|| now + patience));
    }

    fn new_turn(&self, flush_by: Instant) -> Turn {
        let (bytes, unflushed) = self.spare.take();
        Turn {
            out: Output { bytes, ..Output::new(self.is_v5) },
            end: None,
            parcels: Parcels::default(),
            receipts: Vec::new(),
            doubtful: None,
            unflushed,
            must_save: false,
            flush_by,
        }
    }

    fn act(&self, packet: Packet, times: (Instant, Now), turn: &mut Turn) -> Result<(), Reason> {
        let Self { broker, session, .. } = self;
        let shelf = broker.shelf(session);
        let code = |is_known| if is_known { 0 } else { PACKET_ID_NOT_FOUND };
        match packet {
            Packet::Publish(id, message) => return self.publish(id, &message, times, turn),
            Packet::Ping => {
                turn.out.pong();
                return Ok(());
            }
            Packet::Done(id) => {
                session.state().queue.done(id, shelf);
                return Ok(());
            }
            Packet::Received(id) => {
                turn.out.step(Step::Release, id, code(session.state().queue.received(id, shelf)))
            }
            Packet::Release(id) => turn.out.step(Step::Complete, id, code(self.release(id))),
            Packet::Subscribe { id, identifier, filters } => {
                let (mut outcomes, mut allowance) = (Vec::new(), broker.retained.borrow().search_allowance());
                for (filter, options) in &filters {
                    let outcome = broker.subscribe(session, filter, *options, identifier, &mut allowance);
                    outcomes.push(outcome.inspect_err(|reason| {
                        throttled!(
                            Warn,
                            "MQTT client {:?} cannot subscribe to {:?}: {reason}",
                            session.client_id(),
                            &**filter
                        )
                    }));
                }
                turn.out.subscribed(id, &outcomes);
            }
            Packet::Unsubscribe(id, filters) => {
                let mut subscriptions = broker.subscriptions.borrow_mut();
                let existed: Vec<_> =
                    filters.iter().map(|it| subscriptions.remove(session, it, shelf)).collect();
                turn.out.unsubscribed(id, &existed);
            }
            Packet::Disconnect { keeps_will, expiry_s } => {
                if let Some(expiry_s) = expiry_s {
                    ensure(expiry_s == 0 || session.state().expiry_s > 0, Reason::Protocol)?;
                    session.state().expiry_s = expiry_s.min(MAX_EXPIRY_S);
                    broker.save(session);
                }
                session.state().will.take_if(|_| !keeps_will);
                turn.end = Some(End::Left);
                return Ok(());
            }
        }
        // Even if nothing has changed: an earlier connection may have made the change, and gone before it was flushed.
        turn.must_save |= session.is_persistent;
        Ok(())
    }

    /// Makes the receipts durable, each with the place of its record.
    async fn claim(&self, turn: &Turn) -> Result<Vec<(usize, Partition, Verdict)>, Error> {
        let (Broker { node, stamps, saved, .. }, mut verdicts) = (&*self.broker, Vec::new());
        for (place, receipt) in &turn.receipts {
            let partition = turn.parcels.list[*place].partition(node).await?;
            let verdict = receipt.claim(node, &partition, stamps, self.broker.shelf(&self.session)).await?;
            verdicts.push((*place, partition, verdict));
        }
        saved.durable(turn.flush_by).await.map(|()| verdicts)
    }

    /// Closing makes a persistent client send it all again, whereas a refusal would make it give the message up.
    #[inline(never)]
    fn fail(&self, turn: &mut Turn, error: &Error) {
        throttled!(Warn, "cannot store the messages of MQTT client {:?}: {error}", self.session.client_id());
        turn.out.bytes.clear();
        turn.unflushed.clear();
        turn.end =
            Some(End::Closed(if matches!(error, Error::DiskFull) { Reason::Quota } else { Reason::Busy }));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.leave();
    }
}
