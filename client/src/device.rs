//! Drives a [`Session`] over a [`Transport`], blocking until the gateway has acknowledged.

use core::fmt;

use postcard_schema::Schema;
use serde::Serialize;

use crate::wire::MAX_REPLY_BYTES;
use crate::{QueueError, Refusal, Session};

const DEFAULT_PATIENCE_MS: u64 = 30_000;

/// A way to reach the gateway, and a clock. After an error, the next write may use a new connection.
pub trait Transport {
    /// What can go wrong with the link.
    type Error;

    /// Milliseconds on a clock that never goes back.
    fn now_ms(&mut self) -> u64;

    /// Sends all of `bytes`.
    fn write(&mut self, bytes: &[u8]) -> Result<(), Self::Error>;

    /// Reads what has arrived. Returns 0 if nothing has, at once or after a fraction of a second.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Self::Error>;
}

/// Why readings were not all acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error<E> {
    /// The reading was not queued. After any other error it was: do not send it again.
    NotQueued(QueueError),
    /// Patience ran out; this holds the link's last error. The next call tries the queue again.
    TimedOut(Option<E>),
    /// The gateway will not take this device. The next call tries the queue again.
    Refused(Refusal),
    /// The queue is empty, but this many of its readings may or may not be stored: the gateway no
    /// longer knew their session.
    InDoubt(u32),
}

impl<E> From<QueueError> for Error<E> {
    fn from(error: QueueError) -> Self {
        Self::NotQueued(error)
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NotQueued(error) => error.fmt(f),
            Self::TimedOut(Some(error)) => write!(f, "cannot reach the gateway: {error}"),
            Self::TimedOut(None) => f.write_str("the gateway acknowledges nothing: it is silent or full"),
            Self::Refused(refusal) => write!(f, "the gateway refused the device: {refusal}"),
            Self::InDoubt(count) => {
                write!(f, "the gateway lost its data or the topic, leaving {count} reading(s) in doubt")
            }
        }
    }
}

impl<E: fmt::Debug + fmt::Display> core::error::Error for Error<E> {}

/// Sends readings of type `T` over the transport `L`. [`Session`] explains the two sizes.
pub struct Device<'a, T: ?Sized, L, const QUEUE: usize = 256, const FRAME: usize = 256> {
    session: Session<'a, T, QUEUE, FRAME>,
    transport: L,
    patience_ms: u64,
}

impl<'a, T, L, const QUEUE: usize, const FRAME: usize> Device<'a, T, L, QUEUE, FRAME>
where
    T: Serialize + Schema + ?Sized,
    L: Transport,
{
    /// Runs `session` over `transport`.
    pub const fn new(session: Session<'a, T, QUEUE, FRAME>, transport: L) -> Self {
        Self { session, transport, patience_ms: DEFAULT_PATIENCE_MS }
    }

    /// Sets how long a call keeps trying while nothing is acknowledged: 30 seconds at first.
    pub fn set_patience_ms(&mut self, patience_ms: u64) {
        self.patience_ms = patience_ms;
    }

    /// Sends a reading taken now, and waits until it and all before it are on the gateway's disk.
    pub fn send(&mut self, reading: &T) -> Result<(), Error<L::Error>> {
        self.queue(reading)?;
        self.flush()
    }

    /// Like [`send`](Self::send), for a reading taken at `unix_ms` by a clock that knows the date.
    pub fn send_at(&mut self, reading: &T, unix_ms: u64) -> Result<(), Error<L::Error>> {
        self.queue_at(reading, unix_ms)?;
        self.flush()
    }

    /// Queues a reading taken now, for the next [`flush`](Self::flush). A full queue is sent first.
    pub fn queue(&mut self, reading: &T) -> Result<(), QueueError> {
        let now_ms = self.transport.now_ms();
        self.making_room(|session| session.queue(reading, now_ms))
    }

    /// Like [`queue`](Self::queue), for a reading taken at `unix_ms` by a clock that knows the date.
    pub fn queue_at(&mut self, reading: &T, unix_ms: u64) -> Result<(), QueueError> {
        self.making_room(|session| session.queue_at(reading, unix_ms))
    }

    /// Sends what is queued, in as few frames as it fits, and waits until it is on the gateway's disk.
    pub fn flush(&mut self) -> Result<(), Error<L::Error>> {
        self.drain()?;
        match self.session.take_in_doubt() {
            0 => Ok(()),
            count => Err(Error::InDoubt(count)),
        }
    }

    fn making_room(
        &mut self,
        queue: impl Fn(&mut Session<'a, T, QUEUE, FRAME>) -> Result<(), QueueError>,
    ) -> Result<(), QueueError> {
        loop {
            match queue(&mut self.session) {
                // An empty queue is never full, so this repeats once at most.
                Err(QueueError::Full) if self.drain().is_ok() => {}
                outcome => return outcome,
            }
        }
    }

    fn drain(&mut self) -> Result<(), Error<L::Error>> {
        let mut link_error = None;
        let (mut waiting, mut progress_ms) = (0, 0);
        let mut buffer = [0; MAX_REPLY_BYTES];
        while self.session.unacknowledged() > 0 {
            let now_ms = self.transport.now_ms();
            if self.session.unacknowledged() != waiting {
                (waiting, progress_ms) = (self.session.unacknowledged(), now_ms);
            } else if now_ms - progress_ms > self.patience_ms {
                return Err(Error::TimedOut(link_error));
            }
            let read = match self.session.transmit(now_ms) {
                Some(bytes) => self.transport.write(bytes).map(|()| 0),
                None => self.transport.read(&mut buffer),
            };
            match read {
                Ok(0) => {}
                Ok(length) => {
                    link_error = None;
                    let bytes = buffer.get(..length).unwrap_or_default();
                    self.session.receive(bytes, now_ms).map_err(Error::Refused)?;
                }
                Err(error) => {
                    link_error = Some(error);
                    self.session.link_lost();
                }
            }
        }
        Ok(())
    }
}
