//! QoS 2 through power cuts, lost replies and broken connections.

use std::collections::{BTreeMap, BTreeSet};

use dormouse_node::DEAD_LETTERS;
use fastrand::Rng;
use smol::future::yield_now;

use super::*;
use crate::seeds;

const MESSAGES: u32 = 60;
/// So few that each is used again at once.
const PACKET_IDS: u16 = 4;

/// Resends in any order, which is more than the specification allows.
#[derive(Default)]
struct Publisher {
    sent: u32,
    /// The number of the message under each packet id, or `None` once it is released.
    in_flight: BTreeMap<u16, Option<u32>>,
    outbox: Vec<Packet>,
}

#[derive(Default)]
struct Subscriber {
    unreleased: BTreeSet<u16>,
    numbers: Vec<u32>,
    outbox: Vec<Packet>,
}

/// Some go to each of two topics, to both partitions of each, and to the dead letters.
fn numbered(id: u16, number: u32) -> Packet {
    let payload = if number % 7 == 3 { format!("{{{number}") } else { number.to_string() };
    message(&format!("{}/{}", ["a", "b"][number as usize % 2], number % 5), 2, id, payload).into()
}

fn number_in(text: &str) -> u32 {
    let last_value = text.rsplit(':').next().unwrap();
    last_value.trim_matches(['{', '}', '"']).parse().unwrap()
}

impl Publisher {
    fn reconnect(&mut self, random: &mut Rng) {
        let again = |(&id, number): (&u16, &Option<u32>)| {
            number.map_or_else(|| v5::Pubrel::new_success(pid(id)).into(), |number| numbered(id, number))
        };
        self.outbox = self.in_flight.iter().map(again).collect();
        self.top_up();
        random.shuffle(&mut self.outbox);
    }

    fn top_up(&mut self) {
        for id in 1..=PACKET_IDS {
            if self.sent < MESSAGES && !self.in_flight.contains_key(&id) {
                self.in_flight.insert(id, Some(self.sent));
                self.outbox.push(numbered(id, self.sent));
                self.sent += 1;
            }
        }
    }

    fn take(&mut self, packet: Packet) {
        match packet {
            Packet::Pubrec(received) => {
                self.in_flight.insert(received.pid.value(), None);
                self.outbox.push(v5::Pubrel::new_success(received.pid).into());
            }
            Packet::Pubcomp(complete) => _ = self.in_flight.remove(&complete.pid.value()),
            other => assert!(matches!(other, Packet::Connack(_)), "{other:?}"),
        }
        self.top_up();
    }
}

impl Subscriber {
    fn take(&mut self, packet: Packet) {
        match packet {
            Packet::Publish(v5::Publish { qos_pid: QosPid::Level2(id), payload, .. }) => {
                if self.unreleased.insert(id.value()) {
                    self.numbers.push(number_in(str::from_utf8(&payload).unwrap()));
                }
                self.outbox.push(v5::Pubrec::new_success(id).into());
            }
            Packet::Pubrel(release) => {
                self.unreleased.remove(&release.pid.value());
                self.outbox.push(v5::Pubcomp::new_success(release.pid).into());
            }
            other => {
                assert!(matches!(other, Packet::Connack(ref connack) if connack.session_present), "{other:?}")
            }
        }
    }
}

/// Sends some of `outbox`, and returns the replies that arrive. The connection may break at any step.
fn exchange(
    gateway: &Gateway,
    client: &mut Option<Client>,
    outbox: &mut Vec<Packet>,
    random: &mut Rng,
) -> Vec<Packet> {
    let mut connected = client.take().unwrap();
    let packets: Vec<_> = outbox.drain(..random.usize(..=outbox.len())).collect();
    if random.u8(..12) == 0 {
        let mut turn = connected.link.take(&mut &encode(&packets)[..]);
        if random.bool() {
            gateway.run(connected.link.store(&mut turn));
        }
        (0..random.u8(..4)).for_each(|_| gateway.run(yield_now()));
        return Vec::new();
    }
    let mut replies = gateway.send(&mut connected, &packets);
    if random.u8(..12) == 0 {
        replies.truncate(random.usize(..=replies.len()));
    } else if connected.end.is_none() {
        *client = Some(connected);
    }
    replies
}

