//! What a spool keeps in flash, through `sequential-storage`. Numbers are little-endian.
//!
//! ```text
//! a map of two pages    key 01, the format's version: firmware:u32 [ticket[24] base:u32]
//! a queue of the rest   serial:u32 time:u8 ms:u64 payload
//! ```

use core::ops::Range;

use embedded_storage_async::nor_flash::MultiwriteNorFlash;
use sequential_storage::cache::{Cache, CacheImpl};
use sequential_storage::map::{MapConfig, MapStorage};
use sequential_storage::queue::{QueueConfig, QueueStorage};

use super::SpoolError;
use crate::QueueError;
use crate::queue::Time;
use crate::wire::Ticket;

const VERSION: u8 = 1;
const STATE_PAGES: u32 = 2;
const STATE_BYTES: usize = 32;
/// The widest word that `sequential-storage` takes. It reads items in whole words.
const WORD_BYTES: usize = 32;
pub(super) const ITEM_HEADER_BYTES: usize = 13;

/// What gives the readings in the queue their meaning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct State {
    /// Stands for the type of the readings, and how many can be in flight.
    pub(super) firmware: u32,
    /// The ticket, and the serial of its reading 0.
    pub(super) session: Option<(Ticket, u32)>,
}

/// A reading in the queue.
pub(super) struct Item<'a> {
    pub(super) serial: u32,
    pub(super) time: Time,
    pub(super) ms: u64,
    pub(super) payload: &'a [u8],
}

impl<'a> Item<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (serial, rest) = bytes.split_first_chunk()?;
        let (time, rest) = rest.split_first()?;
        let (ms, payload) = rest.split_first_chunk()?;
        let (serial, ms) = (u32::from_le_bytes(*serial), u64::from_le_bytes(*ms));
        Some(Self { serial, time: Time::from_code(*time), ms, payload })
    }
}

/// Serials wrap.
pub(super) fn is_before(serial: u32, other: u32) -> bool {
    (serial.wrapping_sub(other) as i32) < 0
}

/// Some flash drivers take only aligned buffers.
#[repr(align(4))]
struct Aligned<const N: usize>([u8; N]);

pub(super) struct Flash<F, const N: usize> {
    flash: F,
    states: Range<u32>,
    items: Range<u32>,
    buffer: Aligned<N>,
}

impl<E> From<sequential_storage::Error<E>> for SpoolError {
    fn from(error: sequential_storage::Error<E>) -> Self {
        match error {
            sequential_storage::Error::FullStorage => Self::NotQueued(QueueError::Full),
            sequential_storage::Error::ItemTooBig => Self::NotQueued(QueueError::TooLarge),
            _ => Self::Flash,
        }
    }
}

impl<F: MultiwriteNorFlash, const N: usize> Flash<F, N> {
    pub(super) fn new(flash: F, range: Range<u32>) -> Result<Self, SpoolError> {
        const { assert!(N >= STATE_BYTES + WORD_BYTES, "a spool needs a FRAME of 64 bytes or more") }
        let state_bytes = STATE_PAGES * F::ERASE_SIZE as u32;
        if range.end.saturating_sub(range.start) < 2 * state_bytes || range.end as usize > flash.capacity() {
            return Err(SpoolError::Range);
        }
        let middle = range.start + state_bytes;
        Ok(Self { flash, states: range.start..middle, items: middle..range.end, buffer: Aligned([0; N]) })
    }

    pub(super) async fn state(&mut self) -> Result<Option<State>, SpoolError> {
        let bytes =
            map(&mut self.flash, &self.states)?.fetch_item::<&[u8]>(&mut self.buffer.0, &VERSION).await?;
        Ok(bytes.and_then(<[u8]>::split_first_chunk).map(|(firmware, rest)| State {
            firmware: u32::from_le_bytes(*firmware),
            session: rest
                .split_first_chunk()
                .and_then(|(ticket, base)| Some((Ticket(*ticket), u32::from_le_bytes(*base.first_chunk()?)))),
        }))
    }

