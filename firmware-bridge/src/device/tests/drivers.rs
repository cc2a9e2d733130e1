//! The blocking and async drivers, over ports to real gateways, on virtual time.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;

use dormouse_client::{AsyncLink, Device, Error, Failover, Port};
use embedded_io_async::{ErrorType, ReadReady};
use smol::future::{block_on, poll_once, yield_now};

use super::*;

#[derive(Default)]
struct Time(Cell<u64>);

impl Time {
    /// Each look takes a little time, so that waiting ends.
    fn tick(&self) -> u64 {
        self.0.set(self.0.get() + 5);
        self.0.get()
    }
}

impl dormouse_client::Clock for &Time {
    fn now_ms(&mut self) -> u64 {
        self.0.get()
    }

    async fn sleep_until(&mut self, deadline_ms: u64) {
        while self.tick() < deadline_ms {
            yield_now().await;
        }
    }
}

/// A serial line, which takes a few bytes at a time.
struct Line<'a> {
    gateway: &'a Gateway,
    link: RefCell<Link>,
    up: RefCell<Vec<u8>>,
    down: RefCell<VecDeque<u8>>,
    is_cut: Cell<bool>,
}

impl<'a> Line<'a> {
    fn to(gateway: &'a Gateway) -> Self {
        let link = gateway.link().into();
        Self { gateway, link, up: RefCell::default(), down: RefCell::default(), is_cut: false.into() }
    }
}

impl ErrorType for &Line<'_> {
    type Error = Infallible;
}

impl ReadReady for &Line<'_> {
    fn read_ready(&mut self) -> Result<bool, Infallible> {
        Ok(!self.down.borrow().is_empty())
    }
}

impl embedded_io::Read for &Line<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Infallible> {
        buffer[0] = self.down.borrow_mut().pop_front().expect("a read would block for ever");
        Ok(1)
    }
}

impl embedded_io::Write for &Line<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, Infallible> {
        let (mut up, mut link) = (self.up.borrow_mut(), self.link.borrow_mut());
        let taken = &bytes[..bytes.len().min(7)];
        if self.is_cut.get() {
            // An echo must not pass for an answer.
            self.down.borrow_mut().extend(taken);
        }
        for &byte in taken.iter().filter(|_| !self.is_cut.get()) {
            up.push(byte);
            if byte == 0 {
                self.gateway.receive(&mut link, &std::mem::take(&mut *up));
                self.down.borrow_mut().extend(self.gateway.reply(&mut link));
            }
        }
        Ok(taken.len())
    }

    fn flush(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

impl embedded_io_async::Read for &Line<'_> {
    async fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Infallible> {
        while !self.read_ready()? {
            yield_now().await;
        }
        embedded_io::Read::read(self, buffer)
    }
}

impl embedded_io_async::Write for &Line<'_> {
    async fn write(&mut self, bytes: &[u8]) -> Result<usize, Infallible> {
        yield_now().await;
        embedded_io::Write::write(self, bytes)
    }

    async fn flush(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

/// Runs `send`, which says how many readings it left in doubt, while the gateway in use falls silent.
fn fail_over(lines: &[Line; 3], mut send: impl FnMut(u32) -> u32) {
    let mut in_doubt = vec![send(0)];
    lines[0].is_cut.set(true);
    in_doubt.push(send(1));
    lines[1].is_cut.set(true);
    in_doubt.extend([send(2), send(3)]);
    // The second line leads to the same cluster, and the third to another.
    assert_eq!(in_doubt, [0, 0, 1, 0]);
    assert_eq!([0, 2].map(|index| lines[index].gateway.counts(TOPIC)), [vec![0, 1], vec![3]]);
}

fn in_doubt<E: std::fmt::Debug>(outcome: Result<(), Error<E>>) -> u32 {
    match outcome {
        Err(Error::InDoubt(count)) => count,
        other => other.map(|()| 0).unwrap(),
    }
}

#[test]
fn a_blocking_device_moves_on_and_resends_only_within_a_cluster() {
    let (home, other, time) = (Gateway::new(), Gateway::new(), Time::default());
    let lines = [&home, &home, &other].map(Line::to);
    let ports = lines.each_ref().map(|line| Port(line, || time.tick()));
    let mut device = Device::new(Session::<Reading>::new("d", TOPIC, 0), Failover::new(ports));
    fail_over(&lines, |count| in_doubt(device.send(&whole(count))));
}

#[test]
fn an_async_link_moves_on_and_resends_only_within_a_cluster() {
    let (home, other, time) = (Gateway::new(), Gateway::new(), Time::default());
    let lines = [&home, &home, &other].map(Line::to);
    let (mut session, mut link) =
        (Session::<Reading>::new("d", TOPIC, 0), AsyncLink::new(lines.each_ref(), &time));
    fail_over(&lines, |count| {
        session.queue(&whole(count), 0).unwrap();
        in_doubt(block_on(link.flush(&mut session)))
    });
}

#[test]
fn a_flush_that_is_cancelled_or_times_out_loses_nothing() {
    let (gateway, time) = (Gateway::new(), Time::default());
    let line = Line::to(&gateway);
    let (mut session, mut link) = (Session::<Reading>::new("d", TOPIC, 0), AsyncLink::new([&line], &time));
    let (mut random, mut count, mut cancelled) = (fastrand::Rng::with_seed(1), 0, 0);
    for _ in 0..600 {
        count += u32::from(session.queue(&whole(count), 0).is_ok());
        let mut flush = Box::pin(link.flush(&mut session));
        cancelled += u32::from((0..random.u8(..6)).all(|_| block_on(poll_once(&mut flush)).is_none()));
    }
    block_on(link.flush(&mut session)).unwrap();
    line.is_cut.set(true);
    session.queue(&whole(count), 0).unwrap();
    assert_eq!(block_on(link.flush(&mut session)), Err(Error::TimedOut(None)));
    line.is_cut.set(false);
    link.set_patience_ms(60_000);
    block_on(link.flush(&mut session)).unwrap();
    assert!(cancelled > 50 && count > 300 && gateway.counts(TOPIC).into_iter().eq(0..=count));
}

#[test]
fn a_long_absence_after_a_cancelled_flush_is_not_taken_for_silence() {
    let (home, other, time) = (Gateway::new(), Gateway::new(), Time::default());
    let lines = [&home, &other].map(Line::to);
    let (mut session, mut link) =
        (Session::<Reading>::new("d", TOPIC, 0), AsyncLink::new(lines.each_ref(), &time));
    session.queue(&whole(0), 0).unwrap();
    block_on(link.flush(&mut session)).unwrap();
    session.queue(&whole(1), 0).unwrap();
    lines[0].is_cut.set(true);
    let mut flush = Box::pin(link.flush(&mut session));
    (0..20).for_each(|_| assert!(block_on(poll_once(&mut flush)).is_none()));
    drop(flush);
    lines[0].is_cut.set(false);
    time.0.set(60_000);
    block_on(link.flush(&mut session)).unwrap();
    assert_eq!(home.counts(TOPIC), [0, 1]);
}
