//! One snapshot of a gateway's health: as text, as JSON, and as a record for the centre.

mod beacon;
mod text;

use dormouse_node::{Answering, Error, Node};
use dormouse_server::{GroupLag, group_lags};
use dormouse_uplink::{Monitor, RouteReport};
use serde::{Deserialize, Serialize};

pub use crate::beacon::send_regularly;

/// The subject under which a gateway gives its [`Snapshot`] as JSON.
pub const SUBJECT: &str = "status";

/// A gateway's health. Its JSON may gain fields, and never loses any.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    /// The gateway's name.
    pub gateway: String,
    /// Its release of Dormouse.
    pub version: String,
    /// When the snapshot was taken, in milliseconds since 1970.
    pub ts: i64,
    /// Whether the clock has been set since the machine booted.
    pub clock_set: bool,
    /// What the data folder takes.
    pub disk_used_bytes: u64,
    /// The most that it may take.
    pub disk_budget_bytes: u64,
    /// Records that were owed upstream, and were dropped for a full disk.
    pub dropped_records: u64,
    /// How many records wait in the topic `dead-letters`.
    pub dead_letters: i64,
    /// Whether they fill their share of the disk.
    pub dead_letters_full: bool,
    /// The consumer groups that are furthest behind. They are not sent to the centre.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupLag>,
    /// The uplink's routes.
    pub routes: Vec<RouteReport>,
}

impl Snapshot {
    /// Looks at `node`, and its uplink if it has one.
    pub async fn take(node: &Node, uplink: Option<&Monitor>) -> Result<Self, Error> {
        let routes = match uplink {
            Some(uplink) => uplink.routes().await,
            None => Vec::new(),
        };
        let (letters, disk, now) = (node.dead_letters().await?, node.disk_health(), node.clock().now());
        Ok(Self {
            gateway: node.gateway_name(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ts: now.unix_ms,
            clock_set: now.unset.is_none(),
            disk_used_bytes: disk.used_bytes,
            disk_budget_bytes: disk.budget_bytes,
            dropped_records: disk.dropped_records,
            dead_letters: letters.records,
            dead_letters_full: letters.bytes >= letters.share_bytes,
            groups: Vec::new(),
            routes,
        })
    }

    fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a snapshot is plain data")
    }
}

/// Answers `dormouse status`.
pub fn answer(node: &Node, uplink: Option<Monitor>) -> Answering {
    // A snapshot reads a batch from each backlog, so only one is taken at a time.
    let (subject, turn) = (node.clone(), smol::lock::Mutex::new(()));
    node.answer(SUBJECT, async move |_| {
        let _turn = turn.lock().await;
        let groups = group_lags(&subject).await.unwrap_or_default();
        Snapshot::take(&subject, uplink.as_ref())
            .await
            .map(|it| Snapshot { groups, ..it }.to_json())
            .map_err(|error| error.to_string())
    })
}
