//! Carries a [`Link`] over a socket, or a tunnel from another node. Between packets it holds no buffer.

use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::throttled;
use dormouse_net::Socket;
use smol::Timer;
use smol::future::{FutureExt, poll_once, yield_now};

use super::broker::Broker;
use super::greeting::Greeted;
use super::link::{End, Link, Turn};
use super::memory::Charge;
use super::output::Output;
use super::packet::{Reason, size_of_next};
use super::relay::Tunnel;
use crate::intake::WORKSPACE_BYTES;

const READ_BYTES: usize = 16 << 10;
/// How long one packet may take to come or go, whatever the keep-alive, since it holds memory.
const STALL: Duration = Duration::from_secs(60);
const GOODBYE: Duration = Duration::from_secs(1);

pub(super) enum Pipe {
    Socket(Socket),
    Tunnel(Rc<Tunnel>),
}

pub(super) struct Connection {
    pipe: Pipe,
    link: Link,
    /// What has been read and not acted on: part of a packet, or whole ones that wait for another turn.
    rest: Option<Box<(Vec<u8>, Charge)>>,
}

impl Connection {
    /// Answers the CONNECT.
    pub(super) async fn open(broker: Rc<Broker>, pipe: Pipe, greeted: Greeted) -> Option<Self> {
        let Greeted { connect, principal, rest } = greeted;
        let (mut out, client_id) = (Output::new(connect.is_v5()), connect.client_id.clone());
        match Link::open(broker, connect, principal) {
            Ok((link, mut turn)) => {
                let mut connection = Self { pipe, link, rest: None };
                turn.end = connection.hold(&rest).err().map(End::Closed);
                connection.link.flush(&mut turn).await;
                connection.finish(turn).await.then_some(connection)
            }
            Err(reason) => {
                throttled!(Warn, "refused MQTT client {client_id:?}: {reason}");
                out.refuse(reason);
                pipe.say_goodbye(&out.bytes).await;
                None
            }
        }
    }

    pub(super) async fn run(&mut self) {
        loop {
            if self.has_whole_packet() || self.link.line.has_news.get() {
                yield_now().await;
            } else {
                self.pipe.readable().or(self.link.line.until(|line| line.has_news.get())).await;
            }
            // An idle connection costs the size of this future, so what is brief is boxed.
            let mut turn = Box::pin(self.begin_turn()).await;
            self.link.flush(&mut turn).await;
            if !Box::pin(self.finish(turn)).await {
                return;
            }
        }
    }

    async fn begin_turn(&mut self) -> Turn {
        // A large message is copied as a dead letter, and then into its batch, each at twice its size.
        let nearly_whole = self.rest.as_ref().filter(|rest| rest.0.len() + READ_BYTES >= rest.1.bytes());
        let held_bytes = nearly_whole.map_or(0, |rest| rest.1.bytes());
        let mut memory = self.link.broker.node.memory().for_payload(WORKSPACE_BYTES + 4 * held_bytes).await;
        let (mut turn, is_busy) = self.receive().await;
        memory.shrink_to(turn.parcels.size_bytes());
        self.link.store(&mut turn).await;
        drop(memory);
        if is_busy {
            yield_now().await;
        }
        turn
    }

    /// Reads once, without waiting, and acts on what is whole. Also returns whether there may be more to read.
    async fn receive(&mut self) -> (Turn, bool) {
        let mut buffer = self.link.broker.read_buffer.take();
        buffer.resize(READ_BYTES, 0);
        let mut large = self.rest.take_if(|rest| rest.1.bytes() > READ_BYTES);
        let start = self.rest.take().map_or(0, |small| {
            buffer[..small.0.len()].copy_from_slice(&small.0);
            small.0.len()
        });
        // Reading no further than the end of a large packet keeps it within its memory.
        let end = large.as_ref().map_or(READ_BYTES, |large| READ_BYTES.min(large.1.bytes() - large.0.len()));
        let read = if start < end { self.pipe.try_read(&mut buffer[start..end]).await } else { None };
        let filled = &buffer[..start + read.unwrap_or(0)];
        large.iter_mut().for_each(|large| large.0.extend_from_slice(filled));
        self.rest = large.take_if(|large| large.0.len() < large.1.bytes());

        let mut input = match &large {
            Some(whole) => &whole.0,
            None if self.rest.is_some() => &[][..],
            None => filled,
        };
        let mut turn = self.link.take(&mut input);
        if turn.end.is_none() {
            turn.end = self.hold(input).err().map(End::Closed);
        }
        if read == Some(0) && !self.has_whole_packet() {
            turn.end.get_or_insert(End::Left);
        }
        self.link.broker.read_buffer.set(buffer);
        (turn, read == Some(end - start))
    }

