//! A pool of bytes that buffers are charged to before they are allocated.

use std::cell::Cell;
use std::rc::Rc;

use event_listener::Event;
use smol::lock::Mutex;

/// A fixed number of bytes, shared by the tasks of one thread.
///
/// A task takes all that it needs at once, and never waits for more while it holds some. So the pool
/// cannot deadlock.
///
/// ```
/// let budget = dormouse_base::Budget::new(100);
/// let grant = budget.try_take(80).unwrap();
/// assert!(budget.try_take(30).is_none());
/// drop(grant);
/// assert!(budget.try_take(30).is_some());
/// ```
#[derive(Clone, Debug)]
pub struct Budget(Rc<Pool>);

#[derive(Debug)]
struct Pool {
    capacity_bytes: usize,
    free_bytes: Cell<usize>,
    /// What only [`Grant::try_resize_with_reserve`] may take.
    reserve_bytes: usize,
    waiters: Cell<usize>,
    /// Where takers wait when this pool is empty, if not here.
    overflow: Option<Rc<Pool>>,
    /// Held by the first waiter, so that a large request is not starved by small ones.
    turn: Mutex<()>,
    released: Event,
}

impl Pool {
    /// What is free, but for the reserve.
    fn spare_bytes(&self) -> usize {
        self.free_bytes.get().saturating_sub(self.reserve_bytes)
    }
}

/// Bytes taken from a [`Budget`]. Dropping it gives them back.
#[derive(Debug)]
#[must_use = "the bytes return to the budget as soon as this is dropped"]
pub struct Grant {
    pool: Rc<Pool>,
    bytes: usize,
}

impl Budget {
    /// A pool with all of its bytes free.
    pub fn new(capacity_bytes: usize) -> Self {
        Self::with(capacity_bytes, 0, None)
    }

    pub(crate) fn with(capacity_bytes: usize, reserve_bytes: usize, overflow: Option<&Budget>) -> Self {
        Self(Rc::new(Pool {
            capacity_bytes,
            free_bytes: Cell::new(capacity_bytes + reserve_bytes),
            reserve_bytes,
            waiters: Cell::new(0),
            overflow: overflow.map(|budget| budget.0.clone()),
            turn: Mutex::new(()),
            released: Event::new(),
        }))
    }

    /// The size of the pool.
    pub fn capacity_bytes(&self) -> usize {
        self.0.capacity_bytes
    }

    /// What is not taken now.
    pub fn free_bytes(&self) -> usize {
        self.0.spare_bytes()
    }

    /// Whether any task waits for bytes. One that holds some for a stalled peer should then give up.
    pub fn is_contended(&self) -> bool {
        self.0.waiters.get() > 0
    }

    /// Takes `bytes` if they are free and nobody waits ahead.
    pub fn try_take(&self, bytes: usize) -> Option<Grant> {
        if self.is_contended() { None } else { self.take_if_free(bytes) }
    }

    /// Waits in line for `bytes`. A request for more than the pool holds waits for all of it.
    pub async fn take(&self, bytes: usize) -> Grant {
        let bytes = bytes.min(self.0.capacity_bytes);
        match self.try_take(bytes) {
            Some(grant) => grant,
            // Boxed, so that every connection's task need not have room for the rare wait.
            None => Box::pin(self.wait_for(bytes)).await,
        }
    }

    async fn wait_for(&self, bytes: usize) -> Grant {
        let _waiting = Waiting::on(&self.0);
        let _turn = self.0.turn.lock().await;
        loop {
            if let Some(grant) = self.take_if_free(bytes) {
                return grant;
            }
            self.0.released.listen().await;
        }
    }

    fn take_if_free(&self, bytes: usize) -> Option<Grant> {
        (bytes <= self.free_bytes()).then(|| {
            self.0.free_bytes.set(self.0.free_bytes.get() - bytes);
            Grant { pool: self.0.clone(), bytes }
        })
    }
}

impl Grant {
    /// How much is held.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether another task waits for the pool that this came from.
    pub fn is_wanted(&self) -> bool {
        let Pool { waiters, overflow, free_bytes, capacity_bytes, .. } = &*self.pool;
        let is_overflowing =
            |other: &Rc<Pool>| other.waiters.get() > 0 && free_bytes.get() < capacity_bytes / 8;
        waiters.get() > 0 || overflow.as_ref().is_some_and(is_overflowing)
    }

    /// Gives back all but `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        let released = self.bytes.saturating_sub(bytes);
        self.bytes -= released;
        self.pool.free_bytes.set(self.pool.free_bytes.get() + released);
        if self.pool.waiters.get() > 0 {
            self.pool.released.notify(1);
        }
    }

    /// Holds exactly `bytes` from now on, if that many can be had without waiting.
    #[must_use = "when it fails, the grant is as it was"]
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        bytes <= self.bytes + self.pool.spare_bytes() && self.try_resize_with_reserve(bytes)
    }

    /// Like [`try_resize`](Self::try_resize), for the gateway's own state, which peers must not crowd out.
    #[must_use = "when it fails, the grant is as it was"]
    pub fn try_resize_with_reserve(&mut self, bytes: usize) -> bool {
        let Some(free) = (self.pool.free_bytes.get() + self.bytes).checked_sub(bytes) else { return false };
        if bytes > self.bytes {
            self.pool.free_bytes.set(free);
            self.bytes = bytes;
        } else {
            self.shrink_to(bytes);
        }
        true
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// Counts a waiter for as long as its future lives, so that cancelling it frees the line.
struct Waiting<'a>(&'a Pool);

impl<'a> Waiting<'a> {
    fn on(pool: &'a Pool) -> Self {
        pool.waiters.set(pool.waiters.get() + 1);
        Self(pool)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiters.set(self.0.waiters.get() - 1);
    }
}

#[cfg(test)]
mod tests {
    use smol::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_large_request_is_not_overtaken() {
        let budget = Budget::new(100);
        let held = budget.try_take(60).unwrap();
        let mut large = Box::pin(budget.take(90));
        assert!(block_on(poll_once(&mut large)).is_none());
        assert!(budget.try_take(10).is_none());
        assert!(held.is_wanted());
        drop(held);
        assert_eq!(block_on(large).bytes(), 90);
        assert_eq!(budget.free_bytes(), 100);
    }

    #[test]
    fn a_cancelled_waiter_lets_the_next_one_in() {
        let budget = Budget::new(100);
        let _held = budget.try_take(60).unwrap();
        let (mut first, mut second) = (Box::pin(budget.take(90)), Box::pin(budget.take(40)));
        assert!(block_on(poll_once(&mut first)).is_none());
        assert!(block_on(poll_once(&mut second)).is_none());
        drop(first);
        assert_eq!(block_on(second).bytes(), 40);
        assert!(!budget.is_contended());
    }

    #[test]
    fn the_reserve_is_left_when_all_else_is_taken() {
        let budget = Budget::with(100, 10, None);
        let (mut peers, mut own) = (budget.try_take(100).unwrap(), budget.try_take(0).unwrap());
        assert!(budget.try_take(1).is_none() && !peers.try_resize(101));
        assert!(own.try_resize_with_reserve(10) && !own.try_resize_with_reserve(11));
    }

    #[test]
    fn resizing_moves_only_the_difference() {
        let budget = Budget::new(100);
        let mut grant = budget.try_take(60).unwrap();
        assert!(grant.try_resize(100));
        assert!(!grant.try_resize(101));
        assert!(grant.try_resize(25));
        assert_eq!(budget.free_bytes(), 75);
    }
}
