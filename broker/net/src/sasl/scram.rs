//! SCRAM (RFC 5802) as Kafka speaks it: without channel binding, and with passwords taken as their UTF-8.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use subtle::ConstantTimeEq;

use super::password::{ITERATIONS, Keys};
use super::{Failure, Hash, HashedPassword, WRONG, random_text};

const MALFORMED: Failure = "the SCRAM message is malformed";
/// With fewer, an impostor could cheaply guess the password from our proof. More could stall a small board.
const ACCEPTED_ITERATIONS: RangeInclusive<u32> = ITERATIONS.get()..=1 << 17;

/// A client's first message, as a server reads it.
pub struct Greeting<'a> {
    /// Who it claims to be.
    pub user: String,
    header: &'a str,
    bare: &'a str,
    nonce: &'a str,
}

/// A server that waits for the client's proof.
pub struct Challenge {
    hash: Hash,
    keys: Keys,
    /// The first two messages, as the proofs cover them.
    transcript: String,
    /// The header that the client must repeat, in base64.
    header: String,
    nonce: String,
}

impl<'a> Greeting<'a> {
    /// Parses it.
    pub fn read(message: &'a [u8]) -> Result<Self, Failure> {
        let text = str::from_utf8(message).map_err(|_| MALFORMED)?;
        let [binding, acts_as, bare] = text.splitn(3, ',').collect::<Vec<_>>()[..] else {
            return Err(MALFORMED);
        };
        if !matches!(binding, "n" | "y") {
            return Err("channel binding is not supported");
        }
        let [user, nonce] = attributes(bare, ["n=", "r="])?;
        if !acts_as.is_empty() && acts_as.strip_prefix("a=") != Some(user) {
            return Err("a user cannot act as another");
        }
        let user = user.replace("=2C", ",").replace("=3D", "=");
        Ok(Self { user, header: &text[..text.len() - bare.len()], bare, nonce })
    }

    /// The server's first message, for a user who has this password.
    pub fn challenge(&self, hash: Hash, password: &HashedPassword) -> (Challenge, Vec<u8>) {
        let nonce = format!("{}{}", self.nonce, random_text());
        let message = format!("r={nonce},s={},i={ITERATIONS}", BASE64.encode(password.salt));
        let keys = if hash == Hash::Sha256 { &password.sha256 } else { &password.sha512 }.clone();
        let (transcript, header) = (format!("{},{message}", self.bare), BASE64.encode(self.header));
        (Challenge { hash, keys, transcript, header, nonce }, message.into())
    }
}

impl Challenge {
    /// Checks the client's last message, and returns the server's.
    pub fn check(&self, message: &[u8]) -> Result<Vec<u8>, Failure> {
        let Self { hash, keys, .. } = self;
        let (signed, proof) =
            str::from_utf8(message).ok().and_then(|it| it.rsplit_once(",p=")).ok_or(MALFORMED)?;
        let [header, nonce] = attributes(signed, ["c=", "r="])?;
        // librdkafka before 2.6.1 puts its own part of the nonce in front once more.
        if header != self.header || !nonce.ends_with(&self.nonce) {
            return Err("the SCRAM message is of another exchange");
        }
        let transcript = format!("{},{signed}", self.transcript);
        let (proof, signature) = (decode(proof)?, hash.hmac(&keys.stored, transcript.as_bytes()));
        if proof.len() == signature.len() && hash.digest(&xor(&proof, &signature)).ct_eq(&keys.stored).into()
        {
            Ok(verifier(*hash, keys, &transcript))
        } else {
            Err(WRONG)
        }
    }
}

/// A client's side.
pub struct Client {
    hash: Hash,
    nonce: String,
    bare: String,
}

impl Client {
    /// It, and its first message.
    pub fn greet(hash: Hash, user: &str) -> (Self, Vec<u8>) {
        let nonce = random_text();
        let bare = format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"));
        let message = format!("n,,{bare}").into();
        (Self { hash, nonce, bare }, message)
    }