    /// Keeps `bytes`, with room for the rest of the packet that they begin.
    fn hold(&mut self, bytes: &[u8]) -> Result<(), Reason> {
        if !bytes.is_empty() {
            let capacity = size_of_next(bytes)?.unwrap_or(0).max(bytes.len());
            let shares = &self.link.broker.shares;
            let share = if capacity > READ_BYTES { &shares.large_input } else { &shares.input };
            let memory = share.take(capacity).ok_or(Reason::Quota)?;
            let mut held = Vec::with_capacity(capacity);
            held.extend_from_slice(bytes);
            self.rest = Some(Box::new((held, memory)));
            self.limit_stall();
        }
        Ok(())
    }

    fn has_whole_packet(&self) -> bool {
        let is_whole = |bytes: &[u8]| matches!(size_of_next(bytes), Ok(Some(size)) if size <= bytes.len());
        self.rest.as_ref().is_some_and(|rest| is_whole(&rest.0))
    }

    /// Sends the turn's output. Returns whether the connection goes on.
    async fn finish(&self, mut turn: Turn) -> bool {
        self.link.deliver(&mut turn).await;
        let Some(end) = turn.end.or(self.link.line.cut.get().map(End::Closed)) else {
            let is_sent = turn.out.bytes.is_empty() || self.send(&turn.out).await;
            self.link.recycle(turn);
            return is_sent;
        };
        if let End::Closed(reason) = end {
            if reason != Reason::Busy {
                throttled!(Warn, "disconnected MQTT client {:?}: {reason}", self.link.session.client_id());
            }
            turn.out.disconnect(reason);
        }
        self.link.leave();
        Box::pin(self.pipe.say_goodbye(&turn.out.bytes)).await;
        false
    }

    async fn send(&self, out: &Output) -> bool {
        let (mut write, line) = (pin!(self.pipe.write_all(&out.bytes)), &self.link.line);
        if let Some(written) = poll_once(&mut write).await {
            return written.is_ok();
        }
        let uncovered_bytes = if out.memory.is_some() { 0 } else { out.bytes.capacity() };
        let Some(_memory) = self.link.broker.shares.output.take(uncovered_bytes) else { return false };
        let deadline = line.deadline.get();
        self.limit_stall();
        let cut = async {
            line.until(|line| line.cut.get().is_some()).await;
            false
        };
        let is_written = async { write.await.is_ok() }.or(cut).await;
        line.deadline.set(deadline);
        is_written
    }

    fn limit_stall(&self) {
        let limit = Instant::now() + STALL;
        self.link
            .line
            .deadline
            .update(|deadline| Some(deadline.map_or(limit, |deadline| deadline.min(limit))));
    }
}

impl Pipe {
    async fn readable(&self) {
        match self {
            Self::Socket(socket) => socket.readable().await,
            Self::Tunnel(tunnel) => tunnel.readable().await,
        }
    }

    /// Zero means that the client has gone, and `None` that nothing has come.
    async fn try_read(&self, buffer: &mut [u8]) -> Option<usize> {
        match self {
            Self::Socket(socket) => poll_once(socket.read(buffer)).await.map(|read| read.unwrap_or(0)),
            Self::Tunnel(tunnel) => tunnel.try_read(buffer),
        }
    }

    async fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Socket(socket) => socket.write_all(bytes).await,
            Self::Tunnel(tunnel) => Box::pin(tunnel.write_all(bytes)).await,
        }
    }

    /// Closing with input unread would reset the connection, and could cost the client these last packets.
    async fn say_goodbye(&self, bytes: &[u8]) {
        let linger = async {
            if bytes.is_empty() || self.write_all(bytes).await.is_err() {
                return;
            }
            while self.try_read(&mut [0; 512]).await != Some(0) {
                self.readable().await;
                yield_now().await;
            }
        };
        linger.or(async { _ = Timer::after(GOODBYE).await }).await;
    }
}
