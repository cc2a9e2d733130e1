//! What the centre would do with records: send them back here, or delete them for their age.

use std::time::{Duration, Instant};

use dormouse_base::Now;
pub use dormouse_net::LOOP_SUBJECT;
use dormouse_net::client::{Error, Reply, Result};
use serde::{Deserialize, Serialize};

use super::Centre;
use crate::pack::Unstamped;
use crate::position::{Intent, Reason};

const MAX_SETTINGS_AGE: Duration = Duration::from_secs(3600);
/// Only a Dormouse has the last.
const SETTINGS: [&str; 4] =
    ["retention.ms", "cleanup.policy", "message.timestamp.type", "retention.counts.from"];
/// A record must have this long left at the centre, or a tenth of the retention, to count as delivered.
const MARGIN_MS: i64 = 3_600_000;

/// What a gateway asks a Dormouse before it mirrors to it, as JSON. The answer lists the topics that would come back.
#[derive(Serialize, Deserialize)]
pub struct LoopQuestion {
    /// The asker's.
    pub cluster_id: String,
    /// Under their names at the one that is asked.
    pub topics: Vec<String>,
}

impl Centre {
    /// Those of `topics` that the centre mirrors to this gateway.
    pub(super) async fn topics_sent_back(&self, topics: &[&str]) -> Result<Vec<String>> {
        let topics = topics.iter().map(|topic| topic.to_string()).collect();
        let question = LoopQuestion { cluster_id: self.own_cluster_id.clone(), topics };
        match self.client.ask(LOOP_SUBJECT, &serde_json::to_vec(&question).expect("it is plain data")).await {
            Ok(Reply::Answer(answer)) => serde_json::from_slice(&answer).map_err(|_| Error::Unanswered),
            Ok(Reply::Refusal(_)) => Err(Error::Unanswered),
            Ok(Reply::NobodyThere) | Err(Error::Unsupported { .. }) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    /// Why `topic` may delete a batch as it arrives, if it may.
    pub fn would_delete(&self, topic: &str, intent: &Intent, batch: &Unstamped, now: Now) -> Option<Reason> {
        let retention_ms = self.topics.get(topic)?.retention_ms?;
        // The centre's records can show that a clock is behind, but never that it is right.
        if now.unset.is_some() && batch.has_guessed_times {
            return Some(Reason::ClockUnset);
        }
        let now_ms = if now.unset.is_some() { now.unix_ms.max(self.newest_ms) } else { now.unix_ms };
        let kept_since_ms = now_ms.saturating_sub(retention_ms - (retention_ms / 10).min(MARGIN_MS));
        // Kafka ages a record with no timestamp from its arrival.
        (0..kept_since_ms).contains(&intent.oldest_timestamp_ms).then_some(Reason::TooOld)
    }

    /// Learns the time from the first partition of each topic that deletes by age, for want of a clock.
    pub async fn read_time(&mut self) {
        let ageing = self.topics.values().filter(|wanted| wanted.retention_ms.is_some());
        let targets: Vec<_> = ageing.filter_map(|wanted| wanted.upstream.as_ref()?.targets.first()).collect();
        let newest_ms = self.client.newest_timestamps_ms(&targets).await.into_iter().flatten().max();
        self.newest_ms = newest_ms.unwrap_or(self.newest_ms);
    }

    /// Has the topics' settings read again before anything is sent.
    pub fn forget_settings(&mut self) {
        self.topics.values_mut().for_each(|wanted| wanted.retention_asked = None);
        self.expire();
    }

    pub(super) async fn read_retention(&mut self) -> Result<()> {
        let mut unknown = Vec::new();
        for (name, wanted) in &mut self.topics {
            let Some(id) = wanted.upstream.as_ref().map(|upstream| upstream.destination.topic_id) else {
                continue;
            };
            if wanted.retention_asked.is_none_or(|(at, of)| of != id || at.elapsed() > MAX_SETTINGS_AGE) {
                unknown.push((&**name, wanted, id));
            }
        }
        if unknown.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = unknown.iter().map(|(name, ..)| *name).collect();
        let answers = match self.client.topic_settings(&names, &SETTINGS).await {
            Err(error @ Error::Unsupported { .. }) => vec![Err(error); names.len()],
            answers => answers?,
        };
        for ((name, wanted, id), answer) in unknown.into_iter().zip(answers) {
            match answer {
                Ok(settings) => {
                    let [retention, policy, timestamps, basis] =
                        SETTINGS.map(|name| settings.get(name).map_or("", |it| &it.value));
                    let ages_by_timestamp =
                        policy.contains("delete") && timestamps != "LogAppendTime" && basis != "arrival";
                    wanted.retention_ms = retention.parse().ok().filter(|ms| *ms >= 0 && ages_by_timestamp);
                }
                // A topic that has only just been made is asked about again.
                Err(error) if error.is_transient() => continue,
                Err(error) if wanted.retention_asked.is_none() => log::warn!(
                    "route {:?}: cannot tell whether topic {name:?} at the centre keeps late records: {error}",
                    self.route
                ),
                Err(_) => {}
            }
            wanted.retention_asked = Some((Instant::now(), id));
        }
        Ok(())
    }
}
