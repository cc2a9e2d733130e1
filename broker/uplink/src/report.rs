//! How each route is doing.

use std::time::Instant;

use dormouse_base::Offset;
use dormouse_node::Partition;
use dormouse_records::Batch;
use serde::{Deserialize, Serialize};

use crate::Shared;
use crate::position::Reason;

/// A report lists no more than this, however many partitions are in trouble.
const MAX_PROBLEMS: usize = 20;

/// One route's state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteReport {
    /// Its name.
    pub name: String,
    /// The centre's address.
    pub upstream: String,
    /// Whether the centre answered when it was last contacted. An idle route does not contact it.
    pub connected: bool,
    /// Why not.
    pub why_not: Option<String>,
    /// The records that have yet to be delivered.
    pub backlog_records: i64,
    /// Their size before the uplink compresses them, judged from each partition's oldest batch.
    pub backlog_bytes: u64,
    /// The age of the oldest, by its timestamp.
    pub backlog_age_s: Option<u64>,
    /// Records that were sent, and stay on the gateway until a person decides.
    pub kept_records: i64,
    /// Batches ever sent marked, since the centre may have had them.
    pub marked_batches: u64,
    /// Records that the centre rejected, and that wait in the topic `dead-letters`.
    pub dead_letters: u64,
    /// Traffic in both directions at the IP layer: in the quota's period, or else since the gateway started.
    pub used_bytes: u64,
    /// The quota.
    pub quota_bytes: Option<u64>,
    /// The running time until it is refilled.
    pub quota_refill_s: Option<u64>,
    /// What holds records up, or needs a person.
    pub problems: Vec<String>,
}

impl RouteReport {
    pub(crate) async fn of(shared: &Shared, index: usize) -> Self {
        let (route, node, now) = (&shared.routes[index], &shared.node, Instant::now());
        let (allowance, why_not) = (route.allowance.get(), route.news.why_not.borrow().clone());
        let mut report = Self {
            name: route.settings.name.clone(),
            upstream: route.settings.upstream.to_string(),
            connected: why_not.is_none(),
            why_not,
            used_bytes: allowance.used_bytes(now),
            quota_bytes: route.settings.quota.map(|quota| quota.bytes),
            quota_refill_s: allowance.refill_in(now).map(|time| time.as_secs()),
            problems: route.news.topics.borrow().iter().take(MAX_PROBLEMS).cloned().collect(),
            ..Self::default()
        };
        if let Some(failure) = route.save_failure.borrow().clone() {
            report.add_problem(failure);
        }
        match shared.dead_letters_of(index).await {
            Ok(count) => report.dead_letters = count,
            Err(error) => report.add_problem(format!("cannot count its dead letters: {error}")),
        }
        if allowance.is_spent(true, now) {
            report.add_problem("the quota is spent".to_owned());
        } else if allowance.is_spent(false, now) {
            report.add_problem("the quota is spent, but for the share of priority topics".to_owned());
        }
        for topic in node.topics().iter().filter(|topic| route.settings.carries(topic.name())) {
            for partition in topic.partitions() {
                let claims = shared.claims(topic, partition.index());
                let Some(progress) = claims.of(index) else { continue };
                let place = || format!("topic {:?} partition {}", topic.name(), partition.index());
                report.marked_batches += progress.marked_batches.get();
                if let Some(trouble) = &*progress.trouble.borrow() {
                    report.add_problem(format!("{}: {trouble}", place()));
                }
                if let Some(kept) = progress.kept.get() {
                    let from = kept.from.max(partition.start().0);
                    report.kept_records += (kept.to - from).max(0);
                    report.add_problem(format!(
                        "{}: offsets {from} to {} {}",
                        place(),
                        kept.to - 1,
                        kept.reason.explain()
                    ));
                }
                report.add_backlog(shared, partition, progress.owed_from.get().max(partition.start())).await;
            }
        }
        report
    }

    fn add_problem(&mut self, problem: String) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(problem);
        }
    }

    async fn add_backlog(&mut self, shared: &Shared, partition: &Partition, from: Offset) {
        let (node, records) = (&shared.node, partition.high_watermark() - from);
        if records <= 0 {
            return;
        }
        self.backlog_records += records;
        // The route itself reports a partition that cannot be read.
        let batches = node.read(partition, from, 1).await.unwrap_or_default();
        let Some(batch) = Batch::first(&batches).ok().filter(|batch| batch.header().record_count > 0) else {
            return;
        };
        let header = batch.header();
        self.backlog_bytes += batch.payload().len() as u64 * records as u64 / header.record_count as u64;
        let oldest_ms =
            header.first_timestamp_ms.saturating_add(shared.timekeeper.shift_ms(&batch).unwrap_or(0));
        let age_ms = node.clock().now().unix_ms.saturating_sub(oldest_ms).max(0);
        self.backlog_age_s = self.backlog_age_s.max(Some(age_ms as u64 / 1000));
    }
}

impl Reason {
    pub(crate) fn explain(self) -> &'static str {
        match self {
            Self::Replaced => {
                "are kept, since the centre or its topic was replaced; send them with `dormouse uplink rewind`, \
                 or let them go with `dormouse uplink release`"
            }
            Self::ClockUnset => {
                "are kept, since the gateway's clock is unset and the topic's retention.ms at the centre may delete \
                 them on arrival; set the clock and run `dormouse uplink rewind`, or let them go with \
                 `dormouse uplink release`"
            }
            Self::TooOld => {
                "are kept, since the topic's retention.ms at the centre may delete them on arrival; raise it and \
                 run `dormouse uplink rewind`, or let them go with `dormouse uplink release`"
            }
        }
    }
}
