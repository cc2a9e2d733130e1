//! Requests that go to a group's coordinator: its description and its offsets.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use dormouse_base::Offset;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, FindCoordinatorRequest,
    GroupId, ListGroupsRequest, ListGroupsResponse, OffsetCommitRequest, OffsetFetchRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use super::connection::Api;
use super::error::check;
use super::membership::{CONSUMER, decode_assignment};
use super::{Address, Client, Error, Result};
use crate::ALL_GROUPS_TAG;

/// A topic's name and a partition's index.
pub type TopicPartition = (String, i32);

/// The way to one group. After a failure it looks for the coordinator again.
pub struct Group<'a> {
    pub(super) client: &'a Client,
    pub(super) id: GroupId,
    /// This client's id in the group and its generation, or nothing and -1.
    pub(super) membership: RefCell<(StrBytes, i32)>,
    coordinator: RefCell<Option<Address>>,
}

/// A group as its coordinator describes it.
#[derive(Debug)]
pub struct GroupInfo {
    /// `classic` or `consumer`.
    pub protocol: &'static str,
    /// Kafka's name for its state, such as `Stable` or `Empty`.
    pub state: String,
    /// Its members.
    pub members: Vec<MemberInfo>,
}

/// A member of a group.
#[derive(Debug)]
pub struct MemberInfo {
    /// Its id in the group.
    pub id: String,
    /// What its program calls itself.
    pub client: String,
    /// Where it connects from.
    pub host: String,
    /// What it reads, if it is a consumer.
    pub partitions: Vec<TopicPartition>,
}

