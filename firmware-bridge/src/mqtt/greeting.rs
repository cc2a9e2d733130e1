//! A new connection, until it is known who it is and where the broker is.

use std::time::{Duration, Instant};

use dormouse_base::throttled;
use dormouse_net::Socket;
use dormouse_node::{Channel, Principal};
use mqtt_proto::Protocol;
use smol::Timer;
use smol::future::poll_once;

use super::Mqtt;
use super::connection::{Connection, Pipe};
use super::output::Output;
use super::packet::{Connect, Credentials, Frame, MAX_CONNECT_BYTES, Reason, ensure, size_of_next};

/// How long a client waits for a coordinator, which is longer than a failover takes.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(20);

/// A client that has been let in.
pub(super) struct Greeted {
    pub(super) connect: Connect,
    pub(super) principal: Principal,
    /// What it has sent after its CONNECT.
    pub(super) rest: Vec<u8>,
}

impl Mqtt {
    // An idle connection costs the size of this future, so what is brief is boxed.
    pub(super) async fn serve_socket(self, socket: Socket, needs_login: bool) {
        if let Some(mut connection) = Box::pin(self.receive(socket, needs_login)).await {
            connection.run().await;
        }
    }

    /// Returns the connection if the broker is here. If it is elsewhere, this lasts as long as the connection does.
    async fn receive(&self, socket: Socket, needs_login: bool) -> Option<Connection> {
        let mut out = Output::new(false);
        let reason = match Box::pin(self.greet(&socket, needs_login, &mut out.is_v5)).await {
            Ok(greeted) => {
                let (greeted, deadline) = (greeted?, Instant::now() + PATIENCE);
                socket.admit();
                while Instant::now() < deadline {
                    if let Some(broker) = self.broker() {
                        return Box::pin(Connection::open(broker, Pipe::Socket(socket), greeted)).await;
                    }
                    if let Some(tunnel) = Box::pin(self.open_tunnel(&greeted)).await {
                        Box::pin(self.relay(socket, tunnel, greeted.rest)).await;
                        return None;
                    }
                    Timer::after(RETRY).await;
                }
                Reason::Busy
            }
            Err(reason) => reason,
        };
        throttled!(Warn, "refused the MQTT client at {}: {reason}", socket.peer_addr());
        out.refuse(reason);
        poll_once(socket.write(&out.bytes)).await;
        None
    }

    /// `None` if the peer leaves first.
    async fn greet(
        &self,
        socket: &Socket,
        needs_login: bool,
        is_v5: &mut bool,
    ) -> Result<Option<Greeted>, Reason> {
        let (mut buffer, mut filled) = (vec![0; MAX_CONNECT_BYTES], 0);
        while size_of_next(&buffer[..filled])?.is_none_or(|size| size > filled) {
            ensure(filled == 0 || buffer[0] == 0x10, Reason::NotMqtt)?;
            ensure(
                size_of_next(&buffer[..filled])?.is_none_or(|size| size <= buffer.len()),
                Reason::TooLarge,
            )?;
            match socket.read(&mut buffer[filled..]).await {
                Ok(count @ 1..) => filled += count,
                _ => return Ok(None),
            }
        }
        let mut rest = &buffer[..filled];
        let frame = Frame::take(&mut rest)?.expect("all of it has come");
        *is_v5 = frame.protocol()? == Protocol::V500;
        let ((connect, credentials), rest) = (frame.connect(*is_v5)?, rest.to_vec());
        drop(buffer);
        let principal = match needs_login {
            true => self.log_in(socket, credentials).await?,
            false => Principal::unchallenged(socket.peer_addr().ip()),
        };
        Ok(Some(Greeted { connect, principal, rest }))
    }

    async fn log_in(&self, socket: &Socket, credentials: Credentials) -> Result<Principal, Reason> {
        let (node, address) = (&self.0.node, socket.peer_addr().ip());
        // Until then its list of users may be out of date, and a client that is told of a wrong password may give up.
        node.serving().await;
        let channel = if socket.is_encrypted() { Channel::Encrypted } else { Channel::PlainMqtt };
        let principal = match (credentials, socket.certificate_name()) {
            (Some((user, password)), _) => node.log_in(&user, &password, channel, address).await,
            (None, Some(name)) => node.log_in_by_certificate(&name, address).await,
            (None, None) => Ok(None),
        };
        principal.map_err(|_| Reason::Busy)?.ok_or(Reason::Password)
    }
}
