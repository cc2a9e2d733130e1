//! Carries a [`Link`] over a stream of bytes. Between readings a stream holds no buffer.

use std::io;
use std::time::{Duration, Instant};

use dormouse_base::Grant;
use dormouse_client::wire::{MAX_FRAME_BYTES, MAX_REPLY_BYTES};
use dormouse_node::Pace;
use smol::Timer;
use smol::future::{FutureExt, poll_once, yield_now};

use super::link::{Link, RECEIVE_BYTES};
use super::{room_bytes, take_room};

/// The most that one stream has stored before the others get their turn.
const READ_BYTES: usize = 16 << 10;
/// What a read may need, until it is known how much has come.
const MOST_BYTES: usize = RECEIVE_BYTES + MAX_FRAME_BYTES + READ_BYTES;
/// What waiting for a key to be removed takes.
const KEY_WATCH_BYTES: usize = 256;
/// How long a connection may stay before its link is proven.
const PROOF_TIMEOUT: Duration = Duration::from_secs(30);
/// When less than one part in this many of their pool is free, connections close once they are answered.
/// Their devices dial again, so any number of them can take turns.
const SPARE_SHARE: usize = 32;

/// A connection or a serial port.
pub(super) trait Stream {
    /// A wire has noise, and may be silent for ever. A connection that is either is closed.
    const IS_WIRE: bool;

    /// Waits until a read may have something to return.
    fn readable(&self) -> impl Future<Output = io::Result<()>>;

    /// Says that a device with a key is there.
    fn admit(&self) {}

    /// Zero means that the other end has gone.
    fn read(&self, buffer: &mut [u8]) -> impl Future<Output = io::Result<usize>>;

    fn write_all(&self, bytes: &[u8]) -> impl Future<Output = io::Result<()>>;
}

/// A link, and what it needs to be on a stream.
pub(super) struct Conversation<S> {
    pub(super) stream: S,
    link: Link,
    pace: Pace,
    /// The start of a frame whose end has yet to come.
    rest: Option<Box<(Vec<u8>, Grant)>>,
    pub(super) deadline: Option<Box<Timer>>,
}

/// What came of one read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Heard {
    End,
    Readings,
    Other,
}

impl<S: Stream> Conversation<S> {
    pub(super) fn new(link: Link, stream: S) -> Self {
        Self { stream, link, pace: Pace::new(Instant::now()), rest: None, deadline: None }
    }

    /// Reads all that has arrived, stores it, and answers. What arrives during the flush shares the next one.
    // An idle connection costs the size of this future, so what is brief or rare is boxed.
    pub(super) async fn run(&mut self) -> io::Result<()> {
        if !S::IS_WIRE && room_bytes(&self.link.node().memory().sessions) == 0 {
            return Err(io::Error::other("the memory budget has no room for another device"));
        }
        loop {
            if !S::IS_WIRE && self.link.is_sealed() {
                Box::pin(self.wait_with_key()).await?;
            } else if self.may_stay() {
                self.deadline = None;
                self.stream.readable().await?;
            } else {
                Box::pin(in_time(&mut self.deadline, self.stream.readable())).await?;
            }
            let heard = {
                let memory = Box::pin(self.link.node().memory().for_request(MOST_BYTES)).await;
                Box::pin(self.receive(memory))
            }
            .await?;
            if heard == Heard::End {
                return Ok(());
            }
            self.link.flushed().await;
            if !self.link.owes_reply() {
                yield_now().await;
                continue;
            }
            Box::pin(self.answer()).await?;
            // A device that has only been welcomed has yet to have its turn.
            if !S::IS_WIRE && (heard == Heard::Readings || !self.link.is_open()) && self.is_crowded() {
                return Ok(());
            }
        }
    }

    /// Waits to read, unless the device's key is removed first.
    async fn wait_with_key(&mut self) -> io::Result<()> {
        self.stream.admit();
        let _memory = take_room(&self.link.node().memory().sessions, KEY_WATCH_BYTES)
            .ok_or_else(|| io::Error::other("the memory budget has no room for it to stay"))?;
        let may_stay = self.may_stay();
        let readable = self.stream.readable().or(async {
            self.link.revoked().await;
            Err(io::Error::other("its key has been removed"))
        });
        if may_stay {
            self.deadline = None;
            return readable.await;
        }
        Box::pin(in_time(&mut self.deadline, readable)).await
    }

    fn may_stay(&self) -> bool {
        S::IS_WIRE || self.link.is_proven()
    }

    /// Reads once, without waiting, and passes on the frames that are now whole.
    async fn receive(&mut self, mut memory: Grant) -> io::Result<Heard> {
        let mut buffer = self.link.bridge().read_buffer.take();
        buffer.resize(READ_BYTES, 0);
        let read = poll_once(self.stream.read(&mut buffer)).await.transpose();
        let rest = self.rest.take().map(|rest| rest.0).unwrap_or_default();
        let count = read.as_ref().map_or(0, |count| count.unwrap_or(0));
        let mut bytes = [&rest, &buffer[..count]].concat();
        self.link.bridge().read_buffer.set(buffer);
        drop(rest);
        if read? == Some(0) {
            return Ok(Heard::End);
        }
        memory.shrink_to(RECEIVE_BYTES + bytes.len());

        if !S::IS_WIRE && bytes.split(|&byte| byte == 0).any(|frame| frame.len() >= MAX_FRAME_BYTES) {
            return Err(io::Error::other(format!("it sent a frame of more than {MAX_FRAME_BYTES} bytes")));
        }
        let end = bytes.iter().rposition(|&byte| byte == 0).map_or(0, |at| at + 1);
        let (frames, rest) = bytes.split_at_mut(end);
        // What is too long to become a frame is noise.
        if (1..MAX_FRAME_BYTES).contains(&rest.len()) {
            let memory =
                take_room(&self.link.node().memory().sessions, size_of::<(Vec<u8>, Grant)>() + rest.len());
            let memory =
                memory.ok_or_else(|| io::Error::other("the memory budget has no room for its frames"))?;
            self.rest = Some(Box::new((rest.to_vec(), memory)));
        }
        if frames.len() <= 1 {
            return Ok(Heard::Other);
        }
        let had_readings = self.link.receive(frames, self.pace.sent(Instant::now())).await;
        if count == READ_BYTES {
            yield_now().await;
        }
        Ok(if had_readings { Heard::Readings } else { Heard::Other })
    }

    async fn answer(&mut self) -> io::Result<()> {
        let mut buffer = [0; MAX_REPLY_BYTES];
        let reply = self.link.reply(&mut buffer);
        if self.may_stay() {
            self.stream.write_all(reply).await?;
        } else {
            Box::pin(in_time(&mut self.deadline, self.stream.write_all(reply))).await?;
        }
        self.pace.answered(Instant::now());
        Ok(())
    }

    fn is_crowded(&self) -> bool {
        let pool = &self.link.node().memory().sessions;
        pool.free_bytes() < pool.capacity_bytes() / SPARE_SHARE
    }
}

/// Fails at `deadline`, which is set if need be.
async fn in_time(
    deadline: &mut Option<Box<Timer>>,
    work: impl Future<Output = io::Result<()>>,
) -> io::Result<()> {
    let deadline = deadline.get_or_insert_with(|| Box::new(Timer::after(PROOF_TIMEOUT)));
    let expiry = async {
        deadline.await;
        Err(io::Error::other("it brought no new reading in 30 s"))
    };
    expiry.or(work).await
}
