//! Peers that would take more than their share of the gateway.

use std::cell::Cell;
use std::future::pending;
use std::io;

use smol::Timer;
use smol::future::{FutureExt, poll_once};

use super::*;
use crate::device::room_bytes;
use crate::device::stream::{Conversation, Stream};

/// A connection that brings some bytes and then hangs up. If it `is_deaf`, writes to it never end.
struct Brief {
    bytes: Cell<Vec<u8>>,
    is_deaf: bool,
}

impl Stream for Brief {
    const IS_WIRE: bool = false;

    async fn readable(&self) -> io::Result<()> {
        Ok(())
    }

    async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        io::Read::read(&mut &self.bytes.take()[..], buffer)
    }

    async fn write_all(&self, _: &[u8]) -> io::Result<()> {
        if self.is_deaf { pending().await } else { Ok(()) }
    }
}

/// Why the gateway closed the connection, if it did.
fn closing(gateway: &Gateway, link: Link, bytes: &[u8], deadline: Timer) -> Option<String> {
    let stream = Brief { bytes: bytes.to_vec().into(), is_deaf: !bytes.is_empty() };
    let mut conversation = Conversation::new(link, stream);
    conversation.deadline = Some(Box::new(deadline));
    let stuck = async {
        Timer::after(Duration::from_secs(60)).await;
        panic!("the connection stays open")
    };
    gateway.run(conversation.run().or(stuck)).err().map(|error| error.to_string())
}

#[test]
fn only_a_new_reading_lifts_a_connections_deadline() {
    let gateway = Gateway::new();
    gateway.set_key("d", Some(KEY));
    let (mut device, mut link) = (Session::<Reading>::new("d", TOPIC, 0).with_key(&KEY, 1), gateway.link());
    device.queue(&whole(0), 0).unwrap();
    gateway.converse(&mut link, &mut device).unwrap();
    device.queue(&whole(1), 0).unwrap();
    device.link_lost();
    let recording = device.transmit(0).unwrap().to_vec();
    let [first, replayed] = [(); 2].map(|()| {
        let mut link = gateway.link();
        gateway.receive(&mut link, &recording);
        assert!(!gateway.reply(&mut link).is_empty() && link.is_open());
        link
    });

    let (passed, late) = (|| Timer::at(Instant::now()), Some("it brought no new reading in 30 s".into()));
    assert_eq!(closing(&gateway, first, &[], passed()), None);
    assert_eq!(closing(&gateway, replayed, &[], passed()), late);
    // This one does not read its welcome.
    assert_eq!(closing(&gateway, gateway.link(), &recording, Timer::after(Duration::from_millis(50))), late);
}

#[test]
fn devices_leave_room_for_other_connections() {
    let gateway = Gateway::new();
    let pool = &gateway.node.memory().sessions;
    let mut taken = pool.try_take(room_bytes(pool)).unwrap();
    assert!(pool.free_bytes() > 100_000);
    assert!(closing(&gateway, gateway.link(), &[], Timer::never()).unwrap().ends_with("another device"));
    taken.shrink_to(taken.bytes() - 1000);
    assert!(closing(&gateway, gateway.link(), &[1; 2000], Timer::never()).unwrap().ends_with("its frames"));
}

#[test]
fn a_flood_of_small_frames_takes_turns() {
    let gateway = Gateway::new();
    // Each reading is 16 KiB of JSON that is thrown away for a small dead letter.
    let (mut noisy, mut link) = (Session::<[[[(); 20]; 20]; 20], 2048>::new("n", "noise", 0), gateway.link());
    noisy.queue(&Default::default(), 0).unwrap();
    gateway.converse(&mut link, &mut noisy).unwrap();
    let mut flood = Vec::new();
    for _ in 0..50 {
        noisy.queue(&Default::default(), 0).unwrap();
        flood.extend(noisy.transmit(0).unwrap());
    }

    assert_eq!(gateway.run(poll_once(link.receive(&mut flood, Instant::now()))), None);
    gateway.reply(&mut link);
    assert!(gateway.stored(DEAD_LETTERS).len() <= 3);
}

#[test]
fn devices_cannot_create_the_last_topics() {
    let gateway = Gateway::new();
    let create = gateway.node.create_topic("wide", dormouse_node::MAX_PARTITIONS / 8 * 7, Default::default());
    gateway.run(create).unwrap();
    let outcomes = ["new", "wide"].map(|topic| {
        let mut device = Session::<Reading>::new("d", topic, 0);
        device.queue(&Reading { count: 7, whole: false }, 0).unwrap();
        gateway.converse(&mut gateway.link(), &mut device)
    });
    assert_eq!((outcomes, gateway.counts(DEAD_LETTERS)), ([Err(Refusal::Topic), Ok(())], vec![7]));
}
