//! A blocking Kafka client that sends exactly what it is told: no retries, and one broker only.

use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    CreateTopicsRequest, FetchRequest, InitProducerIdRequest, ListOffsetsRequest, MetadataRequest,
    ProduceRequest, RequestHeader, ResponseHeader, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use crate::{PATIENCE, Producer, Record, wait_until};

const PRODUCE_VERSION: i16 = 9;
const FETCH_VERSION: i16 = 12;
/// What Kafka's own consumer asks for.
const FETCH_BYTES_PER_PARTITION: i32 = 1 << 20;

/// One connection to a broker.
pub struct Client {
    socket: BufReader<TcpStream>,
    sent: i32,
    received: i32,
}

impl Client {
    /// Connects to `broker`.
    pub fn connect(broker: SocketAddr) -> Self {
        let socket =
            TcpStream::connect(broker).unwrap_or_else(|error| panic!("cannot reach {broker}: {error}"));
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { socket: BufReader::new(socket), sent: 0, received: 0 }
    }

    /// Connects to whichever broker `broker` names as a partition's leader, once that serves it.
    pub fn connect_to_leader(broker: SocketAddr, topic: &str, partition: i32) -> Self {
        let (mut asked, mut leader) = (Self::connect(broker), None);
        wait_until("the partition has a leader", || {
            let id = asked.partition(topic, partition).map(|it| it.leader_id);
            let brokers = asked.call(&MetadataRequest::default(), 9).brokers;
            let named = brokers.iter().find(|it| Some(it.node_id) == id);
            leader = named.map(|it| Self::connect(SocketAddr::new(it.host.parse().unwrap(), it.port as u16)));
            leader.as_mut().is_some_and(|it| it.end_offset(topic, partition).is_ok())
        });
        leader.unwrap()
    }

    /// The socket, for polling it or for writing bytes that are no request.
    pub fn socket(&self) -> &TcpStream {
        self.socket.get_ref()
    }

    /// The bytes of a request, starting with its length.
    pub fn frame<R: Request>(request: &R, version: i16, correlation_id: i32) -> Vec<u8> {
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(correlation_id);
        let header_version = R::header_version(version);
        let size_bytes =
            header.compute_size(header_version).unwrap() + request.compute_size(version).unwrap();
        let mut frame = Vec::with_capacity(4 + size_bytes);
        frame.extend((size_bytes as u32).to_be_bytes());
        header.encode(&mut frame, header_version).unwrap();
        request.encode(&mut frame, version).unwrap();
        frame
    }

    pub(crate) fn send<R: Request>(&mut self, request: &R, version: i16) {
        self.socket()
            .write_all(&Self::frame(request, version, self.sent))
            .expect("the broker takes the request");
        self.sent += 1;
    }

