//! Produce. Each partition's batch is stored as it arrives, so a request of any size needs memory for only one.

use std::time::Instant;

use dormouse_base::{Grant, throttled};
use dormouse_net::Socket;
use dormouse_node::{Error, MAX_PARTITIONS, MAX_TOPICS, Operation, Partition, Pending, Resource, Topic};
use dormouse_records::{Codec, MAX_BATCH_BYTES, ValidBatch};
use kafka_protocol::ResponseError as Code;
use smol::future::yield_now;

use super::{HANDLER_BYTES, Head};
use crate::codes::Denial;
use crate::connection::Connection;
use crate::fault::Fault;
use crate::wire::{Input, Output};

const FIRST_ZSTD_VERSION: i16 = 7;
const MAX_TOPIC_NAME_BYTES: usize = 249;
/// What keeping track of one topic or partition costs, its place in the response included.
const PART_BYTES: usize = 192;
/// A request may have one part for each this many of its bytes, and a few more. A batch alone is larger.
const MIN_PART_WIRE_BYTES: usize = 32;
/// Checking a batch of this size takes long enough that other connections should have a turn.
const SLOW_BATCH_BYTES: usize = 64 << 10;

/// A request whose batches have been appended.
pub(crate) struct Produced {
    head: Head,
    is_flexible: bool,
    topic_count: usize,
    parts: Vec<Part>,
    grant: Grant,
}

enum Part {
    Topic { name: Result<Topic, String>, partition_count: usize },
    Partition { index: i32, outcome: Result<Pending, Denial> },
}

pub(super) fn allowance_bytes(size: usize) -> usize {
    max_parts(size) * PART_BYTES
}

fn max_parts(size: usize) -> usize {
    (size / MIN_PART_WIRE_BYTES).min(MAX_TOPICS + MAX_PARTITIONS) + 4
}

/// Reads a request and appends its batches. Nothing is returned when the client wants no answer.
pub(crate) async fn read(
    connection: &Connection,
    head: Head,
    input: &mut Input<'_>,
) -> Result<Option<Produced>, Fault> {
    let node = &connection.node;
    let max_parts = max_parts(input.left_bytes());
    let transactional_id_bytes = input.string_length()?;
    input.skip(transactional_id_bytes).await?;
    input.want(11).await?;
    let (acks, _timeout_ms, topic_count) = (input.i16()?, input.i32()?, input.length()?);

    let (mut parts, mut parts_left) = (Vec::with_capacity(2), max_parts);
    for topics_left in (0..topic_count).rev() {
        let (name, partition_count) = read_topic(connection, input).await?;
        parts_left = parts_left
            .checked_sub(partition_count + 1)
            .ok_or(Fault::Malformed("it names too many partitions"))?;
        if let Some(grant) = input.grant.as_mut().filter(|_| topics_left == 0) {
            grant.shrink_to(HANDLER_BYTES + (max_parts - parts_left) * PART_BYTES);
        }
        let resource = Resource::Topic(name.as_ref().map_or_else(String::as_str, Topic::name));
        let allowed = connection.require(Operation::Write, resource);
        let topic = name.as_ref().ok().cloned();
        parts.push(Part::Topic { name, partition_count });
        for _ in 0..partition_count {
            input.want(9).await?;
            let (index, batch_bytes) = (input.i32()?, input.length()?);
            // Whether this node leads is left to the append, which must see the batches that it turns away.
            let find = |()| {
                topic.as_ref().and_then(|it| it.partition(index).cloned()).ok_or_else(Denial::unknown_topic)
            };
            let partition = allowed.clone().and_then(find);
            let partition = partition
                .and_then(|partition| check_terms(topic.as_ref(), acks, batch_bytes).map(|()| partition));
            parts.push(Part::Partition {
                index,
                outcome: append(connection, head, input, partition, batch_bytes).await?,
            });
            input.skip_tagged_fields().await?;
        }
        input.skip_tagged_fields().await?;
    }
    input.skip_tagged_fields().await?;
    input.skip(input.left_bytes()).await?;
    node.commit_by(connection.pace.sent(Instant::now()));

    let mut grant = input.finish();
    grant.shrink_to((max_parts - parts_left + 1) * PART_BYTES);
    if acks == 0 && parts.iter().any(|part| matches!(part, Part::Partition { outcome: Err(_), .. })) {
        // Closing the connection is the only way to tell it.
        return Err(Fault::Unacknowledged);
    }
    Ok((acks != 0).then_some(Produced { head, is_flexible: input.is_flexible, topic_count, parts, grant }))
}

