//! Devices that send datagrams.
//!
//! Each address has a [`Link`], and a task only while it has datagrams to answer. An idle link is a mere cache: its
//! device greets again if it has been dropped. So any number of devices fit.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::{Budget, Grant, throttled};
use dormouse_client::wire::{MAX_FRAME_BYTES, MAX_REPLY_BYTES};
use dormouse_node::Pace;
use smol::{LocalExecutor, Timer};

use super::datagrams::{Datagrams, Path};
use super::link::RECEIVE_BYTES;
use super::{Admission, Bridge, Link, room_bytes, take_room};

/// How many devices are answered at a time. They share a flush.
const MAX_BUSY_PEERS: usize = 512;
/// A busy peer's task, while it waits for a flush.
const TASK_BYTES: usize = 1024;
/// What a device may send while its last datagram waits for a flush. The rest is dropped, so it cannot crowd others out.
const MAX_BACKLOG_BYTES: usize = 20 << 10;
/// A peer's place in the tree, and its allocation.
const PEER_BYTES: usize = 80 + size_of::<Peer>();
/// Idle peers are dropped when less than one part in this many of their pool is free.
const SPARE_SHARE: usize = 8;
/// This many stay even so, lest a device be dropped between its greeting and its readings.
const FEWEST_PEERS: usize = 2 * MAX_BUSY_PEERS;
/// How often idle peers make way for connections, which cannot drop one themselves.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// A peer that is silent through this many sweeps may be dropped, and through twice as many it is.
const SWEEPS_PER_EXPIRY: usize = 60;
/// How many datagrams are read before other tasks get a turn.
const DATAGRAMS_PER_TURN: usize = 256;

struct Peer {
    link: Link,
    pace: Pace,
    last_turn: u64,
    _memory: Grant,
}

enum Slot {
    Idle(Box<Peer>),
    /// A task has the peer, and will take these frames next.
    Busy(Option<Box<Frames>>),
}

struct Frames {
    bytes: Vec<u8>,
    memory: Grant,
}

struct Endpoint {
    bridge: Rc<Bridge>,
    admission: Admission,
    socket: Datagrams,
    peers: RefCell<BTreeMap<SocketAddr, Slot>>,
    /// How many datagrams have come.
    turn: Cell<u64>,
}

pub(super) async fn serve(
    bridge: &Rc<Bridge>,
    socket: Datagrams,
    admission: Admission,
    executor: &LocalExecutor<'_>,
) -> io::Error {
    let endpoint = Rc::new(Endpoint {
        bridge: bridge.clone(),
        admission,
        socket,
        peers: RefCell::default(),
        turn: Cell::new(0),
    });
    let _sweeping = executor.spawn(endpoint.clone().sweep(SWEEP_INTERVAL));
    let (node, places) = (&bridge.node, Budget::new(MAX_BUSY_PEERS));
    let mut buffer = vec![0; MAX_FRAME_BYTES + 1];
    loop {
        let (length, path @ Path { peer: address, .. }) = match endpoint.socket.receive(&mut buffer).await {
            Ok(received) => received,
            Err(error) => return error,
        };
        let turn = endpoint.turn.get() + 1;
        endpoint.turn.set(turn);
        if length > MAX_FRAME_BYTES {
            throttled!(Warn, "dropped a datagram from {address}: it is longer than {MAX_FRAME_BYTES} bytes");
        } else if let Some(mut peer) = endpoint.take_peer(address, &buffer[..length]) {
            peer.last_turn = turn;
            if places.free_bytes() == 0 {
                // Waiting for more readings to share the flush would keep those very readings out.
                node.commit_by(Instant::now());
            }
            let place = places.take(1).await;
            let memory = node.memory().for_request(TASK_BYTES + RECEIVE_BYTES + length).await;
            let frames = Frames { bytes: buffer[..length].to_vec(), memory };
            executor.spawn(endpoint.clone().answer(path, peer, frames, place)).detach();
        }
        if turn.is_multiple_of(DATAGRAMS_PER_TURN as u64) {
            smol::future::yield_now().await;
        }
    }
}

impl Endpoint {
    /// Drops peers that have gone: a device that wakes or restarts comes back from another port.
    async fn sweep(self: Rc<Self>, interval: Duration) {
        loop {
            let last_expired = self.turn.get();
            for _ in 0..SWEEPS_PER_EXPIRY {
                Timer::after(interval).await;
                make_room(&mut self.peers.borrow_mut(), &self.bridge.node.memory().sessions);
            }
            drop_idle_since(&mut self.peers.borrow_mut(), last_expired);
        }
    }

