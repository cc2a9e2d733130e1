//! Carries a [`Link`] over a stream of bytes.

use std::io;
use std::time::{Duration, Instant};

use dormouse_base::Grant;
use dormouse_client::wire::{MAX_FRAME_BYTES, MAX_REPLY_BYTES};
use dormouse_node::Pace;
use smol::Timer;
use smol::future::FutureExt;

use super::Link;

/// A buffer starts with room for a few readings, and doubles while reads fill it.
const SMALLEST_BUFFER_BYTES: usize = 128;
const LARGEST_BUFFER_BYTES: usize = 16 << 10;
/// How long a connection may stay without a session.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection or a serial port.
pub(super) trait Stream {
    /// A wire has noise, and may be silent for ever. A connection that is either is closed.
    const IS_WIRE: bool;

    /// Zero means that the other end has gone.
    fn read(&self, buffer: &mut [u8]) -> impl Future<Output = io::Result<usize>>;

    fn write_all(&self, bytes: &[u8]) -> impl Future<Output = io::Result<()>>;
}

/// Reads all that has arrived, stores it, and answers. What arrives during the flush shares the next one.
pub(super) async fn converse<S: Stream>(link: &mut Link, stream: &S) -> io::Result<()> {
    let memory = link.node().memory().sessions.try_take(SMALLEST_BUFFER_BYTES).ok_or_else(no_memory)?;
    let mut inbox = Inbox { bytes: vec![0; SMALLEST_BUFFER_BYTES], filled: 0, memory };
    let pace = Pace::new(Instant::now());
    let mut greeting_deadline = None;
    loop {
        let read = stream.read(&mut inbox.bytes[inbox.filled..]);
        let count = if S::IS_WIRE || link.is_open() {
            greeting_deadline = None;
            read.await?
        } else {
            let deadline = greeting_deadline.get_or_insert_with(|| Box::new(Timer::after(GREETING_TIMEOUT)));
            let expiry = async {
                deadline.await;
                Err(io::Error::other("no device was welcomed on it in 30 s"))
            };
            expiry.or(read).await?
        };
        if count == 0 {
            return Ok(());
        }
        let flush_by = pace.sent(Instant::now());
        inbox.filled += count;
        if !S::IS_WIRE && inbox.has_overlong_frame() {
            return Err(io::Error::other(format!("it sent a frame of more than {MAX_FRAME_BYTES} bytes")));
        }
        let frames = inbox.whole_frames();
        let taken_bytes = frames.len();
        link.receive(frames).await;
        let more_waits = inbox.consume(taken_bytes)?;
        stream.write_all(link.reply(flush_by, &mut [0; MAX_REPLY_BYTES]).await).await?;
        pace.answered(Instant::now());
        if more_waits {
            smol::future::yield_now().await;
        }
    }
}

/// The bytes that have been read and not yet handled.
struct Inbox {
    bytes: Vec<u8>,
    filled: usize,
    memory: Grant,
}

impl Inbox {
    fn has_overlong_frame(&self) -> bool {
        self.bytes[..self.filled].split(|&byte| byte == 0).any(|frame| frame.len() >= MAX_FRAME_BYTES)
    }

    /// Everything up to the end of the last whole frame, and what follows too if it is too long to become one.
    fn whole_frames(&mut self) -> &mut [u8] {
        let bytes = &mut self.bytes[..self.filled];
        let end = bytes.iter().rposition(|&byte| byte == 0).map_or(0, |at| at + 1);
        if bytes.len() - end >= MAX_FRAME_BYTES { bytes } else { &mut bytes[..end] }
    }

    /// Drops the first `count` bytes and fits the buffer to the traffic. Returns whether it had been full.
    fn consume(&mut self, count: usize) -> io::Result<bool> {
        let (size, was_full) = (self.bytes.len(), self.filled == self.bytes.len());
        let wanted = match self.filled {
            _ if was_full => LARGEST_BUFFER_BYTES.min(size * 2),
            filled if filled < size / 4 => SMALLEST_BUFFER_BYTES.max(filled * 2),
            _ => size,
        };
        self.bytes.copy_within(count..self.filled, 0);
        self.filled -= count;
        if wanted != size && self.memory.try_resize(wanted) {
            self.bytes.resize(wanted, 0);
            self.bytes.shrink_to_fit();
        }
        if self.filled < self.bytes.len() { Ok(was_full) } else { Err(no_memory()) }
    }
}

fn no_memory() -> io::Error {
    io::Error::other("the memory budget has no room for its frames")
}
