//! CreateTopics, CreatePartitions and DeleteTopics.

use dormouse_net::FORCE_TAG;
use dormouse_node::{Node, Operation, Replicas, Resource, Topic, TopicSettings};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::{CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest};
use uuid::Uuid;

use super::Call;
use super::configs::Entry;
use super::replicas::node_ids;
use super::results::{Results, once_each};
use crate::codes::Denial;
use crate::fault::Fault;

const NAMED_TWICE: &str = "the request names the topic twice";

/// A topic that has been made, or could be.
struct Created {
    id: Uuid,
    partition_count: usize,
    replication_factor: usize,
    settings: TopicSettings,
}

pub(super) async fn create_topics(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, version) = (call.decode::<CreateTopicsRequest>()?, call.head.version);
    let topics = once_each(&request.topics, |topic| &topic.name)?;
    let mut results = Results::begin(&mut call, topics.len(), version >= 5).await?;
    for (topic, is_repeated) in topics {
        let created = match is_repeated {
            true => Err(Denial::invalid(NAMED_TWICE)),
            false => create(&call, topic, request.validate_only).await,
        };
        results.output.string(Some(&topic.name));
        if version >= 7 {
            results.output.raw(created.as_ref().map_or(Uuid::nil(), |created| created.id).as_bytes());
        }
        let output = results.outcome(created.as_ref().err());
        match created {
            Ok(_)
                if version >= 5 && !call.allows(Operation::DescribeConfigs, Resource::Topic(&topic.name)) =>
            {
                let (tagged_fields, tag, size_bytes) = (1, 0, 2);
                output.i32(-1).i16(-1).length(Some(0)).raw(&[tagged_fields, tag, size_bytes]);
                output.i16(Code::TopicAuthorizationFailed.code());
                continue;
            }
            Ok(Created { partition_count, replication_factor, settings, .. }) if version >= 5 => {
                output
                    .i32(partition_count as i32)
                    .i16(replication_factor as i16)
                    .length(Some(settings.all().len()));
                settings.all().for_each(|setting| {
                    _ = Entry::of_topic(setting, replication_factor).write(output).no_tagged_fields()
                });
            }
            Err(_) if version >= 5 => _ = output.i32(-1).i16(-1).length(Some(0)),
            _ => {}
        }
        output.end_item();
    }
    results.send(call).await
}

async fn create(call: &Call<'_>, topic: &CreatableTopic, validate_only: bool) -> Result<Created, Denial> {
    let node = &call.connection.node;
    call.connection.require_creation(&topic.name)?;
    node.check_new_topic(&topic.name, 1)?;
    let mut settings = TopicSettings::default();
    for setting in &topic.configs {
        let no_value = || Denial::new(Code::InvalidConfig, "each setting needs a value");
        settings.set(&setting.name, setting.value.as_deref().ok_or_else(no_value)?)?;
    }
    let (partition_count, replicas) = layout(node, topic)?;
    node.check_new_topic(&topic.name, partition_count)?;
    let replication_factor = node.check_placement(partition_count, &replicas)?;
    settings.check_factor(replication_factor)?;
    let id = if validate_only {
        Uuid::nil()
    } else {
        let created = node.create_topic_on(&topic.name, partition_count, replicas, settings.clone()).await;
        created.map_err(Denial::of_change)?.id()
    };
    Ok(Created { id, partition_count, replication_factor, settings })
}

fn layout(node: &Node, topic: &CreatableTopic) -> Result<(usize, Replicas), Denial> {
    if topic.assignments.is_empty() {
        let count = if topic.num_partitions == -1 {
            node.default_partitions()
        } else {
            topic.num_partitions.max(0) as usize
        };
        let replicas = match topic.replication_factor {
            -1 => Replicas::Default,
            factor => Replicas::Factor(factor.max(0) as usize),
        };
        // Kafka looks at the factor before the number of partitions.
        return Ok(node.check_placement(0, &replicas).map(|_| (count, replicas))?);
    }
    if (topic.num_partitions, topic.replication_factor) != (-1, -1) {
        return Err(Denial::new(
            Code::InvalidRequest,
            "give either assignments, or a partition count and a replication factor",
        ));
    }
    let mut assignments: Vec<_> = topic.assignments.iter().collect();
    assignments.sort_unstable_by_key(|assignment| assignment.partition_index);
    if !assignments.iter().map(|assignment| assignment.partition_index).eq(0..assignments.len() as i32) {
        return Err(Denial::new(Code::InvalidReplicaAssignment, "partitions must be numbered from 0"));
    }
    Ok((
        assignments.len(),
        Replicas::Assigned(assignments.iter().map(|it| node_ids(&it.broker_ids)).collect()),
    ))
}

