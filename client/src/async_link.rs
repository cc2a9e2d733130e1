//! Drives a [`Session`] or a spool over `embedded-io-async`.

use core::future::poll_fn;
use core::ops::Range;
use core::pin::pin;
use core::task::Poll;

use embedded_io_async::{Error as _, ErrorKind, Read, Write};
use postcard_schema::Schema;
use serde::Serialize;

use crate::device::Patience;
use crate::error::unless_in_doubt;
use crate::failover::Rota;
use crate::wire::MAX_REPLY_BYTES;
use crate::{Error, Protection, Refusal, Session};

/// A port that fails at once, again and again, must not keep other tasks from running.
const PAUSE_AFTER_ERROR_MS: u64 = 100;
/// A cancelled write is carried on within this time. After it, the ages in its frames would be too wrong.
const RESUME_WITHIN_MS: u64 = 1000;

/// Milliseconds on a clock that never goes back.
pub trait Clock {
    /// The time.
    fn now_ms(&mut self) -> u64;

    /// Waits until the time is `deadline_ms`.
    fn sleep_until(&mut self, deadline_ms: u64) -> impl Future<Output = ()>;
}

/// Readings that wait for a gateway: a [`Session`] or a `Spool`. Each method is as the session's.
pub trait Outbox {
    /// Returns whole frames to send. It fails only with [`Error::Flash`].
    fn transmit(&mut self, now_ms: u64) -> impl Future<Output = Result<Option<&[u8]>, Error<ErrorKind>>>;
    /// The buffer that starts with what `transmit` last returned.
    fn transmitted(&self) -> &[u8];
    /// Takes bytes from the gateway.
    fn receive(&mut self, bytes: &[u8], now_ms: u64) -> Result<(), Refusal>;
    /// Whether those bytes have held a gateway's answer since the last call.
    fn take_answered(&mut self) -> bool;
    /// Notes that the link broke.
    fn link_lost(&mut self);
    /// When to transmit if nothing else happens first.
    fn deadline_ms(&self) -> Option<u64>;
    /// How many readings wait.
    fn unacknowledged(&self) -> u32;
    /// How many readings were given up since the last call.
    fn take_in_doubt(&mut self) -> u32;
}

impl<T: Serialize + Schema + ?Sized, const QUEUE: usize, const FRAME: usize, K: Protection> Outbox
    for Session<'_, T, QUEUE, FRAME, K>
{
    async fn transmit(&mut self, now_ms: u64) -> Result<Option<&[u8]>, Error<ErrorKind>> {
        Ok(self.transmit(now_ms))
    }

    fn transmitted(&self) -> &[u8] {
        self.outgoing()
    }

    fn receive(&mut self, bytes: &[u8], now_ms: u64) -> Result<(), Refusal> {
        self.receive(bytes, now_ms)
    }

    fn take_answered(&mut self) -> bool {
        self.take_answered()
    }

    fn link_lost(&mut self) {
        self.link_lost();
    }

    fn deadline_ms(&self) -> Option<u64> {
        Session::deadline_ms(self)
    }

    fn unacknowledged(&self) -> u32 {
        Session::unacknowledged(self)
    }

    fn take_in_doubt(&mut self) -> u32 {
        self.take_in_doubt()
    }
}

/// Carries one [`Outbox`] over a port, or over whichever of several is not [silent](crate::Silent).
///
/// A port is a UART, a TCP socket, or a UDP socket that sends each write as a datagram.
pub struct AsyncLink<P, C, const PORTS: usize = 1> {
    /// The ports, each to a gateway.
    pub ports: [P; PORTS],
    clock: C,
    rota: Rota,
    patience_ms: u64,
    /// What a cancelled flush had yet to write, and when it made those frames.
    unsent: Range<usize>,
    made_ms: u64,
    /// The port has failed, so what follows must start with a greeting.
    is_broken: bool,
}

impl<P: Read + Write, C: Clock, const PORTS: usize> AsyncLink<P, C, PORTS> {
    /// Starts with the first of `ports`.
    pub const fn new(ports: [P; PORTS], clock: C) -> Self {
        const { assert!(PORTS > 0, "a link needs a port") }
        Self {
            ports,
            clock,
            rota: Rota::NEW,
            patience_ms: Patience::DEFAULT_MS,
            unsent: 0..0,
            made_ms: 0,
            is_broken: false,
        }
    }

