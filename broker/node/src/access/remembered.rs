//! A principal that outlives its connection, as that of a persistent MQTT session does.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Principal;
use crate::{Error, Node};

/// A [`Principal`] in a form that can be stored, or handed to another node. It holds no secret, and proves nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remembered(Who);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Who {
    Stranger,
    Anonymous,
    User { name: String, id: [u8; 16], address: IpAddr },
}

impl Principal {
    /// One that has not logged in is recalled as anonymous, since it will no longer be at the gateway itself.
    pub fn remember(&self) -> Remembered {
        Remembered(match self {
            Self::Stranger => Who::Stranger,
            Self::User(user) => Who::User { name: user.name.clone(), id: user.id, address: user.address },
            Self::Anonymous | Self::Operator | Self::Peer => Who::Anonymous,
        })
    }
}

impl Node {
    /// The principal again, unless it is a user that has been removed.
    pub async fn recall(&self, remembered: &Remembered) -> Result<Option<Principal>, Error> {
        Ok(match &remembered.0 {
            Who::Stranger => None,
            Who::Anonymous => Some(Principal::Anonymous),
            Who::User { name, address, .. } => {
                let principal = self.account(name).await?.map(|account| account.admit(*address));
                principal.filter(|principal| principal.remember() == *remembered)
            }
        })
    }

    /// Whether `principal` is a user that has been removed.
    pub fn is_removed(&self, principal: &Principal) -> bool {
        matches!(principal, Principal::User(user) if self.0.access.opened().is_some_and(|table| !user.is_in(&table)))
    }
}
