//! Consumer groups, through the commands and through Kafka's API.

use std::collections::BTreeSet;
use std::io::Write;

use dormouse_harness::{Client, Gateway, LoneMember, Outcome, Process, wait_until};
use kafka_protocol::ResponseError;
use serde_json::{Value, json};

use crate::storage::fill;
use crate::{DORMOUSE, dormouse, running_gateway};

fn start(gateway: &Gateway, arguments: &str, input: &str) -> Process {
    Process::spawn(&mut dormouse(&format!("{arguments} --broker {}", gateway.address())), input)
}

fn outcome(gateway: &Gateway, arguments: &str) -> Outcome {
    start(gateway, arguments, "").wait()
}

#[track_caller]
fn json_of(gateway: &Gateway, arguments: &str) -> Value {
    serde_json::from_str(&outcome(gateway, &format!("{arguments} --json")).success()).unwrap()
}

fn produce(gateway: &Gateway, numbers: std::ops::Range<u32>) {
    let lines: String = numbers.map(|number| format!("{number}:{number}\n")).collect();
    start(gateway, "produce office --key-separator :", &lines).wait().success();
}

fn member(gateway: &Gateway, group: &str) -> LoneMember {
    LoneMember::join(Client::connect(gateway.address()), group, "office")
}

#[test]
fn a_group_carries_on_where_it_stopped_and_can_be_moved_and_deleted() {
    let mut gateway = running_gateway();
    let read = |gateway: &Gateway, group: &str| {
        outcome(gateway, &format!("consume office --exit-at-end --group {group}")).success()
    };
    produce(&gateway, 0..3);
    assert_eq!(read(&gateway, "plot"), "0\n1\n2\n");
    gateway.restart();
    produce(&gateway, 3..5);
    assert_eq!(
        outcome(&gateway, "groups list").success(),
        "GROUP  STATE  MEMBERS  LAG\nplot   Empty  0        2\n"
    );
    assert_eq!(json_of(&gateway, "status")["groups"], json!([{"group": "plot", "members": 0, "lag": 2}]));
    assert_eq!(
        (read(&gateway, "plot"), read(&gateway, "alarm")),
        ("3\n4\n".into(), "0\n1\n2\n3\n4\n".into())
    );

    let moved = json!([{"topic": "office", "partition": 0, "from": 5, "to": 0}]);
    assert_eq!(json_of(&gateway, "groups reset plot --to earliest --dry-run"), moved);
    assert_eq!(json_of(&gateway, "groups describe plot")["lag"], 0);
    assert_eq!(json_of(&gateway, "groups reset new --topic office --to 99")[0]["to"], 5);
    outcome(&gateway, "groups reset plot --to 4").success();
    assert_eq!(read(&gateway, "plot"), "4\n");

    outcome(&gateway, "groups delete plot").success();
    gateway.restart();
    outcome(&gateway, "groups describe plot").failure(&["no group \"plot\""]);
    outcome(&gateway, "groups reset plot --to latest").failure(&["--topic"]);
    outcome(&gateway, "groups reset new --topic office --partition 1 --to 0").failure(&["no partition 1"]);
    outcome(&gateway, &format!("consume office --group {}", "x".repeat(256))).failure(&["255 bytes"]);
    outcome(&gateway, "topics delete office").success();
    produce(&gateway, 7..8);
    assert_eq!(read(&gateway, "alarm"), "7\n");
}

