//! ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use std::collections::BTreeSet;

use bytes::Bytes;
use dormouse_base::Grant;
use dormouse_net::ALL_GROUPS_TAG;
use dormouse_node::{Operation, Resource};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DeleteGroupsRequest, DeleteGroupsResponse,
    DescribeGroupsRequest, DescribeGroupsResponse, GroupId, ListGroupsRequest, ListGroupsResponse,
    consumer_group_describe_response as described,
};

use super::{Found, code_of, settled};
use crate::api::Call;
use crate::fault::Fault;
use crate::groups::classic::{self, Classic};
use crate::groups::consumer::{self, Consumers, by_topic};
use crate::groups::{Coordinator, Group, Membership, PartitionId, text};

/// What a group takes in a listing, beside its names.
const LISTED_BYTES: usize = 256;
/// The first version of DescribeGroups in which an unknown group is an error.
const NOT_FOUND_VERSION: i16 = 6;
/// How ConsumerGroupDescribe marks a member that uses the consumer protocol.
const CONSUMER_MEMBER: i8 = 1;

pub(super) async fn list_groups(mut call: Call<'_>) -> Result<(), Fault> {
    let request: ListGroupsRequest = call.decode()?;
    let wants_all = request.unknown_tagged_fields.contains_key(&ALL_GROUPS_TAG);
    let found = call.connection.groups.coordinator().await;
    let size = |(name, group): (&String, &Group)| LISTED_BYTES + 2 * (name.len() + group.labels()[1].len());
    let bytes = found.as_ref().map_or(0, |coordinator| coordinator.groups().iter().map(size).sum());
    let reserved = call.reserve(LISTED_BYTES + bytes).await;
    let groups = found.as_ref().map(|coordinator| list(&call, coordinator, &request)).unwrap_or_default();
    let (node, response) = (&call.connection.node, ListGroupsResponse::default());
    let response = match settled(&found).await {
        Ok(()) if wants_all => {
            response.with_groups(groups).with_unknown_tagged_field(ALL_GROUPS_TAG, Bytes::new())
        }
        Ok(()) => response.with_groups(groups),
        // Kafka's clients ask every broker for the groups that it coordinates, and ask again after these errors.
        Err(Code::NotCoordinator) if !wants_all && found.is_err() && node.coordinator().is_some() => response,
        Err(Code::NotCoordinator) => response.with_error_code(Code::CoordinatorNotAvailable.code()),
        Err(code) => response.with_error_code(code.code()),
    };
    call.respond(response, Some(reserved)).await
}

fn list(call: &Call<'_>, coordinator: &Coordinator, request: &ListGroupsRequest) -> Vec<ListedGroup> {
    let sees_all = call.allows(Operation::Describe, Resource::Cluster);
    // Prepared once, since a filter can be long and the groups many.
    let [types, states] = [&request.types_filter, &request.states_filter].map(|filter| {
        let mut labels = BTreeSet::new();
        labels.extend(filter.iter().map(|label| label.trim().to_ascii_lowercase()));
        labels
    });
    let passes = |filter: &BTreeSet<String>, label: &str| {
        filter.is_empty() || filter.contains(&label.to_ascii_lowercase())
    };
    let list = |(name, group): (&String, &Group)| {
        let [kind, protocol_type, state] = group.labels();
        let is_wanted = passes(&types, kind) && passes(&states, state);
        (is_wanted && (sees_all || call.allows(Operation::Describe, Resource::Group(name)))).then(|| {
            let listed =
                ListedGroup::default().with_group_id(text(name)).with_protocol_type(text(protocol_type));
            listed.with_group_state(text(state)).with_group_type(text(kind))
        })
    };
    coordinator.groups().iter().filter_map(list).collect()
}

/// The names in order, each once, so that a short request cannot ask for a long answer many times over.
fn distinct(names: &[GroupId]) -> Vec<&str> {
    let mut seen = BTreeSet::new();
    names.iter().map(|name| &***name).filter(|name| seen.insert(*name)).collect()
}

/// Waits for room to describe these groups.
async fn reserve_for(call: &mut Call<'_>, found: &Found, names: &[&str]) -> Grant {
    let size = |name: &&str| found.as_ref().ok()?.groups().get(*name).map(Group::bytes);
    let bytes = 3 * names.iter().filter_map(size).sum::<usize>() + names.len() * LISTED_BYTES;
    call.reserve(bytes + call.grant.bytes()).await
}

/// A coordinator that has resigned knows no groups, so nothing that it says of them stands.
async fn once_settled<T>(
    found: &Found,
    answers: Vec<Result<T, Code>>,
) -> impl Iterator<Item = Result<T, Code>> + use<T> {
    let outcome = if found.is_ok() { settled(found).await } else { Ok(()) };
    answers.into_iter().map(move |answer| outcome.and(answer))
}

