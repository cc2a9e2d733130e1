//! Passwords as they are stored: SCRAM's salted keys (RFC 5802), from which the password cannot be read.

use std::num::NonZeroU32;

use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::random;

/// Kafka's default, and the least that its clients accept.
pub(super) const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

/// The hash functions that SCRAM is used with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    /// SHA-256.
    Sha256,
    /// SHA-512.
    Sha512,
}

impl Hash {
    pub(super) fn hmac(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), message).as_ref().to_vec()
    }

    pub(super) fn digest(self, message: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithms().0.digest_algorithm(), message).as_ref().to_vec()
    }

    /// The client's key, and what the server keeps. This is the slow step.
    pub(super) fn derive(self, password: &[u8], salt: &[u8], iterations: NonZeroU32) -> (Vec<u8>, Keys) {
        let (hmac, stretch) = self.algorithms();
        let mut salted = vec![0; hmac.digest_algorithm().output_len()];
        pbkdf2::derive(stretch, iterations, salt, password, &mut salted);
        let client = self.hmac(&salted, b"Client Key");
        let keys = Keys { stored: self.digest(&client), server: self.hmac(&salted, b"Server Key") };
        (client, keys)
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Keys {
    pub(super) stored: Vec<u8>,
    pub(super) server: Vec<u8>,
}

/// What is kept of a password. It has no `Debug`, since guesses can be tried against it.
#[derive(Clone, Serialize, Deserialize)]
pub struct HashedPassword {
    pub(super) salt: [u8; 16],
    pub(super) sha256: Keys,
    pub(super) sha512: Keys,
}

impl HashedPassword {
    /// Hashes `password` with a new salt. It takes milliseconds.
    pub fn new(password: &[u8]) -> Self {
        let salt = random();
        let keys = |hash: Hash| hash.derive(password, &salt, ITERATIONS).1;
        Self { salt, sha256: keys(Hash::Sha256), sha512: keys(Hash::Sha512) }
    }

    /// Stands in for a user who does not exist, so that strangers cannot tell who does. Nothing matches it.
    ///
    /// `seed` must be secret, and as lasting and as widely shared as real salts are.
    pub fn decoy(seed: &[u8], user: &str) -> Self {
        let mut salt = [0; 16];
        salt.copy_from_slice(&Hash::Sha256.hmac(seed, user.as_bytes())[..16]);
        Self { salt, sha256: Keys::default(), sha512: Keys::default() }
    }

    /// Whether this was made from `password`. It takes milliseconds, so run it [`rationed`](crate::rationed).
    pub fn matches(&self, password: &[u8]) -> bool {
        Hash::Sha256.derive(password, &self.salt, ITERATIONS).1.stored.ct_eq(&self.sha256.stored).into()
    }
}
