//! The TCP under a [`Socket`](crate::Socket).

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};

use crate::reactor::{Direction, Reactor, Readiness};

/// A peer that lost its power is noticed after about twice this, and its memory is freed.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(120);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);

pub(crate) struct Tcp {
    pub(crate) stream: TcpStream,
    /// A `SocketAddr` is larger, and there may be ten thousand of these.
    pub(crate) peer: (IpAddr, u16),
    pub(crate) is_admitted: Cell<bool>,
    readiness: Rc<Readiness>,
    reactor: Rc<Reactor>,
    key: u32,
}

impl Tcp {
    pub(crate) fn new(stream: TcpStream, peer: SocketAddr, reactor: Rc<Reactor>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_IDLE)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
        let (key, readiness) = reactor.register(&stream)?;
        Ok(Self {
            stream,
            peer: (peer.ip(), peer.port()),
            is_admitted: Cell::new(false),
            readiness,
            reactor,
            key: key as u32,
        })
    }

    pub(crate) fn poll_read(&self, context: &Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let count = ready!(when_ready(&self.readiness.read, context, || {
            recv(&self.stream, &mut *buffer, RecvFlags::empty()).map(|(count, _)| count)
        }))?;
        // A short read emptied the socket, so there is no need to ask again before the next event.
        self.readiness.read.blocked.set(count < buffer.len() && !self.readiness.closed.get());
        Poll::Ready(Ok(count))
    }

    pub(crate) fn poll_readable(&self, context: &Context<'_>) -> Poll<()> {
        let read = &self.readiness.read;
        if read.blocked.get() { read.park(context) } else { Poll::Ready(()) }
    }

    pub(crate) fn poll_write(&self, context: &Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        when_ready(&self.readiness.write, context, || send(&self.stream, bytes, SendFlags::NOSIGNAL))
    }

    pub(crate) fn poll_closed(&self, context: &Context<'_>) -> Poll<()> {
        if self.readiness.closed.get() { Poll::Ready(()) } else { self.readiness.read.park(context) }
    }

    /// Whether a task waits for the peer to send or to take something.
    pub(crate) fn is_awaited(&self) -> bool {
        self.readiness.read.is_awaited() || self.readiness.write.is_awaited()
    }
}

fn when_ready(
    direction: &Direction,
    context: &Context<'_>,
    mut attempt: impl FnMut() -> Result<usize, Errno>,
) -> Poll<io::Result<usize>> {
    while !direction.blocked.get() {
        match attempt() {
            Err(Errno::AGAIN) => direction.blocked.set(true),
            Err(Errno::INTR) => {}
            result => return Poll::Ready(result.map_err(Into::into)),
        }
    }
    direction.park(context)
}

impl Drop for Tcp {
    fn drop(&mut self) {
        self.reactor.deregister(self.key as usize, &self.stream);
    }
}
