//! What a connection may do, in the terms of Kafka's answers.

use dormouse_node::{Operation, Resource};
use kafka_protocol::ResponseError as Code;

use crate::codes::Denial;
use crate::connection::Connection;

impl Connection {
    pub(crate) fn allows(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.node.allows(&self.principal.borrow(), operation, resource)
    }

    pub(crate) fn allows_on_some_topic(&self, operation: Operation) -> bool {
        self.node.allows_on_some_topic(&self.principal.borrow(), operation)
    }

    /// Check this before whether the resource exists, which is not for everyone to learn.
    #[inline]
    pub(crate) fn require(&self, operation: Operation, resource: Resource<'_>) -> Result<(), Denial> {
        if self.node.permits(&self.principal.borrow(), operation, resource) {
            return Ok(());
        }
        let code = match resource {
            Resource::Cluster => Code::ClusterAuthorizationFailed,
            Resource::Topic(_) => Code::TopicAuthorizationFailed,
            Resource::Group(_) => Code::GroupAuthorizationFailed,
            Resource::TransactionalId(_) => Code::TransactionalIdAuthorizationFailed,
        };
        Err(Denial::new(code, "no rule allows it"))
    }

    /// The right to create a topic is given for its name, or for the whole cluster.
    pub(crate) fn require_creation(&self, topic: &str) -> Result<(), Denial> {
        if self.allows(Operation::Create, Resource::Cluster) {
            return Ok(());
        }
        self.require(Operation::Create, Resource::Topic(topic))
    }

    /// Kafka's bit set of what it may do to `resource`, or the value for a client that did not ask.
    pub(crate) fn authorized_operations(&self, is_asked: bool, resource: Resource<'_>) -> i32 {
        let allowed = resource.operations().iter().filter(|&&operation| self.allows(operation, resource));
        if is_asked { allowed.map(|&operation| 1 << operation as i32).sum() } else { i32::MIN }
    }
}
