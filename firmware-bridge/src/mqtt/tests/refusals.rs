//! What is refused, or cut short, harms no other message and no other client.

use dormouse_net::tls::RECORDS_SHARE;
use dormouse_node::{Credential, DEAD_LETTERS, Operation, Resource, Rule};

use super::*;

const QUOTA: u8 = Reason::Quota as u8;

/// The code of each PUBACK and PUBREC.
fn codes(packets: &[Packet]) -> Vec<u8> {
    let code = |packet: &Packet| match packet {
        Packet::Puback(it) => Some(it.reason_code as u8),
        Packet::Pubrec(it) => Some(it.reason_code as u8),
        _ => None,
    };
    packets.iter().filter_map(code).collect()
}

fn release() -> Packet {
    v5::Pubrel::new_success(pid(1)).into()
}

fn fill_dead_letters(gateway: &Gateway) {
    let (mut client, mut random) = (gateway.connect("noise", 0), fastrand::Rng::with_seed(1));
    while gateway.run(gateway.broker.node.room_for_dead_letter()).unwrap().is_some() {
        let mut noise = vec![0; 400_000];
        random.fill(&mut noise);
        assert_eq!(codes(&gateway.send(&mut client, &[publish("noise", 1, noise)])), [0]);
    }
}

#[test]
fn with_dead_letters_full_only_the_unfit_message_is_refused() {
    let gateway = Gateway::new("[]");
    let mut client = gateway.connect("c", LASTING);
    gateway.send(&mut client, &[publish("a", 2, "{early")]);
    fill_dead_letters(&gateway);
    let letters = gateway.stored(DEAD_LETTERS).len();
    let mut watcher = gateway.connect("watcher", 0);
    gateway.send(&mut watcher, &[subscribe("a", 0)]);

    // What was accepted while there was room stays accepted.
    assert_eq!(codes(&gateway.send(&mut client, &[publish("a", 2, "{early"), release()])), [0]);
    let packets = [publish("a", 1, "1"), publish("a", 1, "{"), publish("a", 2, "{"), publish("a", 2, "2")];
    assert_eq!((codes(&gateway.send(&mut client, &packets)), client.end), (vec![0, QUOTA, QUOTA, 0], None));

    // Version 3 is told of what came before, and nothing after is acted on.
    let mut old = gateway.connect("old", LASTING);
    old.link.is_v5 = false;
    let packets = [(1, b'3'), (2, b'{'), (3, b'4')].map(|(id, byte)| [0x32, 6, 0, 1, b'a', 0, id, byte]);
    let mut turn = old.link.take(&mut packets.as_flattened());
    gateway.run(old.link.store(&mut turn));
    gateway.run(old.link.flush(&mut turn));
    assert_eq!((turn.out.bytes, turn.end), (vec![0x40, 2, 0, 1], Some(End::Closed(Reason::Quota))));

    assert_eq!(messages(gateway.send(&mut watcher, &[])), ["a=1", "a=2", "a=3"]);
    assert_eq!((gateway.stored("mqtt").len(), gateway.stored(DEAD_LETTERS).len()), (3, letters));
}

#[test]
fn abandoned_sessions_leave_room_for_qos_2() {
    let gateway = Gateway::new("[]");
    let mut client = gateway.connect("c", LASTING);
    let lasting = &gateway.broker.shares.lasting;
    let _abandoned = lasting.take(lasting.free_bytes()).unwrap();
    assert!(matches!(gateway.connect_as(Principal::Anonymous, connect("new", LASTING)), Err(Reason::Quota)));
    let packets: Vec<_> = (1..=100).map(|id| message("a", 2, id, "1").into()).collect();
    assert_eq!((codes(&gateway.send(&mut client, &packets)), client.end), (vec![0; 100], None));
}

