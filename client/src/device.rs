//! Drives a [`Session`] over a [`Transport`], blocking until the gateway has acknowledged.

use postcard_schema::Schema;
use serde::Serialize;

use crate::error::unless_in_doubt;
use crate::wire::MAX_REPLY_BYTES;
use crate::{Error, NoKey, Protection, QueueError, Session};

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

    /// Notes that what was read was a gateway's answer, and not noise.
    fn answered(&mut self) {}
}

/// Notices when a queue has not moved for too long.
pub(crate) struct Patience {
    waiting: u32,
    pub(crate) since_ms: u64,
}

impl Patience {
    pub(crate) const DEFAULT_MS: u64 = 30_000;
    pub(crate) const NEW: Self = Self { waiting: 0, since_ms: 0 };

    pub(crate) fn lasts(&mut self, waiting: u32, now_ms: u64, limit_ms: u64) -> bool {
        if waiting != self.waiting {
            *self = Self { waiting, since_ms: now_ms };
        }
        now_ms - self.since_ms <= limit_ms
    }
}

/// Sends readings of type `T` over the transport `L`. [`Session`] explains the two sizes.
pub struct Device<'a, T: ?Sized, L, const QUEUE: usize = 256, const FRAME: usize = 256, K = NoKey> {
    patience_ms: u64,
    transport: L,
    session: Session<'a, T, QUEUE, FRAME, K>,
}

impl<'a, T, L, const QUEUE: usize, const FRAME: usize, K> Device<'a, T, L, QUEUE, FRAME, K>
where
    T: Serialize + Schema + ?Sized,
    L: Transport,
    K: Protection,
{
    /// Runs `session` over `transport`.
    pub const fn new(session: Session<'a, T, QUEUE, FRAME, K>, transport: L) -> Self {
        Self { session, transport, patience_ms: Patience::DEFAULT_MS }
    }

    /// Sets how long a call keeps trying while nothing is acknowledged: 30 seconds at first.
    pub fn set_patience_ms(&mut self, patience_ms: u64) {
        self.patience_ms = patience_ms;
    }

    /// Its session, to [suspend](Session::suspend) it or to say that the [link was lost](Session::link_lost).
    pub fn session(&mut self) -> &mut Session<'a, T, QUEUE, FRAME, K> {
        &mut self.session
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
        unless_in_doubt(self.session.take_in_doubt())
    }

    #[cfg(feature = "std")]
    pub(crate) fn map_session<J>(
        self,
        change: impl FnOnce(Session<'a, T, QUEUE, FRAME, K>) -> Session<'a, T, QUEUE, FRAME, J>,
    ) -> Device<'a, T, L, QUEUE, FRAME, J> {
        Device { patience_ms: self.patience_ms, transport: self.transport, session: change(self.session) }
    }

    fn making_room(
        &mut self,
        queue: impl Fn(&mut Session<'a, T, QUEUE, FRAME, K>) -> Result<(), QueueError>,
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
        let (mut patience, mut link_error) = (Patience::NEW, None);
        let mut buffer = [0; MAX_REPLY_BYTES];
        while self.session.unacknowledged() > 0 {
            let now_ms = self.transport.now_ms();
            if !patience.lasts(self.session.unacknowledged(), now_ms, self.patience_ms) {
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
                    let received = self.session.receive(bytes, now_ms);
                    if self.session.take_answered() {
                        self.transport.answered();
                    }
                    received.map_err(Error::Refused)?;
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
