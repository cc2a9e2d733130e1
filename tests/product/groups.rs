//! Consumer groups, through the commands and through Kafka's API.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;

use dormouse_harness::samples::Right;
use dormouse_harness::{Client, Gateway, LoneMember, Outcome, Process, Secured, wait_until};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, CreateAclsRequest, GroupId};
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

/// The first heartbeat of a member of the group `plot`, in the consumer protocol.
fn joining(pattern: &'static str) -> ConsumerGroupHeartbeatRequest {
    let request = heartbeat(0).with_rebalance_timeout_ms(300_000).with_topic_partitions(Some(Vec::new()));
    request.with_subscribed_topic_regex(Some(pattern.into()))
}

fn heartbeat(epoch: i32) -> ConsumerGroupHeartbeatRequest {
    let request = ConsumerGroupHeartbeatRequest::default().with_group_id(GroupId("plot".into()));
    request.with_member_id("first".into()).with_member_epoch(epoch)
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

#[test]
fn a_command_does_not_commit_its_place_in_a_deleted_topic_to_a_new_one() {
    let gateway = running_gateway();
    produce(&gateway, 0..5);
    let reader = start(&gateway, "consume office --group plot", "");
    wait_until("all is read", || reader.stdout().lines().count() == 5);
    reader.pause();
    outcome(&gateway, "topics delete office").success();
    produce(&gateway, 10..12);
    reader.resume();
    reader.wait().failure(&["made again"]);
    assert_eq!(outcome(&gateway, "consume office --group plot --exit-at-end").success(), "10\n11\n");
}

#[test]
fn a_command_commits_nothing_before_the_offset_that_it_waits_for() {
    let gateway = running_gateway();
    let read = || outcome(&gateway, "consume office --group plot --from 4 --exit-at-end").success();
    produce(&gateway, 0..2);
    assert_eq!(read(), "");
    produce(&gateway, 2..6);
    assert_eq!([read(), read()], ["4\n5\n", ""]);
}

#[test]
fn after_damage_a_member_is_told_to_join_again_and_never_returns_as_a_ghost() {
    let mut gateway = Gateway::new(DORMOUSE).with("--commit-interval", "0s").started();
    produce(&gateway, 0..1);
    let call = |gateway: &Gateway, request| Client::connect(gateway.address()).call(&request, 1);
    let epoch = call(&gateway, joining("office")).member_epoch;
    for group in ["marker", "later"] {
        outcome(&gateway, &format!("groups reset {group} --topic office --to 0")).success();
    }
    gateway.kill();
    let journal = gateway.folder().join("journal");
    let mut bytes = fs::read(&journal).unwrap();
    let at = bytes.windows(6).position(|window| window == b"marker").unwrap();
    bytes[at] ^= 1;
    fs::write(journal, bytes).unwrap();

    gateway.restart();
    assert_eq!(call(&gateway, heartbeat(epoch)).error_code, ResponseError::UnknownMemberId.code());
    // So many commits have the table written out again, which leaves no sign of the damage.
    let mut busy = member(&gateway, &"b".repeat(255));
    (0..200).for_each(|offset| busy.commit(&[offset]).unwrap());
    gateway.terminate().success();
    gateway.restart();
    assert_eq!(call(&gateway, heartbeat(epoch)).error_code, ResponseError::GroupIdNotFound.code());
}

#[test]
fn a_pattern_follows_a_change_of_rights() {
    // Kafka's numbers.
    let (topic, group, read) = (2, 3, 3);
    let site = Secured::start(DORMOUSE, "");
    site.add_user("ann", "");
    let mut operator = Client::connect(site.gateway.address());
    operator.create_topic("office", 1);
    let mut grant = |kind, name| {
        let rule = Right { kind, name, operation: read }.granted_to("User:ann");
        assert_eq!(
            operator.call(&CreateAclsRequest::default().with_creations(vec![rule]), 3).results[0].error_code,
            0
        );
    };
    grant(group, "plot");
    let mut ann = site.log_in("ann");
    let joined = ann.call(&joining("off.*"), 1);
    assert!(joined.assignment.unwrap().topic_partitions.is_empty());
    grant(topic, "office");
    let assignment = ann.call(&heartbeat(joined.member_epoch), 1).assignment;
    assert_eq!(assignment.unwrap().topic_partitions[0].partitions, [0]);
}

#[test]
fn groups_are_listed_while_any_one_node_is_down() {
    let nodes = [(); 3].map(|()| Gateway::new(DORMOUSE));
    let peers: Vec<_> = (1..).zip(&nodes).map(|(id, node)| format!("{id}@{}", node.address())).collect();
    let join =
        |(id, node): (i32, Gateway)| node.with("--node-id", id).with("--peers", peers.join(",")).started();
    let mut nodes: Vec<_> = (1..).zip(nodes).map(join).collect();
    let settle = |nodes: &[Gateway]| {
        wait_until("the cluster is whole", || {
            nodes.iter().all(|it| outcome(it, "cluster status").status.success())
        });
    };
    settle(&nodes);
    produce(&nodes[0], 0..3);
    outcome(&nodes[0], "groups reset plot --topic office --to 1").success();
    for down in 0..3 {
        settle(&nodes);
        nodes[down].kill();
        assert_eq!(json_of(&nodes[(down + 1) % 3], "groups list")[0]["partitions"][0]["offset"], 1);
        nodes[down].restart();
    }
}
