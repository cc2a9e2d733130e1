//! Sealed frames, against strangers, recordings and changed keys.

use dormouse_client::Keyed;
use dormouse_client::wire::{Frame, FrameWriter, Reply};
use dormouse_node::Question;

use super::sessions::{framed, reply_to};
use super::*;
use crate::admin::{self, Listed, Request};

type Sealed = Session<'static, Reading, 256, 256, Keyed>;

fn booted(key: &[u8; 16], boot: u64) -> Sealed {
    Session::new("d", TOPIC, 0).with_key(key, boot)
}

fn send<K: Protection>(
    gateway: &Gateway,
    link: &mut Link,
    device: &mut Session<Reading, 256, 256, K>,
    count: u32,
) -> Result<(), Refusal> {
    device.queue(&whole(count), 0).unwrap();
    gateway.converse(link, device)
}

/// A gateway, and a sealed device that has had reading 0 acknowledged on the link.
fn under_way() -> (Gateway, Link, Sealed) {
    let gateway = Gateway::new();
    gateway.set_key("d", Some(KEY));
    let (mut link, mut device) = (gateway.link(), booted(&KEY, 0));
    send(&gateway, &mut link, &mut device, 0).unwrap();
    (gateway, link, device)
}

#[test]
fn a_name_with_a_key_takes_only_that_key_and_a_closed_link_only_keys() {
    let (mut gateway, ..) = under_way();
    gateway.cut_power();
    let plain = |name| Session::<Reading>::new(name, TOPIC, 0);
    let closed = || Link::new(gateway.bridge.clone(), Admission::KeysOnly);
    let refusals = [
        send(&gateway, &mut gateway.link(), &mut plain("d"), 1),
        send(&gateway, &mut gateway.link(), &mut booted(&[0; 16], 1), 1),
        send(&gateway, &mut gateway.link(), &mut plain("other").with_key(&KEY, 1), 1),
        send(&gateway, &mut closed(), &mut plain("other"), 1),
    ];
    assert_eq!(refusals, [Err(Refusal::Key); 4]);
    send(&gateway, &mut closed(), &mut booted(&KEY, 1), 2).unwrap();
    assert_eq!(gateway.counts(TOPIC), [0, 2]);
}

#[test]
fn a_removed_key_ends_the_session_and_an_added_one_ends_a_plain_session() {
    let (gateway, mut link, mut device) = under_way();
    let (mut plain, mut plain_link) = (Session::<Reading>::new("p", TOPIC, 0), gateway.link());
    send(&gateway, &mut plain_link, &mut plain, 1).unwrap();
    gateway.set_key("p", Some(KEY));
    send(&gateway, &mut link, &mut device, 2).unwrap();
    assert_eq!(send(&gateway, &mut plain_link, &mut plain, 3), Err(Refusal::Key));
    gateway.set_key("d", None);
    assert_eq!(send(&gateway, &mut link, &mut device, 4), Err(Refusal::Key));
    assert_eq!(gateway.counts(TOPIC), [0, 1, 2]);
}

#[test]
fn a_key_is_good_only_for_its_topics() {
    let (gateway, mut link, mut device) = under_way();
    let mut elsewhere: Sealed = Session::new("d", "commands", 0).with_key(&KEY, 1);
    assert_eq!(send(&gateway, &mut gateway.link(), &mut elsewhere, 1), Err(Refusal::Topic));
    assert!(gateway.node.topic("commands").is_none());
    let narrowed = crate::device::keys::Entry { key: KEY, topics: vec!["commands".into()] };
    gateway.run(gateway.bridge.keys.set("d", Some(narrowed))).unwrap();
    assert_eq!(send(&gateway, &mut link, &mut device, 2), Err(Refusal::Topic));
    assert_eq!(gateway.counts(TOPIC), [0]);
}