pub(super) async fn describe_groups(mut call: Call<'_>) -> Result<(), Fault> {
    let request: DescribeGroupsRequest = call.decode()?;
    let (found, names) = (call.connection.groups.coordinator().await, distinct(&request.groups));
    let reserved = reserve_for(&mut call, &found, &names).await;
    let describe = |name: &str| {
        let groups = call.enter(&found, Operation::Describe, name)?.groups();
        let dead = DescribedGroup::default().with_group_state("Dead".into());
        let answer = match groups.get(name).map(|group| &group.membership) {
            Some(Membership::Classic(group)) => describe_classic(group),
            _ if call.head.version < NOT_FOUND_VERSION => dead,
            other => {
                let answer = dead.with_error_code(Code::GroupIdNotFound.code());
                let why = if other.is_some() { "is not a classic group" } else { "not found" };
                return Ok(answer.with_error_message(Some(format!("Group {name} {why}.").into())));
            }
        };
        let operations = call
            .connection
            .authorized_operations(request.include_authorized_operations, Resource::Group(name));
        Ok(answer.with_authorized_operations(operations))
    };
    let failed = |code: Code| DescribedGroup::default().with_error_code(code.code());
    let answers = once_settled(&found, names.iter().map(|name| describe(name)).collect()).await;
    let groups =
        answers.zip(names).map(|(it, name)| it.unwrap_or_else(failed).with_group_id(text(name))).collect();
    call.respond(DescribeGroupsResponse::default().with_groups(groups), Some(reserved)).await
}

fn describe_classic(group: &Classic) -> DescribedGroup {
    let protocol = group.settled_protocol();
    let describe = |member: &classic::Member| {
        let metadata = protocol.and_then(|protocol| member.metadata(protocol));
        DescribedGroupMember::default()
            .with_member_id(text(&member.id))
            .with_group_instance_id(member.instance.as_deref().map(text))
            .with_client_id(text(&member.client.id))
            .with_client_host(text(&member.client.host))
            .with_member_metadata(metadata.unwrap_or_default().to_vec().into())
            .with_member_assignment(protocol.map(|_| member.assignment.clone().into()).unwrap_or_default())
    };
    DescribedGroup::default()
        .with_group_state(group.state().into())
        .with_protocol_type(text(&group.protocol_type))
        .with_protocol_data(text(protocol.unwrap_or_default()))
        .with_members(group.members.iter().map(describe).collect())
}

pub(super) async fn consumer_group_describe(mut call: Call<'_>) -> Result<(), Fault> {
    let request: ConsumerGroupDescribeRequest = call.decode()?;
    let (found, names) = (call.connection.groups.coordinator().await, distinct(&request.group_ids));
    let reserved = reserve_for(&mut call, &found, &names).await;
    let describe = |name: &str| {
        let groups = call.enter(&found, Operation::Describe, name)?.groups();
        let Some(Membership::Consumer(group)) = groups.get(name).map(|group| &group.membership) else {
            return Err(if name.is_empty() { Code::InvalidGroupId } else { Code::GroupIdNotFound });
        };
        let answer = describe_consumers(group);
        for described::Member { assignment, target_assignment, .. } in &answer.members {
            for topic in assignment.topic_partitions.iter().chain(&target_assignment.topic_partitions) {
                call.check_topic(Operation::Describe, &topic.topic_name)?;
            }
        }
        let operations = call
            .connection
            .authorized_operations(request.include_authorized_operations, Resource::Group(name));
        Ok(answer.with_authorized_operations(operations))
    };
    let failed = |code: Code| described::DescribedGroup::default().with_error_code(code.code());
    let answers = once_settled(&found, names.iter().map(|name| describe(name)).collect()).await;
    let groups =
        answers.zip(names).map(|(it, name)| it.unwrap_or_else(failed).with_group_id(text(name))).collect();
    call.respond(ConsumerGroupDescribeResponse::default().with_groups(groups), Some(reserved)).await
}

fn describe_consumers(group: &Consumers) -> described::DescribedGroup {
    let assignment = |partitions: &[PartitionId]| {
        let topics = by_topic(partitions).filter_map(|(id, indexes)| {
            let topic = described::TopicPartitions::default().with_topic_id(id).with_partitions(indexes);
            Some(topic.with_topic_name(text(group.topic_name(id)?)))
        });
        described::Assignment::default().with_topic_partitions(topics.collect())
    };
    let describe = |member: &consumer::Member| {
        described::Member::default()
            .with_member_id(text(&member.id))
            .with_instance_id(member.instance.as_deref().map(text))
            .with_rack_id(member.rack.as_deref().map(text))
            .with_member_epoch(member.epoch)
            .with_client_id(text(&member.client.id))
            .with_client_host(text(&member.client.host))
            .with_subscribed_topic_names(member.subscription.names.iter().map(|name| text(name)).collect())
            .with_subscribed_topic_regex(Some(text(&member.subscription.pattern)))
            .with_assignment(assignment(&member.assigned()))
            .with_target_assignment(assignment(&member.target))
            .with_member_type(CONSUMER_MEMBER)
    };
    described::DescribedGroup::default()
        .with_group_state(group.state().into())
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.epoch)
        .with_assignor_name(group.assignor().name().into())
        .with_members(group.members.iter().map(describe).collect())
}

pub(super) async fn delete_groups(mut call: Call<'_>) -> Result<(), Fault> {
    let request: DeleteGroupsRequest = call.decode()?;
    let found = call.connection.groups.coordinator().await;
    let mut response = DeleteGroupsResponse::default();
    for name in distinct(&request.groups_names) {
        let deleted = call.enter(&found, Operation::Delete, name).and_then(|it| it.delete(name));
        let result = DeletableGroupResult::default().with_group_id(text(name));
        response.results.push(result.with_error_code(code_of(&deleted)));
    }
    let outcome = code_of(&settled(&found).await);
    response.results.iter_mut().filter(|it| it.error_code == 0).for_each(|it| it.error_code = outcome);
    call.respond(response, None).await
}
