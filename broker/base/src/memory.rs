//! How the one memory budget is shared out.

use crate::{Budget, Grant};

const MIB: usize = 1 << 20;

/// The gateway's memory, in pools that cannot starve one another.
///
/// What the pools leave of the total is for the program itself, and for work that is done in one step on
/// the main thread, such as inflating a batch.
#[derive(Clone, Debug)]
pub struct Memory {
    /// What lives as long as a peer wants: connections, sessions, state tables (which have a reserve in it). Only ever
    /// [`try_take`](Budget::try_take) from it, and refuse the newcomer when it is empty.
    pub sessions: Budget,
    /// The uplink's reserve, so that busy producers cannot keep records from leaving.
    pub uplink: Budget,
    /// What storage may hold: the newest records, and what it knows of producers.
    pub storage_bytes: usize,
    requests: Lanes,
    payloads: Lanes,
    peers: Lanes,
}

/// A pool with a lane for small takers, which keeps sensors moving while large transfers queue.
#[derive(Clone, Debug)]
struct Lanes {
    main: Budget,
    express: Budget,
}

impl Memory {
    /// The budget unless the user sets one.
    pub const DEFAULT_BYTES: usize = 32 * MIB;
    /// The least that leaves room for the largest batch.
    pub const MIN_BYTES: usize = 16 * MIB;

    /// Shares out `total_bytes`.
    pub fn new(total_bytes: usize) -> Self {
        let share = |sixty_fourths: usize| total_bytes / 64 * sixty_fourths;
        let lanes = |sixty_fourths| {
            let main = Budget::new(share(sixty_fourths));
            Lanes { express: Budget::with(share(1), 0, Some(&main)), main }
        };
        Self {
            sessions: Budget::with(share(14), share(1), None),
            uplink: Budget::new(share(8)),
            storage_bytes: share(14),
            requests: lanes(4),
            payloads: lanes(7),
            peers: lanes(3),
        }
    }

    /// Waits for room to decode a request and keep track of it. Hold nothing else while waiting.
    pub async fn for_request(&self, bytes: usize) -> Grant {
        self.requests.take(bytes).await
    }

    /// Waits for room for a batch that is coming in or a response that is going out. Only a
    /// [request's](Self::for_request) grant may be held while waiting, so the two pools cannot deadlock.
    pub async fn for_payload(&self, bytes: usize) -> Grant {
        self.payloads.take(bytes).await
    }

    /// Waits for room for another node's request. Clients' pools cannot serve, since those who hold them may be
    /// waiting for that very node.
    pub async fn for_peer(&self, bytes: usize) -> Grant {
        self.peers.take(bytes).await
    }

    /// How large a payload could be had without waiting.
    pub fn free_payload_bytes(&self) -> usize {
        if self.payloads.main.is_contended() { 0 } else { self.payloads.main.free_bytes() }
    }
}

impl Default for Memory {
    fn default() -> Self {
        Self::new(Self::DEFAULT_BYTES)
    }
}

impl Lanes {
    async fn take(&self, bytes: usize) -> Grant {
        let is_small = bytes <= self.express.capacity_bytes() / 8;
        match is_small.then(|| self.express.try_take(bytes)).flatten() {
            Some(grant) => grant,
            None => self.main.take(bytes).await,
        }
    }
}
