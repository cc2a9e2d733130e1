//! Monotonic time, which a test can replace on its own thread with time that passes only when it says so.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use smol::future::FutureExt;

thread_local! {
    static VIRTUAL: RefCell<Option<Schedule>> = const { RefCell::new(None) };
}

struct Schedule {
    now: Instant,
    sleepers: BTreeMap<(Instant, u64), Waker>,
    last_id: u64,
}

fn with_schedule<T>(work: impl FnOnce(&mut Schedule) -> T) -> Option<T> {
    VIRTUAL.try_with(|schedule| schedule.borrow_mut().as_mut().map(work)).ok().flatten()
}

/// The present.
pub fn now() -> Instant {
    with_schedule(|schedule| schedule.now).unwrap_or_else(Instant::now)
}

/// What `work` gives, unless it takes longer than `patience`.
pub async fn within<T>(patience: Duration, work: impl Future<Output = T>) -> Option<T> {
    async { Some(work.await) }
        .or(async {
            Timer::after(patience).await;
            None
        })
        .await
}

/// Completes at an instant.
#[derive(Debug)]
#[must_use = "a timer does nothing unless it is awaited"]
pub struct Timer {
    real: smol::Timer,
    at: Instant,
    /// Its place among the virtual sleepers.
    id: Option<u64>,
}

impl Timer {
    /// Completes at `at`.
    pub fn at(at: Instant) -> Self {
        Self { real: smol::Timer::at(at), at, id: None }
    }

    /// Completes `duration` from now.
    pub fn after(duration: Duration) -> Self {
        Self::at(now() + duration)
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let simulated = with_schedule(|schedule| {
            if schedule.now >= self.at {
                return (Poll::Ready(()), None);
            }
            schedule.last_id += 1;
            let id = *self.id.get_or_insert(schedule.last_id);
            // Dropped by the caller, since dropping a waker can drop other timers.
            (Poll::Pending, schedule.sleepers.insert((self.at, id), context.waker().clone()))
        });
        simulated.map_or_else(|| self.real.poll(context).map(drop), |(poll, _replaced)| poll)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let _waker =
            self.id.and_then(|id| with_schedule(|schedule| schedule.sleepers.remove(&(self.at, id))));
    }
}

/// While this lives, [`now`] and [`Timer`] on this thread follow it.
///
/// ```
/// use dormouse_base::time::{Timer, VirtualTime, now};
///
/// let (time, executor) = (VirtualTime::start(), smol::LocalExecutor::new());
/// let (start, day) = (now(), std::time::Duration::from_secs(86_400));
/// let task = executor.spawn(Timer::after(day));
/// while !task.is_finished() {
///     assert!(executor.try_tick() || time.advance());
/// }
/// assert_eq!(now() - start, day);
/// ```
pub struct VirtualTime(());

impl VirtualTime {
    /// Stops time on this thread.
    pub fn start() -> Self {
        VIRTUAL.set(Some(Schedule { now: Instant::now(), sleepers: BTreeMap::new(), last_id: 0 }));
        Self(())
    }

    /// Moves on to the next timer and wakes it. False if there is none.
    pub fn advance(&self) -> bool {
        let next = with_schedule(|schedule| {
            let ((at, _), waker) = schedule.sleepers.pop_first()?;
            schedule.now = at;
            Some(waker)
        });
        next.flatten().map(Waker::wake).is_some()
    }
}

impl Drop for VirtualTime {
    fn drop(&mut self) {
        let _schedule = VIRTUAL.take();
    }
}