async fn read_topic(
    connection: &Connection,
    input: &mut Input<'_>,
) -> Result<(Result<Topic, String>, usize), Fault> {
    input.want(MAX_TOPIC_NAME_BYTES + 10).await?;
    let name_bytes = input.string_length()?;
    if name_bytes > MAX_TOPIC_NAME_BYTES {
        return Err(Fault::Malformed("a topic's name is too long"));
    }
    let name = str::from_utf8(input.take(name_bytes)?)
        .map_err(|_| Fault::Malformed("a topic's name is not UTF-8"))?;
    Ok((connection.node.topic(name).ok_or_else(|| name.to_owned()), input.length()?))
}

fn check_terms(topic: Option<&Topic>, acks: i16, batch_bytes: usize) -> Result<(), Denial> {
    if !(-1..=1).contains(&acks) {
        return Err(Denial::new(Code::InvalidRequiredAcks, "acks must be -1, 0 or 1"));
    }
    if topic.and_then(|topic| topic.settings().max_batch_bytes()).is_some_and(|limit| batch_bytes > limit) {
        return Err(Denial::new(
            Code::MessageTooLarge,
            "the batch is larger than the topic's max.message.bytes",
        ));
    }
    Ok(())
}

async fn append(
    connection: &Connection,
    head: Head,
    input: &mut Input<'_>,
    partition: Result<Partition, Denial>,
    batch_bytes: usize,
) -> Result<Result<Pending, Denial>, Fault> {
    let partition = partition.and_then(|partition| match batch_bytes {
        0 => Err(refuse(connection, &partition, dormouse_records::Error::Invalid("it is empty"))),
        1..=MAX_BATCH_BYTES => Ok(partition),
        _ => Err(refuse(connection, &partition, dormouse_records::Error::OVERSIZED)),
    });
    let partition = match partition {
        Ok(partition) => partition,
        Err(denial) => return input.skip(batch_bytes).await.map(|()| Err(denial)),
    };
    let grant = connection.node.memory().for_payload(batch_bytes).await;
    let batch = ValidBatch::new(input.bytes(batch_bytes, Some(&grant)).await?);
    let codec = batch.as_ref().ok().and_then(|batch| batch.batch().header().codec().ok());
    let outcome = match batch {
        Ok(_) if codec == Some(Codec::Zstd) && head.version < FIRST_ZSTD_VERSION => {
            Err(Denial::new(Code::UnsupportedCompressionType, "zstd needs Produce version 7"))
        }
        Ok(batch) => connection.node.append_as_leader(&partition, batch).await.map_err(Denial::from),
        Err(error) => Err(refuse(connection, &partition, error)),
    };
    drop(grant);
    if batch_bytes >= SLOW_BATCH_BYTES || codec != Some(Codec::None) {
        yield_now().await;
    }
    Ok(outcome)
}

fn refuse(connection: &Connection, partition: &Partition, error: dormouse_records::Error) -> Denial {
    throttled!(
        Warn,
        "refused records for {:?} from {}: {error}",
        partition.topic_name(),
        connection.socket.peer_addr()
    );
    Error::from(error).into()
}

impl Produced {
    /// Waits until the batches are safe, and only then says so.
    pub(crate) async fn answer(&mut self, socket: &Socket) -> Result<(), Fault> {
        let (version, mut output) =
            (self.head.version, Output::new(self.head.correlation_id, self.is_flexible));
        output.length(Some(self.topic_count));
        for (position, part) in self.parts.iter().enumerate() {
            match part {
                Part::Topic { name, partition_count } => {
                    output
                        .string(Some(name.as_ref().map_or_else(String::as_str, Topic::name)))
                        .length(Some(*partition_count));
                }
                Part::Partition { index, outcome } => {
                    let stored = match outcome {
                        Ok(pending) => pending
                            .committed_in_time()
                            .await
                            .map(|base| (base.0, pending.partition().start().0))
                            .map_err(Denial::from),
                        Err(denial) => Err(denial.clone()),
                    };
                    write_partition(&mut output, version, *index, stored);
                }
            }
            if matches!(self.parts.get(position + 1), None | Some(Part::Topic { .. })) {
                output.no_tagged_fields();
            }
        }
        let throttle_ms = 0;
        output.i32(throttle_ms).no_tagged_fields();
        self.parts = Vec::new();
        output.send(socket, &mut self.grant).await
    }
}

fn write_partition(output: &mut Output, version: i16, index: i32, stored: Result<(i64, i64), Denial>) {
    let (denial, (base_offset, start_offset)) =
        (stored.as_ref().err(), *stored.as_ref().unwrap_or(&(-1, -1)));
    let log_append_time_ms = -1;
    output.i32(index).i16(denial.map_or(0, |denial| denial.code)).i64(base_offset).i64(log_append_time_ms);
    if version >= 5 {
        output.i64(start_offset);
    }
    if version >= 8 {
        let record_errors = Some(0);
        output.length(record_errors).string(denial.map(|denial| &*denial.reason));
    }
    output.no_tagged_fields();
}
