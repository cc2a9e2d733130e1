//! Carries a [`Link`] over a TCP connection.

use std::io;
use std::time::{Duration, Instant};

use dormouse_base::{Grant, throttled, wall_clock_ms};
use dormouse_client::wire::{MAX_FRAME_BYTES, MAX_REPLY_BYTES};
use dormouse_net::{Listener, Socket};
use dormouse_node::{Node, Pace};
use smol::future::FutureExt;
use smol::{LocalExecutor, Timer};

use super::link::Link;

/// A buffer starts with room for a few readings, and doubles while reads fill it.
const SMALLEST_BUFFER_BYTES: usize = 128;
const LARGEST_BUFFER_BYTES: usize = 16 << 10;
/// How long a connection may stay without a session.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

/// Stores the readings of the devices that connect to `listener`. It returns only if the system fails.
pub async fn serve(node: Node, listener: Listener, executor: &LocalExecutor<'_>) -> io::Error {
    let handle = |socket: Socket| {
        let node = node.clone();
        async move {
            match converse(node, &socket).await {
                Err(error) if is_news(&error) => {
                    throttled!(Warn, "closed the device connection from {}: {error}", socket.peer_addr())
                }
                _ => {}
            }
        }
    };
    listener.serve(executor, &node.memory().sessions, handle).await
}

/// Devices reset and lose their signal all the time.
fn is_news(error: &io::Error) -> bool {
    !matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe)
}

/// Reads all that has arrived, stores it, and answers. What arrives during the flush shares the next one.
async fn converse(node: Node, socket: &Socket) -> io::Result<()> {
    let memory = node.memory().sessions.try_take(SMALLEST_BUFFER_BYTES).ok_or_else(no_memory)?;
    let mut inbox = Inbox { bytes: vec![0; SMALLEST_BUFFER_BYTES], filled: 0, memory };
    let mut link = Link::new(node);
    let pace = Pace::new(Instant::now());
    let mut greeting_deadline = None;
    loop {
        let read = socket.read(&mut inbox.bytes[inbox.filled..]);
        let count = if link.is_open() {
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
        let frames = inbox.whole_frames(count)?;
        let taken_bytes = frames.len();
        link.receive(frames, wall_clock_ms()).await;
        let more_waits = inbox.consume(taken_bytes)?;
        socket.write_all(link.reply(flush_by, &mut [0; MAX_REPLY_BYTES]).await).await?;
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
    /// Notes `count` more bytes, and returns everything up to the end of the last whole frame.
    fn whole_frames(&mut self, count: usize) -> io::Result<&mut [u8]> {
        self.filled += count;
        let bytes = &mut self.bytes[..self.filled];
        if bytes.split(|&byte| byte == 0).any(|frame| frame.len() >= MAX_FRAME_BYTES) {
            return Err(io::Error::other(format!("it sent a frame of more than {MAX_FRAME_BYTES} bytes")));
        }
        let end = bytes.iter().rposition(|&byte| byte == 0).map_or(0, |at| at + 1);
        Ok(&mut bytes[..end])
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
