//! Requests that go to the leaders of partitions.

use std::time::Duration;

use bytes::Bytes;
use dormouse_base::{LeaderEpoch, Offset, ProducerId};
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    BrokerId, DescribeProducersRequest, FetchRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest,
    ProduceRequest,
};

use super::error::check;
use super::routing::Grouped;
use super::{Client, Result, Target};

const CONSUMER: BrokerId = BrokerId(-1);
const DEBUGGER: BrokerId = BrokerId(-2);

/// Which offset of a partition to look up.
#[derive(Clone, Copy, Debug)]
pub enum OffsetQuery {
    /// The first that is still stored.
    Start,
    /// The end of what every in-sync replica has, and consumers can read.
    HighWatermark,
    /// The end of what the leader has, replicated or not. Followers answer too, for their own copy.
    LogEnd,
    /// The first whose timestamp is at least this many milliseconds after 1970; -1 if there is none.
    Time(i64),
}

/// A producer that a partition remembers.
#[derive(Clone, Copy, Debug)]
pub struct KnownProducer {
    /// Its id.
    pub id: ProducerId,
    /// The epoch of its last batch.
    pub epoch: i32,
    /// The newest timestamp in its last batch, from which Kafka reckons when to forget it.
    pub last_timestamp_ms: i64,
}

