//! `produce`, `consume`, `topics` and `simulate`, against a running gateway.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use dormouse_harness::{Client, Gateway, Port, Process, run, wait_until};
use dormouse_records::Codec;
use serde_json::Value;

use crate::{DORMOUSE, dormouse, running_gateway};

fn against(gateway: &Gateway, arguments: &str) -> Command {
    dormouse(&format!("{arguments} --broker {}", gateway.address()))
}

#[track_caller]
fn output_of(gateway: &Gateway, arguments: &str, input: &str) -> String {
    run(&mut against(gateway, arguments), input).success()
}

fn numbered_lines(count: usize) -> String {
    (0..count).map(|number| format!("line {number} °C\n")).collect()
}

#[test]
fn lines_come_back_as_they_went_in() {
    let gateway = running_gateway();
    let lines = numbered_lines(100_000);
    assert_eq!(output_of(&gateway, "produce lines", &lines), "");
    assert!(output_of(&gateway, "consume lines --from earliest --exit-at-end", "") == lines);
}

#[test]
fn input_saved_on_windows_gives_the_same_records() {
    let gateway = running_gateway();
    output_of(&gateway, "produce lines", "\u{feff}one\r\ntwo\r\nno line end");
    assert_eq!(Client::connect(gateway.address()).values("lines"), ["one", "two", "no line end"]);
}

#[test]
fn keys_are_split_off_and_choose_the_partition() {
    let gateway = running_gateway();
    output_of(&gateway, "topics create keyed --partitions 4", "");
    let lines: String = (0..40).map(|number| format!("key-{}=a={number}\n", number % 10)).collect();
    output_of(&gateway, "produce keyed --key-separator =", &lines);

    let mut client = Client::connect(gateway.address());
    let partitions: Vec<_> = (0..4).map(|partition| client.read("keyed", partition, 0)).collect();
    let holding_key_7 = partitions.iter().filter_map(|records| {
        let own = records.iter().filter(|record| record.key.as_deref() == Some("key-7"));
        Some(own.map(|record| &*record.value).collect::<Vec<_>>()).filter(|values| !values.is_empty())
    });
    assert_eq!(holding_key_7.collect::<Vec<_>>(), [["a=7", "a=17", "a=27", "a=37"]]);

    let shown = output_of(&gateway, "consume keyed --key-separator = --from earliest --exit-at-end", "");
    let [mut shown, mut sent] = [&shown, &lines].map(|text| text.lines().collect::<Vec<_>>());
    shown.sort_unstable();
    sent.sort_unstable();
    assert_eq!(shown, sent);
}

#[test]
fn a_bad_line_is_named_and_the_others_are_kept() {
    let gateway = running_gateway();
    run(&mut against(&gateway, "produce lines --key-separator ="), "k=kept\nno key\nk=too")
        .failure(&["line 2"]);
    run(&mut against(&gateway, "produce lines"), "x".repeat(2 << 20) + "\nnext")
        .failure(&["line 1", "limit"]);
    assert_eq!(Client::connect(gateway.address()).values("lines"), ["kept", "too", "next"]);
}

#[test]
fn consume_starts_where_it_is_told() {
    let gateway = running_gateway();
    let mut client = Client::connect(gateway.address());
    client.create_topic("days", 1);
    let days = (1..).map(|day| day * 86_400_000).zip(["2nd", "3rd", "4th"]);
    let batch = client.new_producer().dated_batch(Codec::Zstd, None, days);
    client.produce("days", 0, &batch).unwrap();

    for (from, expected) in [
        ("earliest", "2nd\n3rd\n4th\n"),
        ("latest", ""),
        ("2", "4th\n"),
        ("1970-01-02T12:00:00Z", "3rd\n4th\n"),
        ("2001-01-01T00:00:00Z", ""),
    ] {
        assert_eq!(
            output_of(&gateway, &format!("consume days --exit-at-end --from {from}"), ""),
            expected,
            "{from}"
        );
    }
    run(&mut against(&gateway, "consume days --from yesterday"), "").failure(&["yesterday", "earliest"]);
}

