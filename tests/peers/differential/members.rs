//! What members of groups send. A group has one member at a time, since a second would wait for the first.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerProtocolSubscription, GroupId, HeartbeatRequest, JoinGroupRequest,
    LeaveGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Encodable, StrBytes};

use super::side::Side;

/// No member times out during a test.
const TIMEOUT_MS: i32 = 300_000;

#[derive(Clone)]
pub struct Member {
    pub id: StrBytes,
    pub instance: Option<StrBytes>,
    /// Or its epoch, in the new protocol.
    pub generation: i32,
    /// What the new protocol last assigned to it.
    owned: Vec<TopicPartitions>,
}

impl Member {
    pub fn new(id: StrBytes, instance: Option<StrBytes>, generation: i32) -> Self {
        Self { id, instance, generation, owned: Vec::new() }
    }
}

/// The group's member if it has one, now and then with one thing wrong.
pub fn claim(side: &mut Side, group: &GroupId, has_instances: bool) -> Member {
    let mut member = side.members.get(group).cloned().unwrap_or(Member::new("nobody".into(), None, 1));
    match side.random.u8(..16) {
        0 => member.id = "nobody".into(),
        1 => member.generation += 1,
        2 => member.generation -= 1,
        3 => member.instance = Some("elsewhere".into()),
        4 => member.instance = None,
        _ => {}
    }
    Member { instance: member.instance.filter(|_| has_instances), ..member }
}

fn classic_group(side: &mut Side) -> GroupId {
    let name = side.pick(&["classic", "classic", "other"]);
    let name = side.name(name);
    side.mostly(name.clone(), &[name.clone(), name, "".into()]).into()
}

/// A group that has usually just been joined.
fn joined_group(side: &mut Side) -> GroupId {
    let group = classic_group(side);
    if !side.members.contains_key(&group) && side.mostly(true, &[false]) {
        join(side, group.clone(), 9);
    }
    group
}

pub fn join_group(side: &mut Side, version: i16) {
    let group = classic_group(side);
    join(side, group, version);
}

fn join(side: &mut Side, group: GroupId, version: i16) {
    let member = match side.members.get(&group).cloned() {
        Some(member) if version >= 5 && member.instance.is_some() && side.random.bool() => {
            Member { id: "".into(), ..member }
        }
        Some(_) => claim(side, &group, version >= 5),
        None => {
            let instance = (version >= 5 && side.random.bool()).then(|| "instance".into());
            Member::new(side.mostly("", &["", "nobody"]).into(), instance, -1)
        }
    };
    let (mut metadata, topic) = (vec![0, 0], side.mostly("a", &["b"]));
    ConsumerProtocolSubscription::default()
        .with_topics(vec![side.name(topic)])
        .encode(&mut metadata, 0)
        .unwrap();
    let protocol = |name: &&'static str| {
        JoinGroupRequestProtocol::default().with_name((*name).into()).with_metadata(metadata.clone().into())
    };
    let protocols = side.mostly(&["range"][..], &[&[], &["sticky"], &["sticky", "range"]]);
    let mut request = JoinGroupRequest::default()
        .with_group_id(group.clone())
        .with_member_id(member.id)
        .with_group_instance_id(member.instance.clone())
        .with_session_timeout_ms(side.mostly(TIMEOUT_MS, &[TIMEOUT_MS, 5_999, 1_800_001]))
        .with_rebalance_timeout_ms(TIMEOUT_MS)
        .with_protocol_type(side.mostly("consumer", &["connect", ""]).into())
        .with_protocols(protocols.iter().map(protocol).collect());
    while let Some(response) = side.ask(&request, version) {
        if response.error_code == 0 {
            let instance = side.members.get(&group).map_or(member.instance, |known| known.instance.clone());
            side.members
                .insert(group.clone(), Member::new(response.member_id, instance, response.generation_id));
            return if side.random.bool() {
                sync(side, group, 5)
            };
        } else if response.error_code != ResponseError::MemberIdRequired.code() {
            return;
        }
        request.member_id = response.member_id;
    }
}

pub fn sync_group(side: &mut Side, version: i16) {
    let group = joined_group(side);
    sync(side, group, version);
}

