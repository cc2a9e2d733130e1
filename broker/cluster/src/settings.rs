//! A topic's settings, under Kafka's names.

use std::collections::BTreeMap;
use std::time::Duration;

use dormouse_storage::CompactionPolicy;
use serde::{Deserialize, Serialize};

use self::Values::{AtLeast, Between, Fraction, OneOf, SomeOf};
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
const MAX_MESSAGE_BYTES: &str = "max.message.bytes";
const MIN_IN_SYNC: &str = "min.insync.replicas";
const NO_LIMIT: &str = "9223372036854775807";
/// Kafka's default, and the most that a gateway stores.
const MAX_BATCH_BYTES: i64 = 1_048_588;

/// What a setting may be.
#[derive(Clone, Copy, Debug)]
pub enum Values {
    /// A whole number of 64 bits. Where -1 is allowed, it means no limit.
    AtLeast(i64),
    /// A whole number of 32 bits.
    Between(i64, i64),
    /// A number from 0 to 1.
    Fraction,
    /// One of these.
    OneOf(&'static [&'static str]),
    /// Any of these, with commas between them.
    SomeOf(&'static [&'static str]),
}

/// A setting that topics have.
#[derive(Debug)]
pub struct Setting {
    /// Its name on a topic.
    pub name: &'static str,
    /// The name of Kafka's broker setting that holds its default, or empty.
    pub broker_name: &'static str,
    default: &'static str,
    /// What it may be.
    pub values: Values,
}

const fn setting(
    name: &'static str,
    broker_name: &'static str,
    default: &'static str,
    values: Values,
) -> Setting {
    Setting { name, broker_name, default, values }
}

/// A setting that tools send or ask for, of which only one value is true of a gateway.
const fn fixed(name: &'static str, broker_name: &'static str, value: &'static [&'static str; 1]) -> Setting {
    setting(name, broker_name, value[0], OneOf(value))
}

const SETTINGS: &[Setting] = &[
    setting(RETENTION_MS, "log.retention.ms", "604800000", AtLeast(-1)),
    setting(RETENTION_BYTES, "log.retention.bytes", "-1", AtLeast(-1)),
    setting(DISK_FULL_POLICY, "", "refuse", OneOf(&["refuse", "drop-oldest"])),
    setting(CLEANUP_POLICY, "log.cleanup.policy", "delete", SomeOf(&["delete", "compact"])),
    setting(SEGMENT_BYTES, "log.segment.bytes", "268435456", Between(4096, i32::MAX as i64)),
    setting(SEGMENT_MS, "log.roll.ms", "604800000", AtLeast(1)),
    setting(DIRTY_RATIO, "log.cleaner.min.cleanable.ratio", "0.5", Fraction),
    setting(MIN_LAG_MS, "log.cleaner.min.compaction.lag.ms", "0", AtLeast(0)),
    setting(MAX_LAG_MS, "log.cleaner.max.compaction.lag.ms", NO_LIMIT, AtLeast(1)),
    setting(TOMBSTONE_MS, "log.cleaner.delete.retention.ms", "86400000", AtLeast(0)),
    setting(MAX_MESSAGE_BYTES, "message.max.bytes", "1048588", Between(0, MAX_BATCH_BYTES)),
    // These bound what can be read or acknowledged without having been flushed. Here nothing can.
    setting("flush.messages", "log.flush.interval.messages", "1", AtLeast(1)),
    setting("flush.ms", "log.flush.interval.ms", "0", AtLeast(0)),
    fixed("compression.type", "compression.type", &["producer"]),
    fixed("message.timestamp.type", "log.message.timestamp.type", &["CreateTime"]),
    fixed("unclean.leader.election.enable", "unclean.leader.election.enable", &["false"]),
    // An uplink asks for this, since Kafka's retention goes by timestamps and can delete a backlog as it arrives.
    fixed("retention.counts.from", "", &["arrival"]),
    setting(MIN_IN_SYNC, MIN_IN_SYNC, "1", Between(1, crate::MAX_NODES as i64)),
];

