//! The private request by which a Dormouse is asked something.

use bytes::{Buf, Bytes};

use super::{Client, Error, Result};

/// What a Dormouse says to a question.
#[derive(Debug, PartialEq)]
pub enum Reply {
    /// The answer.
    Answer(Bytes),
    /// A sentence that says why there is none.
    Refusal(String),
    /// No part of the gateway that is running has that subject.
    NobodyThere,
}

impl Client {
    /// Sends another node of the cluster a request, and returns its reply.
    pub async fn call_peer(&self, request: Vec<u8>) -> Result<Bytes> {
        let mut connection = self.connect_any().await?;
        let mut reply = connection.ask(crate::PEER_VERSION, request, self.patience.get()).await?;
        self.keep(connection);
        reply.try_get_i32().or(Err(Error::Unanswered)).map(|_length| reply)
    }

    /// Asks the part of a Dormouse that answers `subject`. Other brokers give [`Error::Unsupported`].
    pub async fn ask(&self, subject: &str, body: &[u8]) -> Result<Reply> {
        let mut connection = self.connect_any().await?;
        let request = [&(subject.len() as u16).to_be_bytes(), subject.as_bytes(), body].concat();
        let mut response = connection.ask(0, request, self.patience.get()).await?;
        self.keep(connection);
        match (response.try_get_i16(), response.try_get_i32()) {
            (Ok(0), Ok(_)) => Ok(Reply::Answer(response)),
            (Ok(1), Ok(_)) => Ok(Reply::Refusal(String::from_utf8_lossy(&response).into_owned())),
            (Ok(2), Ok(_)) => Ok(Reply::NobodyThere),
            _ => Err(Error::Unanswered),
        }
    }
}
