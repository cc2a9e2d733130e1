//! Several gateways as one cluster, through the commands and through the loss of a node.

use std::ops::Range;

use dormouse_client::{Error, Refusal, TcpDevice};
use dormouse_harness::{Client, Gateway, Gateways, Outcome, PATIENCE, Process, run, wait_until};
use serde_json::Value;
use tempfile::TempDir;

use crate::{DORMOUSE, dormouse, running_gateway};

fn three_nodes() -> Gateways {
    Gateways::new([(); 3].map(|()| Gateway::new(DORMOUSE))).started()
}

fn others(id: i32) -> [i32; 2] {
    [id % 3 + 1, (id + 1) % 3 + 1]
}

fn outcome(node: &Gateway, arguments: &str) -> Outcome {
    run(&mut node.command(arguments), "")
}

#[track_caller]
fn json_of(node: &Gateway, arguments: &str) -> Value {
    serde_json::from_str(&outcome(node, &format!("{arguments} --json")).success()).unwrap()
}

#[track_caller]
fn produce(node: &Gateway, numbers: Range<u32>) {
    let lines: String = numbers.map(|number| format!("{number}:{number}\n")).collect();
    run(&mut node.command("produce office --key-separator :"), lines).success();
}

#[track_caller]
fn assert_numbers(lines: &str, expected: Range<u32>) {
    let mut numbers: Vec<u32> = lines.lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, expected.collect::<Vec<_>>());
}

#[track_caller]
fn assert_reads(node: &Gateway, options: &str, expected: Range<u32>) {
    assert_numbers(&outcome(node, &format!("consume office --exit-at-end {options}")).success(), expected);
}

/// One field of each node in a report.
fn column(report: &Value, field: &str) -> Vec<Value> {
    report["nodes"].as_array().unwrap().iter().map(|node| node[field].clone()).collect()
}

fn wait_until_missed(node: &Gateway, lost: i32) {
    node.wait_for_cluster("the loss is noticed", |report, _| {
        report["nodes"][lost as usize - 1]["state"] == "down" && report["is_serving"] == true
    });
}

/// The key that `devices add` prints for a device that may write to the topic `counts`.
fn add_device(node: &Gateway, name: &str) -> [u8; 16] {
    let printed = outcome(node, &format!("devices add {name} --topic counts")).success();
    u128::from_str_radix(printed.trim(), 16).unwrap().to_be_bytes()
}

#[test]
fn senseless_peers_and_commands_are_refused_with_their_cause() {
    let many: Vec<_> = (1..100).map(|id| format!("{id}@127.0.0.1:{id}")).collect();
    for (settings, cause) in [
        ("--peers 1@127.0.0.1:1,2@127.0.0.1:2", "--node-id"),
        ("--node-id 3 --peers 1@127.0.0.1:1,2@127.0.0.1:2", "must list this node"),
        ("--node-id 1 --peers 1@127.0.0.1:1,127.0.0.1:2", "N@HOST:PORT"),
        ("--node-id 1 --peers 1@127.0.0.1", "HOST:PORT"),
        ("--node-id 1 --peers 1@127.0.0.1:1,1@127.0.0.1:2", "node 1 is listed twice"),
        ("--node-id 1 --peers 1@127.0.0.1:1,2@127.0.0.1:1", "127.0.0.1:1 is listed twice"),
        ("--node-id one", "whole number"),
        (&format!("--node-id 1 --peers {}", many.join(",")), "a cluster has 1 to"),
    ] {
        run(&mut dormouse(&format!("serve --check {settings}")), "").failure(&[cause]);
    }

    let gateway = running_gateway();
    assert!(outcome(&gateway, "cluster status").success().contains("controller, coordinator"));
    assert_eq!(outcome(&gateway, "cluster rebalance").success(), "each node has its share already\n");
    for (arguments, cause) in [
        ("cluster add 2", "N@HOST:PORT"),
        ("cluster add 1@127.0.0.1:1", "node 1 is already in the cluster"),
        (&format!("cluster add 2@{}", gateway.address()), "node 1 is already in the cluster"),
        ("cluster remove 1", "the last one"),
        ("cluster remove 7", "node 7 is not in the cluster"),
        ("topics create office --replication-factor 2", "replica"),
    ] {
        outcome(&gateway, arguments).failure(&[cause]);
    }
    let empty = TempDir::new().unwrap();
    run(dormouse("cluster salvage").arg(empty.path()), "").failure(&["--others-are-gone"]);
    run(dormouse("cluster salvage --others-are-gone").arg(empty.path()), "").failure(&["no gateway's data"]);
    run(dormouse("cluster salvage --others-are-gone").arg(gateway.folder()), "").failure(&["cannot salvage"]);
    produce(&gateway, 0..1);
}

