//! The share of the processor that peers get before they have said who they are.

use std::time::Instant;

use smol::Timer;
use smol::lock::Mutex;

/// Whoever holds this may work, from the time in it.
static TURN: Mutex<Option<Instant>> = Mutex::new(None);

/// Runs costly work for a stranger on another thread. Such work is done one piece at a time, in order, with a rest
/// as long as each piece, so all strangers together get half of one core.
pub async fn rationed<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let mut turn = TURN.lock().await;
    if let Some(rested) = turn.filter(|&rested| rested > Instant::now()) {
        Timer::at(rested).await;
    }
    // The turn goes with the work, so hanging up does not free it early.
    smol::unblock(move || {
        let before = thread_time();
        let outcome = work();
        *turn = Some(Instant::now() + thread_time().saturating_sub(before));
        outcome
    })
    .await
}

fn thread_time() -> std::time::Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
