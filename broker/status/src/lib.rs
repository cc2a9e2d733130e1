//! One snapshot of a gateway's health: as text, as JSON, and as a record for the centre.

mod beacon;
mod text;

use dormouse_node::{Answering, DeadLetters, Error, Node, Question};
use dormouse_server::{GroupLag, group_lags};
use dormouse_uplink::{Monitor, RouteReport};
use serde::{Deserialize, Serialize};

pub use crate::beacon::send_regularly;

/// The subject under which a gateway gives its [`Snapshot`] as JSON.
pub const SUBJECT: &str = "status";
const ROUTES_SUBJECT: &str = "routes-1";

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
    /// Whether there is an uplink. If so, `routes` is empty only while no node runs it.
    pub has_uplink: bool,
    /// How many nodes the cluster has.
    pub nodes: usize,
    /// What keeps it from being whole.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cluster_problems: Vec<String>,
}

impl Snapshot {
    /// Looks at `node`, and at the uplink wherever that runs.
    pub async fn take(node: &Node) -> Result<Self, Error> {
        let routes = node.ask(ROUTES_SUBJECT, Question { body: Vec::new(), may_change: false }).await;
        let routes = routes.and_then(|routes| serde_json::from_slice(&routes.ok()?).ok()).unwrap_or_default();
        let letters = match node.dead_letters().await {
            Err(error) if error.is_retriable() => {
                DeadLetters { share_bytes: u64::MAX, ..DeadLetters::default() }
            }
            letters => letters?,
        };
        let (disk, now, cluster) = (node.disk_health(), node.clock().now(), node.cluster_report());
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
            has_uplink: node.is_mirrored(),
            nodes: cluster.nodes.len(),
            cluster_problems: cluster.problems(),
        })
    }

    fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a snapshot is plain data")
    }
}

/// Answers `dormouse status`.
pub fn answer(node: &Node) -> Answering {
    // A snapshot reads a batch from each backlog, so only one is taken at a time.
    let (subject, turn) = (node.clone(), smol::lock::Mutex::new(()));
    node.answer(SUBJECT, async move |_| {
        let _turn = turn.lock().await;
        let groups = group_lags(&subject).await.unwrap_or_default();
        Snapshot::take(&subject)
            .await
            .map(|it| Snapshot { groups, ..it }.to_json())
            .map_err(|error| error.to_string())
    })
}

/// Reports on the routes to whichever node takes a snapshot.
pub fn answer_for_uplink(node: &Node, uplink: Monitor) -> Answering {
    node.answer(ROUTES_SUBJECT, async move |_| {
        serde_json::to_vec(&uplink.routes().await).map_err(|it| it.to_string())
    })
}
