//! What a connection may do, in the terms of Kafka's answers.

use dormouse_net::LOOP_SUBJECT;
use dormouse_node::{Operation, Principal, Resource};
use kafka_protocol::ResponseError as Code;

use crate::codes::Denial;
use crate::connection::Connection;

/// The subjects of commands. Any other is between nodes, so one that is added later is private until it is listed.
const COMMANDS: [&str; 5] = ["cluster", "devices", "status", "uplink", "users"];

impl Connection {
    /// Whether it may send what only nodes send to one another. Nodes on one machine need no secret.
    pub(crate) fn is_peer(&self) -> bool {
        match *self.principal.borrow() {
            Principal::Peer => true,
            Principal::Operator => self.options.cluster_secret.is_none(),
            Principal::Anonymous | Principal::Stranger | Principal::User(_) => false,
        }
    }

    /// Whether it may ask about `subject` at all. To change anything, it must be an administrator too.
    pub(crate) fn check_subject(&self, subject: &str) -> Result<(), &'static str> {
        if COMMANDS.contains(&subject) {
            self.require(Operation::Describe, Resource::Cluster)
                .map_err(|_| "that needs the right to describe the cluster")
        } else if subject == LOOP_SUBJECT || self.is_peer() {
            Ok(())
        } else {
            Err("only a node of the cluster may ask that")
        }
    }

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
