//! What a user says about a route.

use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use dormouse_net::client::{Bootstrap, Security};
use dormouse_node::DEAD_LETTERS;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// The topic for gateways' reports on themselves. It keeps its name at the centre, and has priority.
pub const STATUS_TOPIC: &str = "dormouse-status";

const MAX_WAIT: Duration = Duration::from_secs(3600);
const MAX_NAME_BYTES: usize = 64;
const DAY: Duration = Duration::from_secs(86_400);
/// Less would not pay for a connection and one request.
const MIN_QUOTA_BYTES: u64 = 10_000;
const MIN_RATE_BYTES: u64 = 100;

/// One `[[route]]` of the configuration file. `docs/uplink.md` explains each setting.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct RouteSettings {
    /// Positions are stored under it.
    #[serde(default = "default_name", deserialize_with = "name")]
    pub name: String,
    /// The centre.
    #[serde(deserialize_with = "parsed")]
    pub upstream: Bootstrap,
    /// How to reach it safely. Commands have the same settings, so the binary reads them.
    #[serde(skip)]
    pub security: Security,
    #[serde(default = "all_topics")]
    pub(crate) topics: Vec<Pattern>,
    #[serde(default)]
    pub(crate) exclude: Vec<Pattern>,
    #[serde(default)]
    pub(crate) priority: Vec<Pattern>,
    #[serde(default, deserialize_with = "some")]
    pub(crate) rename: Option<Template>,
    #[serde(default)]
    pub(crate) keep_partitions: bool,
    #[serde(default)]
    pub(crate) origin_header: bool,
    #[serde(default, deserialize_with = "parsed")]
    pub(crate) codec: Codec,
    #[serde(default = "default_delay", deserialize_with = "wait")]
    pub(crate) delay: Duration,
    #[serde(default = "default_clock_wait", deserialize_with = "wait")]
    pub(crate) clock_wait: Duration,
    #[serde(default, deserialize_with = "some")]
    pub(crate) rate: Option<Rate>,
    #[serde(default, deserialize_with = "some")]
    pub(crate) quota: Option<Quota>,
    #[serde(default = "yes")]
    pub(crate) status: bool,
}

impl RouteSettings {
    /// The route that takes every topic to `upstream`.
    pub fn to(upstream: Bootstrap) -> Self {
        Self {
            name: default_name(),
            upstream,
            security: Security::default(),
            topics: all_topics(),
            exclude: Vec::new(),
            priority: Vec::new(),
            rename: None,
            keep_partitions: false,
            origin_header: false,
            codec: Codec::default(),
            delay: default_delay(),
            clock_wait: default_clock_wait(),
            rate: None,
            quota: None,
            status: true,
        }
    }

    /// Whether the route mirrors `topic`. Dead letters are for a person on the site, and names like
    /// Kafka's internal ones are not users' topics.
    pub fn carries(&self, topic: &str) -> bool {
        match topic {
            STATUS_TOPIC => self.status,
            _ if topic == DEAD_LETTERS || topic.starts_with("__") => false,
            _ => any_matches(&self.topics, topic) && !any_matches(&self.exclude, topic),
        }
    }

    pub(crate) fn has_priority(&self, topic: &str) -> bool {
        topic == STATUS_TOPIC || any_matches(&self.priority, topic)
    }

    pub(crate) fn name_at_centre(&self, gateway: &str, topic: &str) -> String {
        match &self.rename {
            Some(Template(template)) if topic != STATUS_TOPIC => {
                let gateway = gateway.replace(|c| !is_legal(c), "_");
                template.replace("{topic}", topic).replace("{gateway}", &gateway)
            }
            _ => topic.to_owned(),
        }
    }
}

/// A topic's name, in which `*` stands for any run of characters.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(String);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.is_empty() || !text.chars().all(|c| is_legal(c) || c == '*') {
            return Err(format!("{text:?} is not a pattern: use a topic's name, with * for any characters"));
        }
        Ok(Self(text))
    }
}

