//! Wall time, for stamping records only: on a board with no clock battery it jumps by years.

use std::time::{SystemTime, UNIX_EPOCH};

/// Milliseconds since 1970 by the system clock. Never use it to measure a duration.
pub fn wall_clock_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
