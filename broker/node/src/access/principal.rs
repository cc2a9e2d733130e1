//! Who is at the other end of a connection.

use std::fmt;
use std::net::IpAddr;
use std::rc::Rc;

/// Who a connection is. [`Node::allows`](crate::Node::allows) says what it may do.
#[derive(Clone, Debug, Default)]
pub enum Principal {
    /// It has yet to authenticate, and may do nothing.
    #[default]
    Stranger,
    /// It came from the network to a listener without authentication. It may do anything but change who has access.
    Anonymous,
    /// It came over loopback to a listener without authentication, and may do anything.
    Operator,
    /// It may do what the rules grant.
    User(Rc<User>),
    /// Another node, which has proved that it knows the cluster's secret. It may do anything.
    Peer,
}

/// A user who has logged in.
#[derive(Debug)]
pub struct User {
    pub(super) name: String,
    /// Tells it from a later user of the same name.
    pub(super) id: [u8; 16],
    pub(super) address: IpAddr,
    /// What the table's keys for the account, and for its rules, are or begin with.
    pub(super) key: Vec<u8>,
    pub(super) rules_prefix: Vec<u8>,
}

impl Principal {
    /// Whoever connects from `address` to a listener without authentication.
    pub fn unchallenged(address: IpAddr) -> Self {
        if address.to_canonical().is_loopback() { Self::Operator } else { Self::Anonymous }
    }

    /// The name, if this is a user.
    pub fn user_name(&self) -> Option<&str> {
        if let Self::User(user) = self { Some(&user.name) } else { None }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stranger => f.write_str("a client that has not authenticated"),
            Self::Anonymous => f.write_str("an anonymous client"),
            Self::Operator => f.write_str("a local client"),
            Self::User(user) => write!(f, "user {:?}", user.name),
            Self::Peer => f.write_str("another gateway"),
        }
    }
}
