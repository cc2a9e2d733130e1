//! How long to pause before trying again.

use std::time::Duration;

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

    /// A fleet that lost its centre at one moment must not come back at one moment.
    fn pause(&mut self, longest: Duration, jitter: &mut fastrand::Rng) -> Duration {
        let pause = longest / 200 * jitter.u32(100..=200);
        self.paused += pause;
        pause
    }
}
