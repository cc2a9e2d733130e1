//! What a route may spend: its rate and its quota. Time here is running time, so no clock can refill them.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::settings::{Quota, Rate};

/// The part of the quota, and of the disk, that only priority topics may use, where there are any.
pub const RESERVE_DIVISOR: u64 = 10;
/// The part of the quota that failed attempts to connect may take. It must be less than the reserve.
const RETRY_DIVISOR: u64 = 20;
/// Less than this would go on a request's own overhead.
const LEAST_USEFUL_BYTES: u64 = 1_000;

/// The stored form: `ROUTE/usage` in the `uplink` table.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    used_bytes: u64,
    /// How much of the quota's period has passed.
    elapsed_ms: u64,
    /// How long the rate forbids sending.
    pause_ms: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    rate: Option<Rate>,
    quota: Option<Quota>,
    has_reserve: bool,
    used_bytes: u64,
    refill_at: Instant,
    paused_until: Instant,
}

impl Allowance {
    pub fn restore(
        rate: Option<Rate>,
        quota: Option<Quota>,
        has_reserve: bool,
        usage: Usage,
        now: Instant,
    ) -> Self {
        let period = quota.map_or(Duration::ZERO, |quota| quota.period);
        Self {
            rate,
            quota,
            has_reserve,
            used_bytes: quota.map_or(0, |_| usage.used_bytes),
            refill_at: now + period.saturating_sub(Duration::from_millis(usage.elapsed_ms)),
            paused_until: now + Duration::from_millis(rate.map_or(0, |_| usage.pause_ms)),
        }
    }

    /// What to store, if there is any limit.
    pub fn usage(mut self, now: Instant) -> Option<Usage> {
        self.charge(0, now);
        let elapsed = self.quota.map(|quota| quota.period.saturating_sub(self.refill_at - now));
        self.is_limited().then(|| Usage {
            used_bytes: self.used_bytes,
            elapsed_ms: elapsed.unwrap_or_default().as_millis() as u64,
            pause_ms: (self.paused_until - now).as_millis() as u64,
        })
    }

    pub fn is_limited(&self) -> bool {
        self.rate.is_some() || self.quota.is_some()
    }

    /// Counts `bytes` that began to move at `began`.
    pub fn charge(&mut self, bytes: u64, began: Instant) {
        if let Some(quota) = self.quota.filter(|_| self.refill_at <= began) {
            (self.used_bytes, self.refill_at) = (0, began + quota.period);
        }
        self.used_bytes += bytes;
        if let Some(Rate(rate)) = self.rate.filter(|_| bytes > 0) {
            self.paused_until =
                self.paused_until.max(began) + Duration::from_millis((bytes * 1000).div_ceil(rate));
        }
    }

    /// In this period, or since the start if there is no quota.
    pub fn used_bytes(&self, now: Instant) -> u64 {
        if self.quota.is_some() && self.refill_at <= now { 0 } else { self.used_bytes }
    }

    pub fn refill_in(&self, now: Instant) -> Option<Duration> {
        self.quota.map(|_| self.refill_at - now)
    }

    /// How much of the quota a topic may still use.
    pub fn left_bytes(&self, has_priority: bool, now: Instant) -> u64 {
        let Some(Quota { bytes, .. }) = self.quota else { return u64::MAX };
        let reserve_bytes = if self.has_reserve && !has_priority { bytes / RESERVE_DIVISOR } else { 0 };
        (bytes - reserve_bytes).saturating_sub(self.used_bytes(now))
    }

    pub fn is_spent(&self, has_priority: bool, now: Instant) -> bool {
        self.left_bytes(has_priority, now) < LEAST_USEFUL_BYTES
    }

    /// When a topic may next use the link.
    pub fn available_at(&self, has_priority: bool, now: Instant) -> Instant {
        if self.is_spent(has_priority, now) {
            self.refill_at.max(self.paused_until)
        } else {
            self.paused_until
        }
    }

    /// How long to rest after an attempt that spent `bytes` in vain.
    pub fn retry_pause(&self, bytes: u64) -> Duration {
        self.quota.map_or(Duration::ZERO, |quota| {
            quota.period.mul_f64(((bytes * RETRY_DIVISOR) as f64 / quota.bytes.max(1) as f64).min(1.0))
        })
    }

    /// How much the rate allows in `seconds`.
    pub fn bytes_in(&self, seconds: u64) -> u64 {
        self.rate.map_or(u64::MAX, |Rate(rate)| rate.saturating_mul(seconds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn only_running_time_refills_a_quota_and_priority_keeps_a_tenth() {
        let (quota, start) = (Some("100kB/day".parse().unwrap()), Instant::now());
        let mut allowance = Allowance::restore(None, quota, true, Usage::default(), start);
        allowance.charge(90_000, start);
        assert_eq!((allowance.left_bytes(false, start), allowance.left_bytes(true, start)), (0, 10_000));

        let (usage, restart) = (allowance.usage(start + 10 * HOUR).unwrap(), start + 1000 * HOUR);
        let allowance = Allowance::restore(None, quota, true, usage, restart);
        assert_eq!(allowance.available_at(false, restart), restart + 14 * HOUR);
        assert_eq!(allowance.available_at(true, restart), restart);
        assert_eq!(allowance.left_bytes(false, restart + 14 * HOUR), 90_000);
    }

    #[test]
    fn failed_attempts_are_spaced_to_take_a_twentieth_of_the_quota() {
        let pause =
            |quota| Allowance::restore(None, quota, false, Usage::default(), Instant::now()).retry_pause(500);
        assert_eq!((pause(Some("240kB/day".parse().unwrap())), pause(None)), (HOUR, Duration::ZERO));
    }

    #[test]
    fn a_restart_does_not_cut_the_rates_pause_short() {
        let (rate, start) = (Some("1kB/s".parse().unwrap()), Instant::now());
        let mut allowance = Allowance::restore(rate, None, false, Usage::default(), start);
        allowance.charge(7_200_000, start);
        let restart = start + 5 * HOUR;
        let allowance =
            Allowance::restore(rate, None, false, allowance.usage(start + HOUR).unwrap(), restart);
        assert_eq!(allowance.available_at(true, restart), restart + HOUR);
    }
}