impl Setting {
    /// Its value for a topic with `factor` replicas, unless one is given.
    pub fn default_for(&self, factor: usize) -> &'static str {
        let majority = ["1", "2", "3", "4"].get(factor / 2).filter(|_| self.name == MIN_IN_SYNC);
        majority.unwrap_or(&self.default)
    }

    /// The setting of this name, if topics have it.
    pub fn named(name: &str) -> Result<&'static Self, Refusal> {
        SETTINGS.iter().find(|setting| setting.name == name).ok_or_else(|| {
            let names: Vec<_> = SETTINGS.iter().map(|setting| setting.name).collect();
            refuse(name, &format!("is not supported; these are: {}", names.join(", ")))
        })
    }
}

impl Values {
    /// The value as it is stored and shown, or what it should have been.
    fn read(self, text: &str) -> Result<String, String> {
        let number = |least, most| text.parse::<i64>().ok().filter(|it| (least..=most).contains(it));
        let choice = |allowed: &[&'static str], text: &str| {
            allowed.iter().copied().find(|allowed| allowed.eq_ignore_ascii_case(text.trim()))
        };
        match self {
            AtLeast(least) => (number(least, i64::MAX).map(|number| number.to_string()))
                .ok_or_else(|| format!("a whole number, at least {least}")),
            Between(least, most) => (number(least, most).map(|number| number.to_string()))
                .ok_or_else(|| format!("a whole number from {least} to {most}")),
            Fraction => {
                let number = text.parse::<f32>().ok().filter(|number| (0.0..=1.0).contains(number));
                number.map(|number| format!("{number:?}")).ok_or_else(|| "a number from 0 to 1".into())
            }
            OneOf(allowed) => choice(allowed, text).map(String::from).ok_or_else(|| allowed.join(" or ")),
            SomeOf(allowed) => {
                let mut chosen = Vec::new();
                for item in text.split_terminator(',') {
                    let item = choice(allowed, item).ok_or_else(|| allowed.join(", ") + " or both")?;
                    chosen.extend((!chosen.contains(&item)).then_some(item));
                }
                Ok(chosen.join(","))
            }
        }
    }
}

fn refuse(name: &str, reason: &str) -> Refusal {
    let name: String = name.chars().take(64).collect();
    Refusal::Setting(format!("the topic setting {name:?} {reason}"))
}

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
        let value = Setting::named(name)?.values.read(value.trim());
        self.0.insert(name.to_owned(), value.map_err(|wanted| refuse(name, &format!("must be {wanted}")))?);
        Ok(())
    }

    /// Each setting, and the value that was given for it.
    pub fn all(&self) -> impl ExactSizeIterator<Item = (&'static Setting, Option<&str>)> + Clone {
        SETTINGS.iter().map(|setting| (setting, self.0.get(setting.name).map(String::as_str)))
    }

    /// A setting's value, or nothing for one that topics do not have.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or_else(|| Setting::named(name).map_or("", |it| it.default), String::as_str)
    }

    /// The largest batch that a Kafka producer may send, if that was lowered.
    pub fn max_batch_bytes(&self) -> Option<usize> {
        self.0.get(MAX_MESSAGE_BYTES)?.parse().ok()
    }

    /// How many replicas must have a record before it is acknowledged, if that was given.
    pub fn min_in_sync(&self) -> Option<usize> {
        self.0.get(MIN_IN_SYNC)?.parse().ok()
    }

    /// Checks that a topic with `factor` replicas can honour these settings.
    pub fn check_factor(&self, factor: usize) -> Result<(), Refusal> {
        match self.min_in_sync() {
            Some(least) if least > factor => {
                Err(refuse(MIN_IN_SYNC, &format!("cannot be more than the topic's {factor} replicas")))
            }
            _ => Ok(()),
        }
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_stream_processors_and_connectors_set_on_their_own_topics_is_taken() {
        for (name, value) in [
            ("cleanup.policy", "compact,delete"),
            ("message.timestamp.type", "CreateTime"),
            ("min.compaction.lag.ms", "86400000"),
            ("retention.bytes", "-1"),
            ("retention.ms", "9223372036854775807"),
            ("segment.bytes", "52428800"),
            ("unclean.leader.election.enable", "false"),
        ] {
            let mut settings = TopicSettings::default();
            settings.set(name, value).unwrap();
            assert_eq!(settings.get(name), value);
        }
    }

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
            ("min.insync.replicas", "0"),
            ("max.message.bytes", "1048589"),
            ("cleanup.policy", "delete,archive"),
            ("preallocate", "true"),
        ] {
            assert!(settings.set(name, value).unwrap_err().to_string().contains(name));
        }
    }
}
