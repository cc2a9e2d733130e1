//! SASL's mechanisms, without I/O. No error quotes a message, since it may hold a secret.

mod password;
pub mod peer;
pub mod scram;

use std::str::FromStr;

pub use password::{Hash, HashedPassword};
use ring::rand::{SecureRandom, SystemRandom};

/// Why an exchange cannot go on.
pub type Failure = &'static str;

/// The one answer to a wrong name and to a wrong password.
pub const WRONG: Failure = "wrong user name or password";

/// A way to authenticate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    /// The password itself (RFC 4616).
    Plain,
    /// A proof of the password, and one of the server's in return.
    Scram(Hash),
    /// A token (RFC 7628).
    OAuthBearer,
    /// Our own, between the nodes of a cluster.
    Peer,
}

impl Mechanism {
    /// Its name on the wire.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(Hash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(Hash::Sha512) => "SCRAM-SHA-512",
            Self::OAuthBearer => "OAUTHBEARER",
            Self::Peer => "DORMOUSE-PEER-1",
        }
    }
}

impl FromStr for Mechanism {
    type Err = Failure;

    /// One of those that take a password.
    fn from_str(text: &str) -> Result<Self, Failure> {
        [Self::Scram(Hash::Sha512), Self::Scram(Hash::Sha256), Self::Plain]
            .into_iter()
            .find(|mechanism| mechanism.name().eq_ignore_ascii_case(text.trim()))
            .ok_or("expected scram-sha-512, scram-sha-256 or plain")
    }
}

/// The user and the password in PLAIN's message.
pub fn read_plain(message: &[u8]) -> Result<(&str, &[u8]), Failure> {
    let malformed = "the PLAIN message is malformed";
    match message.split(|&byte| byte == 0).collect::<Vec<_>>()[..] {
        [acts_as, user, password] if acts_as.is_empty() || acts_as == user => {
            Ok((str::from_utf8(user).map_err(|_| malformed)?, password))
        }
        [_, _, _] => Err("a user cannot act as another"),
        _ => Err(malformed),
    }
}

/// Bytes from the system's random source.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("Linux has a random source");
    bytes
}

/// 128 random bits in hexadecimal, which no shell or settings file misreads.
pub fn random_text() -> String {
    format!("{:032x}", u128::from_be_bytes(random()))
}
