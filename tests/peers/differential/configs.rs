//! Requests that describe and alter settings.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{
    AlterConfigsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest, TopicName,
    alter_configs_request as replacing, incremental_alter_configs_request as changing,
};
use kafka_protocol::protocol::StrBytes;

use super::side::Side;

pub const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const SET_ON_TOPIC: i8 = 1;

/// Settings with values to try, good ones first. None of them lets records expire during a test.
const SETTINGS: &[(&str, &[&str])] = &[
    ("retention.ms", &["-1", "86400000", "7200000", "-2", "soon"]),
    ("retention.bytes", &["-1", "1000000000", "1e9"]),
    ("cleanup.policy", &["compact", "delete", "compact,delete", "delete,compact", "", "archive"]),
    ("cleanup.policy", &["compact", "delete"]),
    ("segment.bytes", &["52428800", "1", "4294967296"]),
    ("segment.ms", &["86400000", "0"]),
    ("min.cleanable.dirty.ratio", &["0.25", "1.0", "1.5"]),
    ("min.compaction.lag.ms", &["0", "7200000", "-1"]),
    ("max.compaction.lag.ms", &["3600000", "86400000", "0"]),
    ("delete.retention.ms", &["0", "1000", "-1"]),
    ("max.message.bytes", &["300", "1048588", "-1"]),
    ("flush.messages", &["1", "1000", "0"]),
    ("flush.ms", &["1000", "-1"]),
    ("compression.type", &["producer", "zip"]),
    ("message.timestamp.type", &["CreateTime", "Never"]),
    ("unclean.leader.election.enable", &["false", "no"]),
    ("no.such.setting", &["1"]),
];
const OTHER_DEFAULTS: [&str; 3] = ["segment.bytes", "flush.messages", "flush.ms"];
const BROKER_SETTINGS: [&str; 8] = [
    "node.id",
    "num.partitions",
    "default.replication.factor",
    "auto.create.topics.enable",
    "delete.topic.enable",
    "message.max.bytes",
    "log.cleanup.policy",
    "log.message.timestamp.type",
];

pub fn setting(side: &mut Side) -> (StrBytes, Option<StrBytes>) {
    let (name, values) = side.pick(SETTINGS);
    let value = side.pick(values);
    (name.into(), (side.random.u8(..20) > 0).then(|| value.into()))
}

/// Whether both brokers have a topic's setting, and should show the same value.
pub fn is_comparable(name: &str, source: i8) -> bool {
    SETTINGS.iter().any(|(known, _)| *known == name)
        && (source == SET_ON_TOPIC || !OTHER_DEFAULTS.contains(&name))
}

pub fn describe_configs(side: &mut Side, version: i16) {
    let resources = side.some(|side| {
        let topic = side.topic().0;
        let (kind, name) =
            side.mostly((TOPIC, topic), &["1", "1", "", "2", "one"].map(|id| (BROKER, id.into())));
        let names = side.some(|side| setting(side).0);
        DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configuration_keys(side.pick(&[None, Some(names)]))
    });
    let request = DescribeConfigsRequest::default()
        .with_resources(resources)
        .with_include_synonyms(side.random.bool())
        .with_include_documentation(version >= 3 && side.random.bool());
    side.ask_and_mask(&request, version, |response| {
        for result in &mut response.results {
            let is_topic = result.resource_type == TOPIC;
            result.configs.retain(|it| {
                if is_topic {
                    is_comparable(&it.name, it.config_source)
                } else {
                    BROKER_SETTINGS.contains(&&*it.name)
                }
            });
            for config in &mut result.configs {
                config.documentation = None;
                config.synonyms.retain(|synonym| synonym.source == SET_ON_TOPIC);
                if !is_topic {
                    (config.read_only, config.config_source) = Default::default();
                }
            }
        }
    });
}

/// A topic that is missing gets none, so that a request has only one kind of fault.
fn changes<T>(side: &mut Side, topic: &TopicName, make: impl FnMut(&mut Side) -> T) -> Vec<T> {
    let exists = side.topics().iter().any(|it| it.name.as_ref() == Some(topic));
    if exists { side.some(make) } else { Vec::new() }
}

/// Kafka never answers a request that names a topic twice.
pub fn alter_configs(side: &mut Side, version: i16) {
    let resources = side.distinct(Side::topic).into_iter().map(|topic| {
        let configs = changes(side, &topic, |side| {
            let (name, value) = setting(side);
            replacing::AlterableConfig::default().with_name(name).with_value(value)
        });
        let resource = replacing::AlterConfigsResource::default().with_resource_type(TOPIC);
        resource.with_resource_name(topic.0).with_configs(configs)
    });
    let resources = resources.collect();
    let request = AlterConfigsRequest::default().with_validate_only(side.mostly(false, &[true]));
    side.ask(&request.with_resources(resources), version);
}

pub fn incremental_alter_configs(side: &mut Side, version: i16) {
    let resources = side.distinct(Side::topic).into_iter().map(|topic| {
        let configs = changes(side, &topic, |side| {
            let (name, value) = setting(side);
            let config = changing::AlterableConfig::default().with_name(name).with_value(value);
            config.with_config_operation(side.pick(&[0, 0, 0, 0, 1, 1, 2, 3]))
        });
        let resource = changing::AlterConfigsResource::default().with_resource_type(TOPIC);
        resource.with_resource_name(topic.0).with_configs(configs)
    });
    let resources = resources.collect();
    let request = IncrementalAlterConfigsRequest::default().with_validate_only(side.mostly(false, &[true]));
    side.ask(&request.with_resources(resources), version);
}
