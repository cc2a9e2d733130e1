//! What members send: JoinGroup, SyncGroup, Heartbeat and LeaveGroup, or ConsumerGroupHeartbeat for all four.

use std::io;
use std::ops::RangeInclusive;

use dormouse_node::{Operation, Resource};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, HeartbeatRequest, HeartbeatResponse,
    JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse, SyncGroupRequest,
    SyncGroupResponse,
};
use smol::channel::Receiver;
use smol::future::FutureExt;
use uuid::Uuid;

use super::{Found, code_of, settled};
use crate::api::Call;
use crate::codes::Denial;
use crate::fault::Fault;
use crate::groups::classic::{Classic, refusal};
use crate::groups::consumer::{self, Catalogue, Consumers};
use crate::groups::{Client, Coordinator, Membership};

/// Kafka's defaults.
const SESSION_TIMEOUTS_MS: RangeInclusive<i32> = 6_000..=1_800_000;
/// What an answer takes for each member that it names, beside the member's metadata.
const NAMES_BYTES: usize = 1 << 10;
/// The first version of LeaveGroup that names several members.
const BATCHED_LEAVE_VERSION: i16 = 3;

pub(super) async fn join_group(mut call: Call<'_>) -> Result<(), Fault> {
    let mut request: JoinGroupRequest = call.decode()?;
    if call.head.version == 0 {
        request.rebalance_timeout_ms = request.session_timeout_ms;
    }
    let found = call.coordinator_of(Operation::Read, &request.group_id).await;
    let answer = match found.clone().and_then(|coordinator| join(&call, &coordinator, &request)) {
        Ok(answer) => answer,
        Err(code) => return answer_join(call, refusal(code, &request.member_id)).await,
    };
    drop(request);
    let response = wait(&mut call, &found, answer).await?.unwrap_or_else(|code| refusal(code, ""));
    answer_join(call, response).await
}

async fn answer_join(mut call: Call<'_>, mut response: JoinGroupResponse) -> Result<(), Fault> {
    response.protocol_name.take_if(|name| name.is_empty() && call.head.version >= 7);
    let members = response.members.iter().map(|member| NAMES_BYTES + member.metadata.len());
    let reserved = call.reserve(NAMES_BYTES + members.sum::<usize>()).await;
    call.respond(response, Some(reserved)).await
}

fn join(
    call: &Call<'_>,
    coordinator: &Coordinator,
    request: &JoinGroupRequest,
) -> Result<Receiver<JoinGroupResponse>, Code> {
    if !SESSION_TIMEOUTS_MS.contains(&request.session_timeout_ms) {
        return Err(Code::InvalidSessionTimeout);
    }
    if request.member_id.is_empty() {
        coordinator.create(&request.group_id)?;
    }
    let joined = coordinator.update(&request.group_id, |group, context| {
        if request.member_id.is_empty() {
            group.adopt(Membership::Classic(Classic::default()));
        }
        let code = if group.is_empty() { Code::UnknownMemberId } else { Code::InconsistentGroupProtocol };
        group.classic().map_err(|_| code)?.join(context, request, call.head.version, client(call))
    });
    joined.unwrap_or(Err(Code::UnknownMemberId))
}

pub(super) async fn sync_group(mut call: Call<'_>) -> Result<(), Fault> {
    let request: SyncGroupRequest = call.decode()?;
    if call.head.version >= 5 && (request.protocol_type.is_none() || request.protocol_name.is_none()) {
        let code = Code::InconsistentGroupProtocol.code();
        return call.respond(SyncGroupResponse::default().with_error_code(code), None).await;
    }
    let found = call.coordinator_of(Operation::Read, &request.group_id).await;
    let synced = found.clone().and_then(|coordinator| {
        let synced =
            coordinator.update(&request.group_id, |it, context| it.classic()?.sync(context, &request));
        synced.unwrap_or(Err(Code::UnknownMemberId))
    });
    drop(request);
    let response = match synced {
        Ok(answer) => wait(&mut call, &found, answer).await?,
        Err(code) => Err(code),
    };
    let response = response.unwrap_or_else(|code| SyncGroupResponse::default().with_error_code(code.code()));
    let reserved = call.reserve(NAMES_BYTES + response.assignment.len()).await;
    call.respond(response, Some(reserved)).await
}

/// Waits for the other members, which can take minutes. The group pays for that, so the request holds nothing.
async fn wait<T>(call: &mut Call<'_>, found: &Found, answer: Receiver<T>) -> Result<Result<T, Code>, Fault> {
    call.grant.shrink_to(0);
    let answered = async {
        let response = answer.recv().await.map_err(|_| Code::NotCoordinator);
        Ok(settled(found).await.and(response))
    };
    let abandoned = async {
        call.connection.socket.closed().await;
        Err(io::Error::from(io::ErrorKind::ConnectionReset).into())
    };
    answered.or(abandoned).await
}

