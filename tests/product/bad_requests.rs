//! Malformed and oversized requests hurt only their sender.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};

use dormouse_harness::{Client, Gateway, Producer};
use dormouse_records::Codec;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiVersionsRequest, MetadataRequest};

use crate::running_gateway;

/// A gateway with a well-behaved client, whose connection stays open throughout.
struct Scene {
    gateway: Gateway,
    bystander: Client,
    producer: Producer,
    stored: i64,
}

impl Scene {
    fn new() -> Self {
        let gateway = running_gateway();
        let mut bystander = Client::connect(gateway.address());
        bystander.create_topic("calm", 1);
        Self { gateway, producer: bystander.new_producer(), bystander, stored: 0 }
    }

    #[track_caller]
    fn assert_undisturbed(&mut self) {
        let batch = self.producer.batch(Codec::None, None, ["still here"]);
        assert_eq!(self.bystander.produce("calm", 0, &batch), Ok(self.stored));
        self.stored += 1;
    }
}

/// Connects and writes. The gateway may hang up before it has read everything.
fn send(address: SocketAddr, bytes: &[u8]) -> Client {
    let client = Client::connect(address);
    let _ = client.socket().write_all(bytes);
    client
}

/// Reads until the gateway hangs up, and returns what it said first.
#[track_caller]
fn last_words(client: &Client) -> Vec<u8> {
    let mut answer = Vec::new();
    if let Err(error) = client.socket().read_to_end(&mut answer) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the connection should be closed");
    }
    answer
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

#[test]
fn what_is_no_request_closes_its_connection_and_does_not_flood_the_log() {
    let mut scene = Scene::new();
    let header = |key: i16, version: i16| [&key.to_be_bytes()[..], &version.to_be_bytes(), &[0; 6]].concat();
    let cases = [
        ("a length of 2 GiB", i32::MAX.to_be_bytes().to_vec()),
        ("a negative length", (-1i32).to_be_bytes().to_vec()),
        ("an empty request", framed(&[])),
        ("half a header", framed(&[0, 3, 0])),
        ("HTTP", b"GET / HTTP/1.1\r\nHost: gateway\r\n\r\n".to_vec()),
        ("an unknown API", framed(&header(9999, 0))),
        ("an unknown version", framed(&header(3, 999))),
        ("no body", framed(&header(1, 4))),
        ("two billion topics", framed(&[header(3, 1), i32::MAX.to_be_bytes().to_vec()].concat())),
    ];
    let lines_before = scene.gateway.process().log().lines().count();
    for (name, bytes) in cases.iter().cycle().take(cases.len() * 10) {
        assert_eq!(last_words(&send(scene.gateway.address(), bytes)), [0u8; 0], "{name} got an answer");
        scene.assert_undisturbed();
    }
    let lines = scene.gateway.process().log().lines().count() - lines_before;
    assert!((1..=cases.len() * 2).contains(&lines), "{lines} lines were logged");
}

#[test]
fn senders_that_stall_hold_nobody_up() {
    let mut scene = Scene::new();
    let half_sent = [&1_000_000u32.to_be_bytes()[..], &[0, 0, 0, 9, 0, 0, 0, 1]].concat();
    let _stalled: Vec<_> =
        [&half_sent[..2], &half_sent].map(|bytes| send(scene.gateway.address(), bytes)).into();
    for _ in 0..5 {
        scene.assert_undisturbed();
    }
}

#[test]
fn a_sender_that_drips_loses_its_memory_to_one_that_waits() {
    let gateway = Gateway::new(crate::DORMOUSE).with("--memory", "16MiB").started();
    let mut honest = Client::connect(gateway.address());
    let batch = honest.new_producer().batch(Codec::None, None, [&*"x".repeat(1_000_000)]);
    // Batches for a topic that does not exist are passed over a little at a time.
    let mut request = Client::produce_request("none", [(0, batch)]);
    request.topic_data.push(request.topic_data[0].clone());
    let dripped = Client::frame(&request, 9, 0);
    let dripping = send(gateway.address(), &dripped[..1_000]);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            for drop in dripped[1_000..].chunks(512).take(600) {
                std::thread::sleep(std::time::Duration::from_millis(100));
                if dripping.socket().write_all(drop).is_err() {
                    break;
                }
            }
        });
        assert!(honest.call(&MetadataRequest::default(), 9).topics.is_empty());
        let many = MetadataRequest::default().with_topics(Some(vec![Default::default(); 4_000]));
        assert_eq!(honest.call(&many, 9).topics.len(), 1);
        last_words(&dripping);
    });
}

#[test]
fn damaged_requests_crash_neither_listener() {
    let mut scene = Scene::new();
    let mut random = fastrand::Rng::with_seed(1);
    let requests = [
        Client::frame(&ApiVersionsRequest::default(), 3, 0),
        Client::frame(&MetadataRequest::default().with_topics(Some(vec![Default::default(); 3])), 9, 0),
    ];
    for (request, _) in requests.iter().cycle().zip(0..200) {
        let mut damaged = request.clone();
        for _ in 0..3 {
            damaged[random.usize(4..request.len())] = random.u8(..);
        }
        for address in [scene.gateway.address(), scene.gateway.device_address()] {
            let sender = send(address, &damaged);
            let _ = sender.socket().shutdown(Shutdown::Write);
            last_words(&sender);
        }
    }
    scene.assert_undisturbed();
}

#[test]
fn a_bad_batch_gets_kafkas_error_and_is_not_stored() {
    let mut scene = Scene::new();
    let mut sender = Client::connect(scene.gateway.address());
    let producer = sender.new_producer();

    let oversized = producer.clone().batch(Codec::None, None, ["x".repeat(1_048_588).as_str()]);
    assert_eq!(sender.produce("calm", 0, &oversized), Err(ResponseError::MessageTooLarge));
    let good = producer.clone().batch(Codec::None, None, ["reading"]);
    let mut flipped = good.to_vec();
    flipped[good.len() - 2] ^= 1;
    assert_eq!(sender.produce("calm", 0, &flipped.into()), Err(ResponseError::CorruptMessage));
    assert_eq!(sender.produce("calm", 1, &good), Err(ResponseError::UnknownTopicOrPartition));
    scene.assert_undisturbed();
}
