//! TLS on an accepted connection, within the memory budget.
//!
//! A small record in each direction is always paid for, so sensors never wait for memory. A large one is left in the
//! kernel until all of it has room.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use dormouse_base::{Budget, Grant};
use smol::Timer;
use smol::future::FutureExt;

use super::engine::{Engine, HEADER_BYTES, SEALING_BYTES, Then, append};
use super::{ServerTls, common_name};
use crate::rationed;
use crate::tcp::Tcp;

/// This and rustls's state, with a key for each direction.
const STATE_BYTES: usize = size_of::<Session>() + size_of::<Engine>() + 1792;
const SMALL_BYTES: usize = 640;
/// What a handshake needs beside that and the certificates.
const HANDSHAKE_BYTES: usize = 4 << 10;
const MAX_PLAIN_BYTES: usize = 16 << 10;
/// The most that is held of what the peer sends: the largest record, or a handshake's unfinished message.
const MAX_INCOMING_BYTES: usize = MAX_PLAIN_BYTES + 512;
/// New connections leave one part in this many of the pool of sessions for records.
pub const RECORDS_SHARE: usize = 32;
/// Records leave this much of it for messages that are under way, since others wait for the memory that those hold.
const UNDER_WAY_BYTES: usize = 2 * MAX_INCOMING_BYTES;
const MEMORY_RETRY: Duration = Duration::from_millis(25);
const MEMORY_PATIENCE: Duration = Duration::from_secs(30);
/// Records that hold nothing must not keep other connections from running.
const READS_PER_TURN: usize = 8;
/// The type of a connection's first record.
const HANDSHAKE: u8 = 22;

pub(crate) struct Session {
    /// Away only during a step of the handshake.
    engine: Option<Box<Engine>>,
    pub(crate) binding: [u8; 32],
    pub(crate) dialled_name: Option<String>,
    pool: Budget,
    memory: Grant,
    /// What is charged whatever the buffers hold.
    base_bytes: usize,
    plain_taken_bytes: usize,
    /// How many of the caller's bytes the unsent record holds.
    sealed_bytes: usize,
    /// While a record has no room: since when, and the next try.
    starved: Option<Box<(Instant, Timer)>>,
    failure: Option<io::Error>,
}

impl Session {
    pub(crate) async fn accept(tcp: &Tcp, tls: &ServerTls, pool: &Budget) -> io::Result<Self> {
        let (loaded, idle_bytes) = (tls.current(), STATE_BYTES + 2 * SMALL_BYTES);
        let base_bytes = idle_bytes + HANDSHAKE_BYTES + loaded.chain_bytes;
        let memory =
            pool.try_take(base_bytes).filter(|_| pool.free_bytes() >= pool.capacity_bytes() / RECORDS_SHARE);
        let (config, noter) = loaded.for_one_client();
        let mut session = Self {
            engine: Some(Box::new(Engine::new(config)?)),
            binding: loaded.binding,
            dialled_name: None,
            pool: pool.clone(),
            memory: memory.ok_or_else(no_room)?,
            base_bytes,
            plain_taken_bytes: 0,
            sealed_bytes: 0,
            starved: None,
            failure: None,
        };
        session.shake_hands(tcp).await?;
        session.dialled_name = noter.name.get().cloned().flatten();
        let certificates = session.engine().connection.peer_certificates().unwrap_or_default();
        session.base_bytes = idle_bytes + certificates.iter().map(|it| it.len() + 64).sum::<usize>();
        if session.charge(0, 0, 0) { Ok(session) } else { Err(no_room()) }
    }

