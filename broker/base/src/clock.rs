//! Wall time, for stamping records only: on a board with no clock battery it jumps by years.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

/// The header on a record that the gateway stamped before its clock was set. Its value is a [`Guess`].
pub const UNSET_CLOCK_HEADER: &str = "dormouse.unset-clock";

/// A larger step than this means that someone has set the clock.
const STEP_MS: i64 = 2_000;
/// Reading two clocks in turn gives this much noise, which must not make every guess different.
const NOISE_MS: i64 = 20;
/// How often the kernel is asked whether the clock is synchronised.
const CHECK_INTERVAL_MS: i64 = 250;

/// Milliseconds since 1970 by the system clock. Never use it to measure a duration.
pub fn wall_clock_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// Where a [`Clock`] gets its facts.
pub trait TimeSource: fmt::Debug {
    /// Tells this boot of the machine from its others.
    fn boot(&self) -> u32;
    /// Milliseconds since the machine booted.
    fn uptime_ms(&self) -> i64;
    /// Milliseconds since 1970, as far as the machine knows.
    fn wall_ms(&self) -> i64;
    /// Whether a time service keeps the wall clock right.
    fn is_synchronised(&self) -> bool;
}

/// The wall clock, and whether it can be believed. Clones share their state.
#[derive(Clone, Debug)]
pub struct Clock(Rc<State>);

#[derive(Debug)]
struct State {
    source: Rc<dyn TimeSource>,
    guess: Cell<Guess>,
    is_set: Cell<bool>,
    checked_at_ms: Cell<i64>,
}

/// When a clock took the machine to have booted. The true time of that boot repairs what the clock stamped.
/// As text it is `BOOT@MILLISECONDS`, with the boot in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guess {
    /// Which boot.
    pub boot: u32,
    /// Milliseconds since 1970.
    pub booted_ms: i64,
}

/// The time for a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Now {
    /// Milliseconds since 1970.
    pub unix_ms: i64,
    /// The value for [`UNSET_CLOCK_HEADER`], until the clock has been set.
    pub unset: Option<Guess>,
}

impl Clock {
    /// A clock that follows `source`.
    pub fn new(source: Rc<dyn TimeSource>) -> Self {
        let uptime_ms = source.uptime_ms();
        Self(Rc::new(State {
            guess: Cell::new(Guess { boot: source.boot(), booted_ms: source.wall_ms() - uptime_ms }),
            is_set: Cell::new(source.is_synchronised()),
            checked_at_ms: Cell::new(uptime_ms),
            source,
        }))
    }

    /// The time. The clock counts as set from when it is synchronised or stepped.
    pub fn now(&self) -> Now {
        let State { source, guess, is_set, checked_at_ms } = &*self.0;
        if is_set.get() {
            return Now { unix_ms: source.wall_ms(), unset: None };
        }
        let uptime_ms = source.uptime_ms();
        let is_due = uptime_ms >= checked_at_ms.get() + CHECK_INTERVAL_MS;
        if is_due {
            checked_at_ms.set(uptime_ms);
            is_set.set(source.is_synchronised());
        }
        let unix_ms = source.wall_ms();
        // A stall between the readings is not a step.
        if source.uptime_ms() - uptime_ms < NOISE_MS {
            let moved_ms = (unix_ms - uptime_ms - guess.get().booted_ms).abs();
            is_set.set(is_set.get() || moved_ms > STEP_MS);
            if moved_ms > NOISE_MS {
                guess.set(Guess { booted_ms: unix_ms - uptime_ms, ..guess.get() });
            }
        }
        Now { unix_ms, unset: (!is_set.get()).then(|| guess.get()) }
    }

    /// When the machine really booted, once the clock has been set.
    pub fn truth(&self) -> Option<Guess> {
        let Now { unix_ms, unset } = self.now();
        unset.is_none().then(|| Guess { booted_ms: unix_ms - self.uptime_ms(), ..self.0.guess.get() })
    }

