//! Readiness for accepted sockets, edge-triggered.
//!
//! smol's reactor re-arms a socket for each wait and reads it until it would block, which doubles the system
//! calls that a reading costs. So sockets are registered once in an epoll of our own, which smol waits on.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;
use smol::Async;

const EVENTS_PER_WAIT: usize = 256;

pub(crate) struct Reactor {
    epoll: Async<OwnedFd>,
    sockets: RefCell<Slab<Rc<Readiness>>>,
}

/// What is known of one socket since its last event.
#[derive(Default)]
pub(crate) struct Readiness {
    pub(crate) read: Direction,
    pub(crate) write: Direction,
    /// The peer has finished or failed. No event will follow, so reads must go on until they say so.
    pub(crate) closed: Cell<bool>,
}

#[derive(Default)]
pub(crate) struct Direction {
    pub(crate) blocked: Cell<bool>,
    waker: RefCell<Option<Waker>>,
}

impl Direction {
    pub(crate) fn park<T>(&self, context: &Context<'_>) -> Poll<T> {
        self.waker.borrow_mut().get_or_insert_with(|| context.waker().clone()).clone_from(context.waker());
        Poll::Pending
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.waker.borrow().is_some()
    }

    fn unblock(&self) {
        self.blocked.set(false);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl Reactor {
    pub(crate) fn new() -> io::Result<Self> {
        let epoll = Async::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
        Ok(Self { epoll, sockets: RefCell::default() })
    }

    pub(crate) fn register(&self, stream: &TcpStream) -> io::Result<(usize, Rc<Readiness>)> {
        let mut sockets = self.sockets.borrow_mut();
        let slot = sockets.vacant_entry();
        let interest = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(&self.epoll, stream, EventData::new_u64(slot.key() as u64), interest)?;
        Ok((slot.key(), slot.insert(Rc::default()).clone()))
    }

    pub(crate) fn deregister(&self, key: usize, stream: &TcpStream) {
        // Closing alone would leave it registered while a forked child still held the descriptor.
        epoll::delete(&self.epoll, stream).ok();
        self.sockets.borrow_mut().remove(key);
    }

    /// Wakes the tasks of sockets that become ready, for as long as epoll works.
    pub(crate) async fn run(&self) -> io::Error {
        let mut events = Vec::with_capacity(EVENTS_PER_WAIT);
        loop {
            if let Err(error) = self.turn(&mut events).await {
                return error;
            }
        }
    }

    async fn turn(&self, events: &mut Vec<epoll::Event>) -> io::Result<()> {
        let at_once = Timespec::default();
        if rustix::io::retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(events), Some(&at_once)))?
            == 0
        {
            return self.epoll.readable().await;
        }
        for epoll::Event { flags, data, .. } in events.drain(..) {
            let socket = &self.sockets.borrow()[data.u64() as usize];
            let failed = EventFlags::HUP | EventFlags::ERR;
            if flags.intersects(failed | EventFlags::RDHUP) {
                socket.closed.set(true);
            }
            if flags.intersects(failed | EventFlags::RDHUP | EventFlags::IN) {
                socket.read.unblock();
            }
            if flags.intersects(failed | EventFlags::OUT) {
                socket.write.unblock();
            }
        }
        smol::future::yield_now().await;
        Ok(())
    }
}
