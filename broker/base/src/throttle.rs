//! Logging that a peer cannot use to flood the journal of the system, or the card under it.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(10);

/// Lets one event through every ten seconds, and counts the rest. See [`throttled!`](crate::throttled).
#[derive(Debug, Default)]
pub struct Throttle(Mutex<(Option<Instant>, u64)>);

impl Throttle {
    /// A throttle that lets the next event through.
    pub const fn new() -> Self {
        Self(Mutex::new((None, 0)))
    }

    /// If this event may pass, how many were held back before it.
    pub fn admit(&self, now: Instant) -> Option<u64> {
        let (last, held_back) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_some_and(|last| now < last + INTERVAL) {
            *held_back += 1;
            return None;
        }
        *last = Some(now);
        Some(std::mem::take(held_back))
    }
}

/// Logs like [`log::log!`], at most once in ten seconds from each place.
///
/// ```
/// dormouse_base::throttled!(Warn, "refused {:?}", "a name\nthat stays on one line");
/// ```
#[macro_export]
macro_rules! throttled {
    ($level:ident, $($message:tt)+) => {{
        static THROTTLE: $crate::Throttle = $crate::Throttle::new();
        let level = $crate::log::Level::$level;
        match THROTTLE.admit(::std::time::Instant::now()) {
            None => {}
            Some(0) => $crate::log::log!(level, $($message)+),
            Some(more) => $crate::log::log!(level, "{} (and {more} more like it)", format_args!($($message)+)),
        }
    }};
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_once_and_is_counted_by_the_next_line() {
        let (throttle, start) = (Throttle::new(), Instant::now());
        assert_eq!(throttle.admit(start), Some(0));
        assert_eq!(throttle.admit(start), None);
        assert_eq!(throttle.admit(start + INTERVAL / 2), None);
        assert_eq!(throttle.admit(start + INTERVAL), Some(2));
    }
}
