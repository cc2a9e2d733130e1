//! Tells failures that are worth a log line from the hiccups of an election or a reconnection.

use std::time::{Duration, Instant};

use dormouse_net::client::Error;

const HICCUP: Duration = Duration::from_secs(3);

/// A run of failures. Replace it with the default when the run ends.
#[derive(Default)]
pub struct Trouble {
    since: Option<Instant>,
}

impl Trouble {
    /// Notes a failure, and returns whether it will not pass by itself, or has not.
    pub fn is_serious(&mut self, error: &Error) -> bool {
        self.since.get_or_insert_with(Instant::now).elapsed() > HICCUP || !error.is_transient()
    }
}
