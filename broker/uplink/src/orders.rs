//! What a person can tell the uplink to do.

use serde::{Deserialize, Serialize};

/// The subject under which a gateway takes an [`Order`] as JSON. It answers with a [`Done`].
pub const ORDER_SUBJECT: &str = "uplink";

/// An instruction for some partitions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    /// The route, which may be left out if there is only one.
    pub route: Option<String>,
    /// The gateway's topic, or all of them.
    pub topic: Option<String>,
    /// Its partition, or all of them.
    pub partition: Option<i32>,
    /// What to do.
    pub action: Action,
}

/// What an [`Order`] asks for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Action {
    /// Send again from this offset, or from the first that the gateway still has.
    RewindToOffset(i64),
    /// Send again from the first record dated this many milliseconds after 1970, or later.
    RewindToTime(i64),
    /// Stop keeping records for a decision.
    Release,
}

/// What an [`Order`] did.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Done {
    /// How many records will be sent again, or were released.
    pub records: i64,
}