impl Client {
    /// Appends each batch with `acks=all`, and returns the offset of its first record.
    pub async fn produce(&self, batches: &[(&Target, Bytes)]) -> Vec<Result<Offset>> {
        let targets: Vec<_> = batches.iter().map(|(target, _)| *target).collect();
        let partition = |at: usize| {
            PartitionProduceData::default()
                .with_index(targets[at].partition)
                .with_records(Some(batches[at].1.clone()))
        };
        let request = |topics: Grouped<'_>| {
            let topics = topics.into_iter().map(|(name, entries)| {
                TopicProduceData::default()
                    .with_name(name.clone())
                    .with_partition_data(entries.into_iter().map(partition).collect())
            });
            ProduceRequest::default()
                .with_acks(-1)
                .with_timeout_ms(self.broker_timeout_ms())
                .with_topic_data(topics.collect())
        };
        self.scatter(&targets, request, |response| {
            let mut answers = Vec::new();
            for topic in response.responses {
                for partition in topic.partition_responses {
                    let culprit = partition.record_errors.first();
                    let detail = culprit.and_then(|record| record.batch_index_error_message.as_ref());
                    let result = check(partition.error_code, detail.or(partition.error_message.as_ref()));
                    answers.push((
                        topic.name.clone(),
                        partition.index,
                        result.map(|()| Offset(partition.base_offset)),
                    ));
                }
            }
            Ok(answers)
        })
        .await
    }

    /// Reads each partition from an offset, waiting up to `wait` if there is nothing new. Each leader
    /// sends about `max_bytes`, earlier entries first, but at least one whole batch. The first batch may
    /// begin before the offset, and the last may be cut short.
    pub async fn fetch(
        &self,
        from: &[(&Target, Offset)],
        max_bytes: i32,
        wait: Duration,
    ) -> Vec<Result<Bytes>> {
        let targets: Vec<_> = from.iter().map(|(target, _)| *target).collect();
        let partition = |at: usize| {
            FetchPartition::default()
                .with_partition(targets[at].partition)
                .with_current_leader_epoch(targets[at].leader_epoch.0)
                .with_fetch_offset(from[at].1.0)
                .with_partition_max_bytes(max_bytes)
        };
        let request = |topics: Grouped<'_>| {
            let topics = topics.into_iter().map(|(name, entries)| {
                FetchTopic::default()
                    .with_topic(name.clone())
                    .with_partitions(entries.into_iter().map(partition).collect())
            });
            FetchRequest::default()
                .with_max_wait_ms(wait.as_millis().min(self.broker_timeout_ms() as u128) as i32)
                .with_min_bytes(1)
                .with_max_bytes(max_bytes)
                .with_topics(topics.collect())
        };
        self.scatter(&targets, request, |response| {
            check(response.error_code, None)?;
            let mut answers = Vec::new();
            for topic in response.responses {
                for partition in topic.partitions {
                    let batches = partition.records.unwrap_or_default();
                    let result = check(partition.error_code, None).map(|()| batches);
                    answers.push((topic.topic.clone(), partition.partition_index, result));
                }
            }
            Ok(answers)
        })
        .await
    }

    /// Looks up one kind of offset in each partition.
    pub async fn offsets(&self, targets: &[&Target], query: OffsetQuery) -> Vec<Result<Offset>> {
        let (asker, timestamp) = match query {
            OffsetQuery::Start => (CONSUMER, -2),
            OffsetQuery::HighWatermark => (CONSUMER, -1),
            OffsetQuery::LogEnd => (DEBUGGER, -1),
            OffsetQuery::Time(timestamp_ms) => (CONSUMER, timestamp_ms.max(0)),
        };
        self.list_offsets(targets, asker, timestamp, |found| Offset(found.offset)).await
    }

    /// The newest timestamp in each partition, or -1 if it is empty.
    pub async fn newest_timestamps_ms(&self, targets: &[&Target]) -> Vec<Result<i64>> {
        const MAX_TIMESTAMP: i64 = -3;
        self.list_offsets(targets, CONSUMER, MAX_TIMESTAMP, |found| found.timestamp).await
    }

    async fn list_offsets<T>(
        &self,
        targets: &[&Target],
        asker: BrokerId,
        timestamp: i64,
        pick: fn(&ListOffsetsPartitionResponse) -> T,
    ) -> Vec<Result<T>> {
        let partition = |at: usize| {
            ListOffsetsPartition::default()
                .with_partition_index(targets[at].partition)
                .with_current_leader_epoch(targets[at].leader_epoch.0)
                .with_timestamp(timestamp)
        };
        let request = |topics: Grouped<'_>| {
            let topics = topics.into_iter().map(|(name, entries)| {
                ListOffsetsTopic::default()
                    .with_name(name.clone())
                    .with_partitions(entries.into_iter().map(partition).collect())
            });
            ListOffsetsRequest::default().with_replica_id(asker).with_topics(topics.collect())
        };
        self.scatter(targets, request, |response| {
            let mut answers = Vec::new();
            for topic in response.topics {
                for partition in topic.partitions {
                    let result = check(partition.error_code, None).map(|()| pick(&partition));
                    answers.push((topic.name.clone(), partition.partition_index, result));
                }
            }
            Ok(answers)
        })
        .await
    }

    /// Where the records that were written up to an epoch end in each partition, or -1 if the leader cannot say.
    pub async fn epoch_ends(&self, epochs: &[(&Target, LeaderEpoch)]) -> Vec<Result<Offset>> {
        let targets: Vec<_> = epochs.iter().map(|(target, _)| *target).collect();
        let partition = |at: usize| {
            OffsetForLeaderPartition::default()
                .with_partition(targets[at].partition)
                .with_current_leader_epoch(targets[at].leader_epoch.0)
                .with_leader_epoch(epochs[at].1.0)
        };
        let request = |topics: Grouped<'_>| {
            let topics = topics.into_iter().map(|(name, entries)| {
                OffsetForLeaderTopic::default()
                    .with_topic(name.clone())
                    .with_partitions(entries.into_iter().map(partition).collect())
            });
            OffsetForLeaderEpochRequest::default().with_topics(topics.collect())
        };
        self.scatter(&targets, request, |response| {
            let mut answers = Vec::new();
            for topic in response.topics {
                for partition in topic.partitions {
                    let result = check(partition.error_code, None).map(|()| Offset(partition.end_offset));
                    answers.push((topic.topic.clone(), partition.partition, result));
                }
            }
            Ok(answers)
        })
        .await
    }

    /// Lists the producers that each partition remembers, counting writes that are not yet replicated.
    pub async fn producers(&self, targets: &[&Target]) -> Vec<Result<Vec<KnownProducer>>> {
        let request = |topics: Grouped<'_>| {
            let topics = topics.into_iter().map(|(name, entries)| {
                TopicRequest::default()
                    .with_name(name.clone())
                    .with_partition_indexes(entries.into_iter().map(|at| targets[at].partition).collect())
            });
            DescribeProducersRequest::default().with_topics(topics.collect())
        };
        self.scatter(targets, request, |response| {
            let mut answers = Vec::new();
            for topic in response.topics {
                for partition in topic.partitions {
                    let known = partition.active_producers.iter().map(|producer| KnownProducer {
                        id: ProducerId(producer.producer_id.0),
                        epoch: producer.producer_epoch,
                        last_timestamp_ms: producer.last_timestamp,
                    });
                    let result = check(partition.error_code, partition.error_message.as_ref());
                    answers.push((
                        topic.name.clone(),
                        partition.partition_index,
                        result.map(|()| known.collect()),
                    ));
                }
            }
            Ok(answers)
        })
        .await
    }
}