#[test]
fn full_shares_leave_room_for_small_packets_and_for_handshakes() {
    let gateway = Gateway::new("[]");
    let (shares, pool) = (&gateway.broker.shares, &gateway.broker.node.memory().sessions);
    let _large = shares.large_input.take(shares.large_input.free_bytes()).unwrap();
    assert!(shares.input.free_bytes() > 100_000);
    let _rest =
        [&shares.passing, &shares.retained, &shares.queues].map(|it| it.take(it.free_bytes()).unwrap());
    assert_eq!(shares.output.free_bytes(), 0);
    assert!(pool.free_bytes() > pool.capacity_bytes() / RECORDS_SHARE + 100_000);
}

#[test]
fn one_subscribe_searches_only_so_many_retained_messages() {
    let gateway = Gateway::new(r##"[{"filter":"#","topic":"t","store":"nothing"}]"##);
    let packets: Vec<_> = (0..1024).map(|number| retained(&format!("{number}/state"), "1")).collect();
    let mut client = gateway.connect("c", 0);
    gateway.send(&mut client, &packets);
    let mut granted = |filter: fn(u32) -> String| {
        let options = v5::SubscriptionOptions::new(QoS::Level0);
        let filters = (0..1024).map(|number| (filter(number).as_str().try_into().unwrap(), options));
        let replies = gateway.send(&mut client, &[v5::Subscribe::new(pid(1), filters.collect()).into()]);
        let Packet::Suback(ack) = &replies[0] else { panic!("{replies:?}") };
        ack.topics.iter().filter(|&&code| code as u8 != QUOTA).count()
    };
    assert_eq!(granted(|number| format!("+/{number}")), 64);
    assert_eq!(granted(|number| format!("{number}/+")), 1024);
}

#[test]
fn a_release_that_does_not_wait_loses_no_record() {
    let gateway = Gateway::new("[]");
    let packets = [publish("a", 2, "1"), release(), publish("a", 2, "2"), release()];
    assert_eq!(codes(&gateway.send(&mut gateway.connect("c", LASTING), &packets)), [0, 0]);
    assert_eq!(gateway.stored("mqtt").len(), 2);
}

#[test]
fn a_message_whose_session_ends_before_it_is_stored_is_not_acknowledged() {
    let gateway = Gateway::new("[]");
    for payload in ["1", "{"] {
        let mut client = gateway.connect(payload, LASTING);
        let turn = client.link.take(&mut &encode(&[publish("a", 2, payload)])[..]);
        let clean = v5::Connect { clean_start: true, ..connect(payload, 0) };
        let _successor = gateway.connect_as(Principal::Anonymous, clean).unwrap();
        gateway.finish(&mut client, turn);
        assert_eq!((codes(&client.inbox), client.end), (vec![], Some(End::Closed(Reason::TakenOver))));
    }
}

#[test]
fn a_refused_repeat_frees_its_packet_id() {
    let mut gateway = Gateway::new(r#"[{"filter":"a/+","topic":"open"}]"#);
    let rights = [Rule::allow("u", Operation::Write, Resource::Topic("open"))];
    gateway.run(gateway.broker.node.add_user("u", Credential::Certificate, &rights)).unwrap();
    let send = |gateway: &Gateway, packet| {
        let user = gateway.run(gateway.broker.node.log_in_by_certificate("u", [10, 0, 0, 1].into()));
        let mut client = gateway.connect_as(user.unwrap().unwrap(), connect("c", LASTING)).unwrap();
        codes(&gateway.send(&mut client, &[packet]))
    };
    assert_eq!(send(&gateway, publish("a/old", 2, "1")), [0]);
    gateway.rules = serde_json::from_str(r#"[{"filter":"a/new","topic":"open"}]"#).unwrap();
    gateway.cut_power();
    assert_eq!(send(&gateway, publish("a/old", 2, "1")), [Reason::NotAuthorized as u8]);
    gateway.cut_power();
    assert_eq!(send(&gateway, publish("a/new", 2, "2")), [0]);
    assert_eq!(gateway.stored("open").len(), 2);
}
