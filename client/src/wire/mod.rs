//! The format between a device and its gateway, version 1. `docs/device-format.md` specifies it in full.
//!
//! ```text
//! frame    = COBS(body, u32 check) 00          check = CRC-32(body) xor salt
//!
//! body                                                                      salt
//! Hello    = 01 version:u8 boot:u32 attempt:u32 resume device topic schema  0
//!   resume = 00 | (01 | 02 if readings are in doubt) ticket[24] first:u32
//! Readings = (8000 | number & 7fff):u16be entry+                            CRC-32(ticket) + number
//!   entry  = varint(length << 2 | clock) varint(stamp) payload[length]
//! Welcome  = 02 ticket[24] stored:u32                                       CRC-32(Hello's body)
//! Refused  = 03 reason:u8                                                   CRC-32(Hello's body)
//! Ack      = 04 stored:u32                                                  CRC-32(ticket)
//! Wait     = 05 ms:u32                                                      0
//! Greet    = 06                                                             0
//! ```
//!
//! The salt ties a frame to its session, or to the question that it answers, at no cost in bytes: a
//! stale frame fails its check just as a damaged one does.

mod frame;
mod message;
pub mod schema;
#[cfg(feature = "keys")]
pub mod seal;

pub use frame::{Frame, FrameWriter, crc32};
pub use message::{Entry, Hello, Readings, Refusal, Reply, Resume, Stamp, Ticket};

/// The version of the format, which a device states in its [`Hello`].
pub const VERSION: u8 = 1;

/// The longest frame that a gateway takes, as it is on the wire.
pub const MAX_FRAME_BYTES: usize = 2048;

/// The longest frame that a gateway sends, as it is on the wire.
pub const MAX_REPLY_BYTES: usize = 72;

/// The longest name of a device.
pub const MAX_DEVICE_NAME_BYTES: usize = 64;

/// The most readings that a device may have sent and not had acknowledged.
pub const MAX_IN_FLIGHT: u32 = 1 << 14;

/// The readings in one session. Their numbers are Kafka's producer sequences, which must not wrap.
pub const SESSION_READINGS: u32 = i32::MAX as u32;
