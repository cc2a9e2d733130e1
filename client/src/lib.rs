//! Sends readings from a microcontroller to a Dormouse gateway, with no allocator.
//!
//! A reading is any type that derives `serde::Serialize` and [`Schema`]. One that the gateway has
//! acknowledged is on its disk exactly once; any other is there at most once.
//!
//! | Use | When |
//! |---|---|
//! | `TcpDevice`, `UdpDevice` (feature `std`) | The device has an operating system |
//! | [`Device`] | Firmware can block, on a [`Port`] or another [`Transport`] |
//! | `AsyncLink` (feature `async`) | Firmware is async, as under Embassy or RTIC |
//! | [`Session`] | Firmware does its own I/O: bytes and the time go in, bytes come out |
//! | `Spool` (feature `spool`) | Readings must outlast a reset |
//!
//! [`wire`] is the format that they speak, shared with the gateway.

#![cfg_attr(not(any(test, feature = "std")), no_std)]

#[cfg(feature = "async")]
mod async_link;
mod device;
mod error;
mod failover;
#[cfg(feature = "std")]
mod net;
mod port;
mod protection;
mod queue;
mod session;
#[cfg(feature = "spool")]
mod spool;
pub mod wire;

#[cfg(feature = "async")]
pub use async_link::{AsyncLink, Clock, Outbox};
pub use device::{Device, Transport};
pub use error::{Error, QueueError};
pub use failover::{Failover, Silent};
#[cfg(feature = "std")]
pub use net::{Tcp, TcpDevice, Udp, UdpDevice};
pub use port::Port;
pub use postcard_schema::Schema;
#[cfg(feature = "keys")]
pub use protection::Keyed;
pub use protection::{NoKey, Protection};
pub use session::{Bookmark, Session};
#[cfg(feature = "spool")]
pub use spool::{Spool, SpoolError};
pub use wire::Refusal;
