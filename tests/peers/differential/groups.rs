//! Requests about groups and their offsets.

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, GroupId, ListGroupsRequest,
    OffsetCommitRequest, OffsetDeleteRequest, OffsetFetchRequest,
};

use super::members::{Member, claim};
use super::side::Side;

fn group(side: &mut Side) -> GroupId {
    match side.pick(&[
        "classic",
        "classic",
        "classic",
        "other",
        "new",
        "new",
        "ranged",
        "memberless",
        "memberless",
        "",
    ]) {
        "" => GroupId::default(),
        name => side.name(name).into(),
    }
}

pub fn offset_commit(side: &mut Side, version: i16) {
    let group = group(side);
    let member = if side.mostly(side.members.contains_key(&group), &[true, false]) {
        claim(side, &group, version >= 7)
    } else {
        Member::new("".into(), None, -1)
    };
    // Whether Kafka lists a group that a refused commit has made depends on what it happens to write next.
    let too_long = 4096 + usize::from(side.members.contains_key(&group));
    let topics = side.partitions_of(
        Side::lasting_topic,
        |side, _, index| {
            let metadata = side.mostly(Some(0), &[None, Some(3), Some(4096), Some(too_long)]);
            OffsetCommitRequestPartition::default()
                .with_partition_index(index)
                .with_committed_offset(side.random.i64(-1..100))
                .with_committed_leader_epoch(side.pick(&[-1, 0]))
                .with_committed_metadata(metadata.map(|bytes| "m".repeat(bytes).into()))
        },
        |name, partitions| OffsetCommitRequestTopic::default().with_name(name).with_partitions(partitions),
    );
    let request = OffsetCommitRequest::default()
        .with_group_id(group)
        .with_member_id(member.id)
        .with_group_instance_id(member.instance)
        .with_generation_id_or_member_epoch(member.generation);
    side.ask(&request.with_topics(topics), version);
}

pub fn offset_fetch(side: &mut Side, version: i16) {
    let wanted = |side: &mut Side| {
        let topics =
            side.partitions_of(Side::lasting_topic, |_, _, index| index, |name, indexes| (name, indexes));
        (version < 2 || side.random.bool()).then_some(topics.into_iter())
    };
    let mut request = OffsetFetchRequest::default().with_require_stable(version >= 7 && side.random.bool());
    if version < 8 {
        let topic = |(name, indexes)| {
            OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(indexes)
        };
        (request.group_id, request.topics) =
            (group(side), wanted(side).map(|topics| topics.map(topic).collect()));
    } else {
        let topic = |(name, indexes)| {
            OffsetFetchRequestTopics::default().with_name(name).with_partition_indexes(indexes)
        };
        for group in side.distinct(group) {
            let mut entry = OffsetFetchRequestGroup::default()
                .with_topics(wanted(side).map(|topics| topics.map(topic).collect()));
            if version >= 9 && side.random.bool() {
                let member = claim(side, &group, false);
                (entry.member_id, entry.member_epoch) = (Some(member.id), member.generation);
            }
            request.groups.push(entry.with_group_id(group));
        }
    }
    side.ask(&request, version);
}

pub fn offset_delete(side: &mut Side, version: i16) {
    for _ in 0..3 {
        let topics = side.partitions_of(
            Side::lasting_topic,
            |_, _, index| OffsetDeleteRequestPartition::default().with_partition_index(index),
            |name, partitions| {
                OffsetDeleteRequestTopic::default().with_name(name).with_partitions(partitions)
            },
        );
        let request = OffsetDeleteRequest::default().with_group_id(group(side)).with_topics(topics);
        side.ask(&request, version);
    }
}

pub fn describe_groups(side: &mut Side, version: i16) {
    let request = DescribeGroupsRequest::default().with_groups(side.distinct(group));
    let shows_rights = version >= 3 && side.random.bool();
    side.ask_and_mask(&request.with_include_authorized_operations(shows_rights), version, |response| {
        // During a rebalance, Kafka shows assignments that no longer hold.
        for group in response.groups.iter_mut().filter(|group| &*group.group_state != "Stable") {
            group.members.iter_mut().for_each(|member| member.member_assignment.clear());
        }
    });
}

pub fn consumer_group_describe(side: &mut Side, version: i16) {
    for _ in 0..3 {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(side.distinct(group));
        let shows_rights = side.random.bool();
        side.ask_and_mask(&request.with_include_authorized_operations(shows_rights), version, |response| {
            // Kafka also shows what a member has been asked to give up.
            for group in response.groups.iter_mut().filter(|group| &*group.group_state != "Stable") {
                group.members.iter_mut().for_each(|member| member.assignment = Default::default());
            }
        });
    }
}

pub fn list_groups(side: &mut Side, version: i16) {
    let mut filter = |since: i16, names: &[&'static str]| {
        if version >= since && side.random.bool() {
            side.some(|side| side.pick(names).into())
        } else {
            Vec::new()
        }
    };
    let request = ListGroupsRequest::default()
        .with_states_filter(filter(4, &["Stable", "empty", "CompletingRebalance", "Reconciling", "Asleep"]))
        .with_types_filter(filter(5, &["classic", "Consumer", "share", "club"]));
    let prefix = side.prefix();
    side.ask_and_mask(&request, version, |response| {
        response.groups.retain(|it| it.group_id.starts_with(&prefix))
    });
}

pub fn delete_groups(side: &mut Side, version: i16) {
    let request = DeleteGroupsRequest::default().with_groups_names(side.distinct(group));
    side.ask(&request, version);
}
