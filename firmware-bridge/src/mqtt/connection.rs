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
    Tunnel(Box<Tunnel>),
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
            if !Box::pin(self.turn()).await {
                return;
            }
        }
    }

    /// Returns whether the connection goes on.
    async fn turn(&mut self) -> bool {
        // A large message is copied as a dead letter, and then into its batch, each at twice its size.
        let held_bytes = self.rest.as_ref().map_or(0, |rest| rest.0.len());
        let mut memory = self.link.broker.node.memory().for_payload(WORKSPACE_BYTES + 4 * held_bytes).await;
        let (mut turn, is_busy) = self.receive().await;
        memory.shrink_to(turn.parcels.size_bytes());
        self.link.store(&mut turn).await;
        drop(memory);
        if is_busy {
            yield_now().await;
        }
        self.finish(turn).await
    }

    /// Reads once, without waiting, and acts on what is whole. Also returns whether there may be more to read.
    async fn receive(&mut self) -> (Turn, bool) {
        let mut buffer = self.link.broker.read_buffer.take();
        buffer.resize(READ_BYTES, 0);
        // Reading no further than the end of a held packet keeps it within its memory.
        let missing_bytes = self.rest.as_ref().map_or(READ_BYTES, |rest| rest.1.bytes() - rest.0.len());
        let read = match missing_bytes.min(READ_BYTES) {
            0 => None,
            bytes => self.pipe.try_read(&mut buffer[..bytes]).await,
        };
        let (fresh, mut held) = (&buffer[..read.unwrap_or(0)], self.rest.take());
        held.iter_mut().for_each(|held| held.0.extend_from_slice(fresh));
        let mut input = held.as_ref().map_or(fresh, |held| &held.0);
        let (all_bytes, mut turn) = (input.len(), self.link.take(&mut input));

        if held.as_ref().is_some_and(|held| input.len() == all_bytes && all_bytes < held.1.bytes()) {
            self.rest = held;
        } else if turn.end.is_none() {
            turn.end = self.hold(input).err().map(End::Closed);
        }
        if read == Some(0) {
            turn.end.get_or_insert(End::Left);
        }
        self.link.broker.read_buffer.set(buffer);
        (turn, read == Some(READ_BYTES))
    }

    /// Keeps `bytes`, with room for the rest of the packet that they begin, or for its header.
    fn hold(&mut self, bytes: &[u8]) -> Result<(), Reason> {
        if !bytes.is_empty() {
            let capacity = size_of_next(bytes)?.map_or(bytes.len() + 1, |size| size.max(bytes.len()));
            let memory = self.link.broker.shares.input.take(capacity).ok_or(Reason::Quota)?;
            let mut held = Vec::with_capacity(capacity);
            held.extend_from_slice(bytes);
            self.rest = Some(Box::new((held, memory)));
            self.limit_stall();
        }
        Ok(())
    }

    fn has_whole_packet(&self) -> bool {
        self.rest.as_ref().is_some_and(|rest| rest.0.len() == rest.1.bytes())
    }

    /// Sends the turn's output once it may. Returns whether the connection goes on.
    async fn finish(&self, mut turn: Turn) -> bool {
        self.link.settle(&mut turn).await;
        let Some(end) = turn.end.or(self.link.line.cut.get().map(End::Closed)) else {
            return turn.out.bytes.is_empty() || self.send(&turn.out).await;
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

    async fn say_goodbye(&self, bytes: &[u8]) {
        async { _ = self.write_all(bytes).await }.or(async { _ = Timer::after(GOODBYE).await }).await;
    }
}
