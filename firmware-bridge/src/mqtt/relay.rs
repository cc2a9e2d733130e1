//! Carries a client's bytes between the node that it dialled and the coordinator.
//!
//! They travel as questions between nodes, so they have the protection that replication has. Each side pushes what it
//! has, and every question is answered at once, so that no client can hold up the link.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use dormouse_base::{Grant, NodeId};
use dormouse_net::Socket;
use dormouse_node::{Answering, Remembered};
use serde::{Deserialize, Serialize};
use smol::Timer;
use smol::future::FutureExt;

use super::Mqtt;
use super::broker::Broker;
use super::connection::{Connection, Pipe};
use super::courier::{Outcome, SUBJECT};
use super::greeting::Greeted;
use super::memory::room_bytes;
use super::packet::Connect;
use super::saved::encode;

/// The most in one push, and in an inbox.
const PUSH_BYTES: usize = 4 << 10;
/// An inbox, a push on its way, and the tasks.
const TUNNEL_BYTES: usize = 3 * PUSH_BYTES;
/// How long to wait when the other side's inbox is full.
const RETRY: Duration = Duration::from_millis(10);
/// How often each end asks whether the other is still there.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);

const PROBE: Push = Push::Bytes { offset: 0, bytes: &[] };

#[derive(Serialize, Deserialize)]
pub(super) enum Push<'a> {
    /// The client has logged in. Its password stays behind.
    Open {
        from: i32,
        principal: Remembered,
        connect: Connect,
    },
    Bytes {
        offset: u64,
        bytes: &'a [u8],
    },
    Close,
}

/// The inboxes of this node's ends of tunnels, by their random ids.
#[derive(Default)]
pub(super) struct Tunnels(RefCell<HashMap<u64, Rc<Inbox>>>);

#[derive(Default)]
struct Inbox {
    bytes: RefCell<Vec<u8>>,
    received: Cell<u64>,
    is_closed: Cell<bool>,
    reader: Cell<Option<Waker>>,
}

/// One end. Dropping it closes the other.
pub(super) struct Tunnel {
    mqtt: Mqtt,
    id: u64,
    peer: NodeId,
    inbox: Rc<Inbox>,
    sent: Cell<u64>,
    _memory: Grant,
}

impl Mqtt {
    pub(super) fn answer_relays(&self) -> Answering {
        let mqtt = self.clone();
        self.0.node.answer(SUBJECT, async move |question| mqtt.answer_courier(&question.body).await)
    }

    /// `None` unless another node is the coordinator, and takes the client.
    pub(super) async fn open_tunnel(&self, greeted: &Greeted) -> Option<Tunnel> {
        let node = &self.0.node;
        let coordinator = node.coordinator().filter(|&coordinator| coordinator != node.id())?;
        let tunnel = Tunnel::new(self, getrandom::u64().ok()?, coordinator)?;
        let (principal, connect) = (greeted.principal.remember(), greeted.connect.clone());
        let outcome = tunnel.push(&Push::Open { from: node.id().0, principal, connect }).await;
        (outcome == Outcome::Taken).then_some(tunnel)
    }

    /// Copies bytes both ways, until either side closes or the coordinator changes.
    pub(super) async fn relay(&self, socket: Socket, tunnel: Tunnel, rest: Vec<u8>) {
        let up = async {
            let mut bytes = rest;
            while tunnel.write_all(&bytes).await.is_ok() {
                bytes = Vec::new();
                socket.readable().await;
                bytes.resize(PUSH_BYTES, 0);
                match smol::future::poll_once(socket.read(&mut bytes)).await {
                    None => bytes.clear(),
                    Some(Ok(count @ 1..)) => bytes.truncate(count),
                    Some(_) => return,
                }
            }
            // The coordinator's last words may still be in the inbox.
            tunnel.inbox.close();
            std::future::pending().await
        };
        let down = async {
            loop {
                tunnel.readable().await;
                let bytes = tunnel.inbox.bytes.take();
                if bytes.is_empty() || socket.write_all(&bytes).await.is_err() {
                    return;
                }
            }
        };
        let moved = async {
            while self.0.node.coordinator() == Some(tunnel.peer) {
                self.0.node.topics_changed().await;
            }
        };
        down.or(up).or(moved).or(tunnel.watch()).await;
    }

