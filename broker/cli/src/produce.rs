//! `dormouse produce`: stores each line of standard input as a record.

mod lines;

use std::{io, thread};

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use dormouse_base::{ProducerId, wall_clock_ms};
use dormouse_net::client::{Client, TopicInfo};
use dormouse_records::{BatchBuilder, Codec, Producer, partition_for_key, sequence_after};
use lines::{Chunk, Chunks, MAX_LINE_BYTES};
use memchr::memmem::Finder;
use smol::channel::{self, Receiver};

use crate::remote::{Broker, Outage, open_topic, parse_separator};

/// Reading runs this far ahead of the broker.
const QUEUED_CHUNKS: usize = 8;
/// More than a record's framing takes.
const FRAMING_BYTES: usize = 32;

/// The arguments of `dormouse produce`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The topic, which is created on first use if the broker allows that
    topic: String,
    /// Take what comes before this text in each line as the key (\t is a tab)
    #[arg(long, value_name = "TEXT", value_parser = parse_separator)]
    key_separator: Option<String>,
    #[command(flatten)]
    broker: Broker,
}

/// Runs `dormouse produce`. It succeeds only once the broker has acknowledged every line.
pub fn run(args: Args) -> anyhow::Result<()> {
    smol::block_on(async {
        let mut writer = Writer::open(args.broker.client()?, &args.topic).await?;
        let separator = args.key_separator.as_deref().map(Finder::new);
        copy(&read_standard_input(), separator.as_ref(), &mut writer).await
    })
}

fn read_standard_input() -> Receiver<anyhow::Result<Chunk>> {
    let (sender, receiver) = channel::bounded(QUEUED_CHUNKS);
    thread::spawn(move || {
        let mut chunks = Chunks::new(io::stdin().lock());
        while let Some(chunk) = chunks.read().transpose()
            && sender.send_blocking(chunk).is_ok()
        {}
    });
    receiver
}

async fn copy(
    chunks: &Receiver<anyhow::Result<Chunk>>,
    separator: Option<&Finder<'_>>,
    writer: &mut Writer<'_>,
) -> anyhow::Result<()> {
    while let Ok(chunk) = chunks.recv().await {
        let chunk = match chunk {
            Ok(chunk) => chunk,
            Err(error) => return writer.flush().await.and(Err(error)),
        };
        let timestamp_ms = wall_clock_ms();
        for (number, line) in chunk.lines() {
            let (key, value) = match split(line, separator) {
                Ok(record) => record,
                Err(fault) => {
                    writer.flush().await?;
                    bail!("line {number} {fault}; the lines before it are stored, and no others");
                }
            };
            if writer.queued_bytes + line.len() > MAX_LINE_BYTES {
                writer.flush().await?;
            }
            writer.push(number, timestamp_ms, key, value);
        }
        if chunks.is_empty() {
            writer.flush().await?;
        }
    }
    Ok(())
}

/// Divides a line into key and value. An empty key is no key, as `dormouse consume` prints it.
fn split<'a>(line: &'a [u8], separator: Option<&Finder<'_>>) -> anyhow::Result<(Option<&'a [u8]>, &'a [u8])> {
    if line.len() > MAX_LINE_BYTES {
        bail!("is longer than the limit of {MAX_LINE_BYTES} bytes");
    }
    let Some(separator) = separator else { return Ok((None, line)) };
    let at = (separator.find(line))
        .ok_or_else(|| anyhow!("has no key separator {:?}", String::from_utf8_lossy(separator.needle())))?;
    Ok(((at > 0).then_some(&line[..at]), &line[at + separator.needle().len()..]))
}

/// An idempotent producer with one batch in flight for each partition. Its records are stamped with the
/// present, so the broker remembers them for far longer than it retries.
struct Writer<'a> {
    client: Client,
    name: &'a str,
    topic: TopicInfo,
    id: ProducerId,
    /// The records waiting for each partition, and the sequence number of the first.
    queues: Vec<(BatchBuilder, i32)>,
    queued_bytes: usize,
    first_queued_line: Option<u64>,
    /// Where records without a key go. It moves on with each request.
    keyless_partition: usize,
}

impl<'a> Writer<'a> {
    async fn open(client: Client, name: &'a str) -> anyhow::Result<Self> {
        let mut topic = open_topic(&client, name, true).await?;
        let mut outage = Outage::default();
        let id = loop {
            match client.new_producer_id().await {
                Ok(id) => break id,
                Err(error) => outage.wait(&client, name, &mut topic, error).await?,
            }
        };
        let queues: Vec<_> = topic.partitions.iter().map(|_| (BatchBuilder::new(), 0)).collect();
        let keyless_partition = id.0 as usize % queues.len();
        Ok(Self {
            client,
            name,
            topic,
            id,
            queues,
            queued_bytes: 0,
            first_queued_line: None,
            keyless_partition,
        })
    }

    fn push(&mut self, line: u64, timestamp_ms: i64, key: Option<&[u8]>, value: &[u8]) {
        let partition = key.map_or(self.keyless_partition, |key| partition_for_key(key, self.queues.len()));
        self.queues[partition].0.push(timestamp_ms, key, Some(value), &[]);
        self.queued_bytes += key.map_or(0, <[u8]>::len) + value.len() + FRAMING_BYTES;
        self.first_queued_line.get_or_insert(line);
    }

    async fn flush(&mut self) -> anyhow::Result<()> {
        let Some(first_line) = self.first_queued_line.take() else { return Ok(()) };
        let mut batches = Vec::new();
        for (partition, (queue, sequence)) in
            self.queues.iter_mut().enumerate().filter(|(_, (queue, _))| !queue.is_empty())
        {
            let producer = Producer { id: self.id, epoch: 0, base_sequence: *sequence };
            *sequence = sequence_after(*sequence, queue.record_count() as i32);
            let batch = std::mem::take(queue).finish(Codec::None, Some(producer));
            batches.push((partition, Bytes::from(batch.into_bytes())));
        }
        self.queued_bytes = 0;
        self.keyless_partition = (self.keyless_partition + 1) % self.queues.len();
        self.deliver(batches)
            .await
            .with_context(|| format!("lines from {first_line} on are not acknowledged"))
    }

    async fn deliver(&mut self, mut batches: Vec<(usize, Bytes)>) -> anyhow::Result<()> {
        let mut outage = Outage::default();
        loop {
            let addressed = |(partition, batch): &(usize, Bytes)| {
                (&self.topic.partitions[*partition].target, batch.clone())
            };
            let results = self.client.produce(&batches.iter().map(addressed).collect::<Vec<_>>()).await;
            let errors;
            (batches, errors) = (batches.into_iter().zip(results))
                .filter_map(|(batch, result)| Some((batch, result.err()?)))
                .unzip::<_, _, _, Vec<_>>();
            let Some(worst) = errors.into_iter().min_by_key(|error| error.is_transient()) else {
                return Ok(());
            };
            outage.wait(&self.client, self.name, &mut self.topic, worst).await?;
        }
    }
}
