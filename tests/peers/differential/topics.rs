//! Requests that make, grow and delete topics.

use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::{BrokerId, CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest};

use super::configs::{is_comparable, setting};
use super::side::Side;

pub fn replicas(side: &mut Side) -> Vec<BrokerId> {
    side.mostly(&[1][..], &[&[], &[2], &[1, 1]]).iter().map(|&id| BrokerId(id)).collect()
}

pub fn create_topics(side: &mut Side, version: i16) {
    let topics = side.some(|side| {
        let topic = CreatableTopic::default().with_name(side.passing_topic());
        // Kafka chooses among several faults in its own order, so a topic has those of only one kind.
        match side.random.u8(..4) {
            0 => topic.with_num_partitions(side.pick(&[-1, 1, 3, 0, -2])).with_replication_factor(1),
            1 => topic.with_num_partitions(2).with_replication_factor(side.pick(&[-1, 1, 0, 2, -2])),
            2 => {
                let assign = |side: &mut Side, index| {
                    CreatableReplicaAssignment::default()
                        .with_partition_index(side.mostly(index, &[0, 5]))
                        .with_broker_ids(replicas(side))
                };
                let assignments = (0..2).map(|index| assign(side, index)).collect();
                topic
                    .with_num_partitions(side.mostly(-1, &[2]))
                    .with_replication_factor(-1)
                    .with_assignments(assignments)
            }
            _ => {
                let (name, value) = setting(side);
                let config = CreatableTopicConfig::default().with_name(name).with_value(value);
                topic.with_num_partitions(1).with_replication_factor(1).with_configs(vec![config])
            }
        }
    });
    let request = CreateTopicsRequest::default().with_topics(topics).with_timeout_ms(30_000);
    let validate_only = side.mostly(false, &[true]);
    side.ask_and_mask(&request.with_validate_only(validate_only), version, |response| {
        for topic in &mut response.topics {
            topic.topic_id = if validate_only { Default::default() } else { topic.topic_id };
            topic
                .configs
                .iter_mut()
                .for_each(|configs| configs.retain(|it| is_comparable(&it.name, it.config_source)));
        }
    });
}

pub fn create_partitions(side: &mut Side, version: i16) {
    let topics = side.some(|side| {
        let assignments =
            side.some(|side| CreatePartitionsAssignment::default().with_broker_ids(replicas(side)));
        CreatePartitionsTopic::default()
            .with_name(side.passing_topic())
            .with_count(side.random.i32(-1..7))
            .with_assignments(side.pick(&[None, None, Some(assignments)]))
    });
    let request = CreatePartitionsRequest::default().with_topics(topics).with_timeout_ms(30_000);
    let validate_only = side.mostly(false, &[true]);
    side.ask(&request.with_validate_only(validate_only), version);
}

pub fn delete_topics(side: &mut Side, version: i16) {
    let (mut request, existing) = (DeleteTopicsRequest::default().with_timeout_ms(30_000), side.topics());
    let names = side.some(Side::passing_topic);
    if version < 6 {
        request.topic_names = names;
    } else {
        let is_by_id = side.random.bool();
        for name in names {
            let id =
                existing.iter().find(|topic| topic.name.as_ref() == Some(&name)).map(|topic| topic.topic_id);
            let id = id.unwrap_or("00000000-0000-0000-0000-000000000007".parse().unwrap());
            let (has_name, has_id) = side.mostly((!is_by_id, is_by_id), &[(true, true), (false, false)]);
            let topic = DeleteTopicState::default().with_name(has_name.then_some(name));
            let topic = topic.with_topic_id(if has_id { id } else { Default::default() });
            // Kafka gives each repeat of a malformed entry its own answer.
            if has_name != has_id || !request.topics.contains(&topic) {
                request.topics.push(topic);
            }
        }
    }
    side.ask(&request, version);
}
