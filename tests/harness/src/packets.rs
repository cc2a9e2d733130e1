//! Counts a connection's bytes at the IP layer, from the kernel's own counters.

#![allow(unsafe_code, reason = "no safe wrapper has these socket options")]

use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;

/// IPv4, and TCP with timestamps.
const HEADERS_BYTES: u64 = 52;

/// Gives the connections that `listener` accepts Ethernet's segments, instead of loopback's 64 KiB.
pub(crate) fn use_ethernet_segments(listener: &TcpListener) {
    let size_bytes: libc::c_int = 1_460;
    let (value, length) = ((&raw const size_bytes).cast(), size_of_val(&size_bytes) as libc::socklen_t);
    // SAFETY: the pointer and the length describe `size_bytes`.
    let result =
        unsafe { libc::setsockopt(listener.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_MAXSEG, value, length) };
    assert_eq!(result, 0);
}

/// Both directions, with every header and acknowledgement.
pub(crate) fn ip_bytes(socket: &TcpStream) -> u64 {
    /// Linux's `tcp_info`, as far as it is needed.
    #[repr(C)]
    #[derive(Default)]
    struct Info {
        _earlier: [u64; 15],
        bytes_acked: u64,
        bytes_received: u64,
        segments_out: u32,
        segments_in: u32,
    }
    let (mut info, mut length) = (Info::default(), size_of::<Info>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes to `info`, which is plain integers.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut length,
        )
    };
    assert_eq!(result, 0);
    info.bytes_acked + info.bytes_received + HEADERS_BYTES * u64::from(info.segments_out + info.segments_in)
}
