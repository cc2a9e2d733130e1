//! The topic for records that cannot go where they should, and its share of the disk.

use dormouse_base::Offset;
use dormouse_records::Batches;
use smol::lock::Mutex;
use uuid::Uuid;

use crate::{Error, Node, Partition, Refusal, TopicSettings};

/// The topic's name.
pub const DEAD_LETTERS: &str = "dead-letters";

/// The share is measured by reading it, once after each start or deletion, so it must stay small.
const MAX_SHARE_BYTES: u64 = 16 << 20;
const READ_BYTES: usize = 64 << 10;

/// The size of the letters in `start..end`, before storage compresses them.
#[derive(Default)]
pub(crate) struct Tally {
    topic: Uuid,
    start: Offset,
    end: Offset,
    bytes: u64,
}

pub(crate) type SharedTally = Mutex<Tally>;

/// What waits in [`DEAD_LETTERS`] for a person.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeadLetters {
    /// How many there are.
    pub records: i64,
    /// Their size.
    pub bytes: u64,
    /// The size at which no more are taken.
    pub share_bytes: u64,
}

impl Node {
    /// The partition to append a dead letter to, or `None` while dead letters fill their share of the disk.
    /// The source of the letter must then wait. The topic is made on first use, and keeps its records until
    /// a person deletes them.
    pub async fn room_for_dead_letter(&self) -> Result<Option<Partition>, Error> {
        if self.topic(DEAD_LETTERS).is_none() {
            let mut settings = TopicSettings::default();
            settings.set("retention.ms", "-1")?;
            match self.create_topic(DEAD_LETTERS, 1, settings).await {
                Ok(_) | Err(Error::Refused(Refusal::Exists)) => {}
                Err(error) => return Err(error),
            }
        }
        let DeadLetters { bytes, share_bytes, .. } = self.dead_letters().await?;
        let topic = self.topic(DEAD_LETTERS).ok_or(Error::Deleted)?;
        if bytes >= share_bytes {
            dormouse_base::throttled!(
                Warn,
                "dead letters fill their share of the disk, so their sources wait; read and delete the topic {DEAD_LETTERS:?}"
            );
        }
        Ok((bytes < share_bytes).then(|| topic.partitions()[0].clone()))
    }

    pub(crate) fn dead_letter_share_bytes(&self) -> u64 {
        (self.0.config.disk_bytes / 32).min(MAX_SHARE_BYTES)
    }

    /// Measures the dead letters that have been flushed.
    pub async fn dead_letters(&self) -> Result<DeadLetters, Error> {
        let share_bytes = self.dead_letter_share_bytes();
        let mut tally = self.0.dead_letters.lock().await;
        let Some(topic) = self.topic(DEAD_LETTERS) else {
            return Ok(DeadLetters { share_bytes, ..DeadLetters::default() });
        };
        let partition = &topic.partitions()[0];
        let start = partition.start();
        if (tally.topic, tally.start) != (topic.id(), start) {
            *tally = Tally { topic: topic.id(), start, end: start, bytes: 0 };
        }
        while tally.end < partition.high_watermark() && tally.bytes < share_bytes {
            let batches = self.read(partition, tally.end, READ_BYTES).await?;
            let last = Batches::new(&batches).last().ok_or(dormouse_records::Error::Truncated)?;
            tally.end = last.end_offset();
            tally.bytes += batches.len() as u64;
        }
        Ok(DeadLetters { records: partition.high_watermark() - start, bytes: tally.bytes, share_bytes })
    }
}