    /// The answer to the server's first message, and what the server's last must begin with. It takes milliseconds.
    pub fn prove(&self, password: &str, challenge: &[u8]) -> Result<(Vec<u8>, Vec<u8>), Failure> {
        let challenge = str::from_utf8(challenge).map_err(|_| MALFORMED)?;
        let [nonce, salt, iterations] = attributes(challenge, ["r=", "s=", "i="])?;
        if !nonce.starts_with(&self.nonce) {
            return Err("the SCRAM message is of another exchange");
        }
        let iterations = (iterations.parse::<NonZeroU32>().ok())
            .filter(|count| ACCEPTED_ITERATIONS.contains(&count.get()))
            .ok_or("it asks for fewer than 4,096 SCRAM iterations, or more than 131,072")?;
        let (client_key, keys) = self.hash.derive(password.as_bytes(), &decode(salt)?, iterations);
        let signed = format!("c=biws,r={nonce}");
        let transcript = format!("{},{challenge},{signed}", self.bare);
        let proof = xor(&client_key, &self.hash.hmac(&keys.stored, transcript.as_bytes()));
        Ok((format!("{signed},p={}", BASE64.encode(proof)).into(), verifier(self.hash, &keys, &transcript)))
    }
}

fn verifier(hash: Hash, keys: &Keys, transcript: &str) -> Vec<u8> {
    format!("v={}", BASE64.encode(hash.hmac(&keys.server, transcript.as_bytes()))).into()
}

/// The values of a message's first attributes, which must have these names. Extensions may follow.
fn attributes<'a, const N: usize>(
    message: &'a str,
    mut names: [&'a str; N],
) -> Result<[&'a str; N], Failure> {
    let mut parts = message.split(',');
    for name in &mut names {
        *name = parts
            .next()
            .and_then(|part| part.strip_prefix(*name))
            .filter(|it| !it.is_empty())
            .ok_or(MALFORMED)?;
    }
    Ok(names)
}

fn decode(text: &str) -> Result<Vec<u8>, Failure> {
    BASE64.decode(text).map_err(|_| MALFORMED)
}

fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(left, right)| left ^ right).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs an exchange, in which `change` may alter the client's last message.
    fn exchange(hash: Hash, stored: &HashedPassword, password: &str, change: impl Fn(&mut Vec<u8>)) -> bool {
        let (client, greeting) = Client::greet(hash, "a=b,c");
        let greeting = Greeting::read(&greeting).unwrap();
        assert_eq!(greeting.user, "a=b,c");
        let (server, challenge) = greeting.challenge(hash, stored);
        let (mut proof, expected) = client.prove(password, &challenge).unwrap();
        change(&mut proof);
        server.check(&proof).inspect(|last| assert_eq!(*last, expected)).is_ok()
    }

    #[test]
    fn only_the_password_passes() {
        let stored = HashedPassword::new("pässword".as_bytes());
        for hash in [Hash::Sha256, Hash::Sha512] {
            assert!(exchange(hash, &stored, "pässword", |_| {}));
            assert!(!exchange(hash, &stored, "password", |_| {}));
            assert!(!exchange(hash, &HashedPassword::decoy(b"seed", "a"), "", |_| {}));
        }
    }

    #[test]
    fn any_change_to_a_proof_is_refused() {
        let stored = HashedPassword::new(b"password");
        let (client, greeting) = Client::greet(Hash::Sha256, "ann");
        let greeting = Greeting::read(&greeting).unwrap();
        let (server, challenge) = greeting.challenge(Hash::Sha256, &stored);
        let proof = client.prove("password", &challenge).unwrap().0;
        let mut random = fastrand::Rng::with_seed(1);
        for at in 0..proof.len() {
            let mut changed = proof.clone();
            changed[at] ^= random.u8(1..);
            assert!(server.check(&changed).is_err() && server.check(&proof[..at]).is_err(), "byte {at}");
        }
        assert!(greeting.challenge(Hash::Sha256, &stored).0.check(&proof).is_err(), "a recording passed");
    }

    #[test]
    fn a_server_cannot_ask_for_a_weak_or_an_endless_hash() {
        let (client, _) = Client::greet(Hash::Sha256, "ann");
        for (iterations, is_accepted) in [(1_u32, false), (4096, true), (4_000_000_000, false)] {
            let challenge = format!("r={}x,s=AAAA,i={iterations}", client.nonce);
            assert_eq!(client.prove("password", challenge.as_bytes()).is_ok(), is_accepted);
        }
    }
}