    pub(super) async fn set_state(&mut self, state: State) -> Result<(), SpoolError> {
        let mut bytes = [0; STATE_BYTES];
        bytes[..4].copy_from_slice(&state.firmware.to_le_bytes());
        if let Some((ticket, base)) = state.session {
            bytes[4..28].copy_from_slice(&ticket.0);
            bytes[28..].copy_from_slice(&base.to_le_bytes());
        }
        let bytes = if state.session.is_some() { &bytes[..] } else { &bytes[..4] };
        Ok(map(&mut self.flash, &self.states)?.store_item(&mut self.buffer.0, &VERSION, &bytes).await?)
    }

    /// Where the payload for [`push`](Self::push) goes.
    pub(super) fn payload_room(&mut self, max_bytes: usize) -> &mut [u8] {
        let end = (ITEM_HEADER_BYTES + max_bytes).min(N - N % WORD_BYTES);
        &mut self.buffer.0[ITEM_HEADER_BYTES..end]
    }

    pub(super) async fn push(
        &mut self,
        serial: u32,
        time: Time,
        ms: u64,
        bytes: usize,
    ) -> Result<(), SpoolError> {
        let item = &mut self.buffer.0;
        item[..4].copy_from_slice(&serial.to_le_bytes());
        item[4] = time as u8;
        item[5..ITEM_HEADER_BYTES].copy_from_slice(&ms.to_le_bytes());
        Ok(queue(&mut self.flash, &self.items)?.push(&item[..bytes], false).await?)
    }

    /// Shows each reading to `wants_more`, oldest first.
    pub(super) async fn visit(&mut self, wants_more: &mut dyn FnMut(Item) -> bool) -> Result<(), SpoolError> {
        self.walk(None, wants_more).await
    }

    /// From the oldest reading's serial to the one after the newest's.
    pub(super) async fn serials(&mut self) -> Result<Option<Range<u32>>, SpoolError> {
        let mut serials = None;
        let mut note = |item: Item| {
            serials.get_or_insert(item.serial..0).end = item.serial.wrapping_add(1);
            true
        };
        self.visit(&mut note).await?;
        Ok(serials)
    }

    pub(super) async fn remove_before(&mut self, serial: u32) -> Result<(), SpoolError> {
        self.walk(Some(serial), &mut |_| false).await
    }

    // One copy of the library's iterator serves both, which spares the firmware's own flash.
    async fn walk(
        &mut self,
        remove_before: Option<u32>,
        wants_more: &mut dyn FnMut(Item) -> bool,
    ) -> Result<(), SpoolError> {
        let mut queue = queue(&mut self.flash, &self.items)?;
        let mut entries = queue.iter().await?;
        while let Some(entry) = entries.next(&mut self.buffer.0).await? {
            let item = Item::parse(&entry).ok_or(SpoolError::Flash)?;
            if remove_before.is_some_and(|serial| is_before(item.serial, serial)) {
                entry.pop().await?;
            } else if !wants_more(item) {
                break;
            }
        }
        Ok(())
    }
}

fn map<F: MultiwriteNorFlash>(
    flash: F,
    range: &Range<u32>,
) -> Result<MapStorage<u8, F, impl CacheImpl<u8> + use<F>>, SpoolError> {
    let config = MapConfig::try_new(range.clone()).map_err(|_| SpoolError::Range)?;
    Ok(MapStorage::new(flash, config, Cache::new_uncached()))
}

fn queue<F: MultiwriteNorFlash>(
    flash: F,
    range: &Range<u32>,
) -> Result<QueueStorage<F, impl CacheImpl<()> + use<F>>, SpoolError> {
    let config = QueueConfig::try_new(range.clone()).map_err(|_| SpoolError::Range)?;
    Ok(QueueStorage::new(flash, config, Cache::new_uncached()))
}
