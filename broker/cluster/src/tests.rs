use std::collections::BTreeMap;

use dormouse_base::{LeaderEpoch, LogId, NodeId, Offset};
use uuid::Uuid;

use crate::*;

fn nodes<const N: usize>(ids: [i32; N]) -> Vec<NodeId> {
    ids.map(NodeId).into()
}

fn start(node: i32, incarnation: Incarnation) -> Command {
    Command::NodeStarted(Start { node: NodeId(node), incarnation, ..Start::default() })
}

fn join(metadata: &mut Metadata, node: i32) {
    metadata.apply(Command::AddNode(NodeId(node), format!("pi-{node}:9092"))).unwrap();
    metadata.apply(start(node, 0)).unwrap();
}

/// Carries out a plan, with every replica catching up at once.
fn carry_out(metadata: &mut Metadata, plan: fn(&Metadata) -> Moves) -> usize {
    let moves = plan(metadata);
    let count = moves.len();
    metadata.apply(Command::Move { moves, is_assigned: false }).unwrap();
    let sets = metadata.leaderships().map(|it| (it.log, it.version, it.replicas.clone())).collect();
    metadata.apply(Command::SetInSync(sets)).unwrap();
    count
}

fn cluster(size: i32) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.keep_only(NodeId(1), NodeId(1), false);
    (2..=size).for_each(|node| join(&mut metadata, node));
    carry_out(&mut metadata, Metadata::needed_moves);
    metadata
}

fn create(metadata: &Metadata, name: &str, partitions: usize, wanted: Replicas) -> Command {
    let first_log = LogId(metadata.last_log.0 + 1);
    Command::CreateTopic {
        name: name.into(),
        id: Uuid::from_u128(first_log.0.into()),
        first_log,
        replicas: metadata.place(partitions, &wanted).unwrap(),
        has_default_factor: wanted == Replicas::Default,
        settings: TopicSettings::default(),
    }
}

fn with_topic(size: i32, partitions: usize) -> Metadata {
    let mut metadata = cluster(size);
    metadata.apply(create(&metadata, "a", partitions, Replicas::Default)).unwrap();
    metadata
}

fn first(metadata: &Metadata) -> (Option<i32>, Vec<NodeId>) {
    let Leadership { leader, in_sync, .. } = &metadata.topics["a"].partitions[0];
    (leader.map(|node| node.0), in_sync.clone())
}

/// How many of topic a's replicas each node holds, and how many it should lead.
fn shares(metadata: &Metadata) -> Vec<(usize, usize)> {
    let mut shares = BTreeMap::<_, (usize, usize)>::new();
    for leadership in &metadata.topics["a"].partitions {
        leadership.replicas.iter().for_each(|node| shares.entry(node).or_default().0 += 1);
        shares.entry(&leadership.replicas[0]).or_default().1 += 1;
    }
    shares.into_values().collect()
}

#[test]
fn a_refused_command_changes_nothing() {
    let mut metadata = with_topic(1, 2);
    let topic = |name, partitions| create(&metadata, name, partitions, Replicas::Default);
    let grow = |first_index, first_log, partitions| Command::AddPartitions {
        id: Uuid::from_u128(1),
        first_index,
        first_log: LogId(first_log),
        replicas: vec![nodes([1]); partitions],
    };
    let changes = vec![("min.insync.replicas".into(), Some("2".into()))];
    let commands = [
        (topic("a", 1), "already exists"),
        (topic("../b", 1), "a topic's name"),
        (topic("__dormouse_uplink", 1), "a topic's name"),
        (topic("b", 0), "at least one partition"),
        (topic("b", MAX_PARTITIONS - 1), "at most"),
        (create(&cluster(1), "b", 1, Replicas::Default), "has changed"),
        (grow(1, 3, 1), "only be raised"),
        (grow(3, 3, 1), "has changed"),
        (grow(2, 2, 1), "has changed"),
        (grow(2, 3, MAX_PARTITIONS - 1), "at most"),
        (Command::AlterTopic { id: Uuid::from_u128(1), changes }, "min.insync.replicas"),
        (Command::DeleteTopic(Uuid::nil()), "no such topic"),
        (Command::ReserveProducerIds(-1..5), "has changed"),
        (start(2, 0), "not in the cluster"),
        (Command::AddNode(NodeId(1), "elsewhere:1".into()), "already in the cluster"),
        (Command::RemoveNode(NodeId(1)), "the last one"),
        (Command::Move { moves: vec![(LogId(1), nodes([2]))], is_assigned: true }, "not in the cluster"),
    ];
    let before = metadata.clone();
    for (command, reason) in commands {
        let refusal = metadata.apply(decode(&encode(&command)).unwrap()).unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
        assert_eq!(metadata, before);
    }
    assert_eq!(decode::<Metadata>(&encode(&metadata)).unwrap(), before);
    assert!(decode::<Command>(&[2, 0]).is_err());
}

