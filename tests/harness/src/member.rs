//! A consumer group's requests, sent one by one.

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest,
    OffsetCommitRequest, OffsetFetchRequest, SyncGroupRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use crate::{Client, wait_until};

const COMMIT_VERSION: i16 = 8;

/// The only member of a classic group, which reads one topic.
pub struct LoneMember {
    /// Its connection, which a test may replace.
    pub client: Client,
    group: GroupId,
    topic: TopicName,
    id: StrBytes,
    generation: i32,
}

impl LoneMember {
    /// The JoinGroup of a newcomer that reads `topic`.
    pub fn join_request(group: &str, topic: &str) -> JoinGroupRequest {
        let subscription = [&[0, 0, 0, 0, 0, 1, 0, topic.len() as u8], topic.as_bytes(), &[0xff; 4]].concat();
        let range = JoinGroupRequestProtocol::default().with_name("range".into());
        JoinGroupRequest::default()
            .with_group_id(GroupId(group.to_owned().into()))
            .with_session_timeout_ms(300_000)
            .with_rebalance_timeout_ms(300_000)
            .with_protocol_type("consumer".into())
            .with_protocols(vec![range.with_metadata(subscription.into())])
    }

    /// Joins a group that has no members, by the steps that stock clients take.
    pub fn join(mut client: Client, group: &str, topic: &str) -> Self {
        let mut request = Self::join_request(group, topic);
        let find = FindCoordinatorRequest::default().with_key(request.group_id.0.clone());
        wait_until("the group has a coordinator", || {
            client.call(&find, 3).error_code == 0 && {
                request.member_id = client.call(&request, 7).member_id;
                !request.member_id.is_empty()
            }
        });
        let joined = client.call(&request, 7);
        assert_eq!((joined.error_code.err(), joined.members.len()), (None, 1), "joining {group}");
        let (group, id, generation) = (request.group_id, joined.member_id, joined.generation_id);
        let sync = SyncGroupRequest::default().with_group_id(group.clone()).with_member_id(id.clone());
        assert_eq!(client.call(&sync.with_generation_id(generation), 4).error_code.err(), None);
        Self { client, group, topic: TopicName(topic.to_owned().into()), id, generation }
    }

    /// Sends a heartbeat.
    pub fn heartbeat(&mut self) -> Result<(), ResponseError> {
        let request =
            HeartbeatRequest::default().with_group_id(self.group.clone()).with_member_id(self.id.clone());
        self.client.call(&request.with_generation_id(self.generation), 4).error_code.err().map_or(Ok(()), Err)
    }

    /// Commits an offset for each partition from the first on, and does not wait.
    pub fn send_commit(&mut self, offsets: &[i64]) {
        let partitions = (0..).zip(offsets).map(|(index, &offset)| {
            OffsetCommitRequestPartition::default().with_partition_index(index).with_committed_offset(offset)
        });
        let topic = OffsetCommitRequestTopic::default().with_name(self.topic.clone());
        let request = OffsetCommitRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic.with_partitions(partitions.collect())]);
        self.client.send(&request, COMMIT_VERSION);
    }

    /// Waits for the answer to the oldest [`LoneMember::send_commit`].
    pub fn acknowledgement(&mut self) -> Result<(), ResponseError> {
        let response = self.client.receive::<OffsetCommitRequest>(COMMIT_VERSION);
        response.topics[0].partitions.iter().find_map(|it| it.error_code.err()).map_or(Ok(()), Err)
    }

    /// Commits, and waits.
    pub fn commit(&mut self, offsets: &[i64]) -> Result<(), ResponseError> {
        self.send_commit(offsets);
        self.acknowledgement()
    }

    /// The group's offset in each of the first `partitions`, or -1.
    pub fn offsets(&mut self, partitions: i32) -> Vec<i64> {
        let topic = OffsetFetchRequestTopic::default().with_name(self.topic.clone());
        let topics = vec![topic.with_partition_indexes((0..partitions).collect())];
        let request =
            OffsetFetchRequest::default().with_group_id(self.group.clone()).with_topics(Some(topics));
        let mut partitions = self.client.call(&request, 7).topics.remove(0).partitions;
        partitions.sort_by_key(|partition| partition.partition_index);
        partitions.iter().map(|partition| partition.committed_offset).collect()
    }

    /// Leaves the group.
    pub fn leave(mut self) {
        let request = LeaveGroupRequest::default().with_group_id(self.group).with_member_id(self.id);
        assert_eq!(self.client.call(&request, 2).error_code.err(), None);
    }
}
