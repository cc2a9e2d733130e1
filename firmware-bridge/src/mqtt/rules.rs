//! Which Kafka topic a message belongs to. That decides where it is stored, and who may send and receive it.

use std::rc::Rc;

use super::filter::{covers, is_filter, overlap};
use crate::intake::check_topic;

/// The topic of the messages that no rule matches.
const DEFAULT_TOPIC: &str = "mqtt";
/// Each message is compared with them in turn.
const MAX_RULES: usize = 256;

/// One `[[mqtt-rule]]` table.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct RuleSettings {
    filter: String,
    topic: String,
    device_level: Option<usize>,
    #[serde(default)]
    store: Store,
}

/// What is stored of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Store {
    #[default]
    Flat,
    Raw,
    Nothing,
}

#[derive(Debug)]
pub(super) struct Rule {
    filter: Box<str>,
    pub(super) topic: Rc<str>,
    /// From 1.
    device_level: Option<usize>,
    pub(super) store: Store,
}

/// The rules, in order. The first that matches a message applies to it.
#[derive(Debug)]
pub struct Rules {
    listed: Vec<Rule>,
    fallback: Rule,
}

impl Rules {
    /// Checks the rules, and says what is wrong with the first that is.
    pub fn new(settings: &[RuleSettings]) -> Result<Self, String> {
        if settings.len() > MAX_RULES {
            return Err(format!("there can be at most {MAX_RULES} of [[mqtt-rule]]"));
        }
        let mut listed = Vec::new();
        for (rule, number) in settings.iter().zip(1..) {
            let rule = Rule::new(rule, &listed);
            listed.push(rule.map_err(|fault| format!("[[mqtt-rule]] number {number} is wrong: {fault}"))?);
        }
        let fallback =
            Rule { filter: "#".into(), topic: DEFAULT_TOPIC.into(), device_level: None, store: Store::Flat };
        Ok(Self { listed, fallback })
    }

    pub(super) fn of(&self, topic: &str) -> &Rule {
        self.listed.iter().find(|rule| covers(&rule.filter, topic)).unwrap_or(&self.fallback)
    }

    /// Whether a message that `filter` matches could belong to a Kafka topic that `is_allowed`.
    pub(super) fn may_deliver(&self, filter: &str, is_allowed: &dyn Fn(&str) -> bool) -> bool {
        for rule in self.listed.iter().filter(|rule| overlap(&rule.filter, filter)) {
            if is_allowed(&rule.topic) || covers(&rule.filter, filter) {
                return is_allowed(&rule.topic);
            }
        }
        is_allowed(&self.fallback.topic)
    }
}

impl Rule {
    fn new(settings: &RuleSettings, earlier: &[Rule]) -> Result<Self, String> {
        let &RuleSettings { ref filter, ref topic, device_level, store } = settings;
        if !is_filter(filter) {
            return Err(format!(
                "{filter:?} is not a topic filter; + and # must each be a whole level, and # the last"
            ));
        }
        if let Some(rule) = earlier.iter().find(|rule| covers(&rule.filter, filter)) {
            return Err(format!("it would never apply, since {:?} comes before it", rule.filter));
        }
        let is_a_level =
            |level| (1..=filter.split('/').count()).contains(&level) || level > 0 && filter.ends_with('#');
        if !device_level.is_none_or(is_a_level) {
            return Err(format!("`device-level` must be a level of {filter:?}, counting from 1"));
        }
        check_topic(topic)?;
        Ok(Self { filter: (**filter).into(), topic: (**topic).into(), device_level, store })
    }

    /// The level of `topic` that names the device, if the rule says which and it is there.
    pub(super) fn device<'a>(&self, topic: &'a str) -> Option<&'a str> {
        topic.split('/').nth(self.device_level? - 1).filter(|level| !level.is_empty())
    }
}
