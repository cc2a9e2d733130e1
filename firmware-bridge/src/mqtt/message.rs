//! A published message, and the form in which it is kept.

use std::borrow::Cow;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::saved::encode;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Message<'a> {
    pub(super) qos: u8,
    pub(super) retain: bool,
    pub(super) expiry_s: Option<u32>,
    pub(super) topic: &'a str,
    /// Those that go on to subscribers as they came, encoded.
    #[serde(borrow)]
    pub(super) properties: Cow<'a, [u8]>,
    pub(super) payload: &'a [u8],
}

/// A message in one allocation, which its subscribers share.
#[derive(Clone)]
pub(super) struct Kept {
    bytes: Rc<[u8]>,
    /// When it came, or was restored. Time that the gateway was off does not count towards expiry.
    since: Instant,
}

impl Message<'_> {
    pub(super) fn keep(&self, now: Instant) -> Kept {
        Kept { bytes: encode(self).into(), since: now }
    }
}

impl Kept {
    /// The reverse of [`bytes`](Self::bytes).
    pub(super) fn restore(bytes: &[u8], since: Instant) -> Option<Self> {
        postcard::from_bytes::<Message>(bytes).is_ok().then(|| Self { bytes: bytes.into(), since })
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn message(&self) -> Message<'_> {
        postcard::from_bytes(&self.bytes).expect("it was encoded or checked")
    }

    /// The message, with what is left of its expiry.
    pub(super) fn at(&self, now: Instant) -> Message<'_> {
        let (message, waited_s) = (self.message(), now.duration_since(self.since).as_secs() as u32);
        Message { expiry_s: message.expiry_s.map(|expiry_s| expiry_s.saturating_sub(waited_s)), ..message }
    }

    pub(super) fn expires(&self) -> Option<Instant> {
        self.since.checked_add(Duration::from_secs(self.message().expiry_s?.into()))
    }
}