fn sync(side: &mut Side, group: GroupId, version: i16) {
    let member = claim(side, &group, version >= 3);
    let share = SyncGroupRequestAssignment::default()
        .with_member_id(side.mostly(member.id.clone(), &["nobody".into()]));
    let share = share.with_assignment(Bytes::from(vec![side.random.u8(..)]));
    let request = SyncGroupRequest::default()
        .with_group_id(group)
        .with_member_id(member.id)
        .with_group_instance_id(member.instance)
        .with_generation_id(member.generation)
        .with_protocol_type(side.mostly(Some("consumer"), &[None, Some("connect")]).map(Into::into))
        .with_protocol_name(side.mostly(Some("range"), &[None, Some("sticky")]).map(Into::into));
    side.ask(&request.with_assignments(vec![share]), version);
}

pub fn heartbeat(side: &mut Side, version: i16) {
    let group = joined_group(side);
    let member = claim(side, &group, version >= 3);
    let request = HeartbeatRequest::default().with_group_id(group).with_member_id(member.id);
    side.ask(&request.with_group_instance_id(member.instance).with_generation_id(member.generation), version);
}

pub fn leave_group(side: &mut Side, version: i16) {
    let group = joined_group(side);
    let (mut request, member) =
        (LeaveGroupRequest::default().with_group_id(group.clone()), claim(side, &group, version >= 3));
    if version < 3 {
        request.member_id = member.id;
    } else {
        let id = if member.instance.is_some() { side.pick(&[member.id, "".into()]) } else { member.id };
        request.members =
            vec![MemberIdentity::default().with_member_id(id).with_group_instance_id(member.instance)];
    }
    let response = side.ask(&request, version);
    if response.is_some_and(|it| it.error_code == 0 && it.members.iter().all(|member| member.error_code == 0))
    {
        side.members.remove(&group);
    }
}

pub fn consumer_group_heartbeat(side: &mut Side, version: i16) {
    let (name, assignor) = side.mostly(("new", None), &[("ranged", Some("range"))]);
    let group = GroupId(side.name(name));
    for _ in 0..6 {
        let known = side.members.get(&group).cloned();
        let mut topics = vec![side.lasting_topic(), side.lasting_topic()];
        topics.dedup();
        let request = if side.mostly(known.is_none(), &[known.is_some()]) {
            let id = known
                .as_ref()
                .map_or_else(|| if version == 0 { "" } else { "member" }.into(), |it| it.id.clone());
            ConsumerGroupHeartbeatRequest::default()
                .with_member_id(id)
                .with_rebalance_timeout_ms(side.mostly(TIMEOUT_MS, &[-1]))
                .with_subscribed_topic_names(side.mostly(Some(topics), &[None]))
                .with_server_assignor(side.mostly(assignor, &[assignor, Some("mine")]).map(Into::into))
                .with_topic_partitions(side.mostly(Some(Vec::new()), &[None]))
        } else {
            let Member { id, generation, owned, .. } =
                known.clone().unwrap_or(Member::new("nobody".into(), None, 1));
            // A member gives up what it was asked to before it subscribes to something else.
            let (topics, owned) =
                side.pick(&[(None, None), (None, Some(owned.clone())), (Some(topics), Some(owned))]);
            ConsumerGroupHeartbeatRequest::default()
                .with_member_id(side.mostly(id.clone(), &[id, "nobody".into()]))
                .with_member_epoch(side.mostly(generation, &[-1, -1, -3, generation + 1]))
                .with_subscribed_topic_names(topics)
                .with_topic_partitions(owned)
        };
        let response = side.ask(&request.with_group_id(group.clone()), version);
        let Some(response) = response.filter(|response| response.error_code == 0) else { continue };
        let mut member = Member::new(response.member_id.unwrap(), None, response.member_epoch);
        member.owned = match response.assignment {
            Some(assignment) => (assignment.topic_partitions.into_iter())
                .map(|it| {
                    TopicPartitions::default().with_topic_id(it.topic_id).with_partitions(it.partitions)
                })
                .collect(),
            None => known.map(|known| known.owned).unwrap_or_default(),
        };
        match member.generation {
            ..0 => side.members.remove(&group),
            _ => side.members.insert(group.clone(), member),
        };
    }
}
