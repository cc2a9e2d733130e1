//! Builds the broker from its table, after a restart or a failover.

use std::rc::Rc;
use std::time::Instant;

use dormouse_node::{Error, Node};

use super::broker::Broker;
use super::message::Kept;
use super::queue::{Content, SavedEntry};
use super::receipts::Receipt;
use super::rules::Rules;
use super::saved::{Kind, Saved, split_key};
use super::session::{SavedSession, Session};

/// Why an entry was not restored.
enum Left {
    /// It is of no use, and is deleted.
    Over,
    NoRoom,
}

impl Broker {
    pub(super) async fn restore(node: Node, rules: Rc<Rules>) -> Result<Self, Error> {
        let saved = Saved::open(&node).await?;
        let broker = Self::new(node, rules, saved);
        // Keys are in order, so sessions come first, and by number.
        let mut sessions = Vec::new();
        for key in broker.saved.table.keys(|_| true) {
            let value = broker.saved.table.get(&key).unwrap_or_default();
            let outcome = match key[0] {
                kind if kind == Kind::Session as u8 => {
                    broker.restore_session(&key, &value).await?.map(|session| sessions.push(session))
                }
                kind if kind == Kind::Retained as u8 => broker.restore_retained(&value),
                kind if kind <= Kind::Receipt as u8 => broker.restore_part(&sessions, &key, &value),
                // From a later release, which may come back.
                _ => Ok(()),
            };
            match outcome {
                Ok(()) => {}
                Err(Left::Over) => broker.saved.set(key, None),
                // Dropping it would break a promise, so connections must leave, or the budget be raised.
                Err(Left::NoRoom) => return Err(Error::TableFull),
            }
        }
        if broker.saved.table.is_damaged() {
            log::error!(
                "MQTT's table is damaged: some state is lost, and a message of QoS 2 may be stored twice"
            );
        }
        Ok(broker)
    }

    async fn restore_session(&self, key: &[u8], value: &[u8]) -> Result<Result<Rc<Session>, Left>, Error> {
        let (Some((number, _)), Ok((name, user, expiry_s))) =
            (split_key(key), postcard::from_bytes::<SavedSession>(value))
        else {
            return Ok(Err(Left::Over));
        };
        self.next_session.set(number + 1);
        let Some(principal) = self.node.recall(&user).await?.filter(|_| expiry_s > 0) else {
            return Ok(Err(Left::Over));
        };
        let session =
            Session::new(number, name, principal, expiry_s, &self.shares.lasting).ok_or(Left::NoRoom);
        Ok(session
            .inspect(|session| _ = self.sessions.borrow_mut().insert(session.name.clone(), session.clone())))
    }

    fn restore_retained(&self, value: &[u8]) -> Result<(), Left> {
        let now = Instant::now();
        let kept = Kept::restore(value, now).ok_or(Left::Over)?;
        self.retained.borrow_mut().index(&kept, now, &self.shares.retained).then_some(()).ok_or(Left::NoRoom)
    }

    fn restore_part(&self, sessions: &[Rc<Session>], key: &[u8], value: &[u8]) -> Result<(), Left> {
        let (number, name) = split_key(key).ok_or(Left::Over)?;
        let found = sessions.binary_search_by_key(&number, |session| session.number);
        let session = &sessions[found.map_err(|_| Left::Over)?];
        let had_room = if key[0] == Kind::Subscription as u8 {
            let (filter, options) =
                str::from_utf8(name).ok().zip(postcard::from_bytes(value).ok()).ok_or(Left::Over)?;
            self.subscriptions.borrow_mut().add(session, filter, options, &self.shares.lasting).is_some()
        } else if key[0] == Kind::Queued as u8 {
            let (place, (terms, message)) =
                name.try_into().ok().zip(postcard::from_bytes::<SavedEntry>(value).ok()).ok_or(Left::Over)?;
            let kept =
                message.map(|bytes| Kept::restore(bytes, Instant::now()).ok_or(Left::Over)).transpose()?;
            let (content, shelf) = (kept.map_or(Content::Release, Content::Message), self.shelf(session));
            session.state().queue.restore(
                u64::from_be_bytes(place),
                content,
                terms,
                &self.shares.queues,
                shelf,
            )
        } else if self.saved.table.is_damaged() {
            // Its release may be what was lost, and then it would swallow a new reading.
            return Err(Left::Over);
        } else {
            let (id, claim) = name.try_into().ok().zip(postcard::from_bytes(value).ok()).ok_or(Left::Over)?;
            let receipt = Receipt::new(u16::from_be_bytes(id), claim, &self.shares.receipts);
            receipt.map(|receipt| session.state().receipts.push(receipt)).is_some()
        };
        had_room.then_some(()).ok_or(Left::NoRoom)
    }
}
