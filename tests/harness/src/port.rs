//! A loopback port that stays ours while the server on it is down.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// A reserved TCP port.
///
/// It holds a socket that is bound but never listens. Linux then gives the port to nobody who asks for "any
/// port", yet lets a server with `SO_REUSEADDR` listen on it. With no server, connections are refused.
pub struct Port {
    address: SocketAddr,
    _holder: OwnedFd,
}

impl Port {
    /// Reserves a free port on 127.0.0.1.
    pub fn reserve() -> Self {
        let holder =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&holder, true).unwrap();
        net::bind(&holder, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        Self { address: net::getsockname(&holder).unwrap().try_into().unwrap(), _holder: holder }
    }

    /// The address to listen on or to dial.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}