#[test]
fn nothing_but_the_name_shows_and_no_change_to_a_frame_passes() {
    let (gateway, mut link, mut device) = under_way();
    device.link_lost();
    device.queue(&whole(1), 0).unwrap();
    let mut wire = device.transmit(0).unwrap().to_vec();
    assert!(!wire.windows(5).any(|text| text == b"count" || text == &TOPIC.as_bytes()[..5]));

    let original = wire.clone();
    for frame in wire.split_mut(|&byte| byte == 0).filter_map(Frame::open) {
        // The checksum is made right again, as anyone could.
        for at in 0..frame.body.len() {
            let mut body = frame.body.to_vec();
            body[at] ^= 1;
            gateway.receive(&mut link, &[framed(&body, frame.salt), vec![0]].concat());
            let mut reply = gateway.reply(&mut link);
            reply.pop();
            let reply = Frame::open(&mut reply).map(|frame| <Reply>::parse(frame.body));
            assert!(matches!(reply, None | Some(Some(Reply::Greet | Reply::Refused(Refusal::Key)))), "{at}");
        }
    }
    assert_eq!(gateway.counts(TOPIC), [0]);
    gateway.receive(&mut link, &original);
    device.receive(&gateway.reply(&mut link), 0).unwrap();
    assert_eq!((device.unacknowledged(), gateway.counts(TOPIC)), (0, vec![0, 1]));
}

#[test]
fn a_recording_stores_nothing_again_and_acknowledges_nothing() {
    let mut gateway = Gateway::new();
    gateway.set_key("d", Some(KEY));
    let (mut link, mut device) = (gateway.link(), booted(&KEY, 0));
    let (mut up, mut down) = (Vec::new(), Vec::new());
    for count in 0..2 {
        device.link_lost();
        device.queue(&whole(count), 0).unwrap();
        while let Some(frames) = device.transmit(0) {
            up.push(frames.to_vec());
            gateway.receive(&mut link, frames);
            down.push(gateway.reply(&mut link));
            device.receive(down.last().unwrap(), 0).unwrap();
        }
    }
    gateway.cut_power();
    let mut link = gateway.link();
    for frames in &up {
        gateway.receive(&mut link, frames);
        gateway.reply(&mut link);
    }
    assert_eq!((gateway.counts(TOPIC), gateway.bridge.roster.borrow().iter().count()), (vec![0, 1], 0));

    let mut rebooted = booted(&KEY, 1);
    rebooted.queue(&whole(2), 0).unwrap();
    for reply in &down {
        while rebooted.transmit(0).is_some() {}
        rebooted.receive(reply, 0).unwrap();
    }
    assert_eq!((rebooted.unacknowledged(), rebooted.take_in_doubt()), (1, 0));
}

#[test]
fn neither_end_believes_a_plain_frame_in_a_sealed_session() {
    let (gateway, mut link, mut device) = under_way();
    device.queue(&whole(1), 0).unwrap();
    let mut wire = device.transmit(0).unwrap().to_vec();
    wire.pop();
    let salt = Frame::open(&mut wire).unwrap().salt;
    assert_eq!(reply_to(&gateway, &mut link, &framed(&[0x80, 1, 2 << 2, 0, 1, 1], salt)), Reply::Greet);

    let mut buffer = [0; MAX_REPLY_BYTES];
    let mut out = FrameWriter::new(&mut buffer);
    Reply::Ack { stored: 2 }.write(&mut out, salt.wrapping_sub(1));
    device.receive(out.into_bytes(), 0).unwrap();
    assert_eq!((device.unacknowledged(), gateway.counts(TOPIC)), (1, vec![0]));
}

#[test]
fn only_an_administrator_changes_keys() {
    let (gateway, ..) = under_way();
    let _answering = admin::answer(&gateway.bridge);
    let ask = |request| {
        let question = Question { body: admin::encode(&request), may_change: false };
        gateway.run(gateway.node.ask(admin::SUBJECT, question)).unwrap()
    };
    for request in [Request::Add("e".into(), None, vec![]), Request::Remove("d".into())] {
        assert!(ask(request).unwrap_err().contains("administrator"));
    }
    let listed: Vec<Listed> = admin::decode(&ask(Request::List).unwrap()).unwrap();
    assert_eq!(listed, [Listed { name: "d".into(), topics: Some(vec!["read*".into()]), silent_ms: Some(0) }]);
}