#[test]
fn two_commands_share_a_topic_through_a_restart_and_one_takes_over() {
    let mut gateway = running_gateway();
    Client::connect(gateway.address()).create_topic("office", 4);
    let [first, second] = [(); 2].map(|()| start(&gateway, "consume office --group plot", ""));
    let owners = |gateway: &Gateway| {
        let described = outcome(gateway, "groups describe plot --json").stdout;
        let described: Value = serde_json::from_str(&described).unwrap_or_default();
        let partitions = described["partitions"].as_array().into_iter().flatten();
        partitions.filter_map(|it| it["member"].as_str().map(str::to_owned)).collect::<BTreeSet<_>>()
    };
    wait_until("both have partitions", || owners(&gateway).len() == 2);
    let before = owners(&gateway);
    outcome(&gateway, "groups delete plot").failure(&["has members"]);
    outcome(&gateway, "groups reset plot --topic office --to latest").failure(&["has members"]);

    gateway.restart();
    produce(&gateway, 0..100);
    wait_until("all is read", || (first.stdout() + &second.stdout()).lines().count() >= 100);
    assert_eq!(owners(&gateway), before);
    let printed = first.terminate().success();
    produce(&gateway, 100..200);
    wait_until("the rest is read", || (printed.clone() + &second.stdout()).lines().count() >= 200);
    let all = printed.clone() + &second.terminate().success();
    let mut numbers: Vec<u32> = all.lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort_unstable();
    assert!(!printed.is_empty() && numbers.into_iter().eq(0..200));
}

#[test]
fn a_member_keeps_its_generation_through_a_kill() {
    let mut gateway = running_gateway();
    produce(&gateway, 0..3);
    let mut member = member(&gateway, "line\nbreak");
    member.commit(&[2]).unwrap();
    gateway.restart();
    member.client = Client::connect(gateway.address());
    assert_eq!((member.heartbeat(), member.offsets(2)), (Ok(()), vec![2, -1]));
    assert_eq!(member.commit(&[3, 3]), Err(ResponseError::UnknownTopicOrPartition));
    assert!(outcome(&gateway, "groups list").success().contains("line\\nbreak  Stable  1        0"));
    assert!(outcome(&gateway, "status").success().contains("\"line\\nbreak\": 1 member, 0 records behind"));
}

#[test]
fn joins_that_wait_hold_up_no_other_request() {
    let gateway = Gateway::new(DORMOUSE).with("--memory", "16MiB").started();
    produce(&gateway, 0..1);
    let mut slow = member(&gateway, "plot");
    // Each is given 100 kB of the 1 MB for requests, before it is decoded.
    let mut request = LoneMember::join_request("plot", "office");
    request.protocols.extend(vec![request.protocols[0].clone(); 30]);
    let waiting: Vec<_> = (0..100).map(|_| Client::connect(gateway.address())).collect();
    waiting.iter().for_each(|client| client.socket().write_all(&Client::frame(&request, 3, 0)).unwrap());
    wait_until("all wait", || {
        json_of(&gateway, "groups list")[0]["members"].as_array().unwrap().len() == 101
    });
    produce(&gateway, 1..2);
    assert_eq!((slow.heartbeat(), slow.commit(&[2])), (Err(ResponseError::RebalanceInProgress), Ok(())));
}

#[test]
fn a_full_disk_keeps_mirrored_records_until_a_live_group_has_read_them() {
    let centre = running_gateway();
    let mut gateway =
        Gateway::new(DORMOUSE).with("--disk", "64MiB").with("--upstream", centre.address()).started();
    let mut client = Client::connect(gateway.address());
    client.create_topic("office", 1);
    let mut member = member(&gateway, "plot");
    member.commit(&[0]).unwrap();
    gateway.restart();
    (client, member.client) = (Client::connect(gateway.address()), Client::connect(gateway.address()));
    assert_eq!(fill(&mut client, "office", 1000), Err(ResponseError::KafkaStorageError));
    wait_until("all is mirrored", || json_of(&gateway, "status")["routes"][0]["backlog_records"] == 0);
    assert_eq!(fill(&mut client, "office", 1000), Err(ResponseError::KafkaStorageError));
    assert_eq!(client.offset_at("office", 0, -2), Ok(0));

    member.commit(&[40]).unwrap();
    wait_until("what was read goes", || client.offset_at("office", 0, -2).unwrap() > 0);
    assert!(client.offset_at("office", 0, -2).unwrap() <= 40);
    member.leave();
    wait_until("the rest can go", || {
        fill(&mut client, "office", 5).is_ok() && client.offset_at("office", 0, -2).unwrap() > 40
    });
}
