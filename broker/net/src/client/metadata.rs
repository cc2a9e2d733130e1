//! Requests that any broker answers: metadata, topic administration and producer ids.

use std::rc::Rc;

use dormouse_base::{LeaderEpoch, ProducerId};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest, InitProducerIdRequest,
    MetadataRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::error::check;
use super::{Address, Client, Error, Result, Target};

/// What a cluster says of itself and of some topics.
#[derive(Debug)]
pub struct Metadata {
    /// The cluster's id, or empty if it has none.
    pub cluster_id: String,
    /// Each topic by name, or why the cluster cannot describe it.
    pub topics: Vec<(String, Result<TopicInfo>)>,
}

/// A topic as its cluster describes it.
#[derive(Clone, Debug)]
pub struct TopicInfo {
    /// Changes when the topic is deleted and made again. Nil if the cluster has no topic ids.
    pub id: Uuid,
    /// Whether the cluster keeps the topic for its own use.
    pub internal: bool,
    /// Indexed by partition number, and never empty.
    pub partitions: Vec<PartitionInfo>,
}

/// A partition as its cluster describes it.
#[derive(Clone, Debug)]
pub struct PartitionInfo {
    /// Where requests for the partition go.
    pub target: Target,
    /// The leader's node id, or -1.
    pub leader: i32,
    /// The node ids of the replicas.
    pub replicas: Vec<i32>,
    /// The node ids of the replicas that are in sync.
    pub in_sync: Vec<i32>,
}

/// A topic to create, with the cluster's default replication.
#[derive(Debug)]
pub struct NewTopic<'a> {
    /// Its name.
    pub name: &'a str,
    /// How many partitions it has, or `None` for the cluster's default.
    pub partitions: Option<i32>,
    /// How many replicas each has, unless that is left to the broker.
    pub replication_factor: Option<i16>,
    /// Kafka's topic settings, by name.
    pub settings: &'a [(&'a str, &'a str)],
}

impl Client {
    /// Describes the named topics, or all of them. It creates none.
    pub async fn metadata(&self, topics: Option<&[&str]>) -> Result<Metadata> {
        self.ask_metadata(topics, false).await
    }

    /// Describes one topic. With `create`, a cluster that makes topics on first use does so.
    pub async fn topic(&self, name: &str, create: bool) -> Result<TopicInfo> {
        let mut topics = self.ask_metadata(Some(&[name]), create).await?.topics;
        topics.pop().ok_or(Error::Unanswered)?.1
    }

    async fn ask_metadata(&self, topics: Option<&[&str]>, create: bool) -> Result<Metadata> {
        let named = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default()
            .with_topics(topics.map(|names| names.iter().map(named).collect()))
            .with_allow_auto_topic_creation(create);
        let response = self.call_any(&request).await?;
        let brokers: Vec<_> = (response.brokers.iter())
            .filter_map(|broker| {
                let address = Address { host: broker.host.to_string(), port: broker.port.try_into().ok()? };
                Some((broker.node_id, Rc::new(address)))
            })
            .collect();
        *self.brokers.borrow_mut() = brokers.iter().map(|(_, address)| Address::clone(address)).collect();
        let topics = (response.topics.iter())
            .filter_map(|topic| {
                let name = topic.name.as_ref()?;
                Some((name.to_string(), describe(name, topic, &brokers)))
            })
            .collect();
        Ok(Metadata { cluster_id: response.cluster_id.unwrap_or_default().to_string(), topics })
    }

    /// Creates a topic. It may take a moment to appear in the metadata.
    pub async fn create_topic(&self, topic: &NewTopic<'_>) -> Result<()> {
        let settings = topic.settings.iter().map(|&(name, value)| {
            CreatableTopicConfig::default()
                .with_name(name.to_owned().into())
                .with_value(Some(value.to_owned().into()))
        });
        let topic = CreatableTopic::default()
            .with_name(topic_name(topic.name))
            .with_num_partitions(topic.partitions.unwrap_or(-1))
            .with_replication_factor(topic.replication_factor.unwrap_or(-1))
            .with_configs(settings.collect());
        let request =
            CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(self.broker_timeout_ms());
        let result = self.call_any(&request).await?.topics.pop().ok_or(Error::Unanswered)?;
        check(result.error_code, result.error_message.as_ref())
    }