    /// Sets how long a flush keeps trying while nothing is acknowledged: 30 seconds at first.
    pub fn set_patience_ms(&mut self, patience_ms: u64) {
        self.patience_ms = patience_ms;
    }

    /// Sends what is in `outbox`, and waits until it is on the gateway's disk.
    ///
    /// Cancelling it loses nothing: the readings stay in the outbox, and the next call carries on.
    pub async fn flush(&mut self, outbox: &mut impl Outbox) -> Result<(), Error<ErrorKind>> {
        let (mut patience, mut link_error) = (Patience::NEW, None);
        let mut buffer = [0; MAX_REPLY_BYTES];
        loop {
            let (now_ms, waiting) = (self.clock.now_ms(), outbox.unacknowledged());
            if !patience.lasts(waiting, now_ms, self.patience_ms) && waiting > 0 {
                return Err(Error::TimedOut(link_error));
            }
            let is_stale = !self.unsent.is_empty() && now_ms > self.made_ms + RESUME_WITHIN_MS;
            if self.rota.moves_on(now_ms, PORTS) | core::mem::take(&mut self.is_broken) | is_stale {
                outbox.link_lost();
                self.unsent = 0..0;
            }
            // Even with nothing to send: this is when a spool erases what has been acknowledged.
            if self.unsent.is_empty()
                && let Some(bytes) = outbox.transmit(now_ms).await?
            {
                (self.unsent, self.made_ms) = (0..bytes.len(), now_ms);
                self.rota.asked(now_ms, PORTS);
            }
            let Some(port) = self.ports.get_mut(self.rota.current) else { return Err(Error::Closed) };
            let give_up_ms = patience.since_ms.saturating_add(self.patience_ms).saturating_add(1);
            let until_ms = give_up_ms.min(self.rota.deadline_ms.unwrap_or(u64::MAX));
            let outcome = if !self.unsent.is_empty() {
                before(self.clock.sleep_until(until_ms), write(port, outbox.transmitted(), &mut self.unsent))
                    .await
            } else if outbox.unacknowledged() == 0 {
                return unless_in_doubt(outbox.take_in_doubt());
            } else {
                let until_ms = until_ms.min(outbox.deadline_ms().unwrap_or(u64::MAX));
                match before(self.clock.sleep_until(until_ms), port.read(&mut buffer)).await {
                    Some(Ok(0)) => Some(Err(ErrorKind::NotConnected)),
                    Some(Ok(length)) => {
                        link_error = None;
                        let bytes = buffer.get(..length).unwrap_or_default();
                        let received = outbox.receive(bytes, self.clock.now_ms());
                        if outbox.take_answered() {
                            self.rota.answered();
                        }
                        received.map_err(Error::Refused)?;
                        None
                    }
                    Some(Err(error)) => Some(Err(error.kind())),
                    None => None,
                }
            };
            if let Some(Err(error)) = outcome {
                (self.is_broken, link_error) = (true, Some(error));
                if is_the_end(error) {
                    return Err(Error::Closed);
                }
                let resume_ms = self.clock.now_ms() + PAUSE_AFTER_ERROR_MS;
                self.clock.sleep_until(resume_ms).await;
            }
        }
    }
}

fn is_the_end(error: ErrorKind) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, NotConnected};
    matches!(error, BrokenPipe | ConnectionAborted | ConnectionReset | NotConnected)
}

/// Shrinks `unsent` as it goes, so that it can be cancelled and called again.
async fn write(port: &mut impl Write, buffer: &[u8], unsent: &mut Range<usize>) -> Result<(), ErrorKind> {
    while unsent.start < unsent.end {
        match port
            .write(buffer.get(unsent.clone()).unwrap_or_default())
            .await
            .map_err(|error| error.kind())?
        {
            0 => return Err(ErrorKind::WriteZero),
            count => unsent.start += count,
        }
    }
    port.flush().await.map_err(|error| error.kind())
}

/// The output of `work`, unless `timer` ends first.
async fn before<T>(timer: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
    let (mut timer, mut work) = (pin!(timer), pin!(work));
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => timer.as_mut().poll(context).map(|()| None),
    })
    .await
}