    /// The peer at `address`, which is now busy. If it was already, `datagram` joins its backlog.
    fn take_peer(&self, address: SocketAddr, datagram: &[u8]) -> Option<Box<Peer>> {
        let (mut peers, pool) = (self.peers.borrow_mut(), &self.bridge.node.memory().sessions);
        match peers.get_mut(&address) {
            Some(Slot::Busy(backlog)) => {
                if backlog.is_none() {
                    *backlog = Some(Box::new(Frames { bytes: Vec::new(), memory: pool.try_take(0)? }));
                }
                let Frames { bytes, memory } = &mut **backlog.as_mut()?;
                let wanted = bytes.len() + 1 + datagram.len();
                // Twice over, for the spare room of a growing buffer.
                if wanted <= MAX_BACKLOG_BYTES
                    && has_spare_room(pool)
                    && memory.try_resize(TASK_BYTES + RECEIVE_BYTES + 2 * wanted)
                {
                    bytes.push(0);
                    bytes.extend_from_slice(datagram);
                }
                None
            }
            Some(slot) => match std::mem::replace(slot, Slot::Busy(None)) {
                Slot::Idle(peer) => Some(peer),
                Slot::Busy(_) => None,
            },
            None => {
                make_room(&mut peers, pool);
                let Some(memory) = take_room(pool, PEER_BYTES) else {
                    throttled!(
                        Warn,
                        "dropped a datagram from {address}: the memory budget has no room for it"
                    );
                    return None;
                };
                peers.insert(address, Slot::Busy(None));
                let link = Link::new(self.bridge.clone(), self.admission);
                Some(Box::new(Peer { link, pace: Pace::new(Instant::now()), last_turn: 0, _memory: memory }))
            }
        }
    }

    async fn answer(self: Rc<Self>, path: Path, mut peer: Box<Peer>, mut frames: Frames, _place: Grant) {
        loop {
            let flush_by = peer.pace.sent(Instant::now());
            peer.link.receive(&mut std::mem::take(&mut frames.bytes), flush_by).await;
            frames.memory.shrink_to(TASK_BYTES);
            peer.link.flushed().await;
            let mut buffer = [0; MAX_REPLY_BYTES];
            let reply = peer.link.reply(&mut buffer);
            if !reply.is_empty() {
                // A reply that cannot be sent is a lost one, and the device asks again.
                self.socket.answer(reply, path).ok();
            }
            peer.pace.answered(Instant::now());

            {
                let mut peers = self.peers.borrow_mut();
                let Some(slot) = peers.get_mut(&path.peer) else { return };
                match std::mem::replace(slot, Slot::Busy(None)) {
                    Slot::Busy(Some(backlog)) => frames = *backlog,
                    _ if peer.link.is_open() => return *slot = Slot::Idle(peer),
                    _ => return drop(peers.remove(&path.peer)),
                }
            }
            smol::future::yield_now().await;
        }
    }
}

fn has_spare_room(pool: &Budget) -> bool {
    pool.free_bytes() >= pool.capacity_bytes() / SPARE_SHARE
}

fn make_room(peers: &mut BTreeMap<SocketAddr, Slot>, pool: &Budget) {
    if !has_spare_room(pool) && peers.len() > FEWEST_PEERS || room_bytes(pool) < 2 * RECEIVE_BYTES {
        drop_longest_idle(peers);
    }
}

/// Drops an eighth of the idle peers at once, which makes the search rare.
fn drop_longest_idle(peers: &mut BTreeMap<SocketAddr, Slot>) {
    let mut turns: Vec<u64> = peers.values().filter_map(idle_since).collect();
    if let Some(index) = turns.len().checked_sub(1) {
        drop_idle_since(peers, *turns.select_nth_unstable(index / 8).1);
    }
}

fn drop_idle_since(peers: &mut BTreeMap<SocketAddr, Slot>, last_dropped: u64) {
    peers.retain(|_, slot| idle_since(slot).is_none_or(|turn| turn > last_dropped));
}

fn idle_since(slot: &Slot) -> Option<u64> {
    if let Slot::Idle(peer) = slot { Some(peer.last_turn) } else { None }
}

#[cfg(test)]
mod tests {
    use smol::future::FutureExt;

    use super::super::tests::Gateway;
    use super::*;

    #[test]
    fn idle_peers_make_way_for_connections_and_then_expire() {
        let gateway = Gateway::new();
        let endpoint = Rc::new(Endpoint {
            bridge: gateway.bridge.clone(),
            admission: Admission::Anyone,
            socket: Datagrams::bind(([127, 0, 0, 1], 0).into()).unwrap(),
            peers: RefCell::default(),
            turn: Cell::new(2000),
        });
        // The peer on port 2001 is heard after the sweeps begin.
        for port in 1..=2001 {
            let address = ([127, 0, 0, 1], port).into();
            let mut peer = endpoint.take_peer(address, &[]).unwrap();
            peer.last_turn = port.into();
            endpoint.peers.borrow_mut().insert(address, Slot::Idle(peer));
        }
        let pool = &gateway.bridge.node.memory().sessions;
        let _connections =
            pool.try_take(pool.free_bytes() - pool.capacity_bytes() / SPARE_SHARE + 1).unwrap();

        let mut counts = vec![2001];
        smol::block_on(endpoint.clone().sweep(Duration::from_millis(1)).or(async {
            for _ in 0..2 {
                while counts.last() == Some(&endpoint.peers.borrow().len()) {
                    smol::future::yield_now().await;
                }
                counts.push(endpoint.peers.borrow().len());
            }
        }));
        assert_eq!(counts, [2001, 1750, 1]);
    }
}
