//! An accepted connection.

use std::cell::{OnceCell, RefCell};
use std::future::poll_fn;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::rc::Rc;

use dormouse_base::Budget;

use crate::tcp::Tcp;
use crate::tls::{ServerTls, Session};

/// A connection, with or without TLS, that costs one system call for each small message read and one for each written.
///
/// One future may read while another writes. Cancelling [`read`](Self::read) loses nothing. After a cancelled
/// [`write`](Self::write), the next one must begin with the same bytes, since TLS may have sent some of them.
pub struct Socket(Rc<Shared>);

struct Shared {
    tcp: Tcp,
    tls: OnceCell<Box<RefCell<Session>>>,
}

impl Socket {
    pub(crate) const HEAP_BYTES: usize = size_of::<Shared>();

    pub(crate) fn new(tcp: Tcp) -> Self {
        Self(Rc::new(Shared { tcp, tls: OnceCell::new() }))
    }

    /// The other end.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.tcp.peer.into()
    }

    /// The address that the peer dialled.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.tcp.stream.local_addr()
    }

    /// The host that the peer dialled: by name if TLS has told, since the certificate may not cover the address.
    pub fn dialled_host(&self) -> io::Result<String> {
        let name = self.0.tls.get().and_then(|tls| tls.borrow().dialled_name.clone());
        name.map_or_else(|| Ok(self.local_addr()?.ip().to_canonical().to_string()), Ok)
    }

    /// Whether it is inside TLS.
    pub fn is_encrypted(&self) -> bool {
        self.0.tls.get().is_some()
    }

    /// The common name in the client's certificate, if it has shown one that the listener trusts.
    pub fn certificate_name(&self) -> Option<String> {
        self.0.tls.get()?.borrow().certificate_name()
    }

    /// What a proof must cover so that it cannot be relayed from another server's TLS. Empty without TLS.
    pub fn channel_binding(&self) -> Vec<u8> {
        self.0.tls.get().map_or(Vec::new(), |tls| tls.borrow().binding.to_vec())
    }

    /// Says that the peer has authenticated, which lifts the limits on strangers. Call it from the connection's task.
    pub fn admit(&self) {
        self.0.tcp.is_admitted.set(true);
    }

    /// Ends the connection: writes fail from now on, and reads soon find its end.
    pub fn shut_down(&self) {
        self.0.tcp.stream.shutdown(Shutdown::Both).ok();
    }

    /// Ends the connection with a reset, where dropping it would end it in good order.
    pub fn reset(&self) {
        rustix::net::connect_unspec(&self.0.tcp.stream).ok();
    }

    /// Reads into `buffer`, which must not be empty. Zero means that the peer has finished.
    pub fn read(&self, buffer: &mut [u8]) -> impl Future<Output = io::Result<usize>> {
        poll_fn(|context| match self.0.tls.get() {
            None => self.0.tcp.poll_read(context, buffer),
            Some(tls) => tls.borrow_mut().poll_read(&self.0.tcp, context, buffer),
        })
    }

    /// Waits until a read may have something to return, so that an idle connection needs no buffer.
    pub fn readable(&self) -> impl Future<Output = ()> {
        poll_fn(|context| match self.0.tls.get() {
            None => self.0.tcp.poll_readable(context),
            Some(tls) => tls.borrow_mut().poll_readable(&self.0.tcp, context, false),
        })
    }

    /// Writes some of `bytes`.
    pub fn write(&self, bytes: &[u8]) -> impl Future<Output = io::Result<usize>> {
        poll_fn(|context| match self.0.tls.get() {
            None => self.0.tcp.poll_write(context, bytes),
            Some(tls) => tls.borrow_mut().poll_write(&self.0.tcp, context, bytes),
        })
    }

    /// Writes all of `bytes`.
    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write(bytes).await?..];
        }
        Ok(())
    }

    /// Waits until the peer has finished sending, without reading. It stands in for a reader.
    pub fn closed(&self) -> impl Future<Output = ()> {
        poll_fn(|context| self.0.tcp.poll_closed(context))
    }

    pub(crate) fn clone_handle(&self) -> Self {
        Self(self.0.clone())
    }

    pub(crate) fn is_admitted(&self) -> bool {
        self.0.tcp.is_admitted.get()
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.0.tcp.is_awaited()
    }

    pub(crate) async fn shake_hands(&self, tls: &ServerTls, sessions: &Budget) -> io::Result<()> {
        let session = Session::accept(&self.0.tcp, tls, sessions).await?;
        self.0.tls.get_or_init(|| Box::new(RefCell::new(session)));
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(tls) = self.tls.get_mut() {
            tls.get_mut().say_goodbye(&self.tcp);
        }
    }
}