/// Returns how often the power was cut.
fn play(seed: u64) -> u32 {
    let rules = serde_json::from_str(r#"[{"filter":"a/#","topic":"a"}]"#).unwrap();
    let (mut random, mut gateway) = (Rng::with_seed(seed), Gateway::start(SimDisk::new(seed), rules));
    gateway.send(&mut gateway.connect("subscriber", LASTING), &[subscribe("#", 2)]);
    let (mut publisher, mut subscriber) = (Publisher::default(), Subscriber::default());
    let (mut publishing, mut subscribing, mut cuts) = (None, None, 0);

    while publisher.sent < MESSAGES
        || !publisher.in_flight.is_empty()
        || subscriber.numbers.len() < MESSAGES as usize
    {
        assert!(cuts < 500, "seed {seed}: the subscriber has only {:?}", subscriber.numbers);
        let is_broken = publishing.is_none() || subscribing.is_none();
        if gateway.disk.has_failed() || random.u8(..if is_broken { 3 } else { 30 }) == 0 {
            gateway.cut_power();
            (publishing, subscribing, cuts) = (None, None, cuts + 1);
            // Then the next cut falls in the middle of a write or a flush.
            if random.bool() {
                gateway.disk.fail_after(random.u64(..40));
            }
        }
        if random.bool() {
            if publishing.is_none() {
                publishing = Some(gateway.connect("publisher", LASTING));
                publisher.reconnect(&mut random);
            }
            let replies = exchange(&gateway, &mut publishing, &mut publisher.outbox, &mut random);
            replies.into_iter().for_each(|packet| publisher.take(packet));
        } else {
            if subscribing.is_none() {
                subscribing = Some(gateway.connect("subscriber", LASTING));
                subscriber.outbox.clear();
            }
            let replies = exchange(&gateway, &mut subscribing, &mut subscriber.outbox, &mut random);
            replies.into_iter().for_each(|packet| subscriber.take(packet));
        }
    }

    gateway.cut_power();
    let records = ["a", "mqtt", DEAD_LETTERS].into_iter().flat_map(|topic| gateway.stored(topic));
    let mut stored: Vec<_> = records.map(|(_, json)| number_in(&json)).collect();
    stored.sort_unstable();
    subscriber.numbers.sort_unstable();
    assert_eq!(stored, Vec::from_iter(0..MESSAGES), "seed {seed}: the records");
    assert_eq!(subscriber.numbers, stored, "seed {seed}: what the subscriber had");
    cuts
}

#[test]
fn each_message_is_stored_once_and_delivered_once() {
    let cuts: u32 = seeds(6).map(play).sum();
    println!("{cuts} power cuts");
    assert!(cuts > 0);
}

#[test]
fn a_resend_is_recognised_after_the_rules_have_changed() {
    let mut gateway = Gateway::new("[]");
    gateway.send(&mut gateway.connect("device", LASTING), &[publish("a/0", 2, "1")]);
    gateway.rules = serde_json::from_str(r#"[{"filter":"a/#","topic":"a"}]"#).unwrap();
    gateway.cut_power();
    let release = v5::Pubrel::new_success(pid(1)).into();
    gateway.send(
        &mut gateway.connect("device", LASTING),
        &[publish("a/0", 2, "1"), release, publish("a/0", 2, "2")],
    );
    let numbers = |topic| gateway.stored(topic).iter().map(|(_, json)| number_in(json)).collect::<Vec<_>>();
    assert_eq!((numbers("mqtt"), numbers("a")), (vec![1], vec![2]));
}
