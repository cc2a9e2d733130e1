//! A TCP link that can fail.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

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
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Condition {
    #[default]
    Up,
    LosingResponses,
    Cut,
    Dropped,
}

impl Link {
    /// A working link to `server`, which need not be listening yet.
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let link = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = link.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut locked = state.lock().unwrap();
                match locked.condition {
                    Condition::Dropped => return,
                    Condition::Cut => {}
                    // If the server is down, the client sees its connection close.
                    _ => locked.sockets.extend(join(client, server, &state).into_iter().flatten()),
                }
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
    client: TcpStream,
    server: SocketAddr,
    state: &Arc<Mutex<State>>,
) -> io::Result<[Weak<TcpStream>; 2]> {
    let (client, server) = (Arc::new(client), Arc::new(TcpStream::connect(server)?));
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let sockets = [Arc::downgrade(&client), Arc::downgrade(&server)];
    let state = state.clone();
    pump(client.clone(), server.clone(), || true);
    pump(server, client, move || {
        let mut state = state.lock().unwrap();
        let losing = state.condition == Condition::LosingResponses;
        state.has_lost_a_response |= losing;
        !losing
    });
    Ok(sockets)
}

/// Copies on a thread of its own until either side closes, dropping what comes while `passes` is false.
fn pump(from: Arc<TcpStream>, to: Arc<TcpStream>, passes: impl Fn() -> bool + Send + 'static) {
    thread::spawn(move || {
        let mut chunk = [0; 16 * 1024];
        while let Ok(size_bytes @ 1..) = (&*from).read(&mut chunk) {
            if passes() && (&*to).write_all(&chunk[..size_bytes]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
