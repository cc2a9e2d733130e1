//! No SASL message logs in without the password, and none of them, nor any certificate, causes a panic.

#![no_main]

use std::sync::LazyLock;

use dormouse_net::sasl::{self, Hash, HashedPassword, scram};
use dormouse_net::tls::{Authority, common_name};
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;

static PASSWORD: LazyLock<HashedPassword> = LazyLock::new(|| HashedPassword::new(&sasl::random::<16>()));

fn seed() {
    let certificate = Authority::create().unwrap().0.for_user("ann").unwrap().certificate;
    let certificate = CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap().to_vec();
    let messages =
        ["\0ann\0password", "n,a=ann,n=ann,r=x\nc=bixhPWFubiw=,r=$,p=AAAA", "\nr=$x,s=AAAA,i=4095"];
    dormouse_gateway_fuzz::seed(messages.map(Vec::from).into_iter().chain([certificate]));
}

/// Puts the nonce of `message` in place of each `$`, since no fuzzer could guess it.
fn with_nonce(template: &[u8], message: &[u8]) -> Vec<u8> {
    let nonce = message.split(|&byte| byte == b',').find_map(|part| part.strip_prefix(b"r=")).unwrap();
    template.split(|&byte| byte == b'$').take(4).collect::<Vec<_>>().join(nonce)
}

libfuzzer_sys::fuzz_target!(init: seed(), |input: &[u8]| {
    _ = (sasl::read_plain(input), common_name(input));
    let (first, second) = input.split_at(input.iter().position(|&byte| byte == b'\n').unwrap_or(input.len()));
    let second = second.get(1..).unwrap_or_default();
    if let Ok(greeting) = scram::Greeting::read(first) {
        let (server, challenge) = greeting.challenge(Hash::Sha256, &PASSWORD);
        assert!(server.check(&with_nonce(second, &challenge)).is_err());
    } else if first.is_empty() {
        let (client, greeting) = scram::Client::greet(Hash::Sha256, "ann");
        _ = client.prove("password", &with_nonce(second, &greeting));
    }
});
