//! Where connections wait until they have authenticated, so that strangers cannot crowd out those who have.
//!
//! While it is full, newcomers queue in the kernel. A seat is then taken from the address that has the most,
//! once that connection has kept the gateway waiting. Time spent waiting for the gateway is not held against it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::{Budget, throttled};
use event_listener::Event;
use smol::Timer;
use smol::future::FutureExt;

use crate::Socket;

const DEADLINE: Duration = Duration::from_secs(15);
const GRACE: Duration = Duration::from_millis(500);
/// Strangers get one part in this many of the pool of sessions, if each takes about this much.
const SHARE: usize = 4;
const STRANGER_BYTES: usize = 14 << 10;
const MAX_SEATS: usize = 256;
/// While less than one part in this many of the pool is free, there are only a few seats.
const SCARCE_SHARE: usize = 16;
const MIN_SEATS: usize = 8;

pub(crate) struct Lobby {
    sessions: Budget,
    strangers: RefCell<Vec<Rc<Stranger>>>,
    left: Event,
}

struct Stranger {
    socket: Socket,
    /// How long the gateway has waited for it, and since when it has been waiting again.
    dawdled: Cell<(Duration, Option<Instant>)>,
}

/// A stranger's place. Dropping it frees that.
pub(crate) struct Seat {
    lobby: Rc<Lobby>,
    stranger: Rc<Stranger>,
}

impl Lobby {
    pub(crate) fn new(sessions: &Budget) -> Rc<Self> {
        Rc::new(Self { sessions: sessions.clone(), strangers: RefCell::default(), left: Event::new() })
    }

    pub(crate) async fn seat(self: &Rc<Self>, socket: Socket) -> Seat {
        while self.strangers.borrow().len() >= self.seat_count() {
            self.evict_dawdler();
            self.left.listen().or(async { _ = Timer::after(GRACE / 4).await }).await;
        }
        let stranger = Rc::new(Stranger { socket, dawdled: Cell::default() });
        self.strangers.borrow_mut().push(stranger.clone());
        Seat { lobby: self.clone(), stranger }
    }

    fn seat_count(&self) -> usize {
        let capacity_bytes = self.sessions.capacity_bytes();
        if self.sessions.free_bytes() < capacity_bytes / SCARCE_SHARE {
            return MIN_SEATS;
        }
        (capacity_bytes / SHARE / STRANGER_BYTES).clamp(MIN_SEATS, MAX_SEATS)
    }

    fn evict_dawdler(&self) {
        let (strangers, now) = (self.strangers.borrow(), Instant::now());
        let rank = |stranger: &&Rc<Stranger>| {
            let address = stranger.socket.peer_addr().ip();
            let crowd = strangers.iter().filter(|other| other.socket.peer_addr().ip() == address).count();
            (crowd, stranger.dawdled_by(now))
        };
        if let Some(worst) = strangers.iter().max_by_key(rank).filter(|worst| worst.dawdled_by(now) >= GRACE)
        {
            let peer = worst.socket.peer_addr();
            throttled!(
                Warn,
                "closed the connection from {peer}: it was slow to authenticate, and others wait"
            );
            worst.socket.shut_down();
        }
    }
}

impl Stranger {
    fn dawdled_by(&self, now: Instant) -> Duration {
        let (before, since) = self.dawdled.get();
        before + since.map_or(Duration::ZERO, |since| now - since)
    }
}

impl Seat {
    pub(crate) fn socket(&self) -> &Socket {
        &self.stranger.socket
    }

    /// Runs `entry`, which says whether the stranger got in, until the deadline.
    pub(crate) async fn keep_during(&self, entry: impl Future<Output = bool>) -> bool {
        let mut entry = pin!(entry);
        let timed = poll_fn(|context| {
            let (outcome, now) = (entry.as_mut().poll(context), Instant::now());
            let since = self.socket().is_awaited().then_some(now);
            self.stranger.dawdled.set((self.stranger.dawdled_by(now), since));
            outcome
        });
        let deadline = async {
            Timer::after(DEADLINE).await;
            let peer = self.socket().peer_addr();
            throttled!(
                Warn,
                "closed the connection from {peer}: it did not authenticate within {DEADLINE:?}"
            );
            false
        };
        timed.or(deadline).await
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.lobby.strangers.borrow_mut().retain(|other| !Rc::ptr_eq(other, &self.stranger));
        self.lobby.left.notify(1);
    }
}
