//! The requests of consumer groups.

mod admin;
mod find;
mod members;
mod offsets;

use std::pin::Pin;
use std::rc::Rc;

use dormouse_node::{Operation, Resource};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ApiKey;

use super::Call;
use crate::fault::Fault;
use crate::groups::Coordinator;

/// Answers any of them. Each handler is boxed, so that a request takes room only for its own.
pub(super) fn answer(key: ApiKey, call: Call<'_>) -> Pin<Box<dyn Future<Output = Result<(), Fault>> + '_>> {
    match key {
        ApiKey::FindCoordinator => Box::pin(find::find_coordinator(call)),
        ApiKey::JoinGroup => Box::pin(members::join_group(call)),
        ApiKey::SyncGroup => Box::pin(members::sync_group(call)),
        ApiKey::Heartbeat => Box::pin(members::heartbeat(call)),
        ApiKey::LeaveGroup => Box::pin(members::leave_group(call)),
        ApiKey::ConsumerGroupHeartbeat => Box::pin(members::consumer_group_heartbeat(call)),
        ApiKey::OffsetCommit => Box::pin(offsets::offset_commit(call)),
        ApiKey::OffsetFetch => Box::pin(offsets::offset_fetch(call)),
        ApiKey::OffsetDelete => Box::pin(offsets::offset_delete(call)),
        ApiKey::ListGroups => Box::pin(admin::list_groups(call)),
        ApiKey::DescribeGroups => Box::pin(admin::describe_groups(call)),
        ApiKey::ConsumerGroupDescribe => Box::pin(admin::consumer_group_describe(call)),
        ApiKey::DeleteGroups => Box::pin(admin::delete_groups(call)),
        key => {
            Box::pin(async move { Err(Fault::Unsupported { key: key as i16, version: call.head.version }) })
        }
    }
}

/// The coordinator, or why there is none here.
type Found = Result<Rc<Coordinator>, Code>;

impl Call<'_> {
    fn check_group(&self, operation: Operation, group: &str) -> Result<(), Code> {
        self.require(operation, Resource::Group(group)).map_err(|_| Code::GroupAuthorizationFailed)
    }

    fn check_topic(&self, operation: Operation, topic: &str) -> Result<(), Code> {
        self.require(operation, Resource::Topic(topic)).map_err(|_| Code::TopicAuthorizationFailed)
    }

    /// The coordinator, if the client may do `operation` to `group`.
    fn enter<'a>(
        &self,
        found: &'a Found,
        operation: Operation,
        group: &str,
    ) -> Result<&'a Coordinator, Code> {
        self.check_group(operation, group)?;
        found.as_deref().map_err(|&code| code)
    }

    /// The same for a request that needs the group to have a name. Offsets can be kept without one.
    async fn coordinator_of(&self, operation: Operation, group: &str) -> Found {
        self.check_group(operation, group)?;
        if group.is_empty() { Err(Code::InvalidGroupId) } else { self.connection.groups.coordinator().await }
    }
}

fn code_of<T>(result: &Result<T, Code>) -> i16 {
    result.as_ref().err().map_or(0, Code::code)
}

async fn settled(found: &Found) -> Result<(), Code> {
    found.as_ref().map_err(|&code| code)?.settled().await
}