    async fn shake_hands(&mut self, tcp: &Tcp) -> io::Result<()> {
        let mut is_first = true;
        while self.engine().connection.is_handshaking() {
            poll_fn(|context| self.poll_receive(tcp, context, false)).await?;
            let engine = self.engine();
            if engine.is_finished {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if std::mem::take(&mut is_first) && engine.incoming[0] != HANDSHAKE {
                return Err(io::Error::other("it does not speak TLS, which this listener demands"));
            }
            if engine.find_records() {
                let mut engine = self.engine.take().expect("it came back from the last step");
                let (outcome, engine) = rationed(move || (engine.run(Then::Nothing), engine)).await;
                self.engine = Some(engine);
                let sent = poll_fn(|context| self.poll_send(tcp, context)).await;
                outcome.and(sent)?;
            }
        }
        Ok(())
    }

    pub(crate) fn certificate_name(&self) -> Option<String> {
        common_name(self.engine.as_ref()?.connection.peer_certificates()?.first()?)
    }

    /// Waits for something decrypted, the end, or a failure.
    pub(crate) fn poll_readable(
        &mut self,
        tcp: &Tcp,
        context: &mut Context<'_>,
        is_under_way: bool,
    ) -> Poll<()> {
        for _ in 0..READS_PER_TURN {
            if !self.engine().plain.is_empty() || self.engine().is_finished {
                return Poll::Ready(());
            }
            let mut outcome = ready!(self.poll_receive(tcp, context, is_under_way));
            if outcome.is_ok() && self.engine().find_records() {
                outcome = self.engine().run(Then::Nothing);
                self.charge(0, 0, 0);
            }
            if let Err(error) = outcome {
                (self.engine().is_finished, self.failure) = (true, Some(error));
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    pub(crate) fn poll_read(
        &mut self,
        tcp: &Tcp,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_readable(tcp, context, buffer.len() > SMALL_BYTES));
        let taken_bytes = self.plain_taken_bytes;
        let rest = &self.engine().plain[taken_bytes..];
        let count = rest.len().min(buffer.len());
        buffer[..count].copy_from_slice(&rest[..count]);
        if count < rest.len() {
            self.plain_taken_bytes += count;
        } else {
            (self.engine().plain, self.plain_taken_bytes) = (Vec::new(), 0);
            self.charge(0, 0, 0);
        }
        Poll::Ready(self.failure.take_if(|_| count == 0).map_or(Ok(count), Err))
    }

    /// Counts bytes as written only once their record has gone, so nothing is left that needs a flush.
    pub(crate) fn poll_write(
        &mut self,
        tcp: &Tcp,
        context: &Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.sealed_bytes == 0 {
            let mut count = bytes.len().min(MAX_PLAIN_BYTES);
            if !self.charge(0, count + SEALING_BYTES, UNDER_WAY_BYTES) {
                count = count.min(SMALL_BYTES - SEALING_BYTES);
            }
            self.engine().run(Then::Send(&bytes[..count]))?;
            self.sealed_bytes = count;
        }
        ready!(self.poll_send(tcp, context))?;
        let count = self.sealed_bytes.min(bytes.len());
        self.sealed_bytes -= count;
        Poll::Ready(Ok(count))
    }

    /// Tells the peer that the end is meant, if that takes no waiting.
    pub(crate) fn say_goodbye(&mut self, tcp: &Tcp) {
        if self.failure.is_none() {
            self.engine().run(Then::Close).ok();
        }
        _ = self.poll_send(tcp, &Context::from_waker(Waker::noop()));
    }

    fn engine(&mut self) -> &mut Engine {
        self.engine.as_mut().expect("it came back from the handshake")
    }

    /// Reads once: small records, or the rest of a large one and the header of the next.
    fn poll_receive(
        &mut self,
        tcp: &Tcp,
        context: &mut Context<'_>,
        is_under_way: bool,
    ) -> Poll<io::Result<()>> {
        ready!(tcp.poll_readable(context));
        let engine = self.engine();
        let held_bytes = engine.incoming.len();
        let total_bytes = (engine.record_end().unwrap_or(held_bytes) + HEADER_BYTES).max(SMALL_BYTES);
        if total_bytes > MAX_INCOMING_BYTES {
            return Poll::Ready(Err(io::Error::other(
                "it sent a TLS record or handshake message of over 16 KiB",
            )));
        }
        if engine.connection.is_handshaking() {
            // A stranger is refused rather than kept waiting, and an outsize one gets nothing that is scarce.
            let spared_bytes = if total_bytes > HANDSHAKE_BYTES { self.pool.capacity_bytes() / 2 } else { 0 };
            if !self.charge(total_bytes, 0, spared_bytes) {
                return Poll::Ready(Err(no_room()));
            }
        } else {
            ready!(self.poll_room(context, total_bytes, if is_under_way { 0 } else { UNDER_WAY_BYTES }))?;
        }
        let (engine, mut outcome) = (self.engine(), Poll::Pending);
        _ = append(&mut engine.incoming, total_bytes - held_bytes, |buffer| {
            outcome = tcp.poll_read(context, buffer);
            if let Poll::Ready(Ok(count)) = outcome { Ok(count) } else { Err(()) }
        });
        if engine.incoming.is_empty() {
            engine.incoming = Vec::new();
        }
        outcome.map_ok(|count| engine.is_finished = count == 0)
    }

    /// The pool of sessions has no queue, so this asks again and again.
    fn poll_room(
        &mut self,
        context: &mut Context<'_>,
        bytes: usize,
        spared_bytes: usize,
    ) -> Poll<io::Result<()>> {
        while !self.charge(bytes, 0, spared_bytes) {
            let starved =
                self.starved.get_or_insert_with(|| Box::new((Instant::now(), Timer::after(MEMORY_RETRY))));
            if ready!(starved.1.poll(context)) > starved.0 + MEMORY_PATIENCE {
                return Poll::Ready(Err(io::Error::other(
                    "the memory budget has no room for its TLS records",
                )));
            }
            starved.1.set_after(MEMORY_RETRY);
        }
        self.starved = None;
        Poll::Ready(Ok(()))
    }

    fn poll_send(&mut self, tcp: &Tcp, context: &Context<'_>) -> Poll<io::Result<()>> {
        let outgoing = &mut self.engine().outgoing;
        while !outgoing.is_empty() {
            let count = ready!(tcp.poll_write(context, outgoing))?;
            outgoing.drain(..count);
        }
        *outgoing = Vec::new();
        self.charge(0, 0, 0);
        Poll::Ready(Ok(()))
    }

    /// Pays for the buffers as they are, or at these sizes if those are larger, unless that leaves the pool less
    /// than `spared_bytes`.
    fn charge(&mut self, incoming_bytes: usize, outgoing_bytes: usize, spared_bytes: usize) -> bool {
        let Engine { incoming, plain, outgoing, .. } = self.engine();
        let sizes = [
            incoming.capacity().max(incoming_bytes) + plain.capacity(),
            outgoing.capacity().max(outgoing_bytes),
        ];
        let bytes =
            self.base_bytes + sizes.iter().map(|size| size.saturating_sub(SMALL_BYTES)).sum::<usize>();
        let more_bytes = bytes.saturating_sub(self.memory.bytes());
        (more_bytes == 0 || more_bytes + spared_bytes <= self.pool.free_bytes())
            && self.memory.try_resize(bytes)
    }
}

fn no_room() -> io::Error {
    io::Error::other("the memory budget has no room for another connection")
}
