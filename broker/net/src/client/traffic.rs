//! Estimates what a carrier bills, since a process is not told about its packets.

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
