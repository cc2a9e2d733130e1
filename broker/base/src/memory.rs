//! How the one memory budget is shared out.

use crate::{Budget, Grant};

const MIB: usize = 1 << 20;

/// The gateway's memory, in pools that cannot starve one another.
///
/// What the pools leave of the total is for the program itself and for inflating one batch at a time.
#[derive(Clone, Debug)]
pub struct Memory {
    /// What lives as long as a peer wants: connections, sessions, waiting fetches. Only ever
    /// [`try_take`](Budget::try_take) from it, and refuse the newcomer when it is empty.
    pub sessions: Budget,
    /// Requests being read and responses being written. Take from it with [`Memory::for_request`].
    pub requests: Budget,
    /// The uplink's reserve, so that busy producers cannot keep records from leaving.
    pub uplink: Budget,
    /// What storage may hold: the newest records, and what it knows of producers.
    pub storage_bytes: usize,
    /// A lane for small requests, which keeps sensors moving while large transfers queue.
    express: Budget,
}

impl Memory {
    /// The budget unless the user sets one.
    pub const DEFAULT_BYTES: usize = 32 * MIB;

    /// Shares out `total_bytes`.
    pub fn new(total_bytes: usize) -> Self {
        let share = |thirty_seconds: usize| total_bytes / 32 * thirty_seconds;
        Self {
            sessions: Budget::new(share(5)),
            requests: Budget::new(share(5)),
            uplink: Budget::new(share(4)),
            storage_bytes: share(7),
            express: Budget::new(share(1) / 2),
        }
    }

    /// Waits for the whole allowance of one request or response.
    pub async fn for_request(&self, bytes: usize) -> Grant {
        let is_small = bytes <= self.express.capacity_bytes() / 8;
        match is_small.then(|| self.express.try_take(bytes)).flatten() {
            Some(grant) => grant,
            None => self.requests.take(bytes).await,
        }
    }
}

impl Default for Memory {
    fn default() -> Self {
        Self::new(Self::DEFAULT_BYTES)
    }
}
