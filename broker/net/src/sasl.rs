//! SASL's mechanisms, without I/O.

mod password;

pub use password::{Hash, HashedPassword};
use ring::rand::{SecureRandom, SystemRandom};

/// Bytes from the system's random source.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("Linux has a random source");
    bytes
}
