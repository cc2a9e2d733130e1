//! MQTT's shares of the pool of sessions. Each has a limit of its own, so that filling one leaves room for the others.

use std::cell::RefCell;
use std::rc::Rc;

use dormouse_base::{Budget, Grant};
use dormouse_net::tls::RECORDS_SHARE;

/// What a state table's entry costs, with its key.
pub(super) const SAVED_BYTES: usize = 136;
/// MQTT holds memory for long, so it leaves one part in this many of the pool: twice what a TLS handshake must find free.
const KEPT_SHARE: usize = RECORDS_SHARE / 2;

/// How much more of the pool MQTT may take.
pub(super) fn room_bytes(pool: &Budget) -> usize {
    pool.free_bytes().saturating_sub(pool.capacity_bytes() / KEPT_SHARE)
}

pub(super) struct Shares {
    /// Sessions that end with their connection, with their subscriptions and wills.
    pub(super) passing: Share,
    /// Persistent sessions, with theirs.
    pub(super) lasting: Share,
    /// Their receipts. It includes `lasting`, and a part that abandoned sessions therefore cannot fill.
    pub(super) receipts: Share,
    pub(super) retained: Share,
    /// Messages that wait for a subscriber.
    pub(super) queues: Share,
    /// Packets that have come in part.
    pub(super) input: Share,
    /// The part of that which those longer than one read may take.
    pub(super) large_input: Share,
    /// Packets that a subscriber is slow to take.
    pub(super) output: Share,
}

impl Shares {
    pub(super) fn new(pool: &Budget) -> Self {
        let eighths = |count| Share::new(pool, pool.capacity_bytes() / 8 * count);
        let (receipts, input) = (eighths(2), eighths(2));
        Self {
            passing: eighths(4),
            lasting: receipts.part(6),
            receipts,
            retained: eighths(3),
            queues: eighths(2),
            large_input: input.part(7),
            input,
            output: eighths(2),
        }
    }
}

/// Takes from the pool only what is in use.
pub(super) struct Share {
    state: Rc<State>,
    limit_bytes: usize,
}

struct State {
    pool: Budget,
    taken: RefCell<Grant>,
}

/// Bytes of a share. Dropping it gives them back.
pub(super) struct Charge {
    state: Rc<State>,
    bytes: usize,
}

impl Share {
    fn new(pool: &Budget, limit_bytes: usize) -> Self {
        let taken = pool.try_take(0).expect("nobody waits for this pool").into();
        Self { state: Rc::new(State { pool: pool.clone(), taken }), limit_bytes }
    }

    /// The same share, for takers that must stop once so many eighths of it are in use.
    fn part(&self, eighths: usize) -> Self {
        Self { state: self.state.clone(), limit_bytes: self.limit_bytes / 8 * eighths }
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.limit_bytes.saturating_sub(self.state.taken.borrow().bytes()).min(room_bytes(&self.state.pool))
    }

    pub(super) fn take(&self, bytes: usize) -> Option<Charge> {
        let total_bytes = self.state.taken.borrow().bytes() + bytes;
        let is_taken = bytes <= self.free_bytes() && self.state.taken.borrow_mut().try_resize(total_bytes);
        is_taken.then(|| Charge { state: self.state.clone(), bytes })
    }
}

impl Charge {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut taken = self.state.taken.borrow_mut();
        let left_bytes = taken.bytes() - self.bytes;
        taken.shrink_to(left_bytes);
    }
}
