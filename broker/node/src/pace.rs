//! How long a sender's records may wait for others to share their flush.
//!
//! A flush wears the card by a page, however little it holds. Sensors that each send once a second can wait for
//! one another. A client that sends again as soon as it is answered cannot, since the wait would be all of its time.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// One connection's rhythm.
#[derive(Debug)]
pub struct Pace {
    last_active: Cell<Instant>,
}

impl Pace {
    /// The pace of a sender that has just arrived.
    pub fn new(now: Instant) -> Self {
        Self { last_active: Cell::new(now) }
    }

    /// Notes that the sender has been answered.
    pub fn answered(&self, now: Instant) {
        self.last_active.set(now);
    }

    /// Notes that records have come, and says when they should be flushed at the latest.
    /// Nobody waits more than a third as long as they were idle by their own choice.
    pub fn sent(&self, now: Instant) -> Instant {
        let patience = now.saturating_duration_since(self.last_active.replace(now)) / 3;
        // Timers are too coarse for less, and so little would gather nothing.
        if patience < Duration::from_millis(10) { now } else { now + patience }
    }
}