#[test]
fn every_command_works_against_any_node_and_with_one_dead() {
    let centre = running_gateway();
    let mut nodes =
        Gateways::new([(); 3].map(|()| Gateway::new(DORMOUSE).with("--upstream", centre.address())))
            .started();
    outcome(&nodes[2], "topics create office --partitions 3").success();
    let mut count = 0;
    let mut use_commands = |node: &Gateway| {
        produce(node, count..count + 20);
        assert_reads(node, "--group plot", count..count + 20);
        count += 20;
        assert_eq!(json_of(node, "groups describe plot")["lag"], 0);
        assert_eq!(json_of(node, "groups list")[0]["group"], "plot");
        let partitions = json_of(node, "topics describe office")["partitions"].take();
        let ends = partitions.as_array().unwrap().iter().map(|it| it["end"].as_u64().unwrap());
        assert_eq!(ends.sum::<u64>(), u64::from(count));
        wait_until("all is mirrored", || json_of(node, "status")["routes"][0]["backlog_records"] == 0);
        assert_eq!(outcome(node, "uplink release office").success(), "0 records are no longer kept.\n");
        outcome(node, "topics create passing").success();
        outcome(node, "topics alter passing --partitions 2 --config retention.ms=9000").success();
        outcome(node, "topics delete passing").success();
        assert_eq!(outcome(node, "topics list").success(), "office\n");
    };
    (1..=3).for_each(|id| use_commands(&nodes[id]));
    let coordinator = nodes.holder_of("coordinator");
    assert!(outcome(&nodes[1], "status").success().contains("3 nodes, all in sync"));

    nodes[coordinator].kill();
    for node in others(coordinator).map(|id| &nodes[id]) {
        wait_until_missed(node, coordinator);
        use_commands(node);
        let down = format!("node {coordinator} is down");
        outcome(node, "cluster status").failure(&[&down, "lack a replica"]);
        assert!(outcome(node, "status").success().contains(&down));
    }
    assert_reads(&centre, "", 0..100);
    for node in others(coordinator).map(|id| &nodes[id]) {
        assert!(outcome(node, "uplink rewind office --offset 0").success().contains("will be sent again"));
    }
    nodes[coordinator].restart();
    nodes.settle();
    assert_reads(&nodes[coordinator], "", 0..100);
}

#[test]
fn a_lone_gateway_grows_and_is_then_destroyed_with_nothing_lost() {
    let first = running_gateway();
    outcome(&first, "topics create office --partitions 6").success();
    produce(&first, 0..100);
    assert_reads(&first, "--group plot", 0..100);
    produce(&first, 100..150);
    let (key, name) = (add_device(&first, "pump"), json_of(&first, "status")["gateway"].take());

    let [second, third] = [2, 3].map(|id| {
        let node = Gateway::new(DORMOUSE);
        let own = format!("{id}@{}", node.address());
        outcome(&first, &format!("cluster add {own}")).success();
        outcome(&first, "cluster status").failure(&[&format!("node {id} is expected")]);
        let node =
            node.with("--node-id", id).with("--peers", format!("1@{},{own}", first.address())).started();
        node.wait_until_whole();
        first.wait_until_whole();
        node
    });
    outcome(&third, "cluster rebalance").success();
    third.wait_for_cluster("each leads its share", |report, is_whole| {
        is_whole && column(report, "leads").iter().all(|leads| leads.as_u64() >= Some(2))
    });
    assert_eq!(outcome(&third, "cluster rebalance").success(), "each node has its share already\n");

    drop(first);
    wait_until_missed(&second, 1);
    assert_reads(&second, "", 0..150);
    assert_reads(&third, "--group plot", 100..150);
    assert_eq!(json_of(&third, "status")["gateway"], name);
    TcpDevice::connect(third.device_address(), "pump", "counts").with_key(&key).send(&1u8).unwrap();

    outcome(&second, "topics create triple --replication-factor 3").success();
    outcome(&second, "cluster remove 1").failure(&["\"triple\" needs 3 replicas"]);
    outcome(&second, "topics delete triple").success();
    outcome(&second, "cluster remove 1").success();
    assert_eq!(column(&second.wait_until_whole(), "id"), [2, 3]);
    produce(&second, 150..160);
    assert_reads(&third, "", 0..160);
}