    /// Raises a topic's number of partitions to `count`.
    pub async fn add_partitions(&self, name: &str, count: i32) -> Result<()> {
        let topic = CreatePartitionsTopic::default().with_name(topic_name(name)).with_count(count);
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic.with_assignments(None)])
            .with_timeout_ms(self.broker_timeout_ms());
        let result = self.call_any(&request).await?.results.pop().ok_or(Error::Unanswered)?;
        check(result.error_code, result.error_message.as_ref())
    }

    /// Deletes a topic and its records. A gateway keeps one that it has yet to mirror, unless `force` is set.
    pub async fn delete_topic(&self, name: &str, force: bool) -> Result<()> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![topic_name(name)])
            .with_unknown_tagged_fields(
                force.then(|| (crate::FORCE_TAG, Default::default())).into_iter().collect(),
            )
            .with_timeout_ms(self.broker_timeout_ms());
        let result = self.call_any(&request).await?.responses.pop().ok_or(Error::Unanswered)?;
        check(result.error_code, result.error_message.as_ref())
    }

    /// Takes an id for an idempotent producer, whose first epoch is 0.
    pub async fn new_producer_id(&self) -> Result<ProducerId> {
        let response = self.call_any(&InitProducerIdRequest::default().with_transactional_id(None)).await?;
        check(response.error_code, None)?;
        Ok(ProducerId(response.producer_id.0))
    }

    /// Takes `count` ids in few round trips. If it gets fewer, it says why.
    pub async fn new_producer_ids(&self, count: usize) -> (Vec<ProducerId>, Option<Error>) {
        const AT_ONCE: usize = 256;
        let (request, mut ids) = (InitProducerIdRequest::default().with_transactional_id(None), Vec::new());
        let take = async {
            while ids.len() < count {
                let mut connection = self.connect_any().await?;
                let responses = connection
                    .call_repeatedly(&request, AT_ONCE.min(count - ids.len()), self.patience.get())
                    .await?;
                self.keep(connection);
                ids.extend(
                    responses.iter().filter(|it| it.error_code == 0).map(|it| ProducerId(it.producer_id.0)),
                );
                responses.iter().try_for_each(|response| check(response.error_code, None))?;
            }
            Ok(())
        };
        let failure = take.await.err();
        (ids, failure)
    }
}

pub(super) fn topic_name(name: &str) -> TopicName {
    TopicName(StrBytes::from_string(name.to_owned()))
}

fn describe(
    name: &str,
    topic: &MetadataResponseTopic,
    brokers: &[(BrokerId, Rc<Address>)],
) -> Result<TopicInfo> {
    check(topic.error_code, None)?;
    // A copy, since a slice would keep the whole response alive.
    let name = topic_name(name);
    let node_ids = |nodes: &[BrokerId]| nodes.iter().map(|node| node.0).collect();
    let mut partitions = vec![None; topic.partitions.len()];
    for partition in &topic.partitions {
        let leader = brokers.iter().find(|(node, _)| *node == partition.leader_id);
        let slot = partitions.get_mut(partition.partition_index as usize).ok_or(Error::Unanswered)?;
        *slot = Some(PartitionInfo {
            target: Target {
                topic: name.clone(),
                partition: partition.partition_index,
                leader: leader.map(|(_, address)| address.clone()),
                leader_epoch: LeaderEpoch(partition.leader_epoch),
            },
            leader: partition.leader_id.0,
            replicas: node_ids(&partition.replica_nodes),
            in_sync: node_ids(&partition.isr_nodes),
        });
    }
    match partitions.into_iter().collect::<Option<Vec<_>>>() {
        Some(partitions) if partitions.is_empty() => Err(Error::NoLeader),
        Some(partitions) => Ok(TopicInfo { id: topic.topic_id, internal: topic.is_internal, partitions }),
        None => Err(Error::Unanswered),
    }
}
