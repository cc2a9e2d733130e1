//! An accepted connection.

use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};

use crate::reactor::{Direction, Reactor, Readiness};

/// A peer that lost its power is noticed after about twice this, and its memory is freed.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(120);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);

/// A TCP connection that costs one system call for each message read and one for each written.
///
/// One future may read while another writes. Cancelling [`read`](Self::read) or [`write`](Self::write) loses nothing.
pub struct Socket {
    stream: TcpStream,
    peer: SocketAddr,
    readiness: Rc<Readiness>,
    reactor: Rc<Reactor>,
    key: usize,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream, peer: SocketAddr, reactor: Rc<Reactor>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_IDLE)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
        let (key, readiness) = reactor.register(&stream)?;
        Ok(Self { stream, peer, readiness, reactor, key })
    }

    /// The other end.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The address that the peer dialled.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.stream.local_addr()
    }

    /// Reads into `buffer`, which must not be empty. Zero means that the peer has finished.
    pub async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = when_ready(&self.readiness.read, || {
            recv(&self.stream, &mut *buffer, RecvFlags::empty()).map(|(count, _)| count)
        })
        .await?;
        // A short read emptied the socket, so there is no need to ask again before the next event.
        self.readiness.read.blocked.set(count < buffer.len() && !self.readiness.closed.get());
        Ok(count)
    }

    /// Waits until a read may have something to return, so that an idle connection needs no buffer.
    pub fn readable(&self) -> impl Future<Output = ()> {
        let read = &self.readiness.read;
        poll_fn(|context| if read.blocked.get() { read.park(context) } else { Poll::Ready(()) })
    }

    /// Writes some of `bytes`.
    pub async fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        when_ready(&self.readiness.write, || send(&self.stream, bytes, SendFlags::NOSIGNAL)).await
    }

    /// Writes all of `bytes`.
    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write(bytes).await?..];
        }
        Ok(())
    }

    /// Waits until the peer has finished sending, without reading. It stands in for a reader.
    pub async fn closed(&self) {
        poll_fn(|context| {
            if self.readiness.closed.get() { Poll::Ready(()) } else { self.readiness.read.park(context) }
        })
        .await;
    }
}

fn when_ready(
    direction: &Direction,
    mut attempt: impl FnMut() -> Result<usize, Errno>,
) -> impl Future<Output = io::Result<usize>> {
    poll_fn(move |context| {
        while !direction.blocked.get() {
            match attempt() {
                Err(Errno::AGAIN) => direction.blocked.set(true),
                Err(Errno::INTR) => {}
                result => return Poll::Ready(result.map_err(Into::into)),
            }
        }
        direction.park(context)
    })
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.reactor.deregister(self.key, &self.stream);
    }
}
