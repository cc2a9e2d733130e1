//! One of the two brokers, with the dice that choose its requests and what it has answered so far.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::ErrorKind;
use std::net::SocketAddr;

use dormouse_harness::{Client, wait_until};
use fastrand::Rng;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{
    ApiKey, DeleteTopicsRequest, DescribeConfigsRequest, FindCoordinatorRequest, GroupId,
    IncrementalAlterConfigsRequest, MetadataRequest, OffsetFetchRequest, TopicName,
};
use kafka_protocol::protocol::{Request, StrBytes};

use super::answer::{Answer, Ids};
use super::configs::TOPIC;
use super::members::Member;

/// Topics that exist from the start, with their partitions. The last is only ever used by [`Side::settle`].
const FIRST_TOPICS: [(&str, i32); 4] = [("a", 2), ("b", 3), ("c", 1), ("marker", 1)];
/// Topics to use, each as often as it is listed. "no name" breaks the rules for names.
const TOPICS: [&str; 12] = ["a", "a", "a", "a", "b", "b", "b", "c", "c", "d", "absent", "no name"];
/// Topics to make, grow and delete. Groups leave these alone, since Kafka tells its coordinator late.
const PASSING_TOPICS: [&str; 7] = ["c", "c", "d", "d", "e", "e", "no name"];
const CHANGE_METADATA: [ApiKey; 5] = [
    ApiKey::CreateTopics,
    ApiKey::CreatePartitions,
    ApiKey::DeleteTopics,
    ApiKey::AlterConfigs,
    ApiKey::IncrementalAlterConfigs,
];

pub struct Exchange {
    pub key: ApiKey,
    pub version: i16,
    pub request: String,
    pub answer: Answer,
}

pub struct Side {
    pub random: Rng,
    /// The same on both sides.
    pub now_ms: i64,
    /// The sequence that each producer has reached in each partition, were all its batches stored.
    pub sequences: BTreeMap<(i64, TopicName, i32), i32>,
    /// The member of each group that has one.
    pub members: BTreeMap<GroupId, Member>,
    broker: SocketAddr,
    client: Client,
    /// What the names of this sequence's topics and groups start with.
    prefix: String,
    marks: u64,
    ids: Ids,
    exchanges: Vec<Exchange>,
}

impl Side {
    pub fn new(broker: SocketAddr, seed: u64, now_ms: i64) -> Self {
        let mut side = Self {
            random: Rng::with_seed(seed),
            now_ms,
            sequences: BTreeMap::new(),
            members: BTreeMap::new(),
            broker,
            client: Client::connect(broker),
            prefix: format!("seed{seed}-"),
            marks: 0,
            ids: Ids::default(),
            exchanges: Vec::new(),
        };
        for (topic, partitions) in FIRST_TOPICS {
            side.client.create_topic(&side.name(topic), partitions);
        }
        // Kafka refuses at first, while it reserves producer ids and makes its topic for offsets.
        side.client.new_producer();
        let coordinator = FindCoordinatorRequest::default().with_key("group".into());
        wait_until("there is a coordinator", || side.client.call(&coordinator, 0).error_code == 0);
        let offsets = OffsetFetchRequest::default().with_topics(None);
        wait_until("the coordinator has loaded", || side.client.call(&offsets, 7).error_code == 0);
        side.settle();
        side
    }

    /// Deletes its topics, and returns all that was asked and answered.
    pub fn finish(mut self) -> Vec<Exchange> {
        let names = self.topics().into_iter().filter_map(|topic| topic.name).collect();
        self.client.call(&DeleteTopicsRequest::default().with_topic_names(names).with_timeout_ms(30_000), 5);
        self.exchanges
    }

    /// Sends a request whose whole answer is compared.
    pub fn ask<R: Request<Response: Debug + Clone> + Debug>(
        &mut self,
        request: &R,
        version: i16,
    ) -> Option<R::Response> {
        self.ask_and_mask(request, version, |_| ())
    }

    /// Sends a request, and lets `mask` remove what is not meant to agree.
    pub fn ask_and_mask<R: Request<Response: Debug + Clone> + Debug>(
        &mut self,
        request: &R,
        version: i16,
        mask: impl FnOnce(&mut R::Response),
    ) -> Option<R::Response> {
        let key = ApiKey::try_from(R::KEY).unwrap();
        let response = self.client.try_call(request, version).inspect_err(|error| {
            assert_ne!(error.kind(), ErrorKind::WouldBlock, "{} does not answer {request:?}", self.broker);
            self.client = Client::connect(self.broker);
        });
        if CHANGE_METADATA.contains(&key) {
            self.settle();
        }
        let mut masked = response.as_ref().ok().cloned();
        masked.as_mut().map(mask);
        let request = format!("{request:?}").replace(", unknown_tagged_fields: {}", "");
        self.exchanges.push(Exchange {
            key,
            version,
            request,
            answer: Answer::of(masked.as_ref(), &mut self.ids),
        });
        response.ok()
    }

