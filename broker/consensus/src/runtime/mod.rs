//! openraft's tasks, timers and channels, on smol and the gateway's own time.

mod channels;
mod watch;

use std::cell::RefCell;
use std::future::poll_fn;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use dormouse_base::time::{self, Timer};
use futures_channel::oneshot::{self, Canceled};
use openraft::AsyncRuntime;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use smol::LocalExecutor;
use smol::future::FutureExt;

/// Where a node's tasks run.
pub type Tasks = Weak<LocalExecutor<'static>>;

thread_local! {
    /// openraft spawns without saying where, and a test runs several nodes on one thread.
    static CURRENT: RefCell<Tasks> = const { RefCell::new(Weak::new()) };
}

/// Runs `work` so that what it spawns goes to `tasks`.
pub(crate) async fn among<T>(tasks: Tasks, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| {
        let outer = CURRENT.replace(tasks.clone());
        let poll = work.as_mut().poll(context);
        CURRENT.set(outer);
        poll
    })
    .await
}

/// Not generic, so that the executor's code is built once.
fn spawn(work: Pin<Box<dyn Future<Output = ()>>>) {
    let tasks = CURRENT.with_borrow(Weak::clone);
    if let Some(executor) = tasks.upgrade() {
        executor.spawn(among(tasks, work)).detach();
    }
}

#[derive(Debug)]
pub(crate) struct Smol(Rc<LocalExecutor<'static>>);

impl AsyncRuntime for Smol {
    type JoinError = Canceled;
    type JoinHandle<T: 'static> = oneshot::Receiver<T>;
    type Sleep = Timer;
    type Instant = Instant;
    type TimeoutError = &'static str;
    type Timeout<R, T: Future<Output = R>> = Timeout<T>;
    type ThreadLocalRng = SmallRng;
    type Mpsc = channels::Queue;
    type Watch = watch::Latest;
    type Oneshot = channels::Once;
    type Mutex<T: 'static> = channels::Lock<T>;

    fn spawn<T: Future<Output: 'static> + 'static>(future: T) -> Self::JoinHandle<T::Output> {
        let (sender, receiver) = oneshot::channel();
        let future = Box::pin(future);
        spawn(Box::pin(async move { _ = sender.send(future.await) }));
        receiver
    }

    fn sleep(duration: Duration) -> Timer {
        Timer::after(duration)
    }

    fn sleep_until(deadline: Instant) -> Timer {
        Timer::at(deadline.0)
    }

    fn timeout<R, F: Future<Output = R>>(duration: Duration, future: F) -> Timeout<F> {
        Timeout(Box::pin(future), Timer::after(duration))
    }

    fn timeout_at<R, F: Future<Output = R>>(deadline: Instant, future: F) -> Timeout<F> {
        Timeout(Box::pin(future), Timer::at(deadline.0))
    }

    /// Nothing else ends a task while somebody is left to wait for it.
    fn is_panic(_: &Canceled) -> bool {
        true
    }

    fn thread_rng() -> SmallRng {
        SmallRng::seed_from_u64(fastrand::u64(..))
    }

    fn new(_threads: usize) -> Self {
        Self(Rc::default())
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        smol::block_on(self.0.run(among(Rc::downgrade(&self.0), future)))
    }
}

pub(crate) struct Timeout<F>(Pin<Box<F>>, Timer);

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, &'static str>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.0.as_mut().poll(context) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => self.1.poll(context).map(|()| Err("it took too long")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(std::time::Instant);

impl openraft::Instant for Instant {
    fn now() -> Self {
        Self(time::now())
    }

    fn checked_add(&self, duration: Duration) -> Option<Self> {
        self.0.checked_add(duration).map(Self)
    }

    fn checked_sub(&self, duration: Duration) -> Option<Self> {
        self.0.checked_sub(duration).map(Self)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration)
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0 - duration)
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0 - earlier.0
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, duration: Duration) {
        self.0 += duration;
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, duration: Duration) {
        self.0 -= duration;
    }
}

#[test]
fn it_passes_the_suite_that_openraft_has_for_runtimes() {
    openraft_rt::testing::Suite::<Smol>::test_all();
}
