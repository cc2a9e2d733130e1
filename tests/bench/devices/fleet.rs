//! *fleet* in any protocol: many connections that each send one reading, and wait for it to be acknowledged.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::process;
use std::time::{Duration, Instant};

use dormouse_harness::PATIENCE;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::brokers::Broker;
use crate::meter::{Meter, Sample};

pub const PARTITIONS: i32 = 32;
pub const SENDERS: usize = 200;

/// One connection, in any protocol.
pub trait Sender {
    fn socket(&self) -> BorrowedFd<'_>;
    /// Sends the next reading.
    fn send(&mut self);
    /// Reads what has come, and says whether all that was sent is now acknowledged.
    fn receive(&mut self) -> bool;
}

/// An epoll whose events carry each sender's index.
pub fn watch(senders: &[impl Sender]) -> OwnedFd {
    let poller = epoll::create(CreateFlags::CLOEXEC).unwrap();
    for (index, sender) in (0..).zip(senders) {
        epoll::add(&poller, sender.socket(), EventData::new_u64(index), EventFlags::IN).unwrap();
    }
    poller
}

/// The indexes of the senders that have something to read, once there are any or `timeout` has passed.
pub fn ready(poller: &OwnedFd, timeout: Duration) -> impl ExactSizeIterator<Item = usize> + use<> {
    let (mut events, timeout) = (Vec::with_capacity(SENDERS), timeout.try_into().unwrap());
    rustix::io::retry_on_intr(|| epoll::wait(poller, spare_capacity(&mut events), Some(&timeout))).unwrap();
    events.into_iter().map(|event| event.data.u64() as usize)
}

/// One round from one thread, at one write and one read a reading.
pub fn drive(broker: &Broker, senders: &mut [impl Sender], duration: Duration) -> Sample {
    let (poller, mut latencies) = (watch(senders), Vec::new());
    let meter = Meter::start(broker, process::id());
    let deadline = Instant::now() + duration;
    let mut sent_at = vec![Instant::now(); senders.len()];
    senders.iter_mut().for_each(Sender::send);
    let mut waiting = senders.len();
    while waiting > 0 {
        let indexes = ready(&poller, PATIENCE);
        assert!(indexes.len() > 0, "the broker stopped answering");
        for index in indexes {
            if senders[index].receive() {
                let now = Instant::now();
                latencies.push(now - std::mem::replace(&mut sent_at[index], now));
                if now < deadline { senders[index].send() } else { waiting -= 1 }
            }
        }
    }
    meter.stop()(latencies.len(), latencies)
}