#[test]
fn only_a_replica_in_sync_is_elected_unless_a_user_insists() {
    let mut metadata = with_topic(3, 1);
    let mut step = |command| {
        metadata.apply(command).unwrap();
        first(&metadata)
    };
    assert_eq!(step(Command::SetUp(NodeId(1), false)), (Some(2), nodes([2, 3])));
    assert_eq!(step(Command::SetUp(NodeId(2), false)), (Some(3), nodes([2, 3])));
    assert_eq!(step(start(1, 0)), (Some(3), nodes([2, 3])));
    assert_eq!(step(Command::Elect(vec![(LogId(1), LeaderEpoch(2), NodeId(1))])), (Some(3), nodes([2, 3])));
    assert_eq!(step(Command::SetUp(NodeId(3), false)), (None, nodes([2, 3])));
    assert_eq!(step(start(3, 7)), (None, nodes([2])), "it was wiped");
    assert_eq!(step(Command::ElectUnclean(vec![LogId(1)])), (Some(1), nodes([1])));
    assert_eq!(metadata.topics["a"].partitions[0].floor, Offset(1 << 40));
}

#[test]
fn a_proposal_from_before_a_wipe_cannot_put_the_wiped_node_in_sync() {
    let mut metadata = with_topic(3, 1);
    metadata.apply(Command::SetInSync(vec![(LogId(1), 0, nodes([1, 2]))])).unwrap();
    metadata.apply(start(3, 7)).unwrap();
    metadata.apply(Command::SetInSync(vec![(LogId(1), 1, nodes([1, 2, 3]))])).unwrap();
    assert_eq!(first(&metadata), (Some(1), nodes([1, 2])));
}

#[test]
fn replicas_and_leaders_follow_the_cluster_as_it_grows_and_shrinks() {
    let mut metadata = with_topic(1, 12);
    metadata.apply(create(&metadata, "local", 1, Replicas::Factor(1))).unwrap();
    (2..=3).for_each(|node| join(&mut metadata, node));
    metadata.apply(Command::Move { moves: metadata.needed_moves(), is_assigned: false }).unwrap();
    assert_eq!(metadata.topics["a"].partitions[0].min_in_sync(None), 1, "writes go on during the copy");
    assert_eq!(carry_out(&mut metadata, Metadata::needed_moves), 0);
    assert_eq!(shares(&metadata), [(12, 4); 3]);
    assert_eq!(metadata.coordination.in_sync.len(), 3);
    assert_eq!(metadata.topics["local"].partitions[0].replicas, nodes([1]));

    join(&mut metadata, 4);
    assert_eq!(carry_out(&mut metadata, Metadata::needed_moves), 0);
    carry_out(&mut metadata, Metadata::balancing_moves);
    assert!(shares(&metadata).iter().all(|(held, led)| (8..=10).contains(held) && (2..=4).contains(led)));
    assert_eq!(carry_out(&mut metadata, Metadata::balancing_moves), 0);

    metadata.apply(Command::RemoveNode(NodeId(1))).unwrap();
    assert_eq!(metadata.apply(Command::ForgetNode(NodeId(1))), Err(Refusal::Stale));
    carry_out(&mut metadata, Metadata::needed_moves);
    metadata.apply(Command::ForgetNode(NodeId(1))).unwrap();
    assert!(metadata.leaderships().all(|it| it.leader.is_some_and(|node| node.0 > 1)));
    assert!(shares(&metadata).iter().all(|&(held, _)| held == 12));
}