    /// Milliseconds since the machine booted.
    pub fn uptime_ms(&self) -> i64 {
        self.0.source.uptime_ms()
    }
}

/// The machine's own clock.
impl Default for Clock {
    fn default() -> Self {
        Self::new(Rc::new(Linux))
    }
}

impl Guess {
    /// Reads the value of an [`UNSET_CLOCK_HEADER`].
    pub fn parse(value: &[u8]) -> Option<Self> {
        let (boot, booted_ms) = str::from_utf8(value).ok()?.split_once('@')?;
        Some(Self { boot: u32::from_str_radix(boot, 16).ok()?, booted_ms: booted_ms.parse().ok()? })
    }
}

impl fmt::Display for Guess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}@{}", self.boot, self.booted_ms)
    }
}

#[derive(Debug)]
struct Linux;

impl TimeSource for Linux {
    fn boot(&self) -> u32 {
        let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        // Without /proc, each run counts as a boot of its own.
        id.get(..8)
            .and_then(|hex| u32::from_str_radix(hex, 16).ok())
            .unwrap_or_else(|| std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0) as u32)
    }

    fn uptime_ms(&self) -> i64 {
        let uptime = clock_gettime(ClockId::Boottime);
        uptime.tv_sec * 1000 + uptime.tv_nsec / 1_000_000
    }

    fn wall_ms(&self) -> i64 {
        wall_clock_ms()
    }

    /// The test that `timedatectl` makes. Where the kernel may not be asked, the clock is the host's business.
    #[allow(unsafe_code, reason = "no safe wrapper has adjtimex")]
    fn is_synchronised(&self) -> bool {
        const UNKNOWN_ERROR_US: libc::c_long = 16_000_000;
        // SAFETY: `timex` is plain integers, and with no mode bits set the call only fills it in.
        let (result, state) = unsafe {
            let mut state: libc::timex = std::mem::zeroed();
            (libc::adjtimex(&mut state), state)
        };
        result < 0 || state.maxerror < UNKNOWN_ERROR_US
    }
}

/// A machine whose time a test controls.
#[derive(Debug, Default)]
pub struct SimTime {
    /// See [`TimeSource::boot`].
    pub boot: u32,
    /// See [`TimeSource::uptime_ms`].
    pub uptime_ms: Cell<i64>,
    /// The wall clock, less the uptime.
    pub booted_ms: Cell<i64>,
    /// See [`TimeSource::is_synchronised`].
    pub is_synchronised: Cell<bool>,
}

impl TimeSource for SimTime {
    fn boot(&self) -> u32 {
        self.boot
    }

    fn uptime_ms(&self) -> i64 {
        self.uptime_ms.get()
    }

    fn wall_ms(&self) -> i64 {
        self.booted_ms.get() + self.uptime_ms.get()
    }

    fn is_synchronised(&self) -> bool {
        self.is_synchronised.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_is_set_by_a_step_or_by_a_time_service() {
        for step_ms in [0, 86_400_000, -86_400_000] {
            let time = Rc::new(SimTime { boot: 0xab, booted_ms: Cell::new(1 << 40), ..SimTime::default() });
            let clock = Clock::new(time.clone());
            time.uptime_ms.set(5_000);
            let guess = clock.now().unset.unwrap();
            assert_eq!(guess.to_string(), "ab@1099511627776");
            assert_eq!((Guess::parse(b"ab@1099511627776"), clock.truth()), (Some(guess), None));

            time.uptime_ms.set(9_000);
            time.booted_ms.set((1 << 40) + step_ms);
            time.is_synchronised.set(step_ms == 0);
            assert_eq!(clock.now(), Now { unix_ms: (1 << 40) + step_ms + 9_000, unset: None });
            assert_eq!(clock.truth(), Some(Guess { boot: 0xab, booted_ms: (1 << 40) + step_ms }));
        }
    }
}
