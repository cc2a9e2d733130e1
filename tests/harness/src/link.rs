//! A TCP link that can fail.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::packets;

/// A proxy on loopback. A broker behind it must advertise [`Link::address`], or its clients go round it.
pub struct Link {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    condition: Condition,
    sockets: Vec<Weak<TcpStream>>,
    has_lost_a_response: bool,
    has_lost_a_request: bool,
    round_trip: Duration,
    /// The clients' connections, and the bytes of those that have closed.
    clients: Vec<Arc<TcpStream>>,
    closed_ip_bytes: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Condition {
    #[default]
    Up,
    LosingResponses,
    LosingRequests,
    Cut,
    Dropped,
}

impl Link {
    /// A working link to `server`, which need not be listening yet.
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        packets::use_ethernet_segments(&listener);
        let link = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = link.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut locked = state.lock().unwrap();
                match locked.condition {
                    Condition::Dropped => return,
                    Condition::Cut => {}
                    // If the server is down, the client sees its connection close.
                    _ => {
                        let client = Arc::new(client);
                        if let Ok(sockets) = join(client.clone(), server, &state) {
                            locked.sockets.extend(sockets);
                            locked.clients.push(client);
                        }
                    }
                }
                let closed = locked.clients.extract_if(.., |client| Arc::strong_count(client) == 1);
                locked.closed_ip_bytes += closed.map(|client| packets::ip_bytes(&client)).sum::<u64>();
                locked.sockets.retain(|socket| socket.strong_count() > 0);
            }
        });
        link
    }

    /// The address that clients dial.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes every connection, and each new one, until [`Link::restore`].
    pub fn cut(&self) {
        let mut state = self.state.lock().unwrap();
        state.condition = Condition::Cut;
        for socket in state.sockets.iter().filter_map(Weak::upgrade) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Delivers requests but not their responses, which leaves a sender in doubt. End it with [`Link::cut`].
    pub fn lose_responses(&self) {
        let mut state = self.state.lock().unwrap();
        state.condition = Condition::LosingResponses;
        state.has_lost_a_response = false;
    }

    /// Whether a response has been lost since [`Link::lose_responses`].
    pub fn has_lost_a_response(&self) -> bool {
        self.state.lock().unwrap().has_lost_a_response
    }

    /// Delivers no requests, and tells nobody, as a half-open connection does. End it with [`Link::cut`].
    pub fn lose_requests(&self) {
        let mut state = self.state.lock().unwrap();
        state.condition = Condition::LosingRequests;
        state.has_lost_a_request = false;
    }

    /// Whether a request has been lost since [`Link::lose_requests`].
    pub fn has_lost_a_request(&self) -> bool {
        self.state.lock().unwrap().has_lost_a_request
    }

    /// Delays what passes from now on by half of `time` each way.
    pub fn set_round_trip(&self, time: Duration) {
        self.state.lock().unwrap().round_trip = time;
    }

    /// All traffic with clients so far, both ways, at the IP layer.
    pub fn ip_bytes(&self) -> u64 {
        let state = self.state.lock().unwrap();
        state.closed_ip_bytes + state.clients.iter().map(|client| packets::ip_bytes(client)).sum::<u64>()
    }

    /// Makes the link work again.
    pub fn restore(&self) {
        self.state.lock().unwrap().condition = Condition::Up;
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.cut();
        self.state.lock().unwrap().condition = Condition::Dropped;
        // Wakes the accepting thread, so that it ends.
        let _ = TcpStream::connect(self.address);
    }
}

fn join(
    client: Arc<TcpStream>,
    server: SocketAddr,
    state: &Arc<Mutex<State>>,
) -> io::Result<[Weak<TcpStream>; 2]> {
    let server = Arc::new(TcpStream::connect(server)?);
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let sockets = [Arc::downgrade(&client), Arc::downgrade(&server)];
    pump(client.clone(), server.clone(), state.clone(), |state| {
        let losing = state.condition == Condition::LosingRequests;
        state.has_lost_a_request |= losing;
        !losing
    });
    pump(server, client, state.clone(), |state| {
        let losing = state.condition == Condition::LosingResponses;
        state.has_lost_a_response |= losing;
        !losing
    });
    Ok(sockets)
}

/// Copies on threads of its own until either side closes, dropping what comes while `passes` is false.
fn pump(from: Arc<TcpStream>, to: Arc<TcpStream>, state: Arc<Mutex<State>>, passes: fn(&mut State) -> bool) {
    let (on_the_way, arriving) = mpsc::sync_channel(1024);
    thread::spawn(move || {
        let mut chunk = vec![0; 64 * 1024];
        while let Ok(size_bytes @ 1..) = (&*from).read(&mut chunk) {
            let mut state = state.lock().unwrap();
            let due = passes(&mut state).then(|| Instant::now() + state.round_trip / 2);
            drop(state);
            if due.is_some_and(|due| on_the_way.send((due, chunk[..size_bytes].to_vec())).is_err()) {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, chunk) in arriving {
            thread::sleep(due - Instant::now());
            if (&*to).write_all(&chunk).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