impl Client {
    /// The group of this name, which need not exist.
    pub fn group(&self, name: &str) -> Group<'_> {
        let (id, membership) = (GroupId(name.to_owned().into()), RefCell::new((StrBytes::new(), -1)));
        Group { client: self, id, membership, coordinator: RefCell::default() }
    }

    /// The names of all groups, sorted.
    pub async fn groups(&self) -> Result<Vec<String>> {
        self.metadata(Some(&[])).await?;
        let (brokers, mut names, mut outcome) = (self.brokers.borrow().clone(), Vec::new(), Ok(()));
        // Each of Kafka's brokers has some. One gateway has them all, and then the others may as well be down.
        for broker in brokers {
            match self.groups_of(&broker).await {
                Ok(listed) => {
                    names.extend(listed.groups.iter().map(|group| group.group_id.to_string()));
                    if listed.unknown_tagged_fields.contains_key(&ALL_GROUPS_TAG) {
                        outcome = Ok(());
                        break;
                    }
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        names.sort_unstable();
        names.dedup();
        outcome.map(|()| names)
    }

    async fn groups_of(&self, broker: &Address) -> Result<ListGroupsResponse> {
        let request = ListGroupsRequest::default().with_unknown_tagged_field(ALL_GROUPS_TAG, Bytes::new());
        let response = self.call(self.connect(broker).await?, &request).await?;
        check(response.error_code, None).map(|()| response)
    }
}

impl Group<'_> {
    /// Describes it, if it exists.
    pub async fn describe(&self) -> Result<Option<GroupInfo>> {
        let request = DescribeGroupsRequest::default().with_groups(vec![self.id.clone()]);
        let group = self.call(&request, Duration::ZERO).await?.groups.pop().ok_or(Error::Unanswered)?;
        self.check(group.error_code)?;
        if &*group.group_state == "Dead" {
            return self.describe_by_consumer_protocol().await;
        }
        let members = group.members.iter().map(|member| {
            let assignment = (&*group.protocol_type == CONSUMER).then(|| member.member_assignment.clone());
            let partitions = assignment.and_then(decode_assignment).unwrap_or_default();
            MemberInfo::new([&member.member_id, &member.client_id, &member.client_host], partitions)
        });
        Ok(Some(GroupInfo {
            protocol: "classic",
            state: group.group_state.to_string(),
            members: members.collect(),
        }))
    }

    async fn describe_by_consumer_protocol(&self) -> Result<Option<GroupInfo>> {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![self.id.clone()]);
        let group = match self.call(&request, Duration::ZERO).await {
            Err(Error::Unsupported { .. }) => return Ok(None),
            response => response?.groups.pop().ok_or(Error::Unanswered)?,
        };
        if let Some(Code::GroupIdNotFound | Code::UnsupportedVersion) = Code::try_from_code(group.error_code)
        {
            return Ok(None);
        }
        self.check(group.error_code)?;
        let members = group.members.iter().map(|member| {
            let topics = member.assignment.topic_partitions.iter();
            let partitions = topics.flat_map(|topic| named(&topic.topic_name, &topic.partitions)).collect();
            MemberInfo::new([&member.member_id, &member.client_id, &member.client_host], partitions)
        });
        Ok(Some(GroupInfo {
            protocol: CONSUMER,
            state: group.group_state.to_string(),
            members: members.collect(),
        }))
    }

    /// All of its committed offsets.
    pub async fn offsets(&self) -> Result<BTreeMap<TopicPartition, Offset>> {
        let request = OffsetFetchRequest::default().with_group_id(self.id.clone()).with_topics(None);
        let (response, mut offsets) = (self.call(&request, Duration::ZERO).await?, BTreeMap::new());
        self.check(response.error_code)?;
        for topic in response.topics {
            for partition in topic.partitions {
                self.check(partition.error_code)?;
                if partition.committed_offset >= 0 {
                    let key = (topic.name.to_string(), partition.partition_index);
                    offsets.insert(key, Offset(partition.committed_offset));
                }
            }
        }
        Ok(offsets)
    }

    /// Commits offsets: as a member if this client has joined, and otherwise only if the group has none.
    pub async fn commit(&self, offsets: &[(TopicPartition, Offset)]) -> Result<()> {
        let topics = offsets.chunk_by(|a, b| a.0.0 == b.0.0).map(|run| {
            let partitions = run.iter().map(|&((_, index), Offset(offset))| {
                OffsetCommitRequestPartition::default()
                    .with_partition_index(index)
                    .with_committed_offset(offset)
            });
            let name = TopicName(run[0].0.0.clone().into());
            OffsetCommitRequestTopic::default().with_name(name).with_partitions(partitions.collect())
        });
        let (member, generation) = self.membership.borrow().clone();
        let request = OffsetCommitRequest::default()
            .with_group_id(self.id.clone())
            .with_member_id(member)
            .with_generation_id_or_member_epoch(generation)
            .with_topics(topics.collect());
        let response = self.call(&request, Duration::ZERO).await?;
        response
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .try_for_each(|it| self.check(it.error_code))
    }

    /// Deletes it and its offsets, unless it has members.
    pub async fn delete(&self) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![self.id.clone()]);
        self.check(
            self.call(&request, Duration::ZERO).await?.results.pop().ok_or(Error::Unanswered)?.error_code,
        )
    }

    /// Asks the coordinator, which may take `wait` longer than usual to answer.
    pub(super) async fn call<R: Api>(&self, request: &R, wait: Duration) -> Result<R::Response> {
        let mut connection = Box::pin(self.connect()).await?;
        let response = connection.call(request, self.client.patience.get() + wait).await?;
        self.coordinator.replace(Some(connection.broker().clone()));
        self.client.keep(connection);
        Ok(response)
    }

    /// The coordinator is forgotten until it has answered.
    async fn connect(&self) -> Result<super::Connection> {
        if let Some(coordinator) = self.coordinator.take() {
            return self.client.connect(&coordinator).await;
        }
        let found =
            self.client.call_any(&FindCoordinatorRequest::default().with_key(self.id.0.clone())).await?;
        check(found.error_code, None)?;
        let port = found.port.try_into().map_err(|_| Error::Unanswered)?;
        self.client.connect(&Address { host: found.host.to_string(), port }).await
    }

    pub(super) fn check(&self, code: i16) -> Result<()> {
        if let Some(Code::NotCoordinator | Code::CoordinatorNotAvailable) = Code::try_from_code(code) {
            self.coordinator.take();
        }
        check(code, None)
    }
}

impl MemberInfo {
    fn new([id, client, host]: [&str; 3], partitions: Vec<TopicPartition>) -> Self {
        Self { id: id.into(), client: client.into(), host: host.trim_start_matches('/').into(), partitions }
    }
}

pub(super) fn named<'a>(topic: &'a str, indexes: &'a [i32]) -> impl Iterator<Item = TopicPartition> {
    indexes.iter().map(move |&index| (topic.to_owned(), index))
}