pub(super) async fn create_partitions(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, version) = (call.decode::<CreatePartitionsRequest>()?, call.head.version);
    let topics = once_each(&request.topics, |topic| &topic.name)?;
    let mut results = Results::begin(&mut call, topics.len(), version >= 2).await?;
    for (topic, is_repeated) in topics {
        let grown = match is_repeated {
            true => Err(Denial::invalid(NAMED_TWICE)),
            false => grow(&call, topic, request.validate_only).await,
        };
        results.output.string(Some(&topic.name));
        results.outcome(grown.as_ref().err()).end_item();
    }
    results.send(call).await
}

async fn grow(call: &Call<'_>, wanted: &CreatePartitionsTopic, validate_only: bool) -> Result<(), Denial> {
    let node = &call.connection.node;
    call.require(Operation::Alter, Resource::Topic(&wanted.name))?;
    let topic = node.topic(&wanted.name).ok_or_else(Denial::unknown_topic)?;
    let partition_count = wanted.count.max(0) as usize;
    node.check_growth(&topic, partition_count)?;
    let replicas = match &wanted.assignments {
        Some(assignments) => {
            Replicas::Assigned(assignments.iter().map(|it| node_ids(&it.broker_ids)).collect())
        }
        None => Replicas::Factor(topic.replication_factor()),
    };
    if node.check_placement(partition_count - topic.partitions().len(), &replicas)?
        != topic.replication_factor()
    {
        return Err(Denial::new(
            Code::InvalidReplicaAssignment,
            "new partitions need as many replicas as the others have",
        ));
    }
    if !validate_only {
        node.add_partitions_on(&topic, partition_count, replicas).await.map_err(Denial::of_change)?;
    }
    Ok(())
}

pub(super) async fn delete_topics(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, version) = (call.decode::<DeleteTopicsRequest>()?, call.head.version);
    let force = request.unknown_tagged_fields.contains_key(&FORCE_TAG);
    let by_name = request.topic_names.iter().map(|name| (Some(&*name.0), Uuid::nil()));
    let named: Vec<_> = request
        .topics
        .iter()
        .map(|it| (it.name.as_ref().map(|name| &*name.0), it.topic_id))
        .chain(by_name)
        .collect();
    let topics = once_each(&named, |&named| named)?;
    let mut results = Results::begin(&mut call, topics.len(), version >= 4).await?;
    for (&(name, id), is_repeated) in topics {
        let found = if is_repeated { Err(Denial::invalid(NAMED_TWICE)) } else { find(&call, name, id) };
        let deleted = match found.clone() {
            Ok(topic) => call.connection.node.delete_topic(topic, force).await.map_err(Denial::of_change),
            Err(denial) => Err(denial),
        };
        let (name, id) = found.as_ref().map_or((name, id), |topic| (Some(topic.name()), topic.id()));
        results.output.string(name);
        if version >= 6 {
            results.output.raw(id.as_bytes());
        }
        match version {
            5.. => results.outcome(deleted.as_ref().err()).end_item(),
            _ => results.output.i16(deleted.err().map_or(0, |denial| denial.code)).end_item(),
        }
    }
    results.send(call).await
}

/// The topic that the client names, if it may delete it.
fn find(call: &Call<'_>, name: Option<&str>, id: Uuid) -> Result<Topic, Denial> {
    let node = &call.connection.node;
    let topic = match (name, id.is_nil()) {
        (Some(name), true) => {
            call.require(Operation::Describe, Resource::Topic(name))?;
            node.topic(name).ok_or_else(Denial::unknown_topic)?
        }
        (None, false) => (node.topics().into_iter().find(|topic| topic.id() == id))
            .ok_or(Denial::new(Code::UnknownTopicId, "there is no such topic"))?,
        _ => return Err(Denial::invalid("give either a topic's name or its id")),
    };
    call.require(Operation::Delete, Resource::Topic(topic.name())).map(|()| topic)
}
