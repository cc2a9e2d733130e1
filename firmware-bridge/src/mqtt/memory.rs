//! MQTT's shares of the pool of sessions. Each has a limit of its own, so that filling one leaves room for the others.

use std::cell::RefCell;
use std::rc::Rc;

use dormouse_base::{Budget, Grant};

use crate::device::room_bytes;

/// What a state table's entry costs, with its key.
pub(super) const SAVED_BYTES: usize = 136;

pub(super) struct Shares {
    /// Sessions that end with their connection, with their subscriptions and wills.
    pub(super) passing: Share,
    /// Persistent sessions, with theirs.
    pub(super) lasting: Share,
    pub(super) retained: Share,
    /// Messages that wait for a subscriber.
    pub(super) queues: Share,
    /// Packets that have come in part.
    pub(super) input: Share,
    /// Packets that a subscriber is slow to take.
    pub(super) output: Share,
}

impl Shares {
    pub(super) fn new(pool: &Budget) -> Self {
        let eighths = |count| Share::new(pool, pool.capacity_bytes() / 8 * count);
        Self {
            passing: eighths(4),
            lasting: eighths(2),
            retained: eighths(3),
            queues: eighths(2),
            input: eighths(2),
            output: eighths(2),
        }
    }
}

/// Takes from the pool only what is in use.
#[derive(Clone)]
pub(super) struct Share(Rc<State>);

struct State {
    pool: Budget,
    limit_bytes: usize,
    taken: RefCell<Grant>,
}

/// Bytes of a share. Dropping it gives them back.
pub(super) struct Charge {
    share: Share,
    bytes: usize,
}

impl Share {
    fn new(pool: &Budget, limit_bytes: usize) -> Self {
        let taken = pool.try_take(0).expect("nobody waits for this pool").into();
        Self(Rc::new(State { pool: pool.clone(), limit_bytes, taken }))
    }

    pub(super) fn free_bytes(&self) -> usize {
        (self.0.limit_bytes - self.0.taken.borrow().bytes()).min(room_bytes(&self.0.pool))
    }

    pub(super) fn take(&self, bytes: usize) -> Option<Charge> {
        let total_bytes = self.0.taken.borrow().bytes() + bytes;
        let is_taken = bytes <= self.free_bytes() && self.0.taken.borrow_mut().try_resize(total_bytes);
        is_taken.then(|| Charge { share: self.clone(), bytes })
    }
}

impl Charge {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut taken = self.share.0.taken.borrow_mut();
        let left_bytes = taken.bytes() - self.bytes;
        taken.shrink_to(left_bytes);
    }
}