    pub(crate) fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        self.try_receive::<R>(version).expect("the broker answers")
    }

    fn try_receive<R: Request>(&mut self, version: i16) -> io::Result<R::Response> {
        let mut length = [0; 4];
        self.socket.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.socket.read_exact(&mut frame).expect("the broker finishes its answer");
        let mut frame = Bytes::from(frame);
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version)).unwrap();
        assert_eq!(header.correlation_id, self.received, "responses come in the order of their requests");
        self.received += 1;
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert!(frame.is_empty(), "version {version} of API {} has bytes after its response", R::KEY);
        Ok(response)
    }

    /// Sends a request and waits for its response.
    pub fn call<R: Request>(&mut self, request: &R, version: i16) -> R::Response {
        self.send(request, version);
        self.receive::<R>(version)
    }

    /// Like [`Client::call`], for a request that the broker may answer by hanging up.
    pub fn try_call<R: Request>(&mut self, request: &R, version: i16) -> io::Result<R::Response> {
        self.send(request, version);
        self.try_receive::<R>(version)
    }

    /// Creates a topic, and waits until each partition serves.
    pub fn create_topic(&mut self, topic: &str, partitions: i32) {
        self.create_topic_with(topic, partitions, &[]);
    }

    /// Like [`Client::create_topic`], with these settings.
    pub fn create_topic_with(
        &mut self,
        topic: &str,
        partitions: i32,
        settings: &[(&'static str, &'static str)],
    ) {
        let setting = |&(name, value): &(&'static str, &'static str)| {
            CreatableTopicConfig::default().with_name(name.into()).with_value(Some(value.into()))
        };
        let wanted = CreatableTopic::default()
            .with_name(name(topic))
            .with_num_partitions(partitions)
            .with_configs(settings.iter().map(setting).collect());
        let request = CreateTopicsRequest::default().with_topics(vec![wanted.with_replication_factor(1)]);
        assert_eq!(self.call(&request, 5).topics[0].error_code.err(), None, "creating {topic}");
        for partition in 0..partitions {
            wait_until("a new partition has a leader", || self.end_offset(topic, partition).is_ok());
        }
    }

    /// Creates a topic with a partition for each list of `replicas`, the first of which leads it.
    pub fn create_topic_on(&mut self, topic: &str, replicas: impl IntoIterator<Item = Vec<i32>>) {
        let assign = |(index, nodes): (i32, Vec<i32>)| {
            let nodes = nodes.into_iter().map(Into::into).collect();
            CreatableReplicaAssignment::default().with_partition_index(index).with_broker_ids(nodes)
        };
        let wanted = CreatableTopic::default()
            .with_name(name(topic))
            .with_num_partitions(-1)
            .with_replication_factor(-1)
            .with_assignments((0..).zip(replicas).map(assign).collect());
        let request = CreateTopicsRequest::default().with_topics(vec![wanted]);
        assert_eq!(self.call(&request, 5).topics[0].error_code.err(), None, "creating {topic}");
    }

    /// The number of partitions of `topic`, if it exists.
    pub fn partition_count(&mut self, topic: &str) -> Option<usize> {
        self.partitions(topic).map(|partitions| partitions.len())
    }

    /// A partition's leader and replicas, if it exists.
    pub fn partition(&mut self, topic: &str, index: i32) -> Option<MetadataResponsePartition> {
        self.partitions(topic)?.into_iter().find(|partition| partition.partition_index == index)
    }

    fn partitions(&mut self, topic: &str) -> Option<Vec<MetadataResponsePartition>> {
        let all = self.call(&MetadataRequest::default().with_topics(None), 9).topics;
        all.into_iter().find(|listed| listed.name == Some(name(topic))).map(|listed| listed.partitions)
    }

    /// A new idempotent producer.
    pub fn new_producer(&mut self) -> Producer {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let mut id = -1;
        // Kafka refuses the first request, while it fetches a block of ids.
        wait_until("the broker gives a producer id", || {
            let response = self.call(&request, 4);
            id = response.producer_id.0;
            response.error_code == 0
        });
        Producer::new(id)
    }

    /// Sends each batch to its partition, with `acks=all`, and does not wait.
    pub fn send_batches(&mut self, topic: &str, batches: impl IntoIterator<Item = (i32, Bytes)>) {
        self.send(&Self::produce_request(topic, batches), PRODUCE_VERSION);
    }

    /// The request that [`Client::send_batches`] sends.
    pub fn produce_request(topic: &str, batches: impl IntoIterator<Item = (i32, Bytes)>) -> ProduceRequest {
        let data =
            |(index, batch)| PartitionProduceData::default().with_index(index).with_records(Some(batch));
        let topic = TopicProduceData::default().with_name(name(topic));
        let topic = topic.with_partition_data(batches.into_iter().map(data).collect());
        ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000).with_topic_data(vec![topic])
    }

    /// Waits for the answer to the oldest [`Client::send_batches`]: the first error, or the first batch's offset.
    pub fn acknowledgement(&mut self) -> Result<i64, ResponseError> {
        let response = self.receive::<ProduceRequest>(PRODUCE_VERSION);
        let partitions = &response.responses[0].partition_responses;
        partitions
            .iter()
            .find_map(|partition| partition.error_code.err())
            .map_or(Ok(partitions[0].base_offset), Err)
    }

    /// Sends one batch and waits for its offset.
    pub fn produce(&mut self, topic: &str, partition: i32, batch: &Bytes) -> Result<i64, ResponseError> {
        self.send_batches(topic, [(partition, batch.clone())]);
        self.acknowledgement()
    }

    /// The offset after the last record that consumers can see.
    pub fn end_offset(&mut self, topic: &str, partition: i32) -> Result<i64, ResponseError> {
        self.offset_at(topic, partition, -1)
    }

    /// The first offset at or after a time. The time -2 asks for the first offset of all.
    pub fn offset_at(
        &mut self,
        topic: &str,
        partition: i32,
        timestamp_ms: i64,
    ) -> Result<i64, ResponseError> {
        let wanted =
            ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(timestamp_ms);
        let topic = ListOffsetsTopic::default().with_name(name(topic)).with_partitions(vec![wanted]);
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let answer = &self.call(&request, 6).topics[0].partitions[0];
        answer.error_code.err().map_or(Ok(answer.offset), Err)
    }

    /// The sum of the end offsets of a topic's first `partitions`.
    pub fn total_records(&mut self, topic: &str, partitions: i32) -> i64 {
        let latest = |index| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(-1);
        let topic = ListOffsetsTopic::default()
            .with_name(name(topic))
            .with_partitions((0..partitions).map(latest).collect());
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        self.call(&request, 6).topics[0].partitions.iter().map(|answer| answer.offset.max(0)).sum()
    }

    /// One fetch from these partitions and offsets. Each partition's bytes may end with part of a batch.
    pub fn fetch(
        &mut self,
        topic: &str,
        positions: impl IntoIterator<Item = (i32, i64)>,
    ) -> Vec<(i32, Bytes)> {
        self.send_fetch(topic, positions);
        self.fetched()
    }

    /// Asks for records, and does not wait.
    pub fn send_fetch(&mut self, topic: &str, positions: impl IntoIterator<Item = (i32, i64)>) {
        let from = |(partition, offset)| {
            let wanted = FetchPartition::default().with_partition(partition).with_fetch_offset(offset);
            wanted.with_partition_max_bytes(FETCH_BYTES_PER_PARTITION)
        };
        let topic = FetchTopic::default().with_topic(name(topic));
        let topic = topic.with_partitions(positions.into_iter().map(from).collect());
        let request =
            FetchRequest::default().with_max_wait_ms(500).with_min_bytes(1).with_topics(vec![topic]);
        self.send(&request, FETCH_VERSION);
    }

    /// Waits for the answer to the oldest [`Client::send_fetch`].
    pub fn fetched(&mut self) -> Vec<(i32, Bytes)> {
        let answers = self
            .receive::<FetchRequest>(FETCH_VERSION)
            .responses
            .into_iter()
            .flat_map(|topic| topic.partitions);
        let batches = answers.map(|answer| {
            assert_eq!(answer.error_code.err(), None, "fetching partition {}", answer.partition_index);
            (answer.partition_index, answer.records.unwrap_or_default())
        });
        batches.collect()
    }

    /// Every record of a partition from offset `from` to its present end.
    pub fn read(&mut self, topic: &str, partition: i32, from: i64) -> Vec<Record> {
        let end = self.end_offset(topic, partition).unwrap();
        let (mut records, mut next) = (Vec::new(), from);
        while next < end {
            let fetched = Record::decode_all(&self.fetch(topic, [(partition, next)])[0].1);
            records.extend(fetched.into_iter().filter(|record| record.offset >= next));
            let reached = records.last().map_or(from, |last| last.offset + 1);
            assert!(reached > next, "nothing came from offset {next}, though the end is {end}");
            next = reached;
        }
        records
    }

    /// The values of all records of partition 0.
    pub fn values(&mut self, topic: &str) -> Vec<String> {
        self.read(topic, 0, 0).into_iter().map(|record| record.value).collect()
    }
}

fn name(topic: &str) -> TopicName {
    TopicName(StrBytes::from_string(topic.to_owned()))
}
