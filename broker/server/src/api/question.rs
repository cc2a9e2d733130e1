//! The private request by which commands and other gateways ask this one something.
//!
//! The request is a subject (a string), then a body that fills the rest. The response is an `i16`, then the
//! answer (with an `i32` length) if that is 0, a sentence if it is 1, and nothing
//! if it is 2, which means that nobody has the subject.

use dormouse_node::Question;
use smol::future::poll_once;

use super::Call;
use crate::fault::Fault;
use crate::wire::Output;

/// An answer this short may wait for room uncharged, so that commands work on a gateway that is full.
const SHORT_BYTES: usize = 1024;

pub(super) async fn answer(mut call: Call<'_>) -> Result<(), Fault> {
    let parts = call.body.split_first_chunk().and_then(|(length, rest)| {
        let (subject, body) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
        Some((str::from_utf8(subject).ok()?, body))
    });
    let (subject, body) = parts.ok_or(Fault::Malformed("a question needs a subject"))?;
    let may_change = call.connection.node.may_administer(&call.connection.principal.borrow());
    // An answer can take as long as the uplink does, which must not keep other requests waiting.
    call.grant.shrink_to(2 * call.body.len());
    let question = Question { body: body.to_vec(), may_change };
    let answer = match call.connection.check_subject(subject) {
        Ok(()) => call.connection.node.ask(subject, question).await,
        Err(reason) => Some(Err(reason.into())),
    };
    let (mut code, mut bytes) = match answer {
        Some(Ok(answer)) => (0, answer),
        Some(Err(reason)) => (1, reason.into_bytes()),
        None => (2, Vec::new()),
    };
    let mut reserved = match poll_once(call.reserve(2 * bytes.len())).await {
        Some(reserved) => reserved,
        None => {
            let waiting = call.connection.node.memory().sessions.try_take(bytes.capacity());
            if waiting.is_none() && bytes.len() > SHORT_BYTES {
                (code, bytes) = (1, "the gateway has no memory for the answer now; try again".into());
            }
            call.reserve(2 * bytes.len()).await
        }
    };
    let mut output = Output::new(call.head.correlation_id, false);
    output.i16(code).records(bytes);
    output.send(&call.connection.socket, &mut reserved).await
}
