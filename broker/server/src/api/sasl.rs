//! SaslHandshake and SaslAuthenticate, and the little else that a stranger may send.

use dormouse_net::sasl::Mechanism;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use super::{Call, Head};
use crate::connection::Connection;
use crate::fault::Fault;
use crate::login::Step;
use crate::wire::Input;

/// With its header, which holds the client's id.
const MAX_REQUEST_BYTES: usize = 2 << 10;
/// A connection's own buffer holds this, so a stranger who stops half way holds no shared memory.
const MAX_BODY_BYTES: usize = 512;
/// Twice what any client needs.
const MAX_REQUESTS: usize = 10;

/// Serves a stranger until it has logged in. False if it left first.
pub(crate) async fn serve_stranger(connection: &Connection, input: &mut Input<'_>) -> Result<bool, Fault> {
    connection.log_in_by_certificate().await?;
    for _ in 0..MAX_REQUESTS {
        if !connection.is_stranger() {
            return Ok(true);
        }
        if !input.next_request().await? {
            return Ok(false);
        }
        check_size(input, MAX_REQUEST_BYTES)?;
        let head = Head::read(input).await?;
        if !matches!(head.key, Some(ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate)) {
            return Err(Fault::Unauthenticated);
        }
        check_size(input, MAX_BODY_BYTES)?;
        input.want(MAX_BODY_BYTES).await?;
        input.grant =
            Some(connection.node.memory().for_request(head.allowance_bytes(input.left_bytes())?).await);
        super::answer(connection, head, input).await?;
        if head.key == Some(ApiKey::SaslHandshake) && head.version == 0 {
            exchange_bare_messages(connection, input).await?;
        }
    }
    Err(Fault::Unauthenticated)
}

/// After version 0 of the handshake, each message has only its length before it.
async fn exchange_bare_messages(connection: &Connection, input: &mut Input<'_>) -> Result<(), Fault> {
    let mut next = connection.login.take().map(|step| *step);
    while let Some(step) = next
        && input.next_request().await?
    {
        check_size(input, MAX_BODY_BYTES)?;
        input.want(MAX_BODY_BYTES).await?;
        let reply;
        (reply, next) = connection.take_step(step, input.take(input.left_bytes())?).await?;
        connection.socket.write_all(&[&(reply.len() as u32).to_be_bytes()[..], &reply].concat()).await?;
    }
    Ok(())
}

fn check_size(input: &Input<'_>, limit: usize) -> Result<(), Fault> {
    match input.left_bytes() {
        size if size > limit => Err(Fault::StrangerSize { size, limit }),
        _ => Ok(()),
    }
}

pub(super) async fn handshake(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, connection) = (call.decode::<SaslHandshakeRequest>()?, call.connection);
    let mut mechanisms = connection.mechanisms();
    let chosen = mechanisms.iter().copied().find(|mechanism| *mechanism.name() == *request.mechanism);
    mechanisms.retain(|&mechanism| mechanism != Mechanism::Peer);
    let code = match chosen {
        Some(_) => 0,
        None if mechanisms.is_empty() => Code::IllegalSaslState.code(),
        None => Code::UnsupportedSaslMechanism.code(),
    };
    connection.login.set(chosen.map(|mechanism| Box::new(Step::First(mechanism))));
    let names = mechanisms.iter().map(|mechanism| mechanism.name().into()).collect();
    call.respond(SaslHandshakeResponse::default().with_error_code(code).with_mechanisms(names), None).await?;
    if chosen.is_none() && connection.is_stranger() {
        let asked = format!("{:.32}", &*request.mechanism);
        return Err(Fault::Login(format!("this listener does not take the mechanism {asked:?}")));
    }
    Ok(())
}

pub(super) async fn authenticate(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, connection) = (call.decode::<SaslAuthenticateRequest>()?, call.connection);
    let refusal = |code: Code, reason: &'static str| {
        SaslAuthenticateResponse::default()
            .with_error_code(code.code())
            .with_error_message(Some(reason.into()))
    };
    let Some(step) = connection.login.take() else {
        return call.respond(refusal(Code::IllegalSaslState, "no login is under way"), None).await;
    };
    match connection.take_step(*step, &request.auth_bytes).await {
        Ok((reply, next)) => {
            connection.login.set(next.map(Box::new));
            let response = SaslAuthenticateResponse::default().with_error_message(None);
            call.respond(response.with_auth_bytes(reply.into()), None).await
        }
        Err(refused) => {
            call.respond(refusal(Code::SaslAuthenticationFailed, refused.0), None).await?;
            Err(refused.into())
        }
    }
}
