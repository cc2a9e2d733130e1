//! Accepts connections for as long as the memory budget has room for them.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::time::Duration;

use dormouse_base::{Budget, throttled};
use rustix::process::{Resource, getrlimit};
use smol::future::FutureExt;
use smol::{Async, LocalExecutor, Timer};

use crate::Socket;
use crate::reactor::Reactor;

/// A whole site reconnects at once after a restart.
const BACKLOG: i32 = 4096;
/// What a connection costs beside its future: the task's header and its entry in the reactor.
const OVERHEAD_BYTES: usize = 256;
/// Descriptors that are kept for storage and the uplink.
const SPARE_FILES: u64 = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A bound TCP port.
pub struct Listener {
    listener: Async<TcpListener>,
    address: SocketAddr,
    reactor: Rc<Reactor>,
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
        })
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
                let Some(grant) = sessions.try_take(size_of::<F>() + OVERHEAD_BYTES) else {
                    throttled!(
                        Warn,
                        "refused {}: the memory budget has no room for another connection",
                        socket.peer_addr()
                    );
                    continue;
                };
                // Boxed, since a future that is moved into an `async` block takes its space twice.
                let connection = Box::pin(handle(socket));
                let task = async move {
                    connection.await;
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
        Socket::new(stream, peer, self.reactor.clone())
    }
}
