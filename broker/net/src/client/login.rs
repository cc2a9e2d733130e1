//! The client's side of SASL.

use std::fmt::Display;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};

use super::connection::Connection;
use super::error::check;
use super::security::Login;
use super::{Error, ResponseError, Result, token};
use crate::sasl::{Mechanism, peer, random, scram};

/// A connection on which a client is logging in.
struct Exchange<'a> {
    connection: &'a mut Connection,
    patience: Duration,
    lifetime_ms: i64,
}

/// Returns when the connection must be given up, if the broker limits its life.
pub(super) async fn log_in(
    connection: &mut Connection,
    login: &Login,
    channel_binding: &[u8],
    patience: Duration,
) -> Result<Option<Instant>> {
    let (began, mut exchange) = (Instant::now(), Exchange { connection, patience, lifetime_ms: 0 });
    exchange.choose(login.mechanism()).await?;
    match login {
        Login::Password { mechanism, user, password } => {
            let password = password.read().map_err(|cause| exchange.denied(cause))?;
            match *mechanism {
                Mechanism::Scram(hash) => {
                    let (client, greeting) = scram::Client::greet(hash, user);
                    let challenge = exchange.send(greeting).await?;
                    let proved = smol::unblock(move || client.prove(&password, &challenge)).await;
                    let (proof, due) = proved.map_err(|cause| exchange.denied(cause))?;
                    if !exchange.send(proof).await?.starts_with(&due) {
                        return Err(exchange.denied("it could not prove that it knows this user"));
                    }
                }
                _ => _ = exchange.send(format!("\0{user}\0{password}").into()).await?,
            }
        }
        Login::Token(command) => {
            let token = token::fetch(&command.0).await.map_err(|cause| exchange.denied(cause))?;
            // The broker explains a refusal, and gives its verdict once that has been acknowledged.
            if !exchange.send(format!("n,,\x01auth=Bearer {token}\x01\x01").into()).await?.is_empty() {
                exchange.send(vec![1]).await?;
                return Err(exchange.denied("it refused the token"));
            }
        }
        Login::Peer(secret) => {
            let (secret, ours) =
                (peer::read_secret(secret).map_err(|cause| exchange.denied(cause))?, random());
            let theirs = peer::read_nonce(&exchange.send(Vec::from(ours)).await?);
            let theirs = theirs.map_err(|cause| exchange.denied(cause))?;
            let proofs = peer::Proofs::new(&secret, &ours, &theirs, channel_binding);
            peer::check(&exchange.send(proofs.client).await?, &proofs.server)
                .map_err(|cause| exchange.denied(cause))?;
        }
    }
    let lifetime = (exchange.lifetime_ms > 0).then(|| Duration::from_millis(exchange.lifetime_ms as u64));
    Ok(lifetime.and_then(|lifetime| began.checked_add(lifetime / 4 * 3)))
}

impl Exchange<'_> {
    async fn choose(&mut self, mechanism: Mechanism) -> Result<()> {
        let request = SaslHandshakeRequest::default().with_mechanism(mechanism.name().into());
        let response = self.connection.call(&request, self.patience).await?;
        match ResponseError::try_from_code(response.error_code) {
            None => Ok(()),
            Some(ResponseError::UnsupportedSaslMechanism) => {
                let offered: Vec<_> =
                    response.mechanisms.iter().take(8).map(|it| format!("{:.32}", &**it)).collect();
                Err(self.denied(format!("it does not take {}, but {offered:?}", mechanism.name())))
            }
            Some(_) if mechanism == Mechanism::Peer => Err(self.denied("it has no cluster secret")),
            Some(_) => Err(self.denied("that listener takes no password or token")),
        }
    }

    async fn send(&mut self, message: Vec<u8>) -> Result<Bytes> {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
        let response = self.connection.call(&request, self.patience).await?;
        check(response.error_code, response.error_message.as_ref())
            .map_err(|refusal| self.denied(refusal))?;
        self.lifetime_ms = response.session_lifetime_ms;
        Ok(response.auth_bytes)
    }

    fn denied(&self, cause: impl Display) -> Error {
        Error::Denied { broker: self.connection.broker().clone(), cause: cause.to_string() }
    }
}
