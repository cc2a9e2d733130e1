//! Where partitions start and end: ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use dormouse_base::{LeaderEpoch, Offset};
use dormouse_net::FORCE_TAG;
use dormouse_node::{Operation, Partition, Resource};
use dormouse_records::MAX_BATCH_BYTES;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse,
    OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};

use super::Call;
use crate::codes::{Denial, led_partition};
use crate::fault::Fault;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
/// The first record that is not only in tiered storage. The kinds below it ask about that storage, which is empty.
const EARLIEST_LOCAL: i64 = -4;
/// The last kind of offset that each version from 6 on knows.
const LAST_KINDS: [i64; 6] = [EARLIEST, MAX_TIMESTAMP, EARLIEST_LOCAL, -5, -5, -6];
/// In place of a replica's id: asks for the end of the log, not the high watermark.
const DEBUGGING_REPLICA: i32 = -2;

pub(super) async fn list_offsets(mut call: Call<'_>) -> Result<(), Fault> {
    let request: ListOffsetsRequest = call.decode()?;
    let mut response = ListOffsetsResponse::default();
    for requested in request.topics {
        let topic = call.connection.node.topic(&requested.name);
        let allowed = call.require(Operation::Describe, Resource::Topic(&requested.name));
        let mut partitions = Vec::new();
        for wanted in requested.partitions {
            let mut answer =
                ListOffsetsPartitionResponse::default().with_partition_index(wanted.partition_index);
            let found = async {
                allowed.clone()?;
                if wanted.timestamp < LAST_KINDS[call.head.version.max(6) as usize - 6] {
                    return Err(Denial::new(
                        Code::UnsupportedVersion,
                        "this kind of offset needs a later version",
                    ));
                }
                let partition =
                    led_partition(topic.as_ref(), wanted.partition_index, wanted.current_leader_epoch)?;
                find(&mut call, &partition, wanted.timestamp, request.replica_id.0 == DEBUGGING_REPLICA).await
            };
            match found.await {
                Ok(Some((offset, timestamp_ms, epoch))) => {
                    (answer.offset, answer.timestamp) = (offset.0, timestamp_ms);
                    answer.leader_epoch = if call.head.version >= 4 { epoch.0 } else { -1 };
                }
                Ok(None) => {}
                Err(denial) => answer.error_code = denial.code,
            }
            partitions.push(answer);
        }
        response
            .topics
            .push(ListOffsetsTopicResponse::default().with_name(requested.name).with_partitions(partitions));
    }
    call.respond(response, None).await
}

async fn find(
    call: &mut Call<'_>,
    partition: &Partition,
    timestamp_ms: i64,
    wants_log_end: bool,
) -> Result<Option<(Offset, i64, LeaderEpoch)>, Denial> {
    let node = &call.connection.node;
    let offset = match timestamp_ms {
        LATEST if wants_log_end => node.log_end(partition),
        LATEST => partition.high_watermark(),
        EARLIEST | EARLIEST_LOCAL => partition.start(),
        ..EARLIEST_LOCAL => return Ok(None),
        _ => {
            let _batch = call.reserve(MAX_BATCH_BYTES).await;
            smol::future::yield_now().await;
            return Ok(match timestamp_ms {
                MAX_TIMESTAMP => node.find_latest(partition).await?,
                _ => node.find_by_time(partition, timestamp_ms).await?,
            });
        }
    };
    Ok(Some((offset, -1, node.epoch_at(partition, offset))))
}

pub(super) async fn offset_for_leader_epoch(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, node) = (call.decode::<OffsetForLeaderEpochRequest>()?, &call.connection.node);
    let mut response = OffsetForLeaderEpochResponse::default();
    for requested in request.topics {
        let topic = node.topic(&requested.topic);
        let allowed = call.require(Operation::Describe, Resource::Topic(&requested.topic));
        let partitions = requested.partitions.iter().map(|wanted| {
            let answer = EpochEndOffset::default().with_partition(wanted.partition);
            match allowed.clone().and(led_partition(
                topic.as_ref(),
                wanted.partition,
                wanted.current_leader_epoch,
            )) {
                Ok(partition) if (0..=partition.leadership().epoch.0).contains(&wanted.leader_epoch) => {
                    let (epoch, end) = node.end_of_epoch(&partition, LeaderEpoch(wanted.leader_epoch));
                    answer.with_leader_epoch(epoch.0).with_end_offset(end.0)
                }
                Ok(_) => answer,
                Err(denial) => answer.with_error_code(denial.code),
            }
        });
        response.topics.push(
            OffsetForLeaderTopicResult::default()
                .with_partitions(partitions.collect())
                .with_topic(requested.topic),
        );
    }
    call.respond(response, None).await
}

pub(super) async fn delete_records(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, node) = (call.decode::<DeleteRecordsRequest>()?, &call.connection.node);
    let force = request.unknown_tagged_fields.contains_key(&FORCE_TAG);
    let mut response = DeleteRecordsResponse::default();
    for requested in request.topics {
        let topic = node.topic(&requested.name);
        let mut partitions = Vec::new();
        for wanted in requested.partitions {
            let deleted = || {
                call.require(Operation::Delete, Resource::Topic(&requested.name))?;
                let partition = led_partition(topic.as_ref(), wanted.partition_index, -1)?;
                let start =
                    if wanted.offset == LATEST { partition.high_watermark() } else { Offset(wanted.offset) };
                if topic.as_ref().is_some_and(|topic| topic.settings().get("cleanup.policy") == "compact") {
                    return Err(Denial::new(Code::PolicyViolation, "the topic is only compacted"));
                }
                node.delete_records(&partition, start, force)?;
                Ok(partition.start().0)
            };
            let (start, code) = deleted().map_or_else(|denial: Denial| (-1, denial.code), |start| (start, 0));
            let answer = DeleteRecordsPartitionResult::default().with_partition_index(wanted.partition_index);
            partitions.push(answer.with_low_watermark(start).with_error_code(code));
        }
        response
            .topics
            .push(DeleteRecordsTopicResult::default().with_name(requested.name).with_partitions(partitions));
    }
    if let Err(error) = node.flushed().await {
        let code = Denial::from(error).code;
        for answer in response.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            (answer.low_watermark, answer.error_code) = (-1, code);
        }
    }
    call.respond(response, None).await
}