impl Pattern {
    fn matches(&self, topic: &str) -> bool {
        let mut parts = self.0.split('*');
        let Some(rest) = parts.next().and_then(|first| topic.strip_prefix(first)) else { return false };
        let Some(last) = parts.next_back() else { return rest.is_empty() };
        let rest = parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1));
        rest.is_some_and(|rest| rest.ends_with(last))
    }
}

fn any_matches(patterns: &[Pattern], topic: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches(topic))
}

/// A topic's name at the centre.
#[derive(Clone, Debug)]
pub struct Template(String);

impl FromStr for Template {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let sample = text.replace("{topic}", "t").replace("{gateway}", "g");
        if sample.is_empty() || !sample.chars().all(is_legal) {
            return Err("expected a topic's name, in which {gateway} and {topic} are filled in");
        }
        Ok(Self(text.to_owned()))
    }
}

/// How batches are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Codec {
    /// Of the codecs that every client reads, the one that sends the fewest bytes.
    #[default]
    Gzip,
    Zstd,
    None,
}

impl FromStr for Codec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_ascii_lowercase() {
            "gzip" => Ok(Self::Gzip),
            "zstd" => Ok(Self::Zstd),
            "none" => Ok(Self::None),
            _ => Err("expected gzip, zstd or none"),
        }
    }
}

/// Bytes a second.
#[derive(Clone, Copy, Debug)]
pub struct Rate(pub u64);

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match size_per(text) {
            Some((bytes @ MIN_RATE_BYTES.., unit)) if unit == "s" => Ok(Self(bytes)),
            _ => Err("expected bytes a second, such as 20kB/s, and at least 100B/s"),
        }
    }
}

/// Bytes in each period of the gateway's running time.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub bytes: u64,
    pub period: Duration,
}

impl FromStr for Quota {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match size_per(text) {
            Some((bytes @ MIN_QUOTA_BYTES.., unit)) if unit == "day" => Ok(Self { bytes, period: DAY }),
            Some((bytes @ MIN_QUOTA_BYTES.., unit)) if unit == "month" => {
                Ok(Self { bytes, period: 31 * DAY })
            }
            _ => Err("expected a size of at least 10kB for each day or month, such as 5MB/day or 1GB/month"),
        }
    }
}

fn size_per(text: &str) -> Option<(u64, String)> {
    let (size, unit) = text.split_once('/')?;
    Some((size.trim().parse::<ByteSize>().ok()?.0, unit.trim().to_ascii_lowercase()))
}

fn is_legal(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: std::fmt::Display>>(from: D) -> Result<T, D::Error> {
    let text = String::deserialize(from)?;
    text.trim().parse().map_err(|cause| D::Error::custom(format_args!("{text:?}: {cause}")))
}

fn some<'de, D: Deserializer<'de>, T: FromStr<Err: std::fmt::Display>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    parsed(from).map(Some)
}

fn wait<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let time: humantime::Duration = parsed(from)?;
    if *time > MAX_WAIT { Err(D::Error::custom("it must be at most 1h")) } else { Ok(*time) }
}

fn name<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let name = String::deserialize(from)?;
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_legal) {
        return Ok(name);
    }
    Err(D::Error::custom("a route's name is 1 to 64 letters, digits, '.', '_' and '-'"))
}

fn default_name() -> String {
    "default".to_owned()
}

fn all_topics() -> Vec<Pattern> {
    vec![Pattern("*".to_owned())]
}

fn default_delay() -> Duration {
    Duration::from_millis(500)
}

fn default_clock_wait() -> Duration {
    Duration::from_secs(30)
}

fn yes() -> bool {
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_run_of_characters() {
        let matches = |pattern: &str, topic| Pattern(pattern.into()).matches(topic);
        assert!(matches("a", "a") && matches("*", "a") && matches("a*", "a") && matches("a*b*c", "a.cb.c"));
        assert!(
            !matches("a", "ab")
                && !matches("a*a", "a")
                && !matches("*.raw", "a.raws")
                && !matches("a*b*b", "ab")
        );
    }
}
