//! Fetch, with long polling. There are no fetch sessions: each request names all that it wants.

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use dormouse_base::Offset;
use dormouse_node::{Error, Node, Operation, Partition, Resource};
use dormouse_records::{Header, MAX_BATCH_BYTES};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::FetchRequest;
use smol::Timer;
use smol::future::FutureExt;

use super::{Call, HANDLER_BYTES};
use crate::codes::{Denial, led_partition};
use crate::connection::Connection;
use crate::fault::Fault;
use crate::wire::Output;

/// What Telegraf sends unless told otherwise, whatever is advertised. It predates today's batches, but Telegraf reads
/// them all the same. It is not advertised, so that a client that cannot is told so.
pub(super) const TELEGRAF_VERSION: i16 = 3;
/// A response takes no more partitions once it holds this much, whatever the client allows. Under pressure, less.
const RESPONSE_BYTES: usize = 1 << 20;
/// What one partition costs while its fetch waits, and in the response.
const PARTITION_BYTES: usize = 256;
/// The longest wait when memory is short.
const PRESSED_WAIT: Duration = Duration::from_millis(100);

/// A request, in the little that must be kept while it waits.
struct Fetch {
    /// Each topic, and how many of the partitions are its own.
    topics: Vec<(String, usize)>,
    partitions: Vec<Wanted>,
    min_bytes: usize,
    max_bytes: usize,
    deadline: Instant,
    reads_committed: bool,
    error_code: i16,
}

struct Wanted {
    index: i32,
    /// Or Kafka's error code.
    partition: Result<Partition, i16>,
    offset: Offset,
    max_bytes: usize,
    batches: Vec<u8>,
}

pub(super) async fn fetch(mut call: Call<'_>) -> Result<(), Fault> {
    let (connection, version) = (call.connection, call.head.version);
    if version == TELEGRAF_VERSION {
        // The next version differs only by an isolation level, after four numbers.
        let (numbers, topics) = call.body.split_at_checked(16).ok_or(Fault::Malformed("it ends early"))?;
        (call.body, call.head.version) = ([numbers, &[0], topics].concat().into(), version + 1);
    }
    let mut fetch = Fetch::new(connection, call.decode()?);
    let names_bytes: usize = fetch.topics.iter().map(|(name, _)| 2 * name.len() + 64).sum();
    let bookkeeping_bytes = names_bytes + fetch.partitions.len() * PARTITION_BYTES + HANDLER_BYTES;
    // It may wait as long as it likes with memory that no other request is waiting for, if it leaves some for newcomers.
    let sessions = &connection.node.memory().sessions;
    match sessions
        .try_take(bookkeeping_bytes)
        .filter(|_| sessions.free_bytes() >= sessions.capacity_bytes() / 4)
    {
        Some(grant) => call.grant = grant,
        None => {
            call.grant.shrink_to(bookkeeping_bytes);
            fetch.deadline = fetch.deadline.min(Instant::now() + PRESSED_WAIT);
        }
    }
    // A client that is told that its offset is out of range skips records, so this node must be sure that it leads.
    let is_past_end =
        |it: &Wanted| it.partition.as_ref().is_ok_and(|partition| it.offset > partition.high_watermark());
    if fetch.partitions.iter().any(is_past_end) {
        Box::pin(connection.node.refresh()).await.or(Err(Fault::OutOfTouch))?;
    }
    let ready_bytes = fetch.wait(connection).await;
    let is_pressed = connection.node.memory().free_payload_bytes() < RESPONSE_BYTES + MAX_BATCH_BYTES / 2;
    let response_bytes = if is_pressed { RESPONSE_BYTES / 8 } else { RESPONSE_BYTES };
    // The last partition that is read can overshoot by a batch.
    let records_bytes = ready_bytes.min(response_bytes + MAX_BATCH_BYTES);
    let mut grant = call.reserve(bookkeeping_bytes + records_bytes).await;
    drop(call.grant);
    fetch.read(connection, response_bytes, records_bytes).await;
    fetch.into_response(call.head.correlation_id, version).send(&connection.socket, &mut grant).await
}

