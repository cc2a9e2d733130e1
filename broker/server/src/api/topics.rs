//! CreateTopics and DeleteTopics.

use std::collections::BTreeMap;

use dormouse_net::FORCE_TAG;
use dormouse_node::{Error, MAX_TOPICS, Node, Operation, Resource, TopicSettings};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    BrokerId, CreateTopicsRequest, CreateTopicsResponse, DeleteTopicsRequest, DeleteTopicsResponse, TopicName,
};
use uuid::Uuid;

use super::Call;
use crate::codes::Denial;
use crate::fault::Fault;

/// Kafka's numbers for where a setting's value comes from.
const SET_ON_TOPIC: i8 = 1;
const DEFAULT: i8 = 5;
/// What one topic's result costs, with its settings or its reason.
const RESULT_BYTES: usize = 1536;

pub(super) async fn create_topics(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, node) = (call.decode::<CreateTopicsRequest>()?, &call.connection.node);
    let reserved = call.reserve(results_bytes(request.topics.len())?).await;
    let mut mentions = BTreeMap::<_, usize>::new();
    request.topics.iter().for_each(|topic| *mentions.entry(&topic.name).or_default() += 1);

    let mut response = CreateTopicsResponse::default();
    for topic in &request.topics {
        let created = match mentions.remove(&topic.name) {
            Some(1) => match call.connection.require_creation(&topic.name) {
                Ok(()) => create(node, topic, request.validate_only).await,
                Err(denial) => Err(denial),
            },
            Some(_) => Err(Denial::new(Code::InvalidRequest, "the request names the topic twice")),
            None => continue,
        };
        let refused = |denial: Denial| {
            CreatableTopicResult::default().with_error_code(denial.code).with_error_message(denial.message())
        };
        response.topics.push(created.unwrap_or_else(refused).with_name(topic.name.clone()));
    }
    call.respond(response, Some(reserved)).await
}

async fn create(
    node: &Node,
    topic: &CreatableTopic,
    validate_only: bool,
) -> Result<CreatableTopicResult, Denial> {
    let partition_count = partition_count(node, topic)?;
    node.check_new_topic(&topic.name, partition_count)?;
    let mut settings = TopicSettings::default();
    for setting in &topic.configs {
        settings.set(&setting.name, setting.value.as_deref().unwrap_or_default()).map_err(Error::from)?;
    }
    let describe = |(name, value, is_set): (&'static str, &str, bool)| {
        let source = if is_set { SET_ON_TOPIC } else { DEFAULT };
        CreatableTopicConfigs::default()
            .with_name(name.into())
            .with_value(Some(value.to_owned().into()))
            .with_config_source(source)
    };
    let result = CreatableTopicResult::default()
        .with_error_message(None)
        .with_configs(Some(settings.all().map(describe).collect()));
    let id = if validate_only {
        Uuid::nil()
    } else {
        node.create_topic(&topic.name, partition_count, settings).await?.id()
    };
    Ok(result.with_topic_id(id).with_num_partitions(partition_count as i32).with_replication_factor(1))
}

fn partition_count(node: &Node, topic: &CreatableTopic) -> Result<usize, Denial> {
    if topic.assignments.is_empty() {
        if !matches!(topic.replication_factor, -1 | 1) {
            return Err(Denial::new(
                Code::InvalidReplicationFactor,
                "this gateway is alone, so the replication factor must be 1",
            ));
        }
        return Ok(if topic.num_partitions == -1 {
            node.default_partitions()
        } else {
            topic.num_partitions.max(0) as usize
        });
    }
    if (topic.num_partitions, topic.replication_factor) != (-1, -1) {
        return Err(Denial::new(
            Code::InvalidRequest,
            "give either assignments, or a partition count and a replication factor",
        ));
    }
    let mut indexes: Vec<i32> =
        topic.assignments.iter().map(|assignment| assignment.partition_index).collect();
    indexes.sort_unstable();
    let are_here =
        topic.assignments.iter().all(|assignment| assignment.broker_ids == [BrokerId(node.id().0)]);
    if !are_here || !indexes.iter().copied().eq(0..indexes.len() as i32) {
        let reason =
            format!("partitions must be numbered from 0, and each assigned to broker {} alone", node.id());
        return Err(Denial::new(Code::InvalidReplicaAssignment, reason));
    }
    Ok(indexes.len())
}

pub(super) async fn delete_topics(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, node) = (call.decode::<DeleteTopicsRequest>()?, &call.connection.node);
    let reserved = call.reserve(results_bytes(request.topics.len() + request.topic_names.len())?).await;
    let force = request.unknown_tagged_fields.contains_key(&FORCE_TAG);
    let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));

    let mut response = DeleteTopicsResponse::default();
    for (name, id) in request.topics.into_iter().map(|topic| (topic.name, topic.topic_id)).chain(by_name) {
        let topic = match &name {
            Some(_) if !id.is_nil() => {
                Err(Denial::new(Code::InvalidRequest, "give either a topic's name or its id"))
            }
            Some(name) => (call.require(Operation::Describe, Resource::Topic(name)))
                .and(node.topic(name).ok_or_else(Denial::unknown_topic)),
            None => node
                .topics()
                .into_iter()
                .find(|topic| topic.id() == id)
                .ok_or(Denial::new(Code::UnknownTopicId, "there is no such topic")),
        };
        let mut result = DeletableTopicResult::default().with_name(name).with_topic_id(id);
        let deleted = async {
            let topic = topic?;
            call.require(Operation::Delete, Resource::Topic(topic.name()))?;
            (result.name, result.topic_id) = (Some(TopicName(topic.name().to_owned().into())), topic.id());
            node.delete_topic(topic, force).await.map_err(Denial::from)
        };
        if let Err(denial) = deleted.await {
            (result.error_code, result.error_message) = (denial.code, denial.message());
        }
        response.responses.push(result);
    }
    call.respond(response, Some(reserved)).await
}

fn results_bytes(topic_count: usize) -> Result<usize, Fault> {
    if topic_count > MAX_TOPICS {
        Err(Fault::Malformed("it names more than 1,024 topics"))
    } else {
        Ok(topic_count * RESULT_BYTES)
    }
}
