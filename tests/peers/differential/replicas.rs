//! Requests that elect leaders and move replicas. A lone broker has nowhere to move them, but must say so alike.

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, ElectLeadersRequest, ListPartitionReassignmentsRequest,
};

use super::side::Side;
use super::topics::replicas;

pub fn elect_leaders(side: &mut Side, version: i16) {
    let topics = side.partitions(
        |_, _, index| index,
        |name, indexes| TopicPartitions::default().with_topic(name).with_partitions(indexes),
    );
    let request = ElectLeadersRequest::default()
        .with_election_type(if version >= 1 { side.pick(&[0, 0, 0, 1, 1, 2]) } else { 0 })
        .with_topic_partitions(side.mostly(Some(topics), &[None]));
    let prefix = side.prefix();
    side.ask_and_mask(&request, version, |response| {
        response.replica_election_results.retain(|result| result.topic.starts_with(&prefix));
    });
}

pub fn alter_partition_reassignments(side: &mut Side, version: i16) {
    let topics = side.partitions(
        |side, _, index| {
            let replicas = Some(replicas(side));
            ReassignablePartition::default()
                .with_partition_index(index)
                .with_replicas(side.mostly(replicas, &[None]))
        },
        |name, partitions| ReassignableTopic::default().with_name(name).with_partitions(partitions),
    );
    side.ask(&AlterPartitionReassignmentsRequest::default().with_topics(topics), version);
}

pub fn list_partition_reassignments(side: &mut Side, version: i16) {
    let topics = side.partitions(
        |_, _, index| index,
        |name, indexes| {
            ListPartitionReassignmentsTopics::default().with_name(name).with_partition_indexes(indexes)
        },
    );
    let topics = side.mostly(Some(topics), &[None]);
    side.ask(&ListPartitionReassignmentsRequest::default().with_topics(topics), version);
}
