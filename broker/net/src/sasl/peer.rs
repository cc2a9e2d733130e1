//! How two nodes prove to each other that they know the cluster's secret.
//!
//! Each sends a nonce, then the client sends its proof, and only then does the server. A proof is an HMAC of the
//! prover's role, both nonces and the server's TLS certificate, if any. So nodes need no authority to trust one
//! another's certificates: somebody in the middle has a different one.

use std::io;

use subtle::ConstantTimeEq;

use super::{Failure, Hash};
use crate::Secret;

/// An eavesdropper can try guesses against a proof at leisure.
const MIN_SECRET_BYTES: usize = 32;

/// What each end sends first.
pub type Nonce = [u8; 16];

/// The two proofs of one exchange.
pub struct Proofs {
    /// The client's.
    pub client: Vec<u8>,
    /// The server's.
    pub server: Vec<u8>,
}

impl Proofs {
    /// Works both out.
    pub fn new(secret: &str, client: &Nonce, server: &Nonce, channel_binding: &[u8]) -> Self {
        let proof = |role: &[u8]| {
            Hash::Sha256
                .hmac(secret.as_bytes(), &[b"dormouse peer ", role, client, server, channel_binding].concat())
        };
        Self { client: proof(b"client"), server: proof(b"server") }
    }
}

/// Reads the cluster's secret, and checks that it is long enough.
pub fn read_secret(secret: &Secret) -> io::Result<String> {
    Some(secret.read()?).filter(|secret| secret.len() >= MIN_SECRET_BYTES).ok_or_else(|| {
        io::Error::other(format!(
            "the cluster's secret needs at least {MIN_SECRET_BYTES} characters, chosen at random"
        ))
    })
}

/// The nonce in the other end's first message.
pub fn read_nonce(message: &[u8]) -> Result<Nonce, Failure> {
    message.try_into().map_err(|_| "the peer's nonce is malformed")
}

/// Compares a proof with the one that is due.
pub fn check(given: &[u8], due: &[u8]) -> Result<(), Failure> {
    if given.ct_eq(due).into() { Ok(()) } else { Err("the two ends do not have the same cluster secret") }
}
