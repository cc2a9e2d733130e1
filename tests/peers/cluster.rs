//! Kafka's tools for replicas and leaders, against three gateways.

use std::fs;

use dormouse_harness::{Client, Gateway, Gateways, run};
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::{AlterPartitionReassignmentsRequest, TopicName};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::DORMOUSE;
use crate::tools::{assert_shows, tool, try_tool};

const REASSIGN: &str = "reassign.ReassignPartitionsCommand";

fn three_nodes() -> Gateways {
    Gateways::new([(); 3].map(|()| Gateway::new(DORMOUSE))).started()
}

/// Sorted.
fn replicas(node: &Gateway, topic: &str, partition: i32) -> Vec<i32> {
    let partition = Client::connect(node.address()).partition(topic, partition).unwrap();
    let mut replicas: Vec<_> = partition.replica_nodes.iter().map(|node| node.0).collect();
    replicas.sort_unstable();
    replicas
}

#[test]
fn kafkas_tool_moves_replicas_and_cancels_a_move() {
    let (mut nodes, file) = (three_nodes(), NamedTempFile::new().unwrap());
    let path = file.path().display();
    tool(&nodes[1], "TopicCommand", "--create --topic t --replica-assignment 1:3,3:1");
    let lines: String = (0..100).map(|number| format!("{number}:{number}\n")).collect();
    run(&mut nodes[1].command("produce t --key-separator :"), &lines).success();

    fs::write(&file, json!({"version": 1, "topics": [{"topic": "t"}]}).to_string()).unwrap();
    let generated =
        tool(&nodes[2], REASSIGN, &format!("--generate --topics-to-move-json-file {path} --broker-list 1,2"));
    let (_, proposed) = generated.split_once("Proposed partition reassignment configuration").unwrap();
    let with_plan =
        |node: &Gateway, action| tool(node, REASSIGN, &format!("--{action} --reassignment-json-file {path}"));
    fs::write(&file, proposed).unwrap();
    assert_shows(
        with_plan(&nodes[2], "execute"),
        &["Successfully started partition reassignments for t-0,t-1"],
    );
    nodes.settle();
    assert_shows(with_plan(&nodes[3], "verify"), &["t-0 is completed", "t-1 is completed"]);
    assert_eq!([0, 1].map(|partition| replicas(&nodes[1], "t", partition)), [[1, 2]; 2]);

    // A move to a node that is down cannot finish. The tool will not start one, so a plain request does.
    nodes[3].kill();
    nodes[1].wait_for_cluster("the loss is noticed", |report, _| report["nodes"][2]["state"] == "down");
    let back = ReassignablePartition::default().with_replicas(Some(vec![1.into(), 3.into()]));
    let topic = ReassignableTopic::default().with_name(TopicName("t".into())).with_partitions(vec![back]);
    Client::connect(nodes[1].address())
        .call(&AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]), 0);
    assert_shows(tool(&nodes[1], REASSIGN, "--list"), &["t-0: replicas:", "adding: 3. removing: 2."]);
    assert_shows(with_plan(&nodes[1], "cancel"), &["Successfully cancelled partition reassignment for: t-0"]);
    assert_eq!([0, 1].map(|partition| replicas(&nodes[1], "t", partition)), [[1, 2]; 2]);
    assert_eq!(run(&mut nodes[2].command("consume t --exit-at-end"), "").success().lines().count(), 100);
}

#[test]
fn kafkas_tools_set_replication_factors_and_elect_leaders() {
    let mut nodes = three_nodes();
    tool(&nodes[1], "TopicCommand", "--create --topic usual");
    tool(
        &nodes[2],
        "TopicCommand",
        "--create --topic pair --replication-factor 2 --config min.insync.replicas=1",
    );
    let refused = try_tool(&nodes[3], "TopicCommand", "--create --topic many --replication-factor 4");
    refused.failure(&["InvalidReplicationFactorException"]);
    assert_eq!((replicas(&nodes[2], "usual", 0).len(), replicas(&nodes[2], "pair", 0).len()), (3, 2));
    let elect = |node: &Gateway, arguments| tool(node, "LeaderElectionCommand", arguments);
    assert_shows(
        elect(&nodes[3], "--election-type preferred --topic usual --partition 0"),
        &["Valid replica already elected for partitions usual-0"],
    );

    // The leader of `pair` takes a record that its follower lacks, and is lost.
    let pair = Client::connect(nodes[2].address()).partition("pair", 0).unwrap().replica_nodes;
    let (leader, follower) = (pair[0].0, pair[1].0);
    let third = 6 - leader - follower;
    run(&mut nodes[third].command("produce pair"), "kept\n").success();
    nodes[follower].terminate().success();
    run(&mut nodes[third].command("produce pair"), "lost\n").success();
    assert_shows(
        tool(&nodes[third], "TopicCommand", "--describe --under-replicated-partitions"),
        &[
            "Topic: usual Partition: 0",
            &format!("Leader: {leader} Replicas: {leader},{follower} Isr: {leader} "),
        ],
    );
    nodes[leader].terminate().success();
    nodes[follower].restart();
    nodes[third].wait_for_cluster("the partition has no leader", |report, _| {
        report["offline"] == 1 && report["nodes"][follower as usize - 1]["state"] == "up"
    });
    assert_shows(
        elect(&nodes[third], "--election-type unclean --all-topic-partitions"),
        &["Successfully completed leader election (UNCLEAN) for partitions pair-0"],
    );
    assert_eq!(run(&mut nodes[third].command("consume pair --exit-at-end"), "").success(), "kept\n");

    nodes[leader].restart();
    nodes.settle();
    // The cluster does the same by itself after a few seconds, so the tool may find nothing to do.
    elect(&nodes[third], "--election-type preferred --all-topic-partitions");
    let mut client = Client::connect(nodes[third].address());
    assert_eq!(client.partition("pair", 0).unwrap().leader_id.0, leader);
    assert_eq!(run(&mut nodes[third].command("consume pair --exit-at-end"), "").success(), "kept\n");
}