    /// Kafka's broker hears of a change after its controller has answered. Once it shows a later change, it has
    /// begun on the first, and once it shows one more, it has finished.
    pub fn settle(&mut self) {
        let (marker, setting) = (self.name("marker"), StrBytes::from("retention.bytes"));
        for _ in 0..2 {
            self.marks += 1;
            let value = Some(StrBytes::from(self.marks.to_string()));
            let change = AlterableConfig::default().with_name(setting.clone()).with_value(value.clone());
            let change = AlterConfigsResource::default()
                .with_configs(vec![change])
                .with_resource_type(TOPIC)
                .with_resource_name(marker.clone());
            self.client.call(&IncrementalAlterConfigsRequest::default().with_resources(vec![change]), 1);
            let wanted = DescribeConfigsResource::default()
                .with_resource_type(TOPIC)
                .with_resource_name(marker.clone());
            let wanted = wanted.with_configuration_keys(Some(vec![setting.clone()]));
            let request = DescribeConfigsRequest::default().with_resources(vec![wanted]);
            wait_until("the broker has caught up", || {
                self.client.call(&request, 4).results[0].configs[0].value == value
            });
        }
        for topic in self.topics() {
            self.ids.alias(&topic.topic_id.to_string());
        }
    }

    /// This sequence's topics, by name. The request is not compared.
    pub fn topics(&mut self) -> Vec<MetadataResponseTopic> {
        let mut topics = self.client.call(&MetadataRequest::default().with_topics(None), 12).topics;
        topics.retain(|topic| topic.name.as_ref().is_some_and(|name| name.starts_with(&self.prefix)));
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        topics
    }

    /// What ListOffsets says, or 0. The request is not compared.
    pub fn offset_at(&mut self, topic: &str, partition: i32, timestamp_ms: i64) -> i64 {
        self.client.offset_at(topic, partition, timestamp_ms).unwrap_or(0)
    }

    pub fn prefix(&self) -> String {
        self.prefix.clone()
    }

    pub fn name(&self, name: &str) -> StrBytes {
        format!("{}{name}", self.prefix).into()
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.random.choice(choices).unwrap().clone()
    }

    /// `usual`, but for one time in six.
    pub fn mostly<T: Clone>(&mut self, usual: T, others: &[T]) -> T {
        if self.random.u8(..6) == 0 { self.pick(others) } else { usual }
    }

    /// Up to three of something, and now and then none.
    pub fn some<T>(&mut self, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.pick(&[0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3])).map(|_| make(self)).collect()
    }

    /// Like [`Side::some`], without repeats.
    pub fn distinct<T: Ord>(&mut self, make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let mut items = self.some(make);
        items.sort();
        items.dedup();
        items
    }

    pub fn topic(&mut self) -> TopicName {
        let name = self.pick(&TOPICS);
        self.name(name).into()
    }

    pub fn lasting_topic(&mut self) -> TopicName {
        let name = self.pick(&["a", "a", "b", "b", "absent"]);
        self.name(name).into()
    }

    pub fn passing_topic(&mut self) -> TopicName {
        let name = self.pick(&PASSING_TOPICS);
        self.name(name).into()
    }

    /// The usual body of a request: some topics, and something for some of the partitions of each.
    pub fn partitions<P, T>(
        &mut self,
        partition: impl FnMut(&mut Self, &TopicName, i32) -> P,
        topic: impl Fn(TopicName, Vec<P>) -> T,
    ) -> Vec<T> {
        self.partitions_of(Self::topic, partition, topic)
    }

    pub fn partitions_of<P, T>(
        &mut self,
        name: fn(&mut Self) -> TopicName,
        mut partition: impl FnMut(&mut Self, &TopicName, i32) -> P,
        topic: impl Fn(TopicName, Vec<P>) -> T,
    ) -> Vec<T> {
        let mut topics = Vec::new();
        for name in self.distinct(name) {
            let indexes = self.distinct(|side| side.pick(&[0, 0, 0, 0, 1, 1, 1, 2, 7, -1]));
            let partitions: Vec<_> = indexes.into_iter().map(|index| partition(self, &name, index)).collect();
            topics.extend((!partitions.is_empty()).then(|| topic(name, partitions)));
        }
        topics
    }
}
