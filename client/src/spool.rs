//! Keeps readings in NOR flash until they are acknowledged.
//!
//! Each reading in flash has a serial number. Before any is sent under a ticket, flash also holds that ticket and the
//! serial of its reading 0. So after a reset each reading has the number that it had, and the gateway knows a repeat.

mod flash;

use core::fmt;
use core::ops::Range;

use embedded_io::ErrorKind;
use embedded_storage_async::nor_flash::MultiwriteNorFlash;
use postcard_schema::Schema;
use serde::Serialize;
use serde::ser::SerializeTuple;

use self::flash::{Flash, ITEM_HEADER_BYTES, Item, State};
use crate::queue::Time;
use crate::{Bookmark, Error, NoKey, Outbox, Protection, QueueError, Refusal, Session};

/// Why a spool did not open, or did not take a reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum SpoolError {
    /// The reading was not taken.
    NotQueued(QueueError),
    /// The flash failed, or holds something else. A reading that was being written may or may not be in it.
    Flash,
    /// The range is not four or more whole pages of the flash.
    Range,
    /// The spool holds readings of another type, or from a session with other buffers.
    OtherFirmware,
}

impl fmt::Display for SpoolError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::NotQueued(error) => return error.fmt(f),
            Self::Flash => "the spool's flash failed, or holds something else",
            Self::Range => "a spool takes four or more whole pages",
            Self::OtherFirmware => "the spool holds readings that other firmware wrote",
        })
    }
}

impl core::error::Error for SpoolError {}

/// A [`Session`] whose queue outlasts a reset, and is as long as the flash allows. It is an [`Outbox`].
pub struct Spool<'a, T: ?Sized, F, const QUEUE: usize = 256, const FRAME: usize = 256, K = NoKey> {
    /// Holds the oldest readings, as many as fit. No other has been sent.
    session: Session<'a, T, QUEUE, FRAME, K>,
    flash: Flash<F, FRAME>,
    /// What flash is known to hold.
    state: Option<State>,
    /// Serials, in rising order: the oldest that may be in flash, and the first that is not in the session.
    kept: u32,
    loaded: u32,
    /// The serial of the next reading. A write that failed or was cancelled may have used it.
    next: u32,
    is_next_sure: bool,
    /// How many readings, from `kept` on, were taken before this boot, by a clock that has since been reset.
    inherited: u32,
    /// Whether the session has had no room since readings last left it.
    is_session_full: bool,
}

