//! Keeps a peer that stops in the middle of a transfer from holding memory.

use std::cell::Cell;
use std::time::{Duration, Instant};

use dormouse_base::Grant;
use smol::Timer;
use smol::future::FutureExt;

use crate::fault::Fault;

const TICK: Duration = Duration::from_millis(500);
/// How long a transfer may stand still while nobody else needs its memory.
const PATIENCE: Duration = Duration::from_secs(30);
/// While somebody does, it must move at every tick, and at this rate overall.
const MIN_BYTES_PER_MS: u32 = 32;

/// How far one request or response has got, over all of its reads or writes.
#[derive(Default)]
pub(super) struct Progress {
    moved_bytes: Cell<u32>,
    waited_us: Cell<u32>,
}

impl Progress {
    pub(super) fn moved(&self, bytes: usize) {
        self.moved_bytes.set(self.moved_bytes.get().saturating_add(bytes as u32));
    }

    /// Runs a part of the transfer, and fails if the peer has had long enough.
    pub(super) async fn watch<T>(
        &self,
        part: impl Future<Output = Result<T, Fault>>,
        grants: [Option<&Grant>; 2],
    ) -> Result<T, Fault> {
        let start = Instant::now();
        let outcome = part.or(self.give_up(start, grants)).await;
        self.waited_us.set(self.waited(start.elapsed()).as_micros().try_into().unwrap_or(u32::MAX));
        outcome
    }

    async fn give_up<T>(&self, start: Instant, grants: [Option<&Grant>; 2]) -> Result<T, Fault> {
        let (mut now, mut last_progress, mut last_bytes) = (start, start, self.moved_bytes.get());
        loop {
            let earned = TICK + Duration::from_millis((last_bytes / MIN_BYTES_PER_MS).into());
            let is_slow = now >= last_progress + TICK || self.waited(now - start) > earned + TICK;
            if is_slow && grants.into_iter().flatten().any(Grant::is_wanted)
                || now >= last_progress + PATIENCE
            {
                return Err(Fault::Stalled);
            }
            now = Timer::after(TICK).await;
            if self.moved_bytes.get() > std::mem::replace(&mut last_bytes, self.moved_bytes.get()) {
                last_progress = now;
            }
        }
    }

    fn waited(&self, in_this_part: Duration) -> Duration {
        Duration::from_micros(self.waited_us.get().into()) + in_this_part
    }
}
