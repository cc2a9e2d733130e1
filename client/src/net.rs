//! Devices with an operating system.

mod tcp;
mod udp;

use std::io::{self, ErrorKind};
use std::time::Duration;

use postcard_schema::Schema;
use serde::Serialize;

pub use self::tcp::Tcp;
pub use self::udp::Udp;
use crate::wire::MAX_FRAME_BYTES;
use crate::{Device, Failover, NoKey, Session, Silent, Transport};

/// How long a read waits before the session gets to look at its deadline.
const READ_WAIT: Duration = Duration::from_millis(100);
const QUEUE_BYTES: usize = 16_384;
/// Crosses any IPv6 path whole.
const DATAGRAM_BYTES: usize = 1200;

/// A [`Device`] with an operating system, which reaches its gateway over TCP.
///
/// ```
/// use dormouse_client::{Schema, TcpDevice};
///
/// #[derive(serde::Serialize, Schema)]
/// struct Climate {
///     temperature: f32,
///     occupied: bool,
/// }
///
/// # let gateway = include!("../tests/stand_in/gateway.rs");
/// let mut device = TcpDevice::connect(gateway, "office-1", "climate");
/// device.send(&Climate { temperature: 23.7, occupied: true })?; // Now it is on the gateway's disk.
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub type TcpDevice<'a, T, K = NoKey> =
    Device<'a, T, Failover<Tcp, Vec<Tcp>>, QUEUE_BYTES, MAX_FRAME_BYTES, K>;

/// The same, over UDP.
pub type UdpDevice<'a, T, K = NoKey> = Device<'a, T, Failover<Udp, Vec<Udp>>, QUEUE_BYTES, DATAGRAM_BYTES, K>;

impl<'a, T, L, const FRAME: usize> Device<'a, T, Failover<L, Vec<L>>, QUEUE_BYTES, FRAME>
where
    T: Serialize + Schema + ?Sized,
    L: Transport<Error = io::Error> + From<String>,
{
    /// Prepares to send to `topic` as `device`. Nothing is dialled until it first sends.
    ///
    /// `gateways` is a `HOST:PORT`, or several with commas between, which are tried in turn.
    pub fn connect(gateways: impl ToString, device: &'a str, topic: &'a str) -> Self {
        let transports =
            gateways.to_string().split(',').map(|gateway| gateway.trim().to_owned().into()).collect();
        Self::new(Session::new(device, topic, random() as u32), Failover::new(transports))
    }

    /// Seals its frames with `key`, which `dormouse devices add` prints.
    #[cfg(feature = "keys")]
    pub fn with_key(
        self,
        key: &[u8; 16],
    ) -> Device<'a, T, Failover<L, Vec<L>>, QUEUE_BYTES, FRAME, crate::Keyed> {
        self.map_session(|session| session.with_key(key, random()))
    }
}

impl<L, const FRAME: usize> Device<'_, [u8], Failover<L, Vec<L>>, QUEUE_BYTES, FRAME>
where
    L: Transport<Error = io::Error>,
{
    /// Has each reading stored as it is, not as JSON.
    pub fn raw(self) -> Self {
        self.map_session(Session::raw)
    }
}

impl From<Silent> for io::Error {
    fn from(_: Silent) -> Self {
        Self::new(ErrorKind::TimedOut, "it does not answer")
    }
}

fn random() -> u64 {
    getrandom::u64().expect("the operating system has random numbers")
}

fn is_pause(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted)
}

fn no_address() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "the name has no address")
}
