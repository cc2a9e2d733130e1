//! Why a call failed.

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::Address;

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. After any but `Unreachable`, `Denied`, `Unsupported` and `NoLeader`, a request may have had
/// its effect.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// No session could be opened.
    #[error("cannot reach {broker}: {cause}")]
    Unreachable { broker: Address, cause: String },
    /// TLS or the login failed. It counts as transient, since a clock gets set and credentials get replaced.
    #[error("cannot authenticate with {broker}: {cause}")]
    Denied { broker: Address, cause: String },
    /// The connection broke during a request.
    #[error("lost the connection to {broker}: {cause}")]
    Disconnected { broker: Address, cause: String },
    /// The broker fell silent during a request.
    #[error("{broker} did not answer within {patience:?}")]
    TimedOut { broker: Address, patience: Duration },
    /// The answer was not Kafka's protocol.
    #[error("{broker} does not answer like a plaintext Kafka listener: {cause}")]
    Malformed { broker: Address, cause: String },
    /// The answer was larger than the client's limit.
    #[error("{broker} sent a response of {size_bytes} bytes; the limit is {limit_bytes}")]
    TooLarge { broker: Address, size_bytes: usize, limit_bytes: usize },
    /// The broker and the client share no version of a request.
    #[error("{broker} does not support a usable version of {request}")]
    Unsupported { broker: Address, request: &'static str },
    /// The metadata names no leader for the partition.
    #[error("the partition has no leader")]
    NoLeader,
    /// The broker's answer left out something that the request named.
    #[error("the broker's answer is incomplete")]
    Unanswered,
    /// The broker answered with one of Kafka's errors.
    #[error("the broker answered {code}{}", detail.as_ref().map_or(String::new(), |text| format!(": {text:?}")))]
    Refused { code: ResponseError, detail: Option<String> },
}

impl Error {
    /// Kafka's error, if the broker answered with one.
    pub fn code(&self) -> Option<ResponseError> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// Whether the same call may succeed after a pause and fresh metadata.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. }
            | Self::Denied { .. }
            | Self::Disconnected { .. }
            | Self::TimedOut { .. }
            | Self::NoLeader => true,
            Self::Malformed { .. } | Self::TooLarge { .. } | Self::Unsupported { .. } | Self::Unanswered => {
                false
            }
            Self::Refused { code, .. } => code.is_retriable(),
        }
    }
}

/// Turns a response's error code and message into a result.
pub(super) fn check(code: i16, detail: Option<&StrBytes>) -> Result<()> {
    const MAX_DETAIL_CHARS: usize = 600;
    let Some(code) = ResponseError::try_from_code(code) else { return Ok(()) };
    let detail = detail.filter(|text| !text.is_empty());
    Err(Error::Refused { code, detail: detail.map(|text| text.chars().take(MAX_DETAIL_CHARS).collect()) })
}