impl Fetch {
    fn new(connection: &Connection, request: FetchRequest) -> Self {
        let size = |bytes: i32| bytes.max(0) as usize;
        let mut fetch = Self {
            topics: Vec::new(),
            partitions: Vec::new(),
            min_bytes: size(request.min_bytes).min(RESPONSE_BYTES),
            max_bytes: size(request.max_bytes),
            deadline: Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64),
            reads_committed: request.isolation_level == 1,
            error_code: 0,
        };
        if request.session_epoch > 0 {
            (fetch.error_code, fetch.min_bytes) = (Code::FetchSessionIdNotFound.code(), 0);
            return fetch;
        }
        for requested in request.topics {
            let topic = connection.node.topic(&requested.topic);
            let allowed = connection.require(Operation::Read, Resource::Topic(&requested.topic));
            fetch.topics.push((requested.topic.to_string(), requested.partitions.len()));
            fetch.partitions.extend(requested.partitions.iter().map(|wanted| {
                Wanted {
                    index: wanted.partition,
                    partition: allowed
                        .clone()
                        .and(led_partition(topic.as_ref(), wanted.partition, wanted.current_leader_epoch))
                        .map_err(|denial| denial.code),
                    offset: Offset(wanted.fetch_offset),
                    max_bytes: size(wanted.partition_max_bytes),
                    batches: Vec::new(),
                }
            }));
        }
        fetch
    }

    /// Waits until there is enough to send, an error, or no more time. Returns how much there is.
    async fn wait(&mut self, connection: &Connection) -> usize {
        let mut is_last_look = self.partitions.is_empty();
        loop {
            let (mut ready_bytes, mut is_on_disk) = (0, false);
            for wanted in &mut self.partitions {
                match wanted.readable_bytes(&connection.node) {
                    Ok(bytes) => {
                        (ready_bytes, is_on_disk) =
                            (bytes.unwrap_or(0).saturating_add(ready_bytes), is_on_disk || bytes.is_none())
                    }
                    Err(code) => (wanted.partition, is_last_look) = (Err(code), true),
                }
            }
            if is_on_disk || is_last_look || ready_bytes >= self.min_bytes || Instant::now() >= self.deadline
            {
                return if is_on_disk { usize::MAX } else { ready_bytes };
            }
            let mut changes: Vec<_> =
                self.partitions.iter().flat_map(|wanted| &wanted.partition).map(Partition::changed).collect();
            let change = poll_fn(|context| {
                if changes.iter_mut().any(|change| change.poll(context).is_ready()) {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            });
            let end = connection.socket.closed().or(async { _ = Timer::at(self.deadline).await });
            is_last_look = async {
                change.await;
                false
            }
            .or(async {
                end.await;
                true
            })
            .await;
        }
    }

    /// Reads about `response_bytes`, and never past `allowance_bytes`, though more may have arrived meanwhile.
    async fn read(&mut self, connection: &Connection, response_bytes: usize, allowance_bytes: usize) {
        let (count, mut total_bytes) = (self.partitions.len(), 0);
        // Kafka fills a response in the request's order. Only our own, lower limit makes turns necessary.
        let first = if self.max_bytes > response_bytes { connection.fetch_turn.take() } else { 0 };
        for position in (0..count).map(|step| (first + step) % count) {
            if total_bytes >= response_bytes - response_bytes / 8 {
                connection.fetch_turn.set(position);
                break;
            }
            let wanted = &mut self.partitions[position];
            let Ok(partition) = &wanted.partition else { continue };
            let limit_bytes =
                wanted.max_bytes.min(self.max_bytes.min(allowance_bytes).saturating_sub(total_bytes));
            if total_bytes > 0 && limit_bytes < Header::BYTES {
                continue;
            }
            match connection
                .node
                .read(partition, wanted.offset, limit_bytes.min(response_bytes - total_bytes))
                .await
            {
                // A response's first batch is sent whatever the client's limits, or it could never get past it.
                Ok(batches)
                    if batches.len() <= if total_bytes == 0 { allowance_bytes } else { limit_bytes } =>
                {
                    total_bytes += batches.len();
                    wanted.batches = batches;
                    wanted.batches.shrink_to_fit();
                }
                // Going on could read a batch from every partition, only to drop each.
                Ok(_) => return connection.fetch_turn.set(position),
                Err(error) => wanted.partition = Err(Denial::from(error).code),
            }
        }
    }

    fn into_response(self, correlation_id: i32, version: i16) -> Output {
        let mut output = Output::new(correlation_id, version >= 12);
        let (throttle_ms, session_id, preferred_replica) = (0, 0, -1);
        output.i32(throttle_ms);
        if version >= 7 {
            output.i16(self.error_code).i32(session_id);
        }
        output.length(Some(self.topics.len()));
        let mut partitions = self.partitions.into_iter();
        for (name, count) in self.topics {
            output.string(Some(&name)).length(Some(count));
            for Wanted { index, partition, batches, .. } in partitions.by_ref().take(count) {
                let (start, end) = partition
                    .as_ref()
                    .map_or((-1, -1), |partition| (partition.start().0, partition.high_watermark().0));
                output.i32(index).i16(partition.err().unwrap_or(0)).i64(end);
                if version == TELEGRAF_VERSION {
                    output.records(batches);
                    continue;
                }
                let last_stable = end;
                output.i64(last_stable);
                if version >= 5 {
                    output.i64(start);
                }
                let aborted_transactions = self.reads_committed.then_some(0);
                output.length(aborted_transactions);
                if version >= 11 {
                    output.i32(preferred_replica);
                }
                output.records(batches).no_tagged_fields();
            }
            output.no_tagged_fields();
        }
        output.no_tagged_fields();
        output
    }
}

impl Wanted {
    fn readable_bytes(&self, node: &Node) -> Result<Option<usize>, i16> {
        let partition = self.partition.as_ref().map_err(|&code| code)?;
        let code = |error: Error| Denial::from(error).code;
        partition.leader_epoch().map_err(code)?;
        if !(partition.start()..=partition.high_watermark()).contains(&self.offset) {
            return Err(code(Error::OffsetOutOfRange));
        }
        // Offsets without records are answered with an empty batch.
        let least_bytes = if self.offset < partition.high_watermark() { Header::BYTES } else { 0 };
        Ok(node.readable_bytes(partition, self.offset).map(|bytes| bytes.max(least_bytes)))
    }
}
