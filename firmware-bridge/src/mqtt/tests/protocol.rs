//! Records, subscriptions, retained messages, wills, rights and limits.

use dormouse_node::{Credential, DEAD_LETTERS, Operation, Resource, Rule};

use super::*;
use crate::mqtt::filter::covers;

fn without_time(json: &str) -> String {
    let (before, after) = json.split_once(",\"ts\":").unwrap_or((json, ""));
    format!("{before}{}", after.trim_start_matches(|char: char| char.is_ascii_digit())).replace('"', "'")
}

fn with_will(client_id: &str, expiry_s: u32, delay_s: u32) -> v5::Connect {
    let mut will = v5::LastWill::new(QoS::Level0, "will".try_into().unwrap(), client_id.to_owned().into());
    will.properties.delay_interval = Some(delay_s);
    v5::Connect { last_will: Some(will), keep_alive: 10, ..connect(client_id, expiry_s) }
}

#[test]
fn rules_say_where_and_how_a_message_is_stored() {
    let gateway = Gateway::new(
        r#"[{"filter":"tele/+/SENSOR","topic":"tasmota","device-level":2},
            {"filter":"camera/#","topic":"pictures","store":"raw"},
            {"filter":"cmnd/#","topic":"commands","store":"nothing"}]"#,
    );
    let long = format!(r#"{{"a":"{}"}}"#, "x".repeat(400_000));
    let packets = [
        publish("tele/plug/SENSOR", 1, r#"{"AM2301":{"Temperature":21.50}}"#),
        publish("camera/door", 0, "{not json"),
        publish("cmnd/plug/POWER", 1, "ON"),
        publish("hall/light", 0, "ON"),
        publish("hall/light", 1, [0xff, 0]),
        publish("hall/light", 1, &*long),
    ];
    assert_eq!(gateway.send(&mut gateway.connect("c", 0), &packets).len(), 1 + 4);
    let stored = |topic| {
        gateway
            .stored(topic)
            .iter()
            .map(|(key, json)| format!("{key} {}", without_time(json)))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        stored("tasmota"),
        ["plug {'device':'plug','gateway':'pi','mqtt_topic':'tele/plug/SENSOR','AM2301_Temperature':21.50}"]
    );
    assert_eq!(stored("pictures"), ["camera/door {not json"]);
    assert_eq!(stored("mqtt"), ["hall/light {'device':'hall/light','gateway':'pi','value':'ON'}"]);
    assert!(gateway.broker.node.topic("commands").is_none());
    assert!(
        stored(DEAD_LETTERS)[0].ends_with("'topic':'mqtt','reason':'it is not UTF-8 text','payload':'ff00'}")
    );
    let letter: serde_json::Value = serde_json::from_str(&gateway.stored(DEAD_LETTERS)[1].1).unwrap();
    assert!(letter["text"] == long);
}

#[test]
fn a_subscriber_gets_just_what_its_filters_match() {
    let (gateway, mut random) =
        (Gateway::new(r##"[{"filter":"#","topic":"t","store":"nothing"}]"##), fastrand::Rng::with_seed(1));
    let mut name = |levels: &[&str]| {
        let levels: Vec<_> = (0..random.u8(1..4)).map(|_| *random.choice(levels).unwrap()).collect();
        Some(levels.join("/")).filter(|name| crate::mqtt::filter::is_filter(name))
    };
    let filters: Vec<_> = (0..100).filter_map(|_| name(&["a", "ab", "$a", "", "+", "#"])).collect();
    let topics: Vec<_> = (0..100).filter_map(|_| name(&["a", "ab", "$a", ""])).collect();
    let mut clients: Vec<_> =
        (0..filters.len()).map(|number| gateway.connect(&number.to_string(), 0)).collect();
    filters
        .iter()
        .zip(&mut clients)
        .for_each(|(filter, client)| drop(gateway.send(client, &[subscribe(filter, 0)])));
    gateway.send(
        &mut gateway.connect("sender", 0),
        &topics.iter().map(|it| publish(it, 0, "")).collect::<Vec<_>>(),
    );
    for (filter, client) in filters.iter().zip(&mut clients) {
        let expected = topics.iter().filter(|topic| covers(filter, topic)).map(|topic| format!("{topic}="));
        assert_eq!(messages(gateway.send(client, &[])), expected.collect::<Vec<_>>(), "{filter}");
    }
}

#[test]
fn retained_messages_subscriptions_and_queues_outlast_a_power_cut() {
    let mut gateway = Gateway::new("[]");
    gateway.send(&mut gateway.connect("away", LASTING), &[subscribe("cmnd/#", 1)]);
    let packets = [retained("a/1", "old"), retained("a/1", "new"), retained("a/2", "x"), retained("a/2", "")];
    gateway.send(&mut gateway.connect("sender", 0), &packets);
    gateway.send(
        &mut gateway.connect("sender", 0),
        &[publish("cmnd/1", 1, "before"), publish("cmnd/0", 0, "lost")],
    );
    gateway.cut_power();

    let replies = gateway
        .send(&mut gateway.connect("sender", 0), &[publish("cmnd/2", 1, "after"), subscribe("a/+", 1)]);
    assert_eq!(messages(replies), ["a/1=new"]);
    assert_eq!(
        messages(gateway.send(&mut gateway.connect("away", LASTING), &[])),
        ["cmnd/1=before", "cmnd/2=after"]
    );

    gateway.wait(LASTING.into());
    gateway.send(&mut gateway.connect("sender", 0), &[retained("a/1", "")]);
    assert!(gateway.broker.saved.table.entries().is_empty());
}

#[test]
fn a_will_is_published_when_its_client_is_lost_and_only_then() {
    let gateway = Gateway::new("[]");
    let mut watcher = gateway.connect("watcher", 0);
    gateway.send(&mut watcher, &[subscribe("will", 0)]);
    let mut wills = || messages(gateway.send(&mut watcher, &[]));
    let join = |connect| gateway.connect_as(Principal::Anonymous, connect).unwrap();

    gateway.send(&mut join(with_will("polite", 0, 0)), &[v5::Disconnect::new_normal().into()]);
    drop(join(with_will("returning", LASTING, 5)));
    let _returned = gateway.connect("returning", LASTING);
    drop(join(with_will("delayed", LASTING, 5)));
    let (silent, replaced) = (join(with_will("silent", 0, 0)), join(with_will("replaced", 0, 0)));
    assert!(wills().is_empty());

    let _successor = gateway.connect("replaced", 0);
    assert_eq!(
        (wills(), replaced.link.line.cut.get()),
        (vec!["will=replaced".into()], Some(Reason::TakenOver))
    );
    gateway.wait(5);
    assert_eq!(wills(), ["will=delayed"]);
    gateway.wait(15);
    assert_eq!((wills(), silent.link.line.cut.get()), (vec!["will=silent".into()], Some(Reason::Timeout)));
}

#[test]
fn rights_are_those_on_the_kafka_topic_and_end_with_the_user() {
    let mut gateway = Gateway::new(r#"[{"filter":"open/#","topic":"open"}]"#);
    let rights = [Operation::Read, Operation::Write].map(|it| Rule::allow("u", it, Resource::Topic("open")));
    gateway.run(gateway.broker.node.add_user("u", Credential::Certificate, &rights)).unwrap();
    let log_in = |gateway: &Gateway, connect| {
        let user = gateway.run(gateway.broker.node.log_in_by_certificate("u", [10, 0, 0, 1].into()));
        gateway.connect_as(user.unwrap().unwrap(), connect)
    };
    assert!(matches!(log_in(&gateway, with_will("c", 0, 0)), Err(Reason::NotAuthorized)));
    gateway.send(&mut gateway.connect("other", 0), &[retained("secret", "1"), retained("open/a", "2")]);
    let packets = [publish("secret", 1, "forged"), subscribe("secret", 0), subscribe("#", 1)];
    let replies = gateway.send(&mut log_in(&gateway, connect("c", LASTING)).unwrap(), &packets);
    assert!(
        matches!(&replies[1], Packet::Puback(ack) if ack.reason_code == v5::PubackReasonCode::NotAuthorized)
    );
    assert!(
        matches!(&replies[2], Packet::Suback(ack) if ack.topics == [v5::SubscribeReasonCode::NotAuthorized])
    );
    assert_eq!((messages(replies), gateway.stored("mqtt").len()), (vec!["open/a=2".into()], 1));

    // The same client id is another session for anyone else.
    gateway.cut_power();
    let replies =
        gateway.send(&mut gateway.connect("c", 0), &[publish("secret", 1, "3"), publish("open/b", 1, "4")]);
    assert!(messages(replies).is_empty());
    let mut client = log_in(&gateway, connect("c", LASTING)).unwrap();
    assert_eq!(messages(gateway.send(&mut client, &[])), ["open/a=2", "open/b=4"]);

    gateway.run(gateway.broker.node.remove_user("u")).unwrap();
    gateway.wait(0);
    assert_eq!(client.link.line.cut.get(), Some(Reason::NotAuthorized));
    assert!(gateway.broker.sessions.borrow().is_empty());
}

#[test]
fn stalled_subscribers_take_bounded_memory_and_cost_the_others_nothing() {
    let gateway = Gateway::new(r##"[{"filter":"#","topic":"t","store":"nothing"}]"##);
    let pool = &gateway.broker.node.memory().sessions;
    let free_bytes = pool.free_bytes();
    let mut clients: Vec<_> = (0..21).map(|number| gateway.connect(&number.to_string(), 0)).collect();
    clients.iter_mut().for_each(|client| drop(gateway.send(client, &[subscribe("a", 0)])));
    for _ in 0..500 {
        assert_eq!(gateway.send(&mut clients[0], &[publish("a", 0, [b'x'; 1000])]).len(), 1);
    }
    assert!(
        (pool.capacity_bytes() / 8..pool.capacity_bytes() / 4).contains(&(free_bytes - pool.free_bytes()))
    );
    drop(clients);
    assert_eq!(pool.free_bytes(), free_bytes);
}

#[test]
fn all_retained_messages_reach_a_subscriber_though_they_would_not_fit_in_its_queue() {
    let gateway = Gateway::new(r##"[{"filter":"#","topic":"t","store":"nothing"}]"##);
    let packets: Vec<_> =
        (0..1500).map(|number| retained(&format!("config/{number}"), [b'x'; 1000])).collect();
    gateway.send(&mut gateway.connect("sender", 0), &packets);
    let kept = gateway.broker.retained.borrow().matching("#", &mut 0).count();
    assert!((1000..1500).contains(&kept), "{kept}");
    assert_eq!(messages(gateway.send(&mut gateway.connect("reader", 0), &[subscribe("#", 0)])).len(), kept);
}

#[test]
fn a_damaged_packet_is_taken_or_refused_without_a_panic() {
    let (gateway, mut random) = (Gateway::new("[]"), fastrand::Rng::with_seed(1));
    let mut rich = message("a/b", 2, 7, r#"{"a":[1]}"#);
    rich.properties.user_properties.push(v5::UserProperty { name: "k".into(), value: "v".into() });
    rich.properties.message_expiry_interval = Some(9);
    let unsubscribe = v5::Unsubscribe::new(pid(2), vec!["a/#".try_into().unwrap()]).into();
    let samples =
        [with_will("c", 0, 1).into(), rich.into(), subscribe("a/#", 2), unsubscribe].map(|it| encode(&[it]));
    let (mut client, mut taken, mut refused) = (gateway.connect("c", 0), 0, 0);
    for _ in 0..20_000 {
        let mut bytes = random.choice(&samples).unwrap().clone();
        for _ in 0..random.u8(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = if random.bool() { random.u8(..) } else { random.u8(..4) };
        }
        if let Ok(Some(frame)) = Frame::take(&mut &bytes[..]) {
            [false, true].into_iter().for_each(|is_v5| drop(frame.connect(is_v5)));
        }
        client.link.is_v5 = random.bool();
        *if client.link.take(&mut &bytes[..]).end.is_some() { &mut refused } else { &mut taken } += 1;
    }
    assert!(taken > 1000 && refused > 1000);
}
