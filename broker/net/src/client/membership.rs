//! Being a consumer in a group, by the classic protocol with the `range` assignor, which most clients offer.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition as Share;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, HeartbeatRequest, JoinGroupRequest,
    LeaveGroupRequest, SyncGroupRequest, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};

use super::groups::{Group, TopicPartition, named};
use super::{Error, Result};

pub(super) const CONSUMER: &str = "consumer";
const MAX_TOPIC_NAME_BYTES: usize = 249;
/// Shorter than Kafka's 45 s, so that the partitions of a command that was killed soon move on.
const SESSION_TIMEOUT: Duration = Duration::from_secs(15);
/// Kafka's default, and so about the longest that other members keep a join waiting.
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(300);

/// What joining a group gave.
#[derive(Debug)]
pub struct Joined {
    /// What this member reads.
    pub partitions: Vec<TopicPartition>,
    /// The topics that it shared out as the leader, with their sizes. It should join again if those change.
    pub shared: BTreeMap<String, usize>,
}

impl Group<'_> {
    /// Joins, or joins again, to read `topic`. It returns when all members have.
    pub async fn join(&self, topic: &str) -> Result<Joined> {
        loop {
            match self.try_join(topic).await {
                Err(error) if error.code() == Some(Code::UnknownMemberId) => self.forget_membership(),
                Err(error) if error.code() == Some(Code::MemberIdRequired) || error.calls_for_rejoin() => {}
                outcome => return outcome,
            }
        }
    }

    /// Says that this member is alive. An error that [calls for it](Error::calls_for_rejoin) means to join again.
    pub async fn heartbeat(&self) -> Result<()> {
        let (member, generation) = self.membership.borrow().clone();
        let request = HeartbeatRequest::default().with_group_id(self.id.clone()).with_member_id(member);
        self.check(self.call(&request.with_generation_id(generation), Duration::ZERO).await?.error_code)
    }

    /// Leaves, so that the others need not wait for this member's session to end.
    pub async fn leave(&self) -> Result<()> {
        let member = self.membership.borrow().0.clone();
        self.forget_membership();
        let request = LeaveGroupRequest::default().with_group_id(self.id.clone()).with_member_id(member);
        self.check(self.call(&request, Duration::ZERO).await?.error_code)
    }

    /// How many partitions each of `topics` has. One that is missing, or hidden, has none.
    pub async fn sizes(&self, topics: &[&str]) -> Result<BTreeMap<String, usize>> {
        let mut sizes = BTreeMap::new();
        for (name, topic) in self.client.metadata(Some(topics)).await?.topics {
            sizes.insert(name, topic.map_or(0, |topic| topic.partitions.len()));
        }
        Ok(sizes)
    }

    fn forget_membership(&self) {
        self.membership.replace((StrBytes::new(), -1));
    }

    async fn try_join(&self, topic: &str) -> Result<Joined> {
        let subscription = ConsumerProtocolSubscription::default().with_topics(vec![topic.to_owned().into()]);
        let range = JoinGroupRequestProtocol::default().with_name("range".into());
        let request = JoinGroupRequest::default()
            .with_group_id(self.id.clone())
            .with_member_id(self.membership.borrow().0.clone())
            .with_session_timeout_ms(SESSION_TIMEOUT.as_millis() as i32)
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32)
            .with_protocol_type(CONSUMER.into())
            .with_protocols(vec![range.with_metadata(encode(&subscription))]);
        let joined = self.call(&request, REBALANCE_TIMEOUT).await?;
        if !joined.member_id.is_empty() {
            self.membership.replace((joined.member_id.clone(), joined.generation_id));
        }
        self.check(joined.error_code)?;
        let (assignments, shared) = self.share_out(joined.members).await?;
        let request = SyncGroupRequest::default()
            .with_group_id(self.id.clone())
            .with_member_id(joined.member_id)
            .with_generation_id(joined.generation_id)
            .with_assignments(assignments);
        let synced = self.call(&request, REBALANCE_TIMEOUT).await?;
        self.check(synced.error_code)?;
        Ok(Joined { partitions: decode_assignment(synced.assignment).unwrap_or_default(), shared })
    }

    /// Gives each of a topic's subscribers a run of its partitions. Only the leader is told of any members.
    async fn share_out(
        &self,
        mut members: Vec<JoinGroupResponseMember>,
    ) -> Result<(Vec<SyncGroupRequestAssignment>, BTreeMap<String, usize>)> {
        members.sort_unstable_by(|a, b| a.member_id.cmp(&b.member_id));
        let wants = |member: &JoinGroupResponseMember| {
            decode::<ConsumerProtocolSubscription>(member.metadata.clone()).unwrap_or_default().topics
        };
        let wanted: Vec<_> = members.iter().map(wants).collect();
        let mut topics: Vec<_> = wanted.iter().flatten().map(|topic| &**topic).collect();
        topics.sort_unstable();
        topics.dedup();
        let sizes = if topics.is_empty() { BTreeMap::new() } else { self.sizes(&topics).await? };
        let assignments = members.iter().enumerate().map(|(at, member)| {
            let shares = wanted[at].iter().map(|topic| {
                let count =
                    |members: &[Vec<StrBytes>]| members.iter().filter(|it| it.contains(topic)).count();
                let (size, all, before) =
                    (sizes.get(&**topic).unwrap_or(&0), count(&wanted), count(&wanted[..at]));
                let start = |rank: usize| (size / all * rank + rank.min(size % all)) as i32;
                let share = Share::default().with_topic(TopicName(topic.clone()));
                share.with_partitions((start(before)..start(before + 1)).collect())
            });
            let assignment = ConsumerProtocolAssignment::default().with_assigned_partitions(shares.collect());
            let given = SyncGroupRequestAssignment::default().with_member_id(member.member_id.clone());
            given.with_assignment(encode(&assignment))
        });
        Ok((assignments.collect(), sizes))
    }
}

impl Error {
    /// Whether it says that the member's group has moved on.
    pub fn calls_for_rejoin(&self) -> bool {
        matches!(
            self.code(),
            Some(Code::RebalanceInProgress | Code::IllegalGeneration | Code::UnknownMemberId)
        )
    }
}

/// In version 0, which later ones only add to.
fn encode(message: &impl Encodable) -> Bytes {
    let mut bytes = vec![0, 0];
    // Only a name too long for any topic fails, and then the message names none.
    message.encode(&mut bytes, 0).ok();
    bytes.into()
}

fn decode<M: Decodable>(bytes: Bytes) -> Option<M> {
    M::decode(&mut (bytes.len() > 2).then(|| bytes.slice(2..))?, 0).ok()
}

/// A group's leader can write anything here. The name is copied for each index, so one that no topic can have is left out.
pub(super) fn decode_assignment(bytes: Bytes) -> Option<Vec<TopicPartition>> {
    let mut shares = decode::<ConsumerProtocolAssignment>(bytes)?.assigned_partitions;
    shares.retain(|share| share.topic.len() <= MAX_TOPIC_NAME_BYTES);
    Some(shares.iter().flat_map(|share| named(&share.topic, &share.partitions)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_assignment_leaves_out_names_that_no_topic_can_have() {
        let share =
            |bytes| Share::default().with_topic(TopicName("x".repeat(bytes).into())).with_partitions(vec![7]);
        let assignment =
            ConsumerProtocolAssignment::default().with_assigned_partitions([250, 249].map(share).into());
        assert_eq!(decode_assignment(encode(&assignment)), Some(vec![("x".repeat(249), 7)]));
    }
}
