//! Who a connection is, and what it may do. Users and rules share one table, which exists once there is either.

mod admin;
mod principal;
mod remembered;
mod rule;
mod rules;
#[cfg(test)]
mod tests;
mod users;

use std::cell::RefCell;
use std::rc::Rc;

pub use admin::{ListedUser, UsersRequest};
pub use principal::{Principal, User};
pub use remembered::Remembered;
pub use rule::{Operation, Resource, ResourceKind, Rule};
pub use rules::MAX_RULES;
use serde::Serialize;
use smol::lock::Mutex;
pub use users::{Account, Channel, Credential, MAX_USERS, check_user_name};

use crate::{Error, Node, StateTable};

const TABLE: &str = "access";
/// The first byte of each key: what it holds, and in which format. Keys and values are postcard.
const USER_V1: u8 = 1;
const RULE_V1: u8 = 2;
/// The whole key of the secret from which the salts of users who do not exist are made.
const DECOY_SEED_V1: u8 = 3;

#[derive(Default)]
pub(crate) struct Access {
    table: RefCell<Option<Rc<StateTable>>>,
    opening: Mutex<()>,
    /// Held from checking a change to making it.
    turn: Mutex<()>,
}

impl Access {
    /// Lets go of the table, which holds the node.
    pub(crate) fn close(&self) {
        self.table.take();
    }

    /// The table is open on any node where a user has logged in.
    fn opened(&self) -> Option<Rc<StateTable>> {
        self.table.borrow().clone()
    }
}

/// Why users or rules were not changed.
#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    /// The change is not allowed, for this reason.
    #[error("{0}")]
    Invalid(String),
    /// It could not be stored.
    #[error(transparent)]
    Node(#[from] Error),
}

impl Node {
    /// The table, if anything was ever put in it.
    async fn access_if_any(&self) -> Result<Option<Rc<StateTable>>, Error> {
        self.check_serving()?;
        if self.has_table(TABLE) { self.access().await.map(Some) } else { Ok(None) }
    }

    async fn access(&self) -> Result<Rc<StateTable>, Error> {
        let _opening = self.0.access.opening.lock().await;
        if let Some(table) = self.0.access.opened() {
            return Ok(table);
        }
        self.check_running()?;
        let table = Rc::new(Box::pin(self.access_table_with_denials(TABLE, Some(rules::is_denial))).await?);
        Ok(self.0.access.table.borrow_mut().insert(table).clone())
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("plain data can be written to memory")
}

fn ensure(condition: bool, reason: impl FnOnce() -> String) -> Result<(), AccessError> {
    if condition { Ok(()) } else { Err(AccessError::Invalid(reason())) }
}
