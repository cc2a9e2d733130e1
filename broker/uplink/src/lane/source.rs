//! Reads a lane's records: into batches for the centre, or into dead letters.

use dormouse_base::{Offset, throttled};
use dormouse_node::Node;
use dormouse_records::{Batch, BatchBuilder, Batches, Codec, MAX_BATCH_BYTES};
use log::warn;
use smol::{future, unblock};

use super::Lane;
use crate::letters::ROUTE_HEADER;
use crate::pack::Unstamped;
use crate::position::{Intent, Placement};
use crate::rebatch::{ORIGIN_HEADER, Rebatcher, Recipe, Room};
use crate::stream::Span;

/// How much of the source is read at a time. A single batch may be larger.
const READ_BYTES: usize = 256 << 10;
/// The header in which a dead letter says why it is one.
const REASON_HEADER: &str = "dormouse.reason";

/// Why the gateway's own records cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Node(#[from] dormouse_node::Error),
    #[error(transparent)]
    Records(#[from] dormouse_records::Error),
}

type Shares = Vec<(Intent, Unstamped)>;

impl Lane {
    /// The value of [`ORIGIN_HEADER`], up to the offset. It names the gateway as it was when the span began.
    pub fn origin(&self, node: &Node) -> String {
        let gateway = self.stream.sender().map_or_else(|| node.gateway_name(), str::to_owned);
        format!("{gateway}/{}/{}/", self.topic.id().simple(), self.partition.index())
    }

    /// Reads `span`, starts the stream on it, and returns a batch for each leg.
    pub async fn begin(
        &mut self,
        node: &Node,
        span: Span,
        room: Room,
        partitions: i32,
        recipe: Recipe,
    ) -> Result<Shares, SourceError> {
        let placement = if self.settings.keep_partitions {
            Placement::Kept { partitions }
        } else {
            Placement::ByKey { partitions }
        };
        let end = span.end;
        let (end, shares) = self.read(node, Rebatcher::new(span, room, placement, recipe), end).await?;
        self.unreadable_until = None;
        self.stream.begin(node.gateway_name(), end, shares.iter().map(|(intent, _)| intent.clone()));
        Ok(shares)
    }

    /// Builds the batch of `intent` again. After a split it may have no records.
    pub async fn rebuild(
        &mut self,
        node: &Node,
        intent: &Intent,
        recipe: Recipe,
    ) -> Result<Option<Unstamped>, SourceError> {
        let (_, mut shares) =
            self.read(node, Rebatcher::rebuilding(intent, recipe), Offset(intent.to)).await?;
        self.unreadable_until = None;
        Ok(shares.pop().map(|(_, batch)| batch))
    }

    /// Inflating and compressing take long enough for sensors to notice, so another thread does them, while
    /// this one reads ahead.
    async fn read(
        &self,
        node: &Node,
        mut rebatcher: Rebatcher,
        end: Offset,
    ) -> Result<(Offset, Shares), SourceError> {
        let mut ahead = None;
        while let Some(next) = rebatcher.wants() {
            let start = self.partition.start();
            if ahead.is_none() && next < start {
                warn!("{self}: offsets {next} to {} were deleted before they were mirrored", start.0 - 1);
                rebatcher.skip_to(start);
                continue;
            }
            let batches = match ahead {
                Some(batches) => batches,
                None => node.read(&self.partition, next, READ_BYTES).await?,
            };
            let after = Batches::new(&batches).last().map(|batch| batch.end_offset());
            let after = after.filter(|after| *after < end && batches.len() <= READ_BYTES);
            // A failure is met again, and reported, if those records turn out to be wanted.
            let reading = async { node.read(&self.partition, after?, READ_BYTES).await.ok() };
            let taking = unblock(move || rebatcher.take(&batches).map(|()| rebatcher));
            let taken;
            (taken, ahead) = future::zip(taking, reading).await;
            rebatcher = taken?;
        }
        drop(ahead);
        Ok(unblock(move || rebatcher.finish()).await)
    }

    /// Moves the record that the centre rejects for `partition` to dead letters, if they have room.
    pub async fn bury(&mut self, node: &Node, partition: i32, reason: &str) -> Result<(), SourceError> {
        let Some(offset) = self.stream.rejected(partition) else { return Ok(()) };
        let Some(dead_letters) = node.room_for_dead_letter().await? else { return Ok(()) };
        let origin = format!("{}{offset}", self.origin(node));
        let reason = format!("{self}, offset {offset}: {reason}");
        let labels =
            [(REASON_HEADER, &reason), (ROUTE_HEADER, &self.settings.name), (ORIGIN_HEADER, &origin)]
                .map(|(name, value)| (name, Some(value.as_bytes())));
        let mut letters = Vec::new();
        {
            let batches = node.read(&self.partition, offset, 1).await?;
            let mut records = Batch::first(&batches)?.records()?;
            while let Some(record) = records.next_record()? {
                if record.offset == offset {
                    let mut letter = BatchBuilder::new();
                    letter.push_record(&record, &labels);
                    if letter.size_bytes() > MAX_BATCH_BYTES {
                        // The labels do not fit beside it, so they go before it.
                        let mut note = BatchBuilder::new();
                        note.push(record.timestamp_ms, None, Some(&[]), &labels);
                        letters.push(note.finish(Codec::None, None));
                        letter = BatchBuilder::new();
                        letter.push_record(&record, &[]);
                    }
                    let codec = if letter.size_bytes() > MAX_BATCH_BYTES { Codec::Gzip } else { Codec::None };
                    letters.push(letter.finish(codec, None));
                    break;
                }
            }
        }
        if letters.iter().any(|letter| letter.batch().bytes().len() > MAX_BATCH_BYTES) {
            return Err(dormouse_records::Error::TooLarge("the record is too large for a dead letter").into());
        }
        for letter in letters {
            node.append(&dead_letters, letter).await?.committed().await?;
        }
        throttled!(Warn, "a record is now a dead letter: {reason}");
        self.stream.pass_over(partition);
        Ok(())
    }
}
