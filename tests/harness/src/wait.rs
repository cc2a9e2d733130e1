//! Waiting for something that another process does.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take before it counts as hung. Generous, so that a busy machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `happened` is true, and panics with `what` after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !happened() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(Duration::from_millis(5));
    }
}