#[test]
fn consume_follows_a_topic_across_a_kill() {
    let mut gateway = running_gateway();
    output_of(&gateway, "produce news", "before\n");
    let follower = Process::spawn(&mut against(&gateway, "consume news --from earliest"), "");
    wait_until("the first line shows", || follower.stdout() == "before\n");
    gateway.restart();
    output_of(&gateway, "produce news", "after\n");
    wait_until("the second line shows", || follower.stdout().ends_with("after\n"));
    assert_eq!(follower.stdout(), "before\nafter\n");
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let gateway = running_gateway();
    // The first topic overfills the pipe. The second leaves the command waiting for more.
    for (topic, count) in [("long", 50_000), ("short", 1)] {
        output_of(&gateway, &format!("produce {topic}"), &numbered_lines(count));
        let mut command = against(&gateway, &format!("consume {topic} --from earliest"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let first = BufReader::new(child.stdout.take().unwrap()).lines().next();
        assert_eq!(first.unwrap().unwrap(), "line 0 °C");
        wait_until("consume notices the closed pipe", || child.try_wait().unwrap().is_some());
        let ended = child.wait_with_output().unwrap();
        assert!(ended.status.success() && ended.stderr.is_empty(), "{ended:?}");
    }
    let full = File::options().write(true).open("/dev/full").unwrap();
    let ended =
        against(&gateway, "consume short --from earliest --exit-at-end").stdout(full).output().unwrap();
    assert_eq!(ended.status.code(), Some(1), "{ended:?}");
}

#[test]
fn topics_are_created_listed_described_and_deleted() {
    let mut gateway = running_gateway();
    output_of(&gateway, "topics create wide --partitions 3", "");
    output_of(&gateway, "produce auto", "one\ntwo\n");
    assert_eq!(output_of(&gateway, "topics list", ""), "auto\nwide\n");
    assert!(output_of(&gateway, "topics describe wide", "").contains("3 partitions"));
    assert_eq!(output_of(&gateway, "topics describe auto", "").split_whitespace().last(), Some("2"));

    output_of(&gateway, "topics delete auto", "");
    gateway.restart();
    assert_eq!(output_of(&gateway, "topics list", ""), "wide\n");
    output_of(&gateway, "produce auto", "anew\n");
    assert_eq!(output_of(&gateway, "consume auto --from earliest --exit-at-end", ""), "anew\n");
}

#[test]
fn a_mistake_about_a_topic_is_named_and_creates_nothing() {
    let gateway = running_gateway();
    output_of(&gateway, "topics create taken", "");
    for (arguments, cause) in [
        ("topics create taken", "already exists"),
        ("topics create ../escape", "../escape"),
        ("produce bad/name", "bad/name"),
        ("topics create empty --partitions 0", "--partitions"),
        ("topics describe absent", "absent"),
        ("topics delete absent", "absent"),
        ("consume absent --exit-at-end", "absent"),
    ] {
        run(&mut against(&gateway, arguments), "line\n").failure(&[cause]);
    }
    assert_eq!(output_of(&gateway, "topics list", ""), "taken\n");
}

#[test]
fn with_no_broker_each_command_says_what_to_do() {
    let nobody = Port::reserve();
    let address = nobody.address().to_string();
    for arguments in ["produce lines", "consume lines", "topics list", "topics create lines"] {
        let outcome = run(&mut dormouse(&format!("{arguments} --broker {address}")), "line\n");
        outcome.failure(&[&address, "dormouse serve"]);
    }
}

#[test]
fn simulated_devices_store_each_reading_once_under_their_name() {
    let gateway = Gateway::new(DORMOUSE).with("--gateway-name", "shed").started();
    let simulate =
        format!("simulate --gateway {} --topic sim --devices 5 --count 40", gateway.device_address());
    run(&mut dormouse(&simulate), "").success();

    let records = Client::connect(gateway.address()).read("sim", 0, 0);
    assert_eq!(records.len(), 200);
    for device in (0..5).map(|number| format!("sim-{number}")) {
        let own = records.iter().filter(|record| record.key.as_ref() == Some(&device));
        let counts = own.map(|record| {
            let value: Value = serde_json::from_str(&record.value).unwrap();
            assert_eq!((&value["device"], &value["gateway"]), (&device.as_str().into(), &"shed".into()));
            assert_eq!(value["ts"], record.timestamp_ms);
            value["count"].as_u64().unwrap()
        });
        assert!(counts.eq(0..40), "{device}");
    }
}

#[test]
fn simulate_fails_when_the_gateway_refuses_its_devices() {
    let gateway = running_gateway();
    let simulate =
        format!("simulate --gateway {} --topic bad/name --devices 1 --count 1", gateway.device_address());
    run(&mut dormouse(&simulate), "").failure(&["topic"]);
}
