//! OffsetCommit, OffsetFetch and OffsetDelete.

use std::collections::{BTreeMap, BTreeSet};

use dormouse_node::{Operation, Resource};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse, OffsetFetchRequest,
    OffsetFetchResponse,
};

use super::{Found, code_of, settled};
use crate::api::Call;
use crate::fault::Fault;
use crate::groups::{Committed, Committer, Coordinator, PartitionId, text};

/// Kafka's default.
const MAX_METADATA_BYTES: usize = 4096;
/// What an offset takes in an answer, beside its metadata.
const ANSWER_BYTES: usize = 200;
/// The first versions of OffsetFetch that have an error for the whole group, and several groups.
const GROUP_ERROR_VERSION: i16 = 2;
const BATCHED_VERSION: i16 = 8;

/// The partition that a request names, if the client may read it.
fn readable(call: &Call<'_>, topic: &str, index: i32) -> Result<PartitionId, Code> {
    call.check_topic(Operation::Read, topic)?;
    let topic = call.connection.node.topic(topic).filter(|topic| topic.partition(index).is_some());
    Ok((topic.ok_or(Code::UnknownTopicOrPartition)?.id(), index))
}

pub(super) async fn offset_commit(mut call: Call<'_>) -> Result<(), Fault> {
    let request: OffsetCommitRequest = call.decode()?;
    let found = call.connection.groups.coordinator_with_room().await;
    let allowed = call.check_group(Operation::Read, &request.group_id);
    let (mut offsets, mut response) = (BTreeMap::new(), OffsetCommitResponse::default());
    for topic in &request.topics {
        let mut answers = OffsetCommitResponseTopic::default().with_name(topic.name.clone());
        for wanted in &topic.partitions {
            let metadata = wanted.committed_metadata.as_deref().unwrap_or_default();
            let taken = allowed.and_then(|()| {
                let partition = readable(&call, &topic.name, wanted.partition_index)?;
                if metadata.len() > MAX_METADATA_BYTES {
                    return Err(Code::OffsetMetadataTooLarge);
                }
                let (offset, leader_epoch) = (wanted.committed_offset, wanted.committed_leader_epoch);
                Ok(offsets
                    .insert(partition, Committed { offset, leader_epoch, metadata: metadata.to_owned() }))
            });
            let answer =
                OffsetCommitResponsePartition::default().with_partition_index(wanted.partition_index);
            answers.partitions.push(answer.with_error_code(code_of(&taken)));
        }
        response.topics.push(answers);
    }
    // As in Kafka, the group's verdict covers the partitions that exist, whatever their metadata.
    let answers = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
    let mut open: Vec<_> =
        answers.filter(|it| [0, Code::OffsetMetadataTooLarge.code()].contains(&it.error_code)).collect();
    if !open.is_empty() {
        let who = Committer {
            member: &request.member_id,
            instance: request.group_instance_id.as_deref(),
            epoch: request.generation_id_or_member_epoch,
            version: call.head.version,
        };
        let retention_ms = request.retention_time_ms.try_into().ok();
        let committed =
            found.clone().and_then(|it| it.commit(&request.group_id, who, &offsets, retention_ms));
        if let Err(code) = settled(&found).await.and(committed) {
            open.iter_mut().for_each(|answer| answer.error_code = code.code());
        }
    }
    call.respond(response, None).await
}

