//! A transport over the standard library's UDP.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Instant;

use super::{READ_WAIT, is_pause, no_address};
use crate::Transport;

/// A UDP socket to a `HOST:PORT`, which is looked up again after an error.
#[derive(Debug)]
pub struct Udp {
    gateway: String,
    socket: Option<UdpSocket>,
    started: Instant,
}

impl From<String> for Udp {
    fn from(gateway: String) -> Self {
        Self { gateway, socket: None, started: Instant::now() }
    }
}

impl Udp {
    fn open(&self) -> io::Result<UdpSocket> {
        // Nothing tells which of a name's addresses listens, so this prefers the same one as the gateway does.
        let gateway =
            self.gateway.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).ok_or_else(no_address)?;
        let socket = match gateway {
            SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
            SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
        }?;
        socket.connect(gateway)?;
        socket.set_read_timeout(Some(READ_WAIT))?;
        Ok(socket)
    }

    /// An error comes at once, and without a pause the session would greet as fast as it could.
    fn with_socket(&mut self, act: impl FnOnce(&UdpSocket) -> io::Result<usize>) -> io::Result<usize> {
        let socket = self.socket.take().map_or_else(|| self.open(), Ok);
        let outcome = socket.and_then(|socket| {
            let length = act(&socket)?;
            self.socket = Some(socket);
            Ok(length)
        });
        outcome.inspect_err(|_| std::thread::sleep(5 * READ_WAIT))
    }
}

impl Transport for Udp {
    type Error = io::Error;

    fn now_ms(&mut self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.with_socket(|socket| socket.send(bytes)).map(drop)
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.with_socket(|socket| {
            socket.recv(buffer).or_else(|error| if is_pause(&error) { Ok(0) } else { Err(error) })
        })
    }
}
