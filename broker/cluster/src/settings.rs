//! A topic's settings, under Kafka's names.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Refusal;

const RETENTION_MS: &str = "retention.ms";
const RETENTION_BYTES: &str = "retention.bytes";
const DISK_FULL_POLICY: &str = "disk.full.policy";

/// What a setting may be.
enum Values {
    /// A number, or -1 for no limit.
    Limit,
    OneOf(&'static [&'static str]),
}

/// Each setting with its default. Those with one value are here because tools send them and we do as they say.
const SETTINGS: &[(&str, &str, Values)] = &[
    (RETENTION_MS, "604800000", Values::Limit),
    (RETENTION_BYTES, "-1", Values::Limit),
    (DISK_FULL_POLICY, "refuse", Values::OneOf(&["refuse", "drop-oldest"])),
    ("cleanup.policy", "delete", Values::OneOf(&["delete"])),
    ("compression.type", "producer", Values::OneOf(&["producer"])),
    ("message.timestamp.type", "CreateTime", Values::OneOf(&["CreateTime"])),
    ("min.insync.replicas", "1", Values::OneOf(&["1"])),
];

/// The settings that were given for a topic. Each has been checked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicSettings(BTreeMap<String, String>);

impl TopicSettings {
    /// Sets one, unless it is not a setting that is honoured.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Refusal> {
        let refuse = |reason: String| Refusal::Setting(format!("the topic setting {name:.64?} {reason}"));
        let Some((_, _, values)) = SETTINGS.iter().find(|(known, ..)| *known == name) else {
            let names: Vec<_> = SETTINGS.iter().map(|(name, ..)| *name).collect();
            return Err(refuse(format!("is not supported; these are: {}", names.join(", "))));
        };
        let value = match values {
            Values::Limit => {
                let limit = value.trim().parse::<i64>().ok().filter(|&limit| limit >= -1);
                limit.ok_or_else(|| refuse("must be a whole number, or -1 for no limit".into()))?.to_string()
            }
            Values::OneOf(allowed) => {
                let choice = allowed.iter().find(|allowed| allowed.eq_ignore_ascii_case(value.trim()));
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
        self.get(RETENTION_MS).parse().ok().map(Duration::from_millis)
    }

    /// How much of each partition is kept.
    pub fn max_bytes(&self) -> Option<u64> {
        self.get(RETENTION_BYTES).parse().ok()
    }

    /// Whether a full disk costs the topic its oldest records, though they are owed upstream.
    pub fn drops_when_full(&self) -> bool {
        self.get(DISK_FULL_POLICY) == "drop-oldest"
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
