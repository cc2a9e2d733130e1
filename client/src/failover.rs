//! Moves to the next gateway when one is silent.

use core::marker::PhantomData;

use crate::Transport;

/// Long enough for two resends, and for the longest that a gateway gathers readings for one flush.
const SILENCE_MS: u64 = 10_000;
/// Counted from when the silence is noticed: a caller that was away may have an answer waiting unread.
const LAST_CHANCE_MS: u64 = 2_000;

/// The gateway in use has answered nothing for 12 seconds, and the next takes its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Silent;

impl From<Silent> for embedded_io::ErrorKind {
    fn from(_: Silent) -> Self {
        Self::TimedOut
    }
}

/// Whose turn it is.
#[derive(Debug)]
pub(crate) struct Rota {
    pub(crate) current: usize,
    /// When to move on, unless an answer comes.
    pub(crate) deadline_ms: Option<u64>,
    is_last_chance: bool,
}

impl Rota {
    pub(crate) const NEW: Self = Self { current: 0, deadline_ms: None, is_last_chance: false };

    pub(crate) fn asked(&mut self, now_ms: u64, gateways: usize) {
        if gateways > 1 {
            self.deadline_ms.get_or_insert(now_ms + SILENCE_MS);
        }
    }

    pub(crate) fn answered(&mut self) {
        (self.deadline_ms, self.is_last_chance) = (None, false);
    }

    pub(crate) fn moves_on(&mut self, now_ms: u64, gateways: usize) -> bool {
        if self.deadline_ms.take_if(|deadline_ms| now_ms >= *deadline_ms).is_none() {
            return false;
        }
        self.is_last_chance = !self.is_last_chance;
        if self.is_last_chance {
            self.deadline_ms = Some(now_ms + LAST_CHANCE_MS);
        } else {
            self.current = if self.current + 1 < gateways { self.current + 1 } else { 0 };
        }
        !self.is_last_chance
    }
}

/// Several transports, each to a gateway. It stays with one until that is [`Silent`].
///
/// Readings that were in flight are sent again only if the next gateway is of the same cluster.
#[derive(Debug)]
pub struct Failover<L, A> {
    transports: A,
    rota: Rota,
    transport: PhantomData<L>,
}

impl<L: Transport<Error: From<Silent>>, A: AsMut<[L]>> Failover<L, A> {
    /// Starts with the first of `transports`, an array or a `Vec` that is not empty. That one keeps the time.
    pub const fn new(transports: A) -> Self {
        Self { transports, rota: Rota::NEW, transport: PhantomData }
    }

    fn current(&mut self) -> Result<&mut L, Silent> {
        self.transports.as_mut().get_mut(self.rota.current).ok_or(Silent)
    }

    fn check_silence(&mut self) -> Result<(), Silent> {
        let now_ms = self.now_ms();
        if self.rota.moves_on(now_ms, self.transports.as_mut().len()) { Err(Silent) } else { Ok(()) }
    }
}

impl<L: Transport<Error: From<Silent>>, A: AsMut<[L]>> Transport for Failover<L, A> {
    type Error = L::Error;

    fn now_ms(&mut self) -> u64 {
        self.transports.as_mut().first_mut().map_or(0, L::now_ms)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), L::Error> {
        self.check_silence()?;
        let now_ms = self.now_ms();
        self.rota.asked(now_ms, self.transports.as_mut().len());
        self.current()?.write(bytes)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, L::Error> {
        let length = self.current()?.read(buffer)?;
        // Bytes may be an answer, so they are passed on. If they are noise, the next resend finds the silence.
        if length == 0 {
            self.check_silence()?;
        }
        Ok(length)
    }

    fn answered(&mut self) {
        self.rota.answered();
    }
}
