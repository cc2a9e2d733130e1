//! A UDP socket that answers from the address that it was sent to.
//!
//! Left to itself, a gateway with several addresses answers from whichever its routes prefer, and a device or a
//! firewall drops that as a stranger's.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use nix::libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};
use smol::Async;

/// Holds what a whole site sends at once, as far as `net.core.rmem_max` allows.
const SOCKET_BUFFER_BYTES: usize = 1 << 20;

/// Where a datagram came from, and where to, if the socket has more addresses than one.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) peer: SocketAddr,
    local: Option<IpAddr>,
}

pub(super) struct Datagrams(Async<UdpSocket>);

/// Room for one control message, aligned as its header is.
#[repr(align(8))]
struct Control([u8; 64]);

impl Datagrams {
    pub(super) fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = Async::<UdpSocket>::bind(address)?;
        setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BUFFER_BYTES)?;
        let has_many = address.ip().is_unspecified();
        match address {
            SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &has_many)?,
            SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &has_many)?,
        }
        Ok(Self(socket))
    }

    /// The next datagram's length and path. What does not fit in `buffer` is cut off.
    pub(super) async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Path)> {
        let receive = |socket: &UdpSocket| {
            let (mut parts, mut control) = ([IoSliceMut::new(buffer)], Control([0; _]));
            let message = recvmsg::<SockaddrStorage>(
                socket.as_raw_fd(),
                &mut parts,
                Some(&mut control.0),
                MsgFlags::empty(),
            )?;
            let peer = message.address.and_then(|address| {
                let v4 = address.as_sockaddr_in().map(|&v4| v4.into());
                v4.or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into()))
            });
            let local = message.cmsgs()?.find_map(|control| match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    Some(info.ipi_spec_dst.s_addr.to_ne_bytes().into())
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => Some(info.ipi6_addr.s6_addr.into()),
                _ => None,
            });
            Ok((message.bytes, Path { peer: peer.ok_or(io::ErrorKind::AddrNotAvailable)?, local }))
        };
        self.0.read_with(receive).await
    }

    /// Sends `bytes` back along `path`, without waiting.
    pub(super) fn answer(&self, bytes: &[u8], path: Path) -> io::Result<usize> {
        let send_with = |control| {
            let (parts, peer) = ([IoSlice::new(bytes)], SockaddrStorage::from(path.peer));
            Ok(sendmsg(self.0.as_raw_fd(), &parts, &[control], MsgFlags::empty(), Some(&peer))?)
        };
        match path.local {
            None => self.0.get_ref().send_to(bytes, path.peer),
            Some(IpAddr::V4(local)) => send_with(ControlMessage::Ipv4PacketInfo(&in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: in_addr { s_addr: u32::from_ne_bytes(local.octets()) },
                ipi_addr: in_addr { s_addr: 0 },
            })),
            Some(IpAddr::V6(local)) => send_with(ControlMessage::Ipv6PacketInfo(&in6_pktinfo {
                ipi6_ifindex: 0,
                ipi6_addr: in6_addr { s6_addr: local.octets() },
            })),
        }
    }
}
