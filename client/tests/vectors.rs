//! The client and the gateway make and take the very bytes that `docs/device-format.md` prints.

use dormouse_client::wire::{FrameWriter, MAX_REPLY_BYTES, Reply, Ticket, schema};
use dormouse_client::{Refusal, Schema, Session};

#[derive(serde::Serialize, Schema)]
struct Climate {
    temperature: f32,
    occupied: bool,
}

/// The bytes on the line of the manual's test vectors that starts with `name`.
fn vector(name: &str) -> Vec<u8> {
    let (_, vectors) = include_str!("../../docs/device-format.md").split_once("## Test vectors").unwrap();
    let line = vectors.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix("  ")).unwrap();
    let digits: Vec<u8> = line.bytes().filter(u8::is_ascii_hexdigit).collect();
    digits.chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

fn ticket() -> Ticket {
    Ticket(std::array::from_fn(|index| index as u8 + 1))
}

#[test]
fn a_device_speaks_as_the_manual_says() {
    let reading = Climate { temperature: 23.7, occupied: true };
    let mut session = Session::<Climate>::new("d1", "t", 7);
    session.queue(&reading, 0).unwrap();
    assert_eq!(session.transmit(0).unwrap(), vector("hello"));
    session.receive(&vector("welcome"), 0).unwrap();
    session.queue_at(&reading, 1_422_886_740_000).unwrap();
    assert_eq!(session.transmit(300).unwrap(), vector("readings"));
    session.receive(&vector("ack"), 300).unwrap();
    assert_eq!(session.unacknowledged(), 1);
    session.receive(&vector("greet"), 300).unwrap();
    assert_eq!(session.transmit(300).unwrap(), vector("resume"));
    assert_eq!(session.receive(&vector("refused"), 300), Err(Refusal::Topic));
    session.receive(&vector("wait"), 300).unwrap();
    assert_eq!(session.deadline_ms(), Some(5300));
}

#[test]
fn a_gateway_speaks_as_the_manual_says() {
    for (name, reply, salt) in [
        ("welcome", Reply::Welcome { ticket: ticket(), stored: 0 }, 0xc31b_6efb),
        ("ack", Reply::Ack { stored: 1 }, ticket().salt()),
        ("refused", Reply::Refused(Refusal::Topic), 0x5801_6aa8),
        ("wait", Reply::Wait { ms: 5000 }, 0),
        ("greet", Reply::Greet, 0),
    ] {
        let mut buffer = [0; MAX_REPLY_BYTES];
        let mut out = FrameWriter::new(&mut buffer);
        reply.write(&mut out, salt);
        assert_eq!(out.into_bytes(), vector(name), "{name}");
    }
}

#[test]
fn types_are_described_and_raw_bytes_sent_as_the_manual_says() {
    #[derive(serde::Serialize, Schema)]
    enum State {
        Idle,
        Fault { code: u8 },
    }
    #[derive(serde::Serialize, Schema)]
    struct Pump {
        flow: Option<i32>,
        gusts: [u16; 2],
        states: [State; 2],
        note: &'static str,
    }
    let pump = Pump {
        flow: Some(-3),
        gusts: [1, 300],
        states: [State::Idle, State::Fault { code: 7 }],
        note: "dry",
    };
    assert_eq!(schema::of::<Pump>(), vector("pump-type"));
    assert_eq!(postcard::to_slice(&pump, &mut [0; 32]).unwrap(), vector("pump"));

    let mut session = Session::<[u8]>::new("d1", "t", 7).raw();
    session.queue(b"T=21", 0).unwrap();
    assert_eq!(session.transmit(0).unwrap(), vector("raw-hello"));
    session.receive(&vector("raw-welcome"), 0).unwrap();
    assert_eq!(session.transmit(0).unwrap(), vector("raw-reading"));
}

#[cfg(feature = "keys")]
#[test]
fn a_device_with_a_key_speaks_as_the_manual_says() {
    let mut session = Session::<u8>::new("d1", "t", 0).with_key(&std::array::from_fn(|index| index as u8), 7);
    session.queue(&42, 0).unwrap();
    assert_eq!(session.transmit(0).unwrap(), vector("sealed-hello"));
    session.receive(&vector("sealed-welcome"), 0).unwrap();
    assert_eq!(session.transmit(0).unwrap(), vector("sealed-reading"));
    session.receive(&vector("sealed-ack"), 0).unwrap();
    assert_eq!((session.unacknowledged(), session.take_in_doubt()), (0, 0));
}
