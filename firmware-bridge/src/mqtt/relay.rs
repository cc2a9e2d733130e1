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
use dormouse_node::{Answer, Answering, Remembered};
use serde::{Deserialize, Serialize};
use smol::Timer;
use smol::future::FutureExt;

use super::Mqtt;
use super::connection::{Connection, Pipe};
use super::greeting::Greeted;
use super::packet::Connect;
use super::saved::encode;
use crate::device::take_room;

/// The server lets only nodes ask about it. It names the format of [`Push`].
const SUBJECT: &str = "mqtt-relay-1";
/// The most in one push, and in an inbox.
const PUSH_BYTES: usize = 4 << 10;
/// An inbox, a push on its way, and the tasks.
const TUNNEL_BYTES: usize = 2 * PUSH_BYTES + 2048;
/// How long to wait when the other side's inbox is full.
const RETRY: Duration = Duration::from_millis(5);
/// How often each end asks whether the other is still there.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);

const PROBE: Push = Push::Bytes { offset: 0, bytes: &[] };

#[derive(Serialize, Deserialize)]
enum Push<'a> {
    /// The client has logged in. Its password stays behind.
    Open {
        from: i32,
        principal: Remembered,
        connect: Connect,
    },
    /// Answered with nothing if they are taken, and with one byte if they must wait.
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
        self.0.node.answer(SUBJECT, async move |question| mqtt.take_push(&question.body).await)
    }

    /// `None` unless another node is the coordinator, and takes the client.
    pub(super) async fn open_tunnel(&self, greeted: &Greeted) -> Option<Tunnel> {
        let node = &self.0.node;
        let coordinator = node.coordinator().filter(|&coordinator| coordinator != node.id())?;
        let tunnel = Tunnel::new(self, getrandom::u64().ok()?, coordinator)?;
        let (principal, connect) = (greeted.principal.remember(), greeted.connect.clone());
        tunnel.push(&Push::Open { from: node.id().0, principal, connect }).await.ok().map(|_| tunnel)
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
        down.or(up).or(moved).or(tunnel.broken()).await;
    }

    async fn take_push(&self, body: &[u8]) -> Answer {
        let (id, push) = postcard::from_bytes(body).map_err(|_| "the nodes are of different releases")?;
        let inbox = self.0.tunnels.0.borrow().get(&id).cloned();
        match (push, inbox) {
            (Push::Open { from, principal, connect }, None) => {
                let principal =
                    self.0.node.recall(&principal).await.ok().flatten().ok_or("the user is unknown")?;
                let broker = self.broker().ok_or("the broker is not here")?;
                let tunnel = Tunnel::new(self, id, NodeId(from)).ok_or("the memory budget has no room")?;
                let (mqtt, inbox) = (self.clone(), tunnel.inbox.clone());
                let serve = async move {
                    // Only a node of this cluster can have the other end.
                    if tunnel.peer == mqtt.0.node.id() || tunnel.push(&PROBE).await.is_err() {
                        return;
                    }
                    let greeted = Greeted { connect, principal, rest: Vec::new() };
                    let opened =
                        Box::pin(Connection::open(broker, Pipe::Tunnel(tunnel.into()), greeted)).await;
                    let Some(mut connection) = opened else { return };
                    let watch = async {
                        mqtt.probe(id, NodeId(from)).await;
                        inbox.close();
                        std::future::pending().await
                    };
                    connection.run().or(watch).await;
                };
                self.0.executor.spawn(serve).detach();
            }
            (Push::Bytes { bytes: [], .. }, Some(_)) => {}
            (Push::Bytes { offset, bytes }, Some(inbox)) if offset == inbox.received.get() => {
                if inbox.bytes.borrow().len() + bytes.len() > PUSH_BYTES {
                    return Ok(vec![0]);
                }
                inbox.received.set(offset + bytes.len() as u64);
                inbox.bytes.borrow_mut().extend_from_slice(bytes);
                inbox.wake();
            }
            (Push::Close, Some(inbox)) => inbox.close(),
            _ => return Err("the connection has ended".into()),
        }
        Ok(Vec::new())
    }

    async fn push(&self, id: u64, peer: NodeId, push: &Push<'_>) -> Answer {
        Box::pin(self.0.node.ask_node(peer, SUBJECT, encode(&(id, push)))).await
    }

    /// Returns once the other end has gone without a word, as it does in a power cut.
    async fn probe(&self, id: u64, peer: NodeId) {
        loop {
            Timer::after(PROBE_INTERVAL).await;
            if self.push(id, peer, &PROBE).await.is_err() {
                return;
            }
        }
    }
}

impl Tunnel {
    fn new(mqtt: &Mqtt, id: u64, peer: NodeId) -> Option<Self> {
        let (_memory, inbox) =
            (take_room(&mqtt.0.node.memory().sessions, TUNNEL_BYTES)?, Rc::<Inbox>::default());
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
            while !self.push(&push).await.map_err(io::Error::other)?.is_empty() {
                Timer::after(RETRY).await;
            }
            self.sent.update(|sent| sent + bytes.len() as u64);
        }
        Ok(())
    }

    async fn broken(&self) {
        self.mqtt.probe(self.id, self.peer).await;
    }

    async fn push(&self, push: &Push<'_>) -> Answer {
        self.mqtt.push(self.id, self.peer, push).await
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let (mqtt, id, peer) = (self.mqtt.clone(), self.id, self.peer);
        mqtt.0.tunnels.0.borrow_mut().remove(&id);
        if !self.inbox.is_closed.get() {
            self.mqtt.0.executor.spawn(async move { mqtt.push(id, peer, &Push::Close).await }).detach();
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
