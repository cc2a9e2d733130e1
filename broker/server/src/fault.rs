//! Why a connection is closed.

use std::io;

/// What a client did that Kafka's protocol has no answer to.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(
        "it announced a request of {size} bytes, and the limit is {limit}; is it a Kafka client, without TLS?"
    )]
    Size { size: i64, limit: usize },
    #[error("it used version {version} of API {key}, which is not supported")]
    Unsupported { key: i16, version: i16 },
    #[error("its request is malformed: {0}")]
    Malformed(&'static str),
    #[error("its request is malformed or has too many fields: {0:.200?}")]
    Undecodable(String),
    #[error("it did not log in, which this listener demands")]
    Unauthenticated,
    #[error(
        "it announced {size} bytes before it logged in, and the limit is {limit}; is it a Kafka client, without TLS?"
    )]
    StrangerSize { size: usize, limit: usize },
    #[error("its login failed: {0}")]
    Login(String),
    #[error("it sent what only a node of the cluster may; do all nodes have the same --cluster-secret-file?")]
    NotAPeer,
    /// Closing the connection is what sends a client to another node.
    #[error("this node is out of touch with its cluster")]
    OutOfTouch,
    #[error("it stalled in the middle of a request or a response")]
    Stalled,
    #[error("records that it sent with acks=0 were refused")]
    Unacknowledged,
    #[error("the response cannot be encoded: {0}")]
    Unencodable(String),
}
