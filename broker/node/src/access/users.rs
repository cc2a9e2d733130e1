//! Keeps the users, and lets them in.

use std::net::IpAddr;
use std::rc::Rc;

use dormouse_net::rationed;
use dormouse_net::sasl::{HashedPassword, random};
use serde::{Deserialize, Serialize};

use super::{AccessError, DECOY_SEED_V1, Principal, Rule, USER_V1, User, encode, ensure, rules};
use crate::{Error, Node, StateTable};

/// The most users that a cluster keeps.
pub const MAX_USERS: usize = 1024;
const MAX_NAME_BYTES: usize = 64;

/// How a user proves who it is. Each has exactly one way.
#[derive(Clone, Serialize, Deserialize)]
pub enum Credential {
    /// A password, for SCRAM or inside TLS.
    Password(HashedPassword),
    /// A password that crosses the network in the clear, so it works over plain MQTT and nowhere else.
    PlainMqtt(HashedPassword),
    /// A client certificate with the user's name as its common name.
    Certificate,
}

/// How a password has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// Inside TLS.
    Encrypted,
    /// In an MQTT connection without TLS.
    PlainMqtt,
}

/// A user as it is stored, who has not proved anything yet.
#[derive(Serialize, Deserialize)]
pub struct Account {
    /// It comes first, so that it can be compared in place.
    id: [u8; 16],
    /// Its name.
    pub name: String,
    /// What it must show.
    pub credential: Credential,
}

impl Account {
    /// The user, once it has shown its credential from `address`.
    pub fn admit(self, address: IpAddr) -> Principal {
        let (key, rules_prefix) = (key(&self.name), rules::prefix_of(&self.name));
        let address = address.to_canonical();
        Principal::User(Rc::new(User { name: self.name, id: self.id, address, key, rules_prefix }))
    }
}

impl User {
    pub(super) fn is_in(&self, table: &StateTable) -> bool {
        let mut is_there = false;
        table.visit(&self.key, &mut |_, account| is_there = account.starts_with(&self.id));
        is_there
    }
}

impl Node {
    /// The account of this name.
    pub async fn account(&self, name: &str) -> Result<Option<Account>, Error> {
        let stored = self.access_if_any().await?.and_then(|table| table.get(&key(name)));
        Ok(stored.and_then(|stored| postcard::from_bytes(&stored).ok()))
    }

    /// Shows `visit` every account.
    pub async fn visit_accounts(&self, visit: &mut dyn FnMut(Account)) -> Result<(), Error> {
        if let Some(table) = self.access_if_any().await? {
            table.visit(&[USER_V1], &mut |_, stored| postcard::from_bytes(stored).map_or((), &mut *visit));
        }
        Ok(())
    }

    /// Stands in for the password of a name that has no [`account`](Self::account), which must be asked for first.
    /// Like a real one, it is the same on every node and after a restart.
    pub fn decoy_password(&self, name: &str) -> HashedPassword {
        let seed = self.0.access.opened().and_then(|table| table.get(&[DECOY_SEED_V1]));
        // With no seed there are no users to hide.
        HashedPassword::decoy(seed.as_deref().unwrap_or(self.cluster_id().as_bytes()), name)
    }

    /// The user, if `password` is its own and is of the kind for `channel`.
    ///
    /// The check takes milliseconds, on another thread and in line with all others, whether or not the user exists.
    pub async fn log_in(
        &self,
        name: &str,
        password: &[u8],
        channel: Channel,
        address: IpAddr,
    ) -> Result<Option<Principal>, Error> {
        let account = self.account(name).await?;
        let hashed = match (account.as_ref().map(|account| &account.credential), channel) {
            (Some(Credential::Password(hashed)), Channel::Encrypted)
            | (Some(Credential::PlainMqtt(hashed)), Channel::PlainMqtt) => hashed.clone(),
            _ => self.decoy_password(name),
        };
        let password = password.to_vec();
        let is_right = Box::pin(rationed(move || hashed.matches(&password))).await;
        Ok(account.filter(|_| is_right).map(|account| account.admit(address)))
    }

    /// The user that a verified certificate names, if it is one that logs in by certificate.
    pub async fn log_in_by_certificate(
        &self,
        name: &str,
        address: IpAddr,
    ) -> Result<Option<Principal>, Error> {
        let account = self.account(name).await?;
        Ok(account.filter(|it| matches!(it.credential, Credential::Certificate)).map(|it| it.admit(address)))
    }

    /// Completes once `principal` is a user that has been removed. Its connection should then be closed.
    pub async fn removed(&self, principal: &Principal) {
        let (Principal::User(user), Some(table)) = (principal, self.0.access.opened()) else {
            return std::future::pending().await;
        };
        while user.is_in(&table) {
            table.changed().await;
        }
    }

    /// Adds a user together with its first rules.
    pub async fn add_user(
        &self,
        name: &str,
        credential: Credential,
        rules: &[Rule<'_>],
    ) -> Result<(), AccessError> {
        check_user_name(name)?;
        let _turn = self.0.access.turn.lock().await;
        let (mut count, mut exists) = (0, false);
        self.visit_accounts(&mut |account| (count, exists) = (count + 1, exists || account.name == name))
            .await?;
        ensure(!exists, || format!("user {name:?} exists already; remove it first to replace it"))?;
        ensure(count < MAX_USERS, || format!("there can be at most {MAX_USERS} users"))?;
        let mut entries = self.new_rule_entries(rules).await?;
        entries.push((key(name), Some(encode(&Account { id: random(), name: name.to_owned(), credential }))));
        let table = self.access().await?;
        // It is written again with each user, so that no user outlasts it if the log is damaged.
        let seed = table.get_or_insert(&[DECOY_SEED_V1], random::<32>().into()).await?;
        entries.push((vec![DECOY_SEED_V1], Some(seed)));
        Ok(table.write(entries).await?)
    }

    /// Removes a user, and its rules, so that a later user of that name inherits nothing.
    pub async fn remove_user(&self, name: &str) -> Result<(), AccessError> {
        check_user_name(name)?;
        let _turn = self.0.access.turn.lock().await;
        ensure(self.account(name).await?.is_some(), || format!("there is no user {name:?}"))?;
        let (table, mut removals) = (self.access().await?, vec![(key(name), None)]);
        table.visit(&rules::prefix_of(name), &mut |key, _| removals.push((key.to_vec(), None)));
        Ok(table.write(removals).await?)
    }
}

/// Checks that a user could have this name.
pub fn check_user_name(name: &str) -> Result<(), AccessError> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte);
    ensure((1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain), || {
        format!("a user's name is 1 to {MAX_NAME_BYTES} letters, digits, '.', '_', '-' and '@'")
    })
}

/// The name's length is in it, so no key begins with another.
fn key(name: &str) -> Vec<u8> {
    encode(&(USER_V1, name))
}
