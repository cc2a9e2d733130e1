//! Sends readings from a microcontroller to a Dormouse gateway, with no allocator.
//!
//! A reading is any type that derives `serde::Serialize` and [`Schema`]. One that the gateway has
//! acknowledged is on its disk exactly once; any other is there at most once.
//!
//! | Use | When |
//! |---|---|
//! | `TcpDevice` (feature `std`) | The device has an operating system |
//! | [`Device`] | Firmware can block, and has a [`Transport`] |
//! | [`Session`] | Firmware does its own I/O: bytes and the time go in, bytes come out |
//!
//! [`wire`] is the format that they speak, shared with the gateway.

#![cfg_attr(not(any(test, feature = "std")), no_std)]

mod device;
mod queue;
mod session;
#[cfg(feature = "std")]
mod tcp;
pub mod wire;

pub use device::{Device, Error, Transport};
pub use postcard_schema::Schema;
pub use queue::QueueError;
pub use session::Session;
#[cfg(feature = "std")]
pub use tcp::{Tcp, TcpDevice};
pub use wire::Refusal;
