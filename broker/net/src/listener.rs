//! Accepts connections for as long as the memory budget has room for them.

use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use dormouse_base::{Budget, throttled};
use rustix::process::{Resource, getrlimit};
use smol::future::FutureExt;
use smol::{Async, LocalExecutor, Timer};

use crate::Socket;
use crate::lobby::{Lobby, Seat};
use crate::reactor::Reactor;
use crate::tcp::Tcp;
use crate::tls::ServerTls;

/// A whole site reconnects at once after a restart.
const BACKLOG: i32 = 4096;
/// What a connection costs beside its future: the task's header, its socket and its entry in the reactor.
const OVERHEAD_BYTES: usize = 256 + Socket::HEAP_BYTES;
/// Descriptors that are kept for storage and the uplink.
const SPARE_FILES: u64 = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A bound TCP port.
pub struct Listener {
    listener: Async<TcpListener>,
    address: SocketAddr,
    reactor: Rc<Reactor>,
    tls: Option<ServerTls>,
    has_login: bool,
}

impl Listener {
    /// Binds `address`. Connections queue until [`serve`](Self::serve) runs.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        rustix::net::listen(&listener, BACKLOG)?;
        Ok(Self {
            address: listener.local_addr()?,
            listener: Async::new(listener)?,
            reactor: Rc::new(Reactor::new()?),
            tls: None,
            has_login: false,
        })
    }

    /// Speaks TLS, if `tls` is given. A connection's future first runs once its handshake is done.
    pub fn with_tls(self, tls: Option<ServerTls>) -> Self {
        Self { tls, ..self }
    }

    /// With `has_login`, a connection is a stranger's until [`Socket::admit`]. Strangers are few, and have a deadline.
    pub fn with_login(self, has_login: bool) -> Self {
        Self { has_login, ..self }
    }

    /// The bound address, with the port that the system chose if it was zero.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Runs `handle` for each connection as a task of its own, and returns only if the system fails.
    ///
    /// The task, with any buffer inside its future, is charged to `sessions`. A connection that does not fit is closed.
    pub async fn serve<'a, F: Future<Output = ()> + 'a>(
        &self,
        executor: &LocalExecutor<'a>,
        sessions: &Budget,
        handle: impl Fn(Socket) -> F,
    ) -> io::Error {
        let lobby = (self.has_login || self.tls.is_some()).then(|| Lobby::new(sessions));
        let accept = async {
            loop {
                let socket = match self.accept().await {
                    Ok(socket) => socket,
                    Err(error) => {
                        throttled!(Warn, "cannot accept a connection on {}: {error}", self.address);
                        Timer::after(ACCEPT_RETRY).await;
                        continue;
                    }
                };
                let seat = match &lobby {
                    Some(lobby) => Some(Box::pin(lobby.seat(socket.clone_handle())).await),
                    None => None,
                };
                let Some(grant) = sessions.try_take(size_of::<F>() + OVERHEAD_BYTES) else {
                    throttled!(
                        Warn,
                        "refused {}: the memory budget has no room for another connection",
                        socket.peer_addr()
                    );
                    continue;
                };
                // Boxed, since a future that is moved into an `async` block takes its space twice.
                let mut connection = Box::pin(handle(socket));
                let Some(seat) = seat else {
                    let task = async move {
                        connection.await;
                        drop(grant);
                    };
                    executor.spawn(task).detach();
                    continue;
                };
                let (tls, has_login, sessions) = (self.tls.clone(), self.has_login, sessions.clone());
                let task = async move {
                    if Box::pin(vet(seat, tls, has_login, sessions, connection.as_mut())).await {
                        connection.await;
                    }
                    drop(grant);
                };
                executor.spawn(task).detach();
            }
        };
        // A task of its own, or each of its turns would also try to accept.
        let reactor = self.reactor.clone();
        executor.spawn(async move { reactor.run().await }).or(accept).await
    }

    async fn accept(&self) -> io::Result<Socket> {
        let (stream, peer) = self.listener.read_with(TcpListener::accept).await?;
        // The system gives out the lowest free number, so this one says how many are open.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if stream.as_raw_fd() as u64 + SPARE_FILES >= limit {
            return Err(io::Error::other(format!(
                "the limit of {limit} open files (ulimit -n) is nearly reached"
            )));
        }
        Tcp::new(stream, peer, self.reactor.clone()).map(Socket::new)
    }
}

/// Runs a connection for as long as it is a stranger's. Returns whether it was admitted, and should run on.
async fn vet(
    seat: Seat,
    tls: Option<ServerTls>,
    has_login: bool,
    sessions: Budget,
    mut connection: Pin<&mut dyn Future<Output = ()>>,
) -> bool {
    let socket = seat.socket();
    let entry = async {
        if let Some(tls) = tls
            && let Err(error) = socket.shake_hands(&tls, &sessions).await
        {
            // Health checks connect and leave.
            if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) {
                throttled!(Warn, "TLS with {} failed: {error}", socket.peer_addr());
            }
            return false;
        }
        !has_login
            || poll_fn(|context| match connection.as_mut().poll(context) {
                Poll::Ready(()) => Poll::Ready(false),
                Poll::Pending if socket.is_admitted() => Poll::Ready(true),
                Poll::Pending => Poll::Pending,
            })
            .await
    };
    seat.keep_during(entry).await
}
