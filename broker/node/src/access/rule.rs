//! Kafka's access rules (ACLs), and what each one covers.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// What a rule allows or denies, with Kafka's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are Kafka's, by Kafka's names")]
pub enum Operation {
    All = 2,
    Read,
    Write,
    Create,
    Delete,
    Alter,
    Describe,
    ClusterAction,
    DescribeConfigs,
    AlterConfigs,
    IdempotentWrite,
}

/// What an operation is done to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource<'a> {
    /// The gateway, or its cluster, as a whole.
    Cluster,
    /// The topic of this name, whether or not it exists.
    Topic(&'a str),
    /// The consumer group of this name.
    Group(&'a str),
    /// The transactional id of this name.
    TransactionalId(&'a str),
}

/// The kinds of [`Resource`], with Kafka's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "see `Resource`")]
pub enum ResourceKind {
    Topic = 2,
    Group,
    Cluster,
    TransactionalId,
}

/// One rule. Nothing is allowed unless a rule allows it, and a rule that denies beats any that allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule<'a> {
    /// A user's name, or [`ANY`](Self::ANY). It comes first, so that a user's rules are stored together.
    pub user: &'a str,
    /// The kind of resource.
    pub kind: ResourceKind,
    /// The resource's name, or [`ANY`](Self::ANY).
    pub name: &'a str,
    /// Whether it covers every name that begins with `name`.
    pub is_prefix: bool,
    /// The only address for which it holds.
    pub host: Option<IpAddr>,
    /// What it allows or denies.
    pub operation: Operation,
    /// Whether it allows.
    pub allows: bool,
}

impl Operation {
    /// The operation with Kafka's number `code`.
    pub fn from_code(code: i8) -> Option<Self> {
        use Operation::*;
        [All]
            .iter()
            .chain(Resource::Topic("").operations())
            .chain(Resource::Cluster.operations())
            .copied()
            .find(|&operation| operation as i8 == code)
    }

    fn implies(self, other: Self) -> bool {
        use Operation::*;
        matches!((self, other), (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs))
    }
}

impl ResourceKind {
    /// The kind with Kafka's number `code`.
    pub fn from_code(code: i8) -> Option<Self> {
        [Self::Topic, Self::Group, Self::Cluster, Self::TransactionalId]
            .into_iter()
            .find(|&kind| kind as i8 == code)
    }
}

impl<'a> Resource<'a> {
    /// The name that rules give the cluster.
    pub const CLUSTER_NAME: &'static str = "kafka-cluster";

    /// The operations that apply to it.
    pub fn operations(self) -> &'static [Operation] {
        use Operation::*;
        match self {
            Self::Cluster => {
                &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite]
            }
            Self::Topic(_) => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
            Self::Group(_) => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::TransactionalId(_) => &[Write, Describe],
        }
    }

    fn parts(self) -> (ResourceKind, &'a str) {
        match self {
            Self::Cluster => (ResourceKind::Cluster, Self::CLUSTER_NAME),
            Self::Topic(name) => (ResourceKind::Topic, name),
            Self::Group(name) => (ResourceKind::Group, name),
            Self::TransactionalId(name) => (ResourceKind::TransactionalId, name),
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = match *self {
            Self::Cluster => return f.write_str("the cluster"),
            Self::Topic(name) => ("topic", name),
            Self::Group(name) => ("group", name),
            Self::TransactionalId(name) => ("transactional id", name),
        };
        // A client chooses the name, and it ends up in log lines.
        write!(f, "{kind} {:?}", format!("{name:.255}"))
    }
}

impl<'a> Rule<'a> {
    /// Every user, or every name.
    pub const ANY: &'static str = "*";

    /// Lets `user` do `operation` from anywhere. A name that ends in `*` covers all that begin with the rest of it.
    pub fn allow(user: &'a str, operation: Operation, resource: Resource<'a>) -> Self {
        let (kind, name) = resource.parts();
        let prefix = name.strip_suffix('*').filter(|prefix| !prefix.is_empty());
        let (name, is_prefix) = (prefix.unwrap_or(name), prefix.is_some());
        Self { user, kind, name, is_prefix, host: None, operation, allows: true }
    }

    /// Whether it covers a resource of its kind that has this name.
    pub fn covers_name(&self, name: &str) -> bool {
        if self.is_prefix { name.starts_with(self.name) } else { self.name == name || self.name == Self::ANY }
    }

    pub(super) fn covers(&self, resource: Resource<'_>) -> bool {
        let (kind, name) = resource.parts();
        self.kind == kind && self.covers_name(name)
    }

    pub(super) fn concerns(&self, operation: Operation, address: IpAddr) -> bool {
        self.host.is_none_or(|host| host.to_canonical() == address)
            && (self.operation == operation
                || self.operation == Operation::All
                || self.allows && self.operation.implies(operation))
    }
}

impl fmt::Display for Rule<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, operation, .. } = self;
        write!(f, "{}{operation:?} on {kind:?}", if self.allows { "" } else { "never " })?;
        if *kind != ResourceKind::Cluster {
            write!(f, " {}{}", name.escape_debug(), if self.is_prefix { "*" } else { "" })?;
        }
        self.host.map_or(Ok(()), |host| write!(f, " from {host}"))
    }
}