/// No offset waits on a transaction, so every one is stable, as `require_stable` asks.
pub(super) async fn offset_fetch(mut call: Call<'_>) -> Result<(), Fault> {
    let (OffsetFetchRequest { group_id, topics, mut groups, .. }, version) =
        (call.decode()?, call.head.version);
    if version < BATCHED_VERSION {
        let topics = topics.map(|topics| {
            let each = topics.into_iter().map(|topic| (topic.name, topic.partition_indexes));
            let new = OffsetFetchRequestTopics::default;
            each.map(|(name, indexes)| new().with_name(name).with_partition_indexes(indexes)).collect()
        });
        groups.push(OffsetFetchRequestGroup::default().with_group_id(group_id).with_topics(topics));
    }
    drop_repeats(&mut groups);
    let found = call.connection.groups.coordinator().await;
    let size = |group| found.as_ref().map_or(0, |coordinator| answer_bytes(&call, coordinator, group));
    let bytes = groups.iter().map(size).sum::<usize>();
    let reserved = call.reserve(bytes + call.grant.bytes()).await;
    let fetched: Vec<_> = groups.iter().map(|group| fetch(&call, &found, group)).collect();
    let outcome = settled(&found).await;
    let mut response = OffsetFetchResponse::default();
    for (group, fetched) in groups.into_iter().zip(fetched) {
        let answer = OffsetFetchResponseGroup::default().with_group_id(group.group_id);
        response.groups.push(match fetched.and_then(|topics| outcome.map(|()| topics)) {
            Ok(topics) => answer.with_topics(topics),
            Err(code) if version >= GROUP_ERROR_VERSION => answer.with_error_code(code.code()),
            Err(code) => {
                let topics = group.topics.iter().flatten();
                answer.with_topics(topics.map(|topic| answer_each(topic, &|_| Err(code))).collect())
            }
        });
    }
    if let Some(only) = response.groups.pop_if(|_| version < BATCHED_VERSION) {
        response.error_code = only.error_code;
        response.topics = only.topics.into_iter().map(unbatched).collect();
    }
    call.respond(response, Some(reserved)).await
}

/// What the offsets that are asked for take in an answer.
fn answer_bytes(call: &Call<'_>, coordinator: &Coordinator, request: &OffsetFetchRequestGroup) -> usize {
    let (name, size) = (&**request.group_id, |it: Committed| ANSWER_BYTES + 2 * it.metadata.len());
    let topic_bytes = |wanted: &OffsetFetchRequestTopics| {
        let id = call.connection.node.topic(&wanted.name)?.id();
        let offsets =
            wanted.partition_indexes.iter().filter_map(|&index| coordinator.offset(name, (id, index)));
        Some(offsets.map(size).sum::<usize>())
    };
    match &request.topics {
        _ if !call.allows(Operation::Describe, Resource::Group(name)) => 0,
        Some(topics) => topics.iter().filter_map(topic_bytes).sum(),
        None => coordinator.offsets(name).into_values().map(size).sum(),
    }
}

/// Or a short request could ask for the same long metadata thousands of times.
fn drop_repeats(groups: &mut Vec<OffsetFetchRequestGroup>) {
    let mut names = BTreeSet::new();
    groups.retain(|group| names.insert(group.group_id.clone()));
    for topics in groups.iter_mut().filter_map(|group| group.topics.as_mut()) {
        let mut seen = BTreeSet::new();
        for OffsetFetchRequestTopics { name, partition_indexes, .. } in topics {
            partition_indexes.retain(|&index| seen.insert((name.clone(), index)));
        }
    }
}

fn fetch(
    call: &Call<'_>,
    found: &Found,
    request: &OffsetFetchRequestGroup,
) -> Result<Vec<OffsetFetchResponseTopics>, Code> {
    let (name, node) = (&**request.group_id, &call.connection.node);
    let coordinator = call.enter(found, Operation::Describe, name)?;
    if let Some(group) = coordinator.groups().get(name) {
        group.check_fetch(request.member_id.as_deref(), request.member_epoch)?;
    }
    let Some(topics) = &request.topics else { return Ok(fetch_all(call, coordinator, name)) };
    let answer = |wanted: &OffsetFetchRequestTopics| {
        let allowed = call.check_topic(Operation::Describe, &wanted.name);
        let topic = node.topic(&wanted.name).map(|topic| topic.id());
        answer_each(wanted, &|index| {
            allowed.map(|()| topic.and_then(|id| coordinator.offset(name, (id, index))))
        })
    };
    Ok(topics.iter().map(answer).collect())
}