#[test]
fn a_folder_keeps_its_node_and_can_be_salvaged_when_the_others_are_gone() {
    let mut nodes = three_nodes();
    outcome(&nodes[1], "topics create office --partitions 3").success();
    produce(&nodes[1], 0..30);
    assert_reads(&nodes[1], "--group plot", 0..30);
    produce(&nodes[1], 30..40);
    nodes.settle();
    (1..=3).for_each(|id| nodes[id].kill());
    let mut impostor = dormouse("serve --volatile --listen 127.0.0.1:0 --device-listen off --node-id 1");
    run(impostor.arg("--data-dir").arg(nodes[3].folder()), "").failure(&["belongs to node 3, not to node 1"]);

    let mut lone = Gateway::new(DORMOUSE);
    std::fs::rename(nodes[3].folder(), lone.folder()).unwrap();
    lone.restart();
    outcome(&lone, "cluster status").failure(&["node 3 is out of touch"]);
    lone.kill();
    let salvaged = run(dormouse("cluster salvage --others-are-gone").arg(lone.folder()), "").success();
    assert!(salvaged.starts_with("node 3 is now a lone gateway"), "{salvaged}");
    lone.restart();
    assert_eq!(column(&json_of(&lone, "cluster status"), "id"), [3]);
    produce(&lone, 40..50);
    assert_reads(&lone, "", 0..50);
    assert_reads(&lone, "--group plot", 30..50);
}

#[test]
fn a_devices_session_and_key_move_to_another_node() {
    let mut nodes = three_nodes();
    let coordinator = nodes.holder_of("coordinator");
    let [next, last] = others(coordinator);
    let key = add_device(&nodes[last], "pump");
    for id in 1..=3 {
        wait_until("each node has the key", || {
            outcome(&nodes[id], "devices list").success().contains("pump")
        });
    }
    let addresses = [coordinator, next, last].map(|id| nodes[id].device_address().to_string());
    let mut pump = TcpDevice::connect(addresses.join(","), "pump", "counts").with_key(&key);
    pump.set_patience_ms(PATIENCE.as_millis() as u64);
    for (round, lost) in (0..).zip([coordinator, next]) {
        pump.send(&(round * 200)).unwrap();
        (1..200u32).for_each(|count| pump.queue(&(round * 200 + count)).unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| nodes[lost].kill());
            pump.flush().unwrap();
        });
        nodes[lost].restart();
        nodes.settle();
    }
    pump.send(&400).unwrap();

    let stored = outcome(&nodes[last], "consume counts --exit-at-end").success();
    let count = |line| serde_json::from_str::<Value>(line).unwrap()["value"].as_u64().unwrap();
    assert_eq!(stored.lines().map(count).collect::<Vec<_>>(), (0..=400).collect::<Vec<_>>());
    outcome(&nodes[coordinator], "devices remove pump").success();
    for id in 1..=3 {
        wait_until("no node takes the key", || {
            let mut pump = TcpDevice::connect(nodes[id].device_address(), "pump", "counts").with_key(&key);
            matches!(pump.send(&0u32), Err(Error::Refused(Refusal::Key)))
        });
    }
}

#[test]
fn a_group_keeps_its_members_and_offsets_when_the_coordinator_is_lost() {
    let mut nodes = three_nodes();
    let coordinator = nodes.holder_of("coordinator");
    let survivor = others(coordinator)[0];
    Client::connect(nodes[survivor].address())
        .create_topic_on("office", [vec![1, 2, 3], vec![2, 3, 1], vec![3, 1, 2]]);
    produce(&nodes[survivor], 0..50);
    assert_reads(&nodes[survivor], "--group alarm", 0..50);
    // It is given only the node that will be lost.
    let reader = Process::spawn(&mut nodes[coordinator].command("consume office --group plot"), "");
    wait_until("all is read", || reader.stdout().lines().count() >= 50);
    let members = json_of(&nodes[survivor], "groups describe plot")["members"].take();

    nodes[coordinator].kill();
    produce(&nodes[survivor], 50..100);
    wait_until("the rest is read", || reader.stdout().lines().count() >= 100);
    assert_eq!(json_of(&nodes[survivor], "groups describe plot")["members"], members);
    assert_numbers(&reader.terminate().success(), 0..100);
    assert_eq!(json_of(&nodes[survivor], "groups describe plot")["lag"], 0);
    assert_reads(&nodes[survivor], "--group alarm", 50..100);
}
