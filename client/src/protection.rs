//! Whether a session's frames are sealed. It is a type, so firmware with no key carries no cipher.

use crate::wire::{Frame, FrameWriter, Ticket};

/// [`NoKey`], or `Keyed` with the feature `keys`.
pub trait Protection: Hooks {}

/// What a session calls around each frame. Nobody outside can name it, and so nobody can implement it.
pub trait Hooks {
    /// What is added to each body.
    const OVERHEAD_BYTES: usize = 0;

    /// What is added to a greeting's body.
    fn greeting_overhead_bytes(_device: &str) -> usize {
        0
    }

    /// Starts a greeting from `device`, or else readings.
    fn begin(&self, _out: &mut FrameWriter, _device: Option<&str>) {}

    /// Ends the body of readings under `ticket`, or else of a greeting.
    fn end(&mut self, _out: &mut FrameWriter, _salt: u32, _ticket: Option<&Ticket>) {}

    /// The reply in a frame, if it is to be believed.
    fn open<'a>(&self, frame: Frame<'a>) -> Option<Frame<'a>> {
        Some(frame)
    }
}

/// Frames go in the clear.
#[derive(Debug)]
pub struct NoKey;

impl Hooks for NoKey {}
impl Protection for NoKey {}

#[cfg(feature = "keys")]
pub use keyed::Keyed;

#[cfg(feature = "keys")]
mod keyed {
    use super::*;
    use crate::wire::seal::{self, Key, Kind, Nonce};
    use crate::wire::{Refusal, Reply};

    /// Frames are authenticated and encrypted with the device's key.
    #[derive(Debug)]
    pub struct Keyed {
        key: Key,
        /// The next to use.
        nonce: Nonce,
        /// That of the latest greeting, which every reply must name.
        greeting: Nonce,
    }

    impl Keyed {
        pub(crate) fn new(key: &[u8; 16], boot: u64) -> Self {
            let nonce = Nonce::first(boot);
            Self { key: Key::new(key), nonce, greeting: nonce }
        }
    }

    impl Protection for Keyed {}

    impl Hooks for Keyed {
        const OVERHEAD_BYTES: usize = seal::OVERHEAD_BYTES;

        fn greeting_overhead_bytes(device: &str) -> usize {
            seal::OVERHEAD_BYTES + 1 + device.len()
        }

        fn begin(&self, out: &mut FrameWriter, device: Option<&str>) {
            match device {
                Some(device) => seal::begin_hello(out, device),
                None => seal::begin(out, Kind::Readings),
            }
        }

        fn end(&mut self, out: &mut FrameWriter, salt: u32, ticket: Option<&Ticket>) {
            let nonce = self.nonce.take();
            if ticket.is_none() {
                self.greeting = nonce;
            }
            self.key.seal(out, nonce, salt, ticket.map_or(&[], |ticket| &ticket.0));
        }

        fn open<'a>(&self, frame: Frame<'a>) -> Option<Frame<'a>> {
            match <Reply>::parse(frame.body) {
                // A gateway that has lost the session, or lacks the key, cannot seal these. Neither drops a reading.
                Some(Reply::Greet | Reply::Refused(Refusal::Key)) => Some(frame),
                _ => Some(self.key.open(frame, Kind::Reply, &self.greeting.0)?.0),
            }
        }
    }
}
