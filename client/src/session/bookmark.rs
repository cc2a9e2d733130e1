//! Carries a session through a sleep that loses most of RAM.

use postcard_schema::Schema;
use serde::Serialize;

use super::Session;
use crate::Protection;
use crate::wire::{Ticket, crc32};

const VERSION: u8 = 1;

/// Where a session stands: its ticket, its next number and a checksum. Keep it in RAM that outlasts sleep.
///
/// It serves once. Never copy it: under an old copy, new readings would pass for ones that are stored already.
#[repr(transparent)]
pub struct Bookmark(pub [u8; 32]);

impl Bookmark {
    /// Holds no session. Neither does whatever RAM holds when the power comes on.
    pub const EMPTY: Self = Self([0; 32]);

    fn check(&self) -> [u8; 4] {
        (crc32(&self.0[..28]) ^ u32::from(VERSION)).to_le_bytes()
    }
}

impl<T: Serialize + Schema + ?Sized, const QUEUE: usize, const FRAME: usize, K: Protection>
    Session<'_, T, QUEUE, FRAME, K>
{
    /// Moves the session into `bookmark`, if every reading has been acknowledged.
    pub fn suspend(&mut self, bookmark: &mut Bookmark) {
        if let (Some(ticket), 0) = (&self.ticket, self.queue.len()) {
            bookmark.0[..24].copy_from_slice(&ticket.0);
            bookmark.0[24..28].copy_from_slice(&self.first.to_le_bytes());
            let check = bookmark.check();
            bookmark.0[28..].copy_from_slice(&check);
            self.end_session(0);
        }
    }

    /// Has a new session carry on from `bookmark`, which it empties. Its first readings then take one round trip.
    pub fn resume(&mut self, bookmark: &mut Bookmark) {
        let is_intact = bookmark.0[28..] == bookmark.check();
        if let (true, None, [ticket @ .., a, b, c, d, _, _, _, _]) = (is_intact, &self.ticket, bookmark.0) {
            (self.ticket, self.first) = (Some(Ticket(ticket)), u32::from_le_bytes([a, b, c, d]));
            self.link_lost();
        }
        *bookmark = Bookmark::EMPTY;
        // The compiler cannot see that a reset reads it, and must not put this off.
        core::hint::black_box(bookmark);
    }
}