pub(super) async fn heartbeat(mut call: Call<'_>) -> Result<(), Fault> {
    let HeartbeatRequest { group_id, member_id, group_instance_id, generation_id, .. } = call.decode()?;
    let outcome = call.coordinator_of(Operation::Read, &group_id).await.and_then(|coordinator| {
        let heard = coordinator.update(&group_id, |group, context| {
            group.classic()?.heartbeat(context, &member_id, group_instance_id.as_deref(), generation_id)
        });
        heard.unwrap_or(Err(Code::UnknownMemberId))
    });
    call.respond(HeartbeatResponse::default().with_error_code(code_of(&outcome)), None).await
}

pub(super) async fn leave_group(mut call: Call<'_>) -> Result<(), Fault> {
    let LeaveGroupRequest { group_id, member_id, mut members, .. } = call.decode()?;
    if call.head.version < BATCHED_LEAVE_VERSION {
        members.push(MemberIdentity::default().with_member_id(member_id));
    }
    let found = call.coordinator_of(Operation::Read, &group_id).await;
    let unknown = |MemberIdentity { member_id, group_instance_id, .. }| {
        let answer = MemberResponse::default().with_error_code(Code::UnknownMemberId.code());
        answer.with_member_id(member_id).with_group_instance_id(group_instance_id)
    };
    let mut response = LeaveGroupResponse::default().with_members(members.into_iter().map(unknown).collect());
    if let Ok(coordinator) = &found {
        // In one step, so that the group is stored once.
        coordinator.update(&group_id, |group, context| {
            for MemberResponse { member_id, group_instance_id, error_code, .. } in &mut response.members {
                let instance = group_instance_id.as_deref();
                *error_code = code_of(&match &mut group.membership {
                    Membership::Classic(group) => group.leave(context, member_id, instance),
                    Membership::Consumer(group) => group.remove(member_id, instance),
                });
            }
        });
    }
    if let Err(code) = settled(&found).await {
        response = LeaveGroupResponse::default().with_error_code(code.code());
    } else if call.head.version < BATCHED_LEAVE_VERSION {
        response.error_code = response.members.pop().map_or(0, |member| member.error_code);
    }
    call.respond(response, None).await
}

pub(super) async fn consumer_group_heartbeat(mut call: Call<'_>) -> Result<(), Fault> {
    let request: ConsumerGroupHeartbeatRequest = call.decode()?;
    let response = beat(&call, &request).await.unwrap_or_else(|denial| {
        let message = denial.message().filter(|message| !message.is_empty());
        ConsumerGroupHeartbeatResponse::default().with_error_code(denial.code).with_error_message(message)
    });
    let topics = response.assignment.iter().flat_map(|assignment| &assignment.topic_partitions);
    let bytes: usize = topics.map(|topic| 100 + 8 * topic.partitions.len()).sum();
    let reserved = call.reserve(NAMES_BYTES + bytes).await;
    call.respond(response, Some(reserved)).await
}

async fn beat(
    call: &Call<'_>,
    request: &ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerGroupHeartbeatResponse, Denial> {
    call.require(Operation::Read, Resource::Group(&request.group_id))?;
    for topic in request.subscribed_topic_names.iter().flatten() {
        call.require(Operation::Describe, Resource::Topic(topic))?;
    }
    consumer::validate(request, call.head.version)?;
    let bare = |code| Denial::new(code, "");
    let coordinator = call.connection.groups.coordinator_with_room().await.map_err(bare)?;
    if request.member_epoch == 0 {
        coordinator.create(&request.group_id).map_err(bare)?;
    } else if coordinator.may_have_lost(&request.group_id) {
        // A client joins again after this, and gives up if it is told that there is no such group.
        return Err(Denial::new(Code::UnknownMemberId, "the group has no such member"));
    }
    let topics = Visible { call, edition: coordinator.topics_edition() };
    let answered = coordinator.update(&request.group_id, |group, context| {
        if request.member_epoch == 0 {
            group.adopt(Membership::Consumer(Consumers::default()));
        }
        let Membership::Consumer(group) = &mut group.membership else {
            let reason = "the group uses the classic protocol; stop all of its members before changing that";
            return Err(Denial::new(Code::GroupIdNotFound, reason));
        };
        group.heartbeat(context, request, client(call), &topics)
    });
    coordinator.settled().await.map_err(bare)?;
    answered.unwrap_or_else(|| Err(Denial::new(Code::GroupIdNotFound, "there is no such group")))
}

fn client(call: &Call<'_>) -> Client {
    let host = format!("/{}", call.connection.socket.peer_addr().ip().to_canonical());
    Client { id: call.client_id.clone(), host }
}

/// A pattern matches only topics that its sender may know of.
struct Visible<'a> {
    call: &'a Call<'a>,
    edition: u64,
}

impl Catalogue for Visible<'_> {
    fn edition(&self) -> u64 {
        self.edition
    }

    fn find(&self, name: &str) -> Option<(Uuid, usize)> {
        self.call.connection.node.topic(name).map(|topic| (topic.id(), topic.partitions().len()))
    }

    fn names(&self) -> Vec<String> {
        let names = self.call.connection.node.topics().into_iter().map(|topic| topic.name().to_owned());
        names.filter(|name| self.call.allows(Operation::Describe, Resource::Topic(name))).collect()
    }
}
