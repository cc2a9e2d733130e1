//! The gateway's side of the protocol that `dormouse-client` speaks.

pub mod admin;
mod convert;
mod datagrams;
mod decode;
mod keys;
mod ledger;
mod link;
mod roster;
mod serial;
mod shape;
mod stream;
mod tcp;
#[cfg(test)]
mod tests;
mod tickets;
mod udp;

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use dormouse_base::{Budget, Grant};
use dormouse_net::Listener;
use dormouse_node::Node;
use smol::LocalExecutor;
use smol::future::FutureExt;
use smol::lock::OnceCell;

use self::convert::Converters;
use self::datagrams::Datagrams;
use self::keys::Keys;
pub use self::link::Admission;
use self::link::Link;
use self::roster::Roster;
use self::tickets::Tickets;
use crate::SerialPort;
use crate::flat::FlatObject;

/// How many ports that the system chooses for TCP may turn out to be taken for UDP.
const PORT_ATTEMPTS: usize = 8;
/// Devices leave one part in this many of the pool of sessions to Kafka clients and commands.
const KEPT_SHARE: usize = 64;

/// What all links share.
struct Bridge {
    node: Node,
    keys: Keys,
    /// Opened at the first greeting.
    tickets: OnceCell<Tickets>,
    roster: RefCell<Roster>,
    converters: Converters,
    /// Every reading's JSON is built here.
    scratch: RefCell<FlatObject>,
    /// Every stream is read into this.
    read_buffer: Cell<Vec<u8>>,
}

impl Bridge {
    fn new(node: Node) -> io::Result<Rc<Self>> {
        Ok(Rc::new(Self {
            keys: Keys::new(node.clone())?,
            tickets: OnceCell::new(),
            roster: RefCell::new(Roster::new(&node.memory().sessions)),
            converters: Converters::default(),
            scratch: RefCell::new(FlatObject::new()),
            read_buffer: Cell::default(),
            node,
        }))
    }
}

/// How much more of the pool of sessions devices may take.
pub(crate) fn room_bytes(pool: &Budget) -> usize {
    pool.free_bytes().saturating_sub(pool.capacity_bytes() / KEPT_SHARE)
}

/// Takes `bytes` of that room.
pub(crate) fn take_room(pool: &Budget, bytes: usize) -> Option<Grant> {
    if bytes <= room_bytes(pool) { pool.try_take(bytes) } else { None }
}

/// One port, bound for both TCP and UDP.
pub struct Network {
    tcp: Listener,
    udp: Datagrams,
    admission: Admission,
}

impl Network {
    /// Binds `address`.
    pub fn bind(address: SocketAddr, admission: Admission) -> io::Result<Self> {
        let mut attempts = 1;
        loop {
            let tcp = Listener::bind(address)?;
            match Datagrams::bind(tcp.local_addr()) {
                Err(_) if address.port() == 0 && attempts < PORT_ATTEMPTS => attempts += 1,
                udp => return Ok(Self { tcp, udp: udp?, admission }),
            }
        }
    }

    /// The bound address, with the port that the system chose if it was zero.
    pub fn local_addr(&self) -> SocketAddr {
        self.tcp.local_addr()
    }
}

/// Stores the readings of the devices on `network` and on `serial_ports`, and answers [`admin`] requests.
/// It returns only if the system fails.
pub async fn serve(
    node: Node,
    network: Option<Network>,
    serial_ports: Vec<SerialPort>,
    executor: &LocalExecutor<'_>,
) -> io::Error {
    let bridge = match Bridge::new(node) {
        Ok(bridge) => bridge,
        Err(error) => return error,
    };
    let _answering = admin::answer(&bridge);
    let serve_port = |port| executor.spawn(serial::serve(bridge.clone(), port));
    let _serial_tasks: Vec<_> = serial_ports.into_iter().map(serve_port).collect();

    let watcher = bridge.clone();
    let keys = executor.spawn(async move { watcher.keys.watch().await });

    let Some(Network { tcp, udp, admission }) = network else { return keys.await };
    let datagrams = udp::serve(&bridge, udp, admission, executor);
    tcp::serve(&bridge, tcp, admission, executor).or(datagrams).or(keys).await
}
