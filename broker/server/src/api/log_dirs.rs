//! DescribeLogDirs: how much of the disk budget each partition takes.

use dormouse_node::{DiskHealth, Operation, Partition, Resource, Topic};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};

use super::Call;
use crate::fault::Fault;
use crate::wire::Output;

/// A gateway has one folder. Its path is no client's business, so it goes by the name of its flag.
const FOLDER: &str = "data-dir";
const PARTITION_BYTES: usize = 32;

pub(super) async fn describe_log_dirs(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, version, node) =
        (call.decode::<DescribeLogDirsRequest>()?, call.head.version, &call.connection.node);
    if let Err(denial) = call.require(Operation::Describe, Resource::Cluster) {
        let code = if version >= 3 { denial.code } else { 0 };
        return call.respond(DescribeLogDirsResponse::default().with_error_code(code), None).await;
    }
    let mut named = request.topics;
    named.iter_mut().for_each(|named| named.sort_unstable_by(|a, b| a.topic.cmp(&b.topic)));
    let held = |topic: Topic| {
        let asked = named.as_ref().map(|named| {
            let from = &named[named.partition_point(|it| &**it.topic < topic.name())..];
            &from[..from.partition_point(|it| &**it.topic == topic.name())]
        });
        let is_wanted = |partition: &&Partition| {
            partition.leadership().replicas.contains(&node.id())
                && asked.is_none_or(|asked| asked.iter().any(|it| it.partitions.contains(&partition.index())))
        };
        Some(topic.partitions().iter().filter(is_wanted).cloned().collect::<Vec<_>>())
            .filter(|it| !it.is_empty())
    };
    let topics: Vec<_> = node.topics().into_iter().filter_map(held).collect();
    let encoded_bytes =
        |held: &Vec<Partition>| held[0].topic_name().len() + PARTITION_BYTES * (held.len() + 1);
    let mut grant = call.reserve(topics.iter().map(encoded_bytes).sum::<usize>() + 128).await;

    let (mut output, throttle_ms, no_error) = (Output::new(call.head.correlation_id, version >= 2), 0, 0);
    output.i32(throttle_ms);
    if version >= 3 {
        output.i16(no_error);
    }
    output.length(Some(1)).i16(no_error).string(Some(FOLDER)).length(Some(topics.len()));
    for partitions in topics {
        output.string(Some(partitions[0].topic_name())).length(Some(partitions.len()));
        for partition in partitions {
            let (lag, is_future) = ((partition.high_watermark() - node.log_end(&partition)).max(0), 0);
            output
                .i32(partition.index())
                .i64(node.stored_bytes(&partition) as i64)
                .i64(lag)
                .i8(is_future)
                .end_item();
        }
        output.end_item();
    }
    if version >= 4 {
        let DiskHealth { used_bytes, budget_bytes, .. } = node.disk_health();
        let budget_bytes = budget_bytes.min(i64::MAX as u64);
        output.i64(budget_bytes as i64).i64(budget_bytes.saturating_sub(used_bytes) as i64);
    }
    drop((named, call.grant));
    output.no_tagged_fields().no_tagged_fields().send(&call.connection.socket, &mut grant).await
}
