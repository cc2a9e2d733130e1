//! A topic's settings, under Kafka's names.

use std::collections::BTreeMap;
use std::time::Duration;

use dormouse_storage::CompactionPolicy;
use serde::{Deserialize, Serialize};

use crate::Refusal;

const RETENTION_MS: &str = "retention.ms";
const RETENTION_BYTES: &str = "retention.bytes";
const CLEANUP_POLICY: &str = "cleanup.policy";
const SEGMENT_BYTES: &str = "segment.bytes";
const SEGMENT_MS: &str = "segment.ms";
const DIRTY_RATIO: &str = "min.cleanable.dirty.ratio";
const MIN_LAG_MS: &str = "min.compaction.lag.ms";
const MAX_LAG_MS: &str = "max.compaction.lag.ms";
const TOMBSTONE_MS: &str = "delete.retention.ms";
const DISK_FULL_POLICY: &str = "disk.full.policy";

/// What a setting may be.
enum Values {
    /// A whole number. Where -1 is allowed, it means no limit.
    AtLeast(i64),
    Fraction,
    OneOf(&'static [&'static str]),
}

/// Each setting with its default. Those with one value are here because tools send them and we do as they say.
const SETTINGS: &[(&str, &str, Values)] = &[
    (RETENTION_MS, "604800000", Values::AtLeast(-1)),
    (RETENTION_BYTES, "-1", Values::AtLeast(-1)),
    (DISK_FULL_POLICY, "refuse", Values::OneOf(&["refuse", "drop-oldest"])),
    (CLEANUP_POLICY, "delete", Values::OneOf(&["delete", "compact", "compact,delete", "delete,compact"])),
    (SEGMENT_BYTES, "268435456", Values::AtLeast(4096)),
    (SEGMENT_MS, "604800000", Values::AtLeast(1)),
    (DIRTY_RATIO, "0.5", Values::Fraction),
    (MIN_LAG_MS, "0", Values::AtLeast(0)),
    (MAX_LAG_MS, "9223372036854775807", Values::AtLeast(1)),
    (TOMBSTONE_MS, "86400000", Values::AtLeast(0)),
    ("compression.type", "producer", Values::OneOf(&["producer"])),
    ("message.timestamp.type", "CreateTime", Values::OneOf(&["CreateTime"])),
    ("min.insync.replicas", "1", Values::OneOf(&["1"])),
];

/// The settings that were given for a topic. Each has been checked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicSettings(BTreeMap<String, String>);

/// New values for some settings. `None` stands for the default.
pub type SettingChanges = Vec<(String, Option<String>)>;

impl TopicSettings {
    /// These settings after `changes`, unless one of those is not honoured.
    pub fn with(&self, changes: &SettingChanges) -> Result<Self, Refusal> {
        let mut settings = self.clone();
        for (name, value) in changes {
            match value {
                Some(value) => settings.set(name, value)?,
                None => drop(settings.0.remove(name)),
            }
        }
        Ok(settings)
    }

    /// Sets one, unless it is not a setting that is honoured.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Refusal> {
        let refuse = |reason: String| Refusal::Setting(format!("the topic setting {name:.64?} {reason}"));
        let Some((_, _, values)) = SETTINGS.iter().find(|(known, ..)| *known == name) else {
            let names: Vec<_> = SETTINGS.iter().map(|(name, ..)| *name).collect();
            return Err(refuse(format!("is not supported; these are: {}", names.join(", "))));
        };
        let value = match values {
            Values::AtLeast(least) => {
                let number = value.trim().parse::<i64>().ok().filter(|number| number >= least);
                number.ok_or_else(|| refuse(format!("must be a whole number, at least {least}")))?.to_string()
            }
            Values::Fraction => {
                let number = value.trim().parse::<f32>().ok().filter(|number| (0.0..=1.0).contains(number));
                number.ok_or_else(|| refuse("must be a number from 0 to 1".into()))?.to_string()
            }
            Values::OneOf(allowed) => {
                let choice =
                    allowed.iter().find(|allowed| allowed.eq_ignore_ascii_case(&value.replace(' ', "")));
                choice.ok_or_else(|| refuse(format!("must be {}", allowed.join(" or "))))?.to_string()
            }
        };
        self.0.insert(name.to_owned(), value);
        Ok(())
    }

    /// Each setting, its value, and whether that was given rather than the default.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str, bool)> {
        SETTINGS.iter().map(|&(name, default, _)| {
            self.0.get(name).map_or((name, default, false), |value| (name, value, true))
        })
    }

    /// How long records are kept.
    pub fn max_age(&self) -> Option<Duration> {
        self.get(RETENTION_MS).parse().ok().filter(|_| self.cleans_by("delete")).map(Duration::from_millis)
    }

    /// How much of each partition is kept.
    pub fn max_bytes(&self) -> Option<u64> {
        self.get(RETENTION_BYTES).parse().ok().filter(|_| self.cleans_by("delete"))
    }

    /// The size at which a segment is closed, at the latest.
    pub fn max_segment_bytes(&self) -> u64 {
        self.get(SEGMENT_BYTES).parse().unwrap_or(u64::MAX)
    }

    /// When superseded records go, if the topic is compacted.
    pub fn compaction(&self) -> Option<CompactionPolicy> {
        let time = |name| Duration::from_millis(self.get(name).parse().unwrap_or_default());
        self.cleans_by("compact").then(|| CompactionPolicy {
            min_dirty_ratio: self.get(DIRTY_RATIO).parse().unwrap_or_default(),
            min_lag: time(MIN_LAG_MS),
            // In Kafka, the age of a segment matters only as how long it can keep records from being cleaned up.
            max_lag: time(MAX_LAG_MS).min(time(SEGMENT_MS)),
            tombstone_age: time(TOMBSTONE_MS),
        })
    }

    /// Whether a full disk costs the topic its oldest records, though they are owed upstream.
    pub fn drops_when_full(&self) -> bool {
        self.get(DISK_FULL_POLICY) == "drop-oldest"
    }

    /// Whether `cleanup.policy` includes `policy`.
    pub fn cleans_by(&self, policy: &str) -> bool {
        self.get(CLEANUP_POLICY).contains(policy)
    }

    fn get(&self, name: &str) -> &str {
        self.all().find(|&(known, ..)| known == name).map_or("", |(_, value, _)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_honoured_or_refused_by_name() {
        let mut settings = TopicSettings::default();
        assert_eq!((settings.max_age(), settings.max_bytes()), (Some(Duration::from_secs(7 * 86_400)), None));
        for (name, value) in
            [("retention.ms", "-1"), ("retention.bytes", " 1000"), ("disk.full.policy", "Drop-Oldest")]
        {
            settings.set(name, value).unwrap();
        }
        assert_eq!(
            (settings.max_age(), settings.max_bytes(), settings.drops_when_full()),
            (None, Some(1000), true)
        );
        for (name, value) in [
            ("retention.ms", "soon"),
            ("retention.ms", "-2"),
            ("min.insync.replicas", "2"),
            ("flush.ms", "1"),
        ] {
            assert!(settings.set(name, value).unwrap_err().to_string().contains(name));
        }
    }
}
