//! Estimates what a carrier bills, since a process is not told about its packets.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use async_net::TcpStream;
use smol::io::{AsyncRead, AsyncWrite};

/// What fits in a packet on a mobile network.
const SEGMENT_BYTES: usize = 1_348;
/// IPv4, and TCP with timestamps.
const HEADERS_BYTES: usize = 52;

/// Looking a name up, opening a connection and closing it, or trying to.
pub(super) const CONNECTION_BYTES: u64 = 500;

/// What a message of `size_bytes` takes at the IP layer, with an acknowledgement for every other segment.
pub fn ip_bytes(size_bytes: usize) -> u64 {
    let segments = size_bytes.div_ceil(SEGMENT_BYTES);
    (size_bytes + HEADERS_BYTES * (segments + segments.div_ceil(2))) as u64
}

/// A stream that counts its traffic, below any TLS. What goes one way before anything comes back counts as one message.
pub(super) struct Metered {
    stream: TcpStream,
    traffic_bytes: Rc<Cell<u64>>,
    is_sending: bool,
    message_bytes: usize,
}

impl Metered {
    pub(super) fn new(stream: TcpStream, traffic_bytes: Rc<Cell<u64>>) -> Self {
        Self { stream, traffic_bytes, is_sending: true, message_bytes: 0 }
    }

    fn count(&mut self, is_sending: bool, bytes: usize) -> usize {
        let before = if std::mem::replace(&mut self.is_sending, is_sending) == is_sending {
            self.message_bytes
        } else {
            0
        };
        self.message_bytes = before + bytes;
        self.traffic_bytes.update(|total| total + ip_bytes(self.message_bytes) - ip_bytes(before));
        bytes
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_read(context, buffer).map_ok(|bytes| self.count(false, bytes))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes).map_ok(|bytes| self.count(true, bytes))
    }

    /// TLS hands over several records at once, and they should share packets.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let joined: Vec<_> = parts.iter().map(|part| &**part).collect();
        self.as_mut().poll_write(context, &joined.concat())
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(context)
    }
}
