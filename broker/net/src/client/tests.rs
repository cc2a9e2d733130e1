//! The client against peers that misbehave. Well-behaved ones are in the whole-product tests.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use super::{Address, Client, Error};

/// Asks for metadata of a peer that answers each request with the next of `replies`, then stays silent.
fn failure_against(replies: &[&[u8]], patience: Duration) -> Error {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address: super::Address = listener.local_addr().unwrap().to_string().parse().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut stream, _) = listener.accept().unwrap();
            for reply in replies {
                let mut size = [0; 4];
                stream.read_exact(&mut size).unwrap();
                stream.read_exact(&mut vec![0; u32::from_be_bytes(size) as usize]).unwrap();
                stream.write_all(reply).unwrap();
            }
            _ = stream.read_to_end(&mut Vec::new());
        });
        smol::block_on(Client::new(address, patience, 1 << 20).metadata(None)).unwrap_err()
    })
}

const PATIENT: Duration = Duration::from_secs(60);

/// The answer to ApiVersions of a broker that has only Metadata, from version 0 to `max`.
fn offers_metadata(max: u8) -> [u8; 20] {
    [0, 0, 0, 16, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0, 3, 0, 0, 0, max]
}

#[test]
fn a_web_server_is_named_as_another_protocol() {
    let error = failure_against(&[b"HTTP/1.1 400 Bad Request\r\n\r\n"], PATIENT);
    assert!(matches!(error, Error::Malformed { .. }), "{error}");
}

#[test]
fn a_silent_peer_is_given_up() {
    let error = failure_against(&[], Duration::from_millis(200));
    assert!(matches!(error, Error::Unreachable { .. }), "{error}");
}

#[test]
fn a_broker_that_is_too_old_is_refused() {
    let error = failure_against(&[&offers_metadata(3)], PATIENT);
    assert!(matches!(error, Error::Unsupported { request: "Metadata", .. }), "{error}");
}

#[test]
fn an_oversized_response_is_refused_unread() {
    let error = failure_against(&[&offers_metadata(4), &[0x7f, 0xff, 0xff, 0xff]], PATIENT);
    assert!(matches!(error, Error::TooLarge { .. }), "{error}");
}

#[test]
fn a_truncated_or_misnumbered_response_is_malformed() {
    for reply in [&[0, 0, 0, 5, 0, 0, 0, 2, 0][..], &[0, 0, 0, 4, 0, 0, 0, 9], &[0, 0, 0, 0]] {
        let error = failure_against(&[&offers_metadata(4), reply], PATIENT);
        assert!(matches!(error, Error::Malformed { .. }), "{error}");
    }
}

#[test]
fn addresses_name_exactly_one_host_and_port() {
    for good in ["kafka.example.com:9092", "10.0.0.1:1", "[::1]:9092"] {
        assert_eq!(good.parse::<Address>().unwrap().to_string(), good);
    }
    for bad in ["", "kafka", ":9092", "kafka:", "kafka:0", "kafka:65536", "::1:9092", "a:1,b:2", "tcp://a:1"]
    {
        assert!(bad.parse::<Address>().is_err(), "{bad:?}");
    }
}
