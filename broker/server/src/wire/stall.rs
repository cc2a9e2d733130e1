//! Keeps a peer that stops in the middle of a transfer from holding memory.

use std::cell::Cell;
use std::time::{Duration, Instant};

use dormouse_base::Grant;
use smol::Timer;

use crate::fault::Fault;

const TICK: Duration = Duration::from_millis(500);
/// How long a transfer may stand still while nobody else needs its memory.
const PATIENCE: Duration = Duration::from_secs(30);
/// While somebody does, it must move at every tick, and at this rate overall.
const MIN_BYTES_PER_TICK: usize = 16 << 10;

/// Fails when a transfer that has `moved` so many bytes has had long enough. It sets no timer until it is polled.
pub(super) async fn watch<T>(moved: &Cell<usize>, grants: [Option<&Grant>; 2]) -> Result<T, Fault> {
    let (mut last_bytes, mut last_progress) = (moved.get(), Instant::now());
    for tick in 0.. {
        let now = Timer::after(TICK).await;
        let has_moved = moved.get() > std::mem::replace(&mut last_bytes, moved.get());
        if has_moved {
            last_progress = now;
        }
        let is_slow = !has_moved || moved.get() < tick * MIN_BYTES_PER_TICK;
        if is_slow && grants.into_iter().flatten().any(Grant::is_wanted) || now >= last_progress + PATIENCE {
            break;
        }
    }
    Err(Fault::Stalled)
}
