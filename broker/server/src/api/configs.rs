//! DescribeConfigs, for topics and for this broker.

use std::borrow::Cow;

use dormouse_node::{Node, Operation, Resource, Setting, Topic, TopicSettings, Values};
use kafka_protocol::messages::DescribeConfigsRequest;

use super::Call;
use super::results::Results;
use crate::codes::Denial;
use crate::fault::Fault;
use crate::wire::Output;

/// Kafka's numbers for where a value comes from.
const SET_ON_TOPIC: i8 = 1;
const DEFAULT: i8 = 5;

/// Something that has settings.
pub(super) enum Owner {
    Topic(Topic),
    ThisBroker,
    /// What has been set for all brokers while they run, which is nothing.
    AllBrokers,
}

impl Owner {
    const TOPIC: i8 = 2;
    const BROKER: i8 = 4;

    pub(super) fn find(call: &Call<'_>, right: Operation, kind: i8, name: &str) -> Result<Self, Denial> {
        let node = &call.connection.node;
        call.require(right, if kind == Self::TOPIC { Resource::Topic(name) } else { Resource::Cluster })?;
        match kind {
            Self::TOPIC => {
                Topic::check_name(name)?;
                node.topic(name).map(Self::Topic).ok_or_else(Denial::unknown_topic)
            }
            Self::BROKER if name.is_empty() => Ok(Self::AllBrokers),
            Self::BROKER if name.parse() == Ok(node.id().0) => Ok(Self::ThisBroker),
            Self::BROKER => Err(Denial::invalid("a broker answers only for its own id")),
            _ => Err(Denial::invalid("only topics and brokers have settings")),
        }
    }

    fn entries(&self, node: &Node) -> Vec<Entry<'_>> {
        match self {
            Self::Topic(topic) => {
                topic.settings().all().map(|it| Entry::of_topic(it, topic.replication_factor())).collect()
            }
            Self::ThisBroker => broker_entries(node),
            Self::AllBrokers => Vec::new(),
        }
    }
}

/// A setting, as it is shown.
pub(super) struct Entry<'a> {
    name: &'static str,
    value: Cow<'a, str>,
    values: Values,
    source: i8,
    /// A broker's settings change only with its command line.
    is_read_only: bool,
    /// The broker's setting that a topic's falls back on, and its value.
    fallback: Option<(&'static str, &'static str)>,
}

impl<'a> Entry<'a> {
    pub(super) fn of_topic(
        (setting, given): (&'static Setting, Option<&'a str>),
        replication_factor: usize,
    ) -> Self {
        let default = setting.default_for(replication_factor);
        Self {
            name: setting.name,
            value: given.unwrap_or(default).into(),
            values: setting.values,
            source: if given.is_some() { SET_ON_TOPIC } else { DEFAULT },
            is_read_only: false,
            fallback: (!setting.broker_name.is_empty()).then_some((setting.broker_name, default)),
        }
    }

    fn of_broker(name: &'static str, value: Cow<'a, str>, values: Values) -> Self {
        Self { name, value, values, source: DEFAULT, is_read_only: true, fallback: None }
    }

    /// Writes the fields that CreateTopics has too.
    pub(super) fn write<'o>(&self, output: &'o mut Output) -> &'o mut Output {
        let is_sensitive = 0;
        output.string(Some(self.name)).string(Some(&self.value));
        output.i8(self.is_read_only.into()).i8(self.source).i8(is_sensitive)
    }

    /// Each place that gives it a value, the one that counts first.
    fn synonyms(&self) -> impl Iterator<Item = (&str, &str, i8)> + Clone {
        let own =
            (self.source != DEFAULT || self.is_read_only).then_some((self.name, &*self.value, self.source));
        own.into_iter().chain(self.fallback.map(|(name, value)| (name, value, DEFAULT)))
    }

    /// Kafka's number for its type.
    fn kind(&self) -> i8 {
        match self.values {
            Values::OneOf(["true" | "false"]) => 1,
            Values::Between(..) => 3,
            Values::OneOf(_) => 2,
            Values::AtLeast(_) => 5,
            Values::Fraction => 6,
            Values::SomeOf(_) => 7,
        }
    }
}

/// The defaults of topics, and what connectors and stream processors ask before they make topics.
fn broker_entries(node: &Node) -> Vec<Entry<'static>> {
    let number =
        |name, value: i64| Entry::of_broker(name, value.to_string().into(), Values::Between(value, value));
    let enabled = |name| Entry::of_broker(name, "true".into(), Values::OneOf(&["true"]));
    let mut entries = vec![
        number("node.id", node.id().0.into()),
        number("num.partitions", node.default_partitions() as i64),
        number("default.replication.factor", node.default_factor() as i64),
        enabled("auto.create.topics.enable"),
        enabled("delete.topic.enable"),
    ];
    for (setting, _) in TopicSettings::default().all().filter(|(it, _)| !it.broker_name.is_empty()) {
        entries.push(Entry::of_broker(
            setting.broker_name,
            setting.default_for(node.default_factor()).into(),
            setting.values,
        ));
    }
    entries
}

pub(super) async fn describe_configs(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, version, node) =
        (call.decode::<DescribeConfigsRequest>()?, call.head.version, &call.connection.node);
    let mut results = Results::begin(&mut call, request.resources.len(), version >= 4).await?;
    for wanted in &request.resources {
        let resource =
            Owner::find(&call, Operation::DescribeConfigs, wanted.resource_type, &wanted.resource_name);
        let mut entries = resource.as_ref().map(|resource| resource.entries(node)).unwrap_or_default();
        if let Some(names) = wanted.configuration_keys.as_ref().filter(|names| !names.is_empty()) {
            entries.retain(|entry| names.iter().any(|name| &**name == entry.name));
        }
        let output = results.outcome(resource.as_ref().err());
        output.i8(wanted.resource_type).string(Some(&wanted.resource_name)).length(Some(entries.len()));
        for entry in entries {
            let synonyms = entry.synonyms().filter(|_| request.include_synonyms);
            entry.write(output).length(Some(synonyms.clone().count()));
            for (name, value, source) in synonyms {
                output.string(Some(name)).string(Some(value)).i8(source).no_tagged_fields();
            }
            if version >= 3 {
                let documentation = None;
                output.i8(entry.kind()).string(documentation);
            }
            output.no_tagged_fields();
        }
        output.end_item();
    }
    results.send(call).await
}
