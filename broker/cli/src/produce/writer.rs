//! Sends records to a topic, through outages.

use anyhow::Context;
use bytes::Bytes;
use dormouse_base::ProducerId;
use dormouse_net::client::{Client, TopicInfo};
use dormouse_records::{BatchBuilder, Codec, Producer, partition_for_key, sequence_after};

use super::MAX_LINE_BYTES;
use crate::remote::{Outage, open_topic};

/// More than a record's framing takes.
const FRAMING_BYTES: usize = 32;

/// An idempotent producer with one batch in flight for each partition. Its records are stamped with the
/// present, so the broker remembers them for far longer than it retries.
pub struct Writer<'a> {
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
    pub async fn open(client: Client, name: &'a str) -> anyhow::Result<Self> {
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

    /// Queues a record, after sending those before it if it would not fit with them.
    pub async fn push(
        &mut self,
        line: u64,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: &[u8],
    ) -> anyhow::Result<()> {
        let bytes = key.map_or(0, <[u8]>::len) + value.len();
        if self.queued_bytes + bytes > MAX_LINE_BYTES {
            Box::pin(self.flush()).await?;
        }
        let partition = key.map_or(self.keyless_partition, |key| partition_for_key(key, self.queues.len()));
        self.queues[partition].0.push(timestamp_ms, key, Some(value), &[]);
        self.queued_bytes += bytes + FRAMING_BYTES;
        self.first_queued_line.get_or_insert(line);
        Ok(())
    }

    pub async fn flush(&mut self) -> anyhow::Result<()> {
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
