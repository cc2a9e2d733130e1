//! Reading and changing topics' settings.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};

use super::error::check;
use super::metadata::topic_name;
use super::{Client, Error, Result};

/// Kafka's numbers for a kind of resource, a source of values, and two operations.
const TOPIC: i8 = 2;
const SET_ON_TOPIC: i8 = 1;
const SET: i8 = 0;
const DELETE: i8 = 1;

/// One setting of a topic.
#[derive(Clone, Debug)]
pub struct TopicSetting {
    /// Its value.
    pub value: String,
    /// Whether that was given for the topic, rather than being its cluster's default.
    pub is_given: bool,
}

type Settings = BTreeMap<String, TopicSetting>;

impl Client {
    /// All the settings of one topic, by name.
    pub async fn settings_of(&self, topic: &str) -> Result<Settings> {
        self.topic_settings(&[topic], &[]).await?.remove(0)
    }

    /// The values that each topic has for the settings `names`, or for all if there are none.
    pub async fn topic_settings(
        &self,
        topics: &[&str],
        names: &[&'static str],
    ) -> Result<Vec<Result<Settings>>> {
        let resource = |topic: &&str| {
            DescribeConfigsResource::default()
                .with_resource_type(TOPIC)
                .with_resource_name(topic_name(topic).0)
                .with_configuration_keys(
                    (!names.is_empty()).then(|| names.iter().map(|&name| name.into()).collect()),
                )
        };
        let request = DescribeConfigsRequest::default().with_resources(topics.iter().map(resource).collect());
        let results = self.call_any(&request).await?.results;
        let entry = |config: &DescribeConfigsResourceResult| {
            let (value, is_given) =
                (config.value.as_ref()?.to_string(), config.config_source == SET_ON_TOPIC);
            Some((config.name.to_string(), TopicSetting { value, is_given }))
        };
        let settings = |topic: &&str| {
            let result =
                results.iter().find(|result| &*result.resource_name == *topic).ok_or(Error::Unanswered)?;
            check(result.error_code, result.error_message.as_ref())?;
            Ok(result.configs.iter().filter_map(entry).collect())
        };
        Ok(topics.iter().map(settings).collect())
    }

    /// Gives settings new values, or with `None` their defaults. All change, or none does.
    pub async fn alter_topic(
        &self,
        topic: &str,
        changes: &[(&str, Option<&str>)],
        only_check: bool,
    ) -> Result<()> {
        let config = |&(name, value): &(&str, Option<&str>)| {
            AlterableConfig::default()
                .with_name(name.to_owned().into())
                .with_config_operation(if value.is_some() { SET } else { DELETE })
                .with_value(value.map(|value| value.to_owned().into()))
        };
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC)
            .with_resource_name(topic_name(topic).0)
            .with_configs(changes.iter().map(config).collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let mut response = self.call_any(&request.with_validate_only(only_check)).await?;
        let result = response.responses.pop().ok_or(Error::Unanswered)?;
        check(result.error_code, result.error_message.as_ref())
    }
}
