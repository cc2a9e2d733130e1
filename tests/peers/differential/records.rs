//! Requests that write, read, find and delete records.

use bytes::Bytes;
use dormouse_base::ProducerId;
use dormouse_records::{Batch, BatchBuilder, Batches, Codec, Header, Producer};
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DescribeProducersRequest, FetchRequest, InitProducerIdRequest, ListOffsetsRequest,
    OffsetForLeaderEpochRequest, ProduceRequest, TopicName,
};

use super::side::Side;

const CODECS: [Codec; 6] = [Codec::None, Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

pub fn produce(side: &mut Side, version: i16) {
    for _ in 0..3 {
        let acks = side.mostly(-1, &[1, 1, 1, 2]);
        let topics = side.partitions(
            |side, topic, index| {
                PartitionProduceData::default().with_index(index).with_records(Some(batch(
                    side,
                    topic,
                    index,
                    acks == 2,
                )))
            },
            |name, partitions| TopicProduceData::default().with_name(name).with_partition_data(partitions),
        );
        let request =
            ProduceRequest::default().with_acks(acks).with_timeout_ms(30_000).with_topic_data(topics);
        for _ in 0..side.mostly(1, &[2]) {
            side.ask_and_mask(&request, version, |response| {
                for answer in response.responses.iter_mut().flat_map(|topic| &mut topic.partition_responses) {
                    answer.record_errors.clear();
                    // For a batch that it has already, Kafka puts the batch's own time here.
                    answer.log_append_time_ms = -1;
                    answer.log_start_offset =
                        if answer.error_code == 0 { answer.log_start_offset } else { -1 };
                }
            });
        }
    }
}

fn batch(side: &mut Side, topic: &TopicName, index: i32, is_plain: bool) -> Bytes {
    let (mut builder, count) = (BatchBuilder::new(), side.random.i32(1..5));
    let has_keys = side.mostly(true, &[false]);
    for _ in 0..count {
        // No two keys are equal, so that it does not matter when either broker compacts.
        let (key, value) = (side.random.u64(..).to_be_bytes(), vec![b'v'; side.random.usize(..60)]);
        builder.push(
            side.now_ms - side.random.i64(0..20),
            has_keys.then_some(&key),
            Some(&value),
            &[("name", None)],
        );
    }
    if is_plain {
        return builder.finish(Codec::None, None).into_bytes().into();
    }
    let producer = side.pick(&[None, Some(1 << 40), Some(1 << 41)]).map(|id| {
        let (epoch, slip) = (side.mostly(1, &[0, 1, 1, 1, 1, 2]), side.mostly(0, &[0, 0, 1, -1]));
        let next = side.sequences.entry((id, topic.clone(), index)).or_default();
        let base_sequence = (*next + slip).max(0);
        *next += if slip == 0 { count } else { 0 };
        Producer { id: ProducerId(id), epoch, base_sequence }
    });
    let codec = side.pick(&CODECS);
    let mut bytes = builder.finish(codec, producer).into_bytes();
    let header = Batch::first(&bytes).unwrap().header();
    match side.random.u8(..20) {
        // Either can be a fault already.
        _ if codec == Codec::Zstd || 2 * bytes.len() > 300 => {}
        0 => *bytes.last_mut().unwrap() ^= 1,
        1 => bytes.truncate(bytes.len() - 1),
        2 => bytes.clear(),
        3 => bytes.extend(bytes.clone()),
        4 => Header { record_count: count + 1, ..header }.seal(&mut bytes),
        5 => Header { attributes: header.attributes | 1 << 5, ..header }.seal(&mut bytes),
        6 => Header { max_timestamp_ms: -1, ..header }.seal(&mut bytes),
        7 => Header { producer_id: ProducerId(1 << 42), base_sequence: -1, ..header }.seal(&mut bytes),
        _ => {}
    }
    bytes.into()
}

/// An offset in or near a partition.
fn offset(side: &mut Side, topic: &str, index: i32) -> i64 {
    let end = side.offset_at(topic, index, -1);
    let inside = side.random.i64(0..=end);
    side.mostly(inside, &[end, end + 1, -1, -5])
}

fn leader_epoch(side: &mut Side) -> i32 {
    side.mostly(-1, &[0, 0, 1])
}

pub fn fetch(side: &mut Side, version: i16) {
    let topics = side.partitions(
        |side, topic, index| {
            FetchPartition::default()
                .with_partition(index)
                .with_fetch_offset(offset(side, topic, index))
                .with_current_leader_epoch(leader_epoch(side))
                .with_partition_max_bytes(side.mostly(1 << 20, &[0, 1, 300]))
        },
        |name, partitions| FetchTopic::default().with_topic(name).with_partitions(partitions),
    );
    let (session_id, session_epoch) = side.mostly((0, -1), &[(0, 0), (0, 0), (77, 3)]);
    let request = FetchRequest::default()
        .with_topics(topics)
        .with_max_bytes(side.mostly(1 << 20, &[0, 1]))
        .with_min_bytes(side.pick(&[0, 1]))
        .with_max_wait_ms(side.pick(&[0, 5]))
        .with_isolation_level(side.pick(&[0, 1]))
        .with_session_id(session_id)
        .with_session_epoch(session_epoch);
    side.ask_and_mask(&request, version, |response| {
        response.session_id = 0;
        // Kafka lists a topic again for its unknown partitions.
        response.responses.sort_by(|a, b| a.topic.cmp(&b.topic));
        response.responses.dedup_by(|later, earlier| {
            let is_same = later.topic == earlier.topic;
            earlier.partitions.extend(later.partitions.iter().filter(|_| is_same).cloned());
            is_same
        });
        for answer in response.responses.iter_mut().flat_map(|topic| &mut topic.partitions) {
            // Kafka fills the room with the start of the next batch.
            let records = answer.records.as_mut().expect("records are never null");
            records.truncate(Batches::new(records).map(|batch| batch.bytes().len()).sum());
            answer.aborted_transactions.take_if(|_| records.is_empty());
        }
    });
}

pub fn list_offsets(side: &mut Side, version: i16) {
    let topics = side.partitions(
        |side, topic, index| {
            // Kafka may answer with a record that has been deleted.
            let max_timestamp = if side.offset_at(topic, index, -2) == 0 { -3 } else { -1 };
            let tiered = side.random.i64(-7..=-4);
            let recent_ms = side.now_ms - side.random.i64(-1..20);
            ListOffsetsPartition::default()
                .with_partition_index(index)
                .with_current_leader_epoch(leader_epoch(side))
                .with_timestamp(side.pick(&[
                    -1,
                    -2,
                    max_timestamp,
                    max_timestamp,
                    tiered,
                    0,
                    recent_ms,
                    recent_ms,
                ]))
        },
        |name, partitions| ListOffsetsTopic::default().with_name(name).with_partitions(partitions),
    );
    let request = ListOffsetsRequest::default()
        .with_replica_id(side.mostly(-1, &[-2]).into())
        .with_isolation_level(if version >= 2 { side.pick(&[0, 1]) } else { 0 });
    side.ask(&request.with_timeout_ms(30_000).with_topics(topics), version);
}

pub fn offset_for_leader_epoch(side: &mut Side, version: i16) {
    let topics = side.partitions(
        |side, _, index| {
            OffsetForLeaderPartition::default()
                .with_partition(index)
                .with_current_leader_epoch(leader_epoch(side))
                .with_leader_epoch(side.mostly(0, &[-1, 1]))
        },
        |name, partitions| OffsetForLeaderTopic::default().with_topic(name).with_partitions(partitions),
    );
    side.ask(
        &OffsetForLeaderEpochRequest::default().with_replica_id((-1).into()).with_topics(topics),
        version,
    );
}

pub fn delete_records(side: &mut Side, version: i16) {
    let topics = side.partitions(
        |side, topic, index| {
            DeleteRecordsPartition::default()
                .with_partition_index(index)
                .with_offset(offset(side, topic, index))
        },
        |name, partitions| DeleteRecordsTopic::default().with_name(name).with_partitions(partitions),
    );
    side.ask(&DeleteRecordsRequest::default().with_topics(topics).with_timeout_ms(30_000), version);
}

pub fn init_producer_id(side: &mut Side, version: i16) {
    let (id, epoch) =
        if version >= 3 { side.mostly((-1, -1), &[(5, 0), (5, -1), (-1, 0)]) } else { (-1, -1) };
    let request = InitProducerIdRequest::default()
        .with_transactional_id(side.mostly(None, &[Some(Default::default())]))
        .with_producer_id(id.into())
        .with_producer_epoch(epoch);
    side.ask_and_mask(&request, version, |response| response.producer_id.0 = response.producer_id.0.min(0));
}

pub fn describe_producers(side: &mut Side, version: i16) {
    let topics = side.partitions(
        |_, _, index| index,
        |name, indexes| TopicRequest::default().with_name(name).with_partition_indexes(indexes),
    );
    side.ask(&DescribeProducersRequest::default().with_topics(topics), version);
}
