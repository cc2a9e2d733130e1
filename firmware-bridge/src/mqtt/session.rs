//! What the gateway knows of one client id, and the line to its connection.

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use dormouse_node::{Principal, Remembered};

use super::memory::{Charge, SAVED_BYTES, Share};
use super::message::Kept;
use super::packet::Reason;
use super::queue::Queue;
use super::receipts::Receipt;

/// With its line, and its place in the table of sessions.
const SESSION_BYTES: usize = size_of::<Session>() + size_of::<Line>() + 96;
/// A user's name and keys.
const USER_BYTES: usize = 256;

pub(super) struct Session {
    pub(super) number: u64,
    /// Its user's name, a zero and its client id, so that no user can take over another's session.
    pub(super) name: Rc<str>,
    /// Whether it was made to outlast its connection, and so is saved.
    pub(super) is_persistent: bool,
    state: RefCell<State>,
    _memory: Charge,
}

pub(super) struct State {
    pub(super) principal: Principal,
    /// How long it outlasts its connection.
    pub(super) expiry_s: u32,
    pub(super) line: Option<Rc<Line>>,
    /// When its last connection ended, or it was restored.
    pub(super) left: Instant,
    pub(super) will: Option<Box<Will>>,
    /// The keys of its subscriptions.
    pub(super) subscriptions: Vec<Rc<[u8]>>,
    pub(super) receipts: Vec<Rc<Receipt>>,
    pub(super) queue: Queue,
}

/// A session as it is saved: its name, its user and its expiry.
pub(super) type SavedSession<'a> = (&'a str, Remembered, u32);

pub(super) struct Will {
    pub(super) message: Kept,
    pub(super) delay_s: u32,
    pub(super) _memory: Charge,
}

impl Session {
    /// `None` if there is no room.
    pub(super) fn new(
        number: u64,
        name: &str,
        principal: Principal,
        expiry_s: u32,
        share: &Share,
    ) -> Option<Rc<Self>> {
        let (is_persistent, user_bytes) = (expiry_s > 0, principal.user_name().map_or(0, |_| USER_BYTES));
        let saved_bytes = if is_persistent { SAVED_BYTES + name.len() + user_bytes / 2 } else { 0 };
        let _memory = share.take(SESSION_BYTES + name.len() + user_bytes + saved_bytes)?;
        let state = RefCell::new(State {
            principal,
            expiry_s,
            line: None,
            left: Instant::now(),
            will: None,
            subscriptions: Vec::new(),
            receipts: Vec::new(),
            queue: Queue::default(),
        });
        Some(Rc::new(Self { number, name: name.into(), is_persistent, state, _memory }))
    }

    pub(super) fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    pub(super) fn client_id(&self) -> &str {
        self.name.split_once('\0').map_or("", |(_, id)| id)
    }
}

/// How the rest of the broker reaches a connection's task.
#[derive(Default)]
pub(super) struct Line {
    waker: Cell<Option<Waker>>,
    /// There may be messages to send.
    pub(super) has_news: Cell<bool>,
    /// The session has let go of the connection.
    pub(super) cut: Cell<Option<Reason>>,
    /// When the connection counts as dead.
    pub(super) deadline: Cell<Option<Instant>>,
}

impl Line {
    pub(super) fn ring(&self) {
        self.has_news.set(true);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Has the next ring wake this task.
    pub(super) fn listen(&self, context: &Context) {
        let known = self.waker.take().filter(|known| known.will_wake(context.waker()));
        self.waker.set(known.or_else(|| Some(context.waker().clone())));
    }

    /// Waits until a ring has made `is_met` true.
    pub(super) fn until(&self, is_met: fn(&Self) -> bool) -> impl Future<Output = ()> {
        poll_fn(move |context| {
            if is_met(self) {
                return Poll::Ready(());
            }
            self.listen(context);
            Poll::Pending
        })
    }
}