impl<'a, T, F, const QUEUE: usize, const FRAME: usize, K> Spool<'a, T, F, QUEUE, FRAME, K>
where
    T: Serialize + Schema + ?Sized,
    F: MultiwriteNorFlash,
    K: Protection,
{
    /// Takes up what `range` of `flash` holds, which is erased before its first use. `session` must have no readings.
    ///
    /// The first two pages keep the ticket, and the rest keep readings.
    pub async fn open(
        session: Session<'a, T, QUEUE, FRAME, K>,
        flash: F,
        range: Range<u32>,
    ) -> Result<Self, SpoolError> {
        let mut flash = Flash::new(flash, range)?;
        let (state, serials) = (flash.state().await?, flash.serials().await?);
        let Range { start, end } = serials.clone().unwrap_or(0..0);
        let mut spool = Self {
            session,
            flash,
            state,
            kept: start,
            loaded: start,
            next: end,
            is_next_sure: true,
            inherited: end.wrapping_sub(start),
            is_session_full: false,
        };
        if serials.is_some() {
            let state = state.filter(|state| state.firmware == spool.session.fingerprint());
            let state = state.ok_or(SpoolError::OtherFirmware)?;
            spool.load().await?;
            if let Some((ticket, base)) = state.session {
                spool.session.restore(ticket, start.wrapping_sub(base));
            }
        }
        // An empty spool counts from 0 again, so this drops the ticket that flash holds.
        spool.settle().await?;
        Ok(spool)
    }

    /// Writes a reading taken at `now_ms` to flash. If a reset comes before it is sent, its age is unknown.
    ///
    /// If this is cancelled, the reading is in the spool whole or not at all.
    pub async fn queue(&mut self, reading: &T, now_ms: u64) -> Result<(), SpoolError> {
        self.push(reading, Time::Monotonic, now_ms).await
    }

    /// Like [`queue`](Self::queue), for a reading taken at `unix_ms` by a clock that knows the date.
    pub async fn queue_at(&mut self, reading: &T, unix_ms: u64) -> Result<(), SpoolError> {
        self.push(reading, Time::Unix, unix_ms).await
    }

    /// As [`Session::suspend`]. After the sleep, [resume](Session::resume) a session and then open the spool with it.
    pub fn suspend(&mut self, bookmark: &mut Bookmark) {
        if self.is_next_sure && self.kept == self.next {
            self.session.suspend(bookmark);
        }
    }

    async fn push(&mut self, reading: &T, time: Time, ms: u64) -> Result<(), SpoolError> {
        self.settle().await?;
        let room_bytes = self.session.max_payload_bytes().map_err(SpoolError::NotQueued)?;
        let room = self.flash.payload_room(room_bytes);
        let payload_bytes = match postcard::to_slice(reading, room) {
            Ok(payload) => payload.len(),
            Err(postcard::Error::SerializeBufferFull) => {
                return Err(SpoolError::NotQueued(QueueError::TooLarge));
            }
            Err(_) => return Err(SpoolError::NotQueued(QueueError::Unserializable)),
        };
        self.is_next_sure = false;
        let pushed = self.flash.push(self.next, time, ms, ITEM_HEADER_BYTES + payload_bytes).await;
        self.is_next_sure = pushed != Err(SpoolError::Flash);
        self.next = self.next.wrapping_add(pushed.is_ok().into());
        pushed
    }

    /// Brings flash and the session into step. Each stage can be cut short, and done again.
    async fn settle(&mut self) -> Result<(), SpoolError> {
        if !self.is_next_sure {
            self.next = self.flash.serials().await?.map_or(self.next, |serials| serials.end);
            self.is_next_sure = true;
        }
        // First: readings that were given up must be gone before flash names another ticket.
        let oldest = self.loaded.wrapping_sub(self.session.unacknowledged());
        if self.kept != oldest {
            self.flash.remove_before(oldest).await?;
            self.inherited = self.inherited.saturating_sub(oldest.wrapping_sub(self.kept));
            (self.kept, self.is_session_full) = (oldest, false);
        }
        let session = self.session.standing().map(|(ticket, first)| (ticket, oldest.wrapping_sub(first)));
        let state = State { firmware: self.session.fingerprint(), session };
        if self.state != Some(state) {
            self.state = None;
            self.flash.set_state(state).await?;
            self.state = Some(state);
        }
        self.load().await
    }

    async fn load(&mut self) -> Result<(), SpoolError> {
        let Self { session, flash, kept, loaded, next, inherited, is_session_full, .. } = self;
        if *is_session_full || loaded == next {
            return Ok(());
        }
        let mut take = |Item { serial, time, ms, payload }: Item| {
            while !flash::is_before(serial, *loaded) && !*is_session_full {
                let (time, payload) = match time {
                    // Flash has lost a reading. An empty one keeps the numbers right, and shows as a dead letter.
                    _ if serial != *loaded => (Time::Unknown, &[][..]),
                    Time::Monotonic if serial.wrapping_sub(*kept) < *inherited => (Time::Unknown, payload),
                    _ => (time, payload),
                };
                *is_session_full = session.push(&Encoded(payload), time, ms).is_err();
                *loaded = loaded.wrapping_add((!*is_session_full).into());
            }
            !*is_session_full
        };
        flash.visit(&mut take).await?;
        // The same, if it was the newest that was lost.
        take(Item { serial: next.wrapping_sub(1), time: Time::Unknown, ms: 0, payload: &[] });
        Ok(())
    }
}

impl<T, F, const QUEUE: usize, const FRAME: usize, K> Outbox for Spool<'_, T, F, QUEUE, FRAME, K>
where
    T: Serialize + Schema + ?Sized,
    F: MultiwriteNorFlash,
    K: Protection,
{
    async fn transmit(&mut self, now_ms: u64) -> Result<Option<&[u8]>, Error<ErrorKind>> {
        self.settle().await.map_err(|_| Error::Flash)?;
        Ok(self.session.transmit(now_ms))
    }

    fn transmitted(&self) -> &[u8] {
        self.session.outgoing()
    }

    fn receive(&mut self, bytes: &[u8], now_ms: u64) -> Result<(), Refusal> {
        self.session.receive(bytes, now_ms)
    }

    fn take_answered(&mut self) -> bool {
        self.session.take_answered()
    }

    fn link_lost(&mut self) {
        self.session.link_lost();
    }

    fn deadline_ms(&self) -> Option<u64> {
        self.session.deadline_ms()
    }

    fn unacknowledged(&self) -> u32 {
        self.next.wrapping_sub(self.loaded) + self.session.unacknowledged()
    }

    fn take_in_doubt(&mut self) -> u32 {
        self.session.take_in_doubt()
    }
}

/// Bytes that are postcard already.
struct Encoded<'a>(&'a [u8]);

impl Serialize for Encoded<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut tuple = serializer.serialize_tuple(self.0.len())?;
        self.0.iter().try_for_each(|byte| tuple.serialize_element(byte))?;
        tuple.end()
    }
}
