//! How long to pause before trying again.

use std::time::Duration;

use dormouse_net::client::Error;

/// Pauses that grow with the time already spent pausing, so that a short fault is retried briskly and a
/// long one cheaply.
#[derive(Debug, Default)]
pub struct Backoff {
    paused: Duration,
}

impl Backoff {
    /// After a fault that passes by itself, such as a broken link or an election.
    pub fn after_fault(&mut self, jitter: &mut fastrand::Rng) -> Duration {
        self.pause((self.paused / 8).clamp(Duration::from_millis(200), Duration::from_secs(30)), jitter)
    }

    /// After a refusal that takes a person to lift. Each retry may upload a large record in vain.
    pub fn after_refusal(&mut self, jitter: &mut fastrand::Rng) -> Duration {
        self.pause(self.paused.clamp(Duration::from_secs(5), Duration::from_secs(3600)), jitter)
    }

    /// Whether `error` has caused a pause, and is more than the hiccup of an election or a reconnection.
    pub fn is_worth_reporting(&self, error: &Error) -> bool {
        let tolerated = if error.is_transient() { Duration::from_secs(3) } else { Duration::ZERO };
        self.paused > tolerated
    }

    /// A fleet that lost its centre at one moment must not come back at one moment.
    fn pause(&mut self, longest: Duration, jitter: &mut fastrand::Rng) -> Duration {
        let pause = longest / 200 * jitter.u32(100..=200);
        self.paused += pause;
        pause
    }
}