fn fetch_all(call: &Call<'_>, coordinator: &Coordinator, name: &str) -> Vec<OffsetFetchResponseTopics> {
    let (known, mut answers) = (coordinator.topics(), Vec::<OffsetFetchResponseTopics>::new());
    for ((id, index), committed) in coordinator.offsets(name) {
        let is_visible = |name: &&str| call.allows(Operation::Describe, Resource::Topic(name));
        let Some(topic) = known.get(&id).map(|topic| topic.name()).filter(is_visible) else { continue };
        let last = answers.pop_if(|last| &**last.name == topic);
        let mut last = last.unwrap_or_else(|| OffsetFetchResponseTopics::default().with_name(text(topic)));
        last.partitions.push(answer_one(index, Ok(Some(committed))));
        answers.push(last);
    }
    answers
}

fn answer_each(
    topic: &OffsetFetchRequestTopics,
    look_up: &dyn Fn(i32) -> Result<Option<Committed>, Code>,
) -> OffsetFetchResponseTopics {
    let partitions = topic.partition_indexes.iter().map(|&index| answer_one(index, look_up(index)));
    OffsetFetchResponseTopics::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
}

fn answer_one(index: i32, found: Result<Option<Committed>, Code>) -> OffsetFetchResponsePartitions {
    let (code, none) = (code_of(&found), Committed { offset: -1, leader_epoch: -1, metadata: String::new() });
    let Committed { offset, leader_epoch, metadata } = found.ok().flatten().unwrap_or(none);
    OffsetFetchResponsePartitions::default()
        .with_partition_index(index)
        .with_error_code(code)
        .with_committed_offset(offset)
        .with_committed_leader_epoch(leader_epoch)
        .with_metadata(Some(metadata.into()))
}

fn unbatched(topic: OffsetFetchResponseTopics) -> OffsetFetchResponseTopic {
    let partitions = topic.partitions.into_iter().map(|partition| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(partition.partition_index)
            .with_committed_offset(partition.committed_offset)
            .with_committed_leader_epoch(partition.committed_leader_epoch)
            .with_metadata(partition.metadata)
            .with_error_code(partition.error_code)
    });
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}

pub(super) async fn offset_delete(mut call: Call<'_>) -> Result<(), Fault> {
    let request: OffsetDeleteRequest = call.decode()?;
    let found = call.coordinator_of(Operation::Delete, &request.group_id).await;
    let deleted = found.clone().and_then(|coordinator| delete(&call, &coordinator, &request));
    let response = match settled(&found).await.and(deleted) {
        Ok(topics) => OffsetDeleteResponse::default().with_topics(topics),
        Err(code) => OffsetDeleteResponse::default().with_error_code(code.code()),
    };
    call.respond(response, None).await
}

fn delete(
    call: &Call<'_>,
    coordinator: &Coordinator,
    request: &OffsetDeleteRequest,
) -> Result<Vec<OffsetDeleteResponseTopic>, Code> {
    let (groups, mut doomed, mut answers) = (coordinator.groups(), Vec::new(), Vec::new());
    let group = groups.get(&**request.group_id).ok_or(Code::GroupIdNotFound)?;
    let [_, protocol_type, _] = group.labels();
    if !group.is_empty() && protocol_type != "consumer" {
        return Err(Code::NonEmptyGroup);
    }
    let subscribed = group.topics();
    for topic in &request.topics {
        let is_read = subscribed.as_ref().is_none_or(|names| names.contains(&**topic.name));
        let partitions = topic.partitions.iter().map(|wanted| {
            let outcome = match readable(call, &topic.name, wanted.partition_index) {
                Ok(_) if is_read => Err(Code::GroupSubscribedToTopic),
                found => found.map(|partition| doomed.push(partition)),
            };
            let answer =
                OffsetDeleteResponsePartition::default().with_partition_index(wanted.partition_index);
            answer.with_error_code(code_of(&outcome))
        });
        let answer = OffsetDeleteResponseTopic::default().with_name(topic.name.clone());
        answers.push(answer.with_partitions(partitions.collect()));
    }
    drop(groups);
    coordinator.delete_offsets(&request.group_id, doomed);
    Ok(answers)
}
