//! Sealed frames: a body in an envelope of Ascon-AEAD128 (NIST SP 800-232), under the device's own key.
//!
//! ```text
//! body                                                        associated data
//! 07 length:u8 device  sealed(Hello)    tag[16] nonce[15]     salt:u32
//! 08                   sealed(Readings) tag[16] nonce[15]     salt:u32 ticket
//! 09                   sealed(reply)    tag[16] nonce[15]     salt:u32 the nonce of the Hello
//! ```
//!
//! The cipher's nonce is the first byte and the last fifteen. Readings hold only under their ticket, where their
//! numbers are stored once; a reply holds only for the latest greeting. So a recording stores
//! and acknowledges nothing.

use ascon_aead128::AsconAead128;
use ascon_aead128::aead::{AeadInOut, KeyInit};

use super::{Frame, FrameWriter};

const TAG_BYTES: usize = 16;
const NONCE_BYTES: usize = 15;

/// What an envelope adds to a body, beside the name on a greeting.
pub const OVERHEAD_BYTES: usize = 1 + TAG_BYTES + NONCE_BYTES;

/// What an envelope holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A greeting.
    Hello = 7,
    /// Readings.
    Readings = 8,
    /// Anything from the gateway.
    Reply = 9,
}

impl Kind {
    /// Whether `frame` claims to be such an envelope.
    pub fn claimed_by(self, frame: &Frame) -> bool {
        frame.body.first() == Some(&(self as u8))
    }
}

/// Eight bytes that differ at each start of the sender, and a count of its frames that would last for millennia.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nonce(pub [u8; NONCE_BYTES]);

impl Nonce {
    /// The first of a run.
    pub fn first(boot: u64) -> Self {
        let [bytes @ .., _] = u128::from(boot).to_le_bytes();
        Self(bytes)
    }

    /// Returns this one, and becomes the next.
    pub fn take(&mut self) -> Self {
        let taken = *self;
        for byte in &mut self.0[8..] {
            *byte = byte.wrapping_add(1);
            if *byte != 0 {
                break;
            }
        }
        taken
    }
}

/// Starts an envelope. The body follows, and then [`Key::seal`].
pub fn begin(out: &mut FrameWriter, kind: Kind) {
    out.byte(kind as u8);
}

pub(crate) fn begin_hello(out: &mut FrameWriter, device: &str) {
    let name = device.as_bytes();
    let name = name.get(..u8::MAX.into()).unwrap_or(name);
    out.bytes(&[Kind::Hello as u8, name.len() as u8]);
    out.bytes(name);
}

/// The name on the envelope of a greeting, which says whose key to try.
pub fn addressee<'a>(frame: &'a Frame) -> Option<&'a str> {
    str::from_utf8(frame.body.get(2..header_bytes(frame.body))?).ok()
}

fn header_bytes(body: &[u8]) -> usize {
    match *body {
        [kind, length, ..] if kind == Kind::Hello as u8 => 2 + usize::from(length),
        _ => 1,
    }
}

/// A device's secret. `Debug` does not show it.
#[derive(Debug)]
pub struct Key(AsconAead128);

impl Key {
    /// The key with these bytes.
    pub fn new(bytes: &[u8; 16]) -> Self {
        Self(AsconAead128::new(bytes.into()))
    }

    /// Encrypts what was written since the envelope began, and closes it.
    pub fn seal(&self, out: &mut FrameWriter, nonce: Nonce, salt: u32, context: &[u8]) {
        let body = out.body();
        let tag = body.split_at_mut_checked(header_bytes(body)).and_then(|(header, text)| {
            let (nonce, data) = inputs(*header.first()?, nonce, salt, context)?;
            self.0.encrypt_inout_detached(&nonce.into(), &data, text.into()).ok()
        });
        match tag {
            Some(tag) => [&tag[..], &nonce.0].into_iter().for_each(|bytes| out.bytes(bytes)),
            None => out.abandon(),
        }
    }

    /// The frame inside an envelope of `kind`, and its nonce, if this key sealed it for `context`.
    pub fn open<'a>(&self, frame: Frame<'a>, kind: Kind, context: &[u8]) -> Option<(Frame<'a>, Nonce)> {
        if !kind.claimed_by(&frame) {
            return None;
        }
        let start = header_bytes(frame.body);
        let (rest, &mut nonce) = frame.body.get_mut(start..)?.split_last_chunk_mut()?;
        let (body, &mut tag) = rest.split_last_chunk_mut::<TAG_BYTES>()?;
        let (whole_nonce, data) = inputs(kind as u8, Nonce(nonce), frame.salt, context)?;
        self.0.decrypt_inout_detached(&whole_nonce.into(), &data, (&mut *body).into(), &tag.into()).ok()?;
        Some((Frame { body, crc: frame.crc, salt: frame.salt }, Nonce(nonce)))
    }
}

/// The cipher's nonce and associated data.
fn inputs(kind: u8, nonce: Nonce, salt: u32, context: &[u8]) -> Option<([u8; 16], heapless::Vec<u8, 28>)> {
    let mut whole = [kind; 16];
    whole[1..].copy_from_slice(&nonce.0);
    let mut data = heapless::Vec::from_array(salt.to_le_bytes());
    data.extend_from_slice(context).ok()?;
    Some((whole, data))
}