    /// `None` if the tunnel has ended, or cannot begin.
    pub(super) async fn take_push(&self, id: u64, push: Push<'_>) -> Option<Outcome> {
        let inbox = self.0.tunnels.0.borrow().get(&id).cloned();
        match (push, inbox) {
            (Push::Open { from, principal, connect }, None) if NodeId(from) != self.0.node.id() => {
                let principal = self.0.node.recall(&principal).await.ok()??;
                let (broker, tunnel) = (self.broker()?, Tunnel::new(self, id, NodeId(from))?);
                let greeted = Greeted { connect, principal, rest: Vec::new() };
                self.0.executor.spawn(serve(broker, tunnel, greeted)).detach();
            }
            (Push::Bytes { bytes: [], .. }, Some(_)) => {}
            (Push::Bytes { offset, bytes }, Some(inbox)) if offset == inbox.received.get() => {
                if inbox.bytes.borrow().len() + bytes.len() > PUSH_BYTES {
                    return Some(Outcome::Wait);
                }
                inbox.received.set(offset + bytes.len() as u64);
                inbox.bytes.borrow_mut().extend_from_slice(bytes);
                inbox.wake();
            }
            (Push::Close, Some(inbox)) => inbox.close(),
            _ => return None,
        }
        Some(Outcome::Taken)
    }
}

/// The coordinator's side of a relayed connection.
async fn serve(broker: Rc<Broker>, tunnel: Tunnel, greeted: Greeted) {
    // Only a node of this cluster can have the other end.
    if tunnel.push(&PROBE).await == Outcome::Ended {
        return;
    }
    let tunnel = Rc::new(tunnel);
    if let Some(mut connection) =
        Box::pin(Connection::open(broker, Pipe::Tunnel(tunnel.clone()), greeted)).await
    {
        connection.run().or(tunnel.watch()).await;
    }
}

impl Tunnel {
    fn new(mqtt: &Mqtt, id: u64, peer: NodeId) -> Option<Self> {
        let pool = &mqtt.0.node.memory().sessions;
        let (_memory, inbox) =
            (pool.try_take(TUNNEL_BYTES).filter(|_| room_bytes(pool) > 0)?, Rc::<Inbox>::default());
        mqtt.0.tunnels.0.borrow_mut().insert(id, inbox.clone());
        Some(Self { mqtt: mqtt.clone(), id, peer, inbox, sent: Cell::new(0), _memory })
    }

    pub(super) fn readable(&self) -> impl Future<Output = ()> {
        poll_fn(|context| {
            self.inbox.reader.set(Some(context.waker().clone()));
            if self.inbox.is_readable() { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    /// Zero means that the other end has closed, and `None` that nothing has come.
    pub(super) fn try_read(&self, buffer: &mut [u8]) -> Option<usize> {
        self.inbox.is_readable().then(|| {
            let mut bytes = self.inbox.bytes.borrow_mut();
            let count = bytes.len().min(buffer.len());
            buffer[..count].copy_from_slice(&bytes[..count]);
            *bytes = bytes.split_off(count);
            count
        })
    }

    pub(super) async fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        for bytes in bytes.chunks(PUSH_BYTES) {
            let push = Push::Bytes { offset: self.sent.get(), bytes };
            loop {
                match self.push(&push).await {
                    Outcome::Taken => break,
                    Outcome::Wait => _ = Timer::after(RETRY).await,
                    Outcome::Ended => return Err(io::ErrorKind::BrokenPipe.into()),
                }
            }
            self.sent.update(|sent| sent + bytes.len() as u64);
        }
        Ok(())
    }

    /// Closes the inbox if the other end goes without a word, as it does in a power cut. It never returns.
    async fn watch(&self) {
        loop {
            Timer::after(PROBE_INTERVAL).await;
            if self.push(&PROBE).await == Outcome::Ended {
                self.inbox.close();
            }
        }
    }

    fn push(&self, push: &Push) -> impl Future<Output = Outcome> + use<> {
        self.mqtt.dispatch(self.peer, encode(&(self.id, push)))
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.mqtt.0.tunnels.0.borrow_mut().remove(&self.id);
        if !self.inbox.is_closed.get() {
            drop(self.push(&Push::Close));
        }
    }
}

impl Inbox {
    fn is_readable(&self) -> bool {
        self.is_closed.get() || !self.bytes.borrow().is_empty()
    }

    fn close(&self) {
        self.is_closed.set(true);
        self.wake();
    }

    fn wake(&self) {
        self.reader.take().into_iter().for_each(Waker::wake);
    }
}
