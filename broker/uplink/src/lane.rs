//! One source partition on its way to the centre: its stream, its records, and what is logged about it.

use std::fmt;
use std::time::Instant;

use dormouse_base::Offset;
use dormouse_net::client::Error;
use dormouse_node::{Node, Partition, Topic};
use log::{info, warn};

use crate::centre::Upstream;
use crate::position::{Intent, Placement, Position};
use crate::rebatch::{Rebatcher, Unstamped};
use crate::stream::{Need, Span, Stream};
use crate::trouble::Trouble;

/// How much of the source is read at a time. A single batch may be larger.
const READ_BYTES: usize = 256 << 10;

/// Why the gateway's own records cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Node(#[from] dormouse_node::Error),
    #[error(transparent)]
    Records(#[from] dormouse_records::Error),
}

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Flowing,
    Stalled,
    Held(Offset),
}

pub struct Lane {
    pub topic: Topic,
    pub partition: Partition,
    /// Its key in the table of positions.
    pub key: String,
    pub stream: Stream,
    /// When to try again after the source could not be read.
    unreadable_until: Option<Instant>,
    trouble: Trouble,
    condition: Condition,
}

impl Lane {
    pub fn new(topic: Topic, index: usize, key: String, position: Position) -> Self {
        let partition = topic.partitions()[index].clone();
        let stream = Stream::restore(position, fastrand::Rng::new());
        partition.set_mirrored(stream.owed_from());
        Self {
            topic,
            partition,
            key,
            stream,
            unreadable_until: None,
            trouble: Trouble::default(),
            condition: Condition::Flowing,
        }
    }

    pub fn aim(&mut self, upstream: &Upstream) {
        if self.stream.aim(&upstream.destination, &upstream.reigns) {
            warn!(
                "{self}: the centre or its topic was replaced; going on from offset {}",
                self.stream.owed_from()
            );
        }
    }

    /// When the lane next has work, given that no span may begin before `next_span_at`.
    pub fn due(&self, now: Instant, next_span_at: Instant) -> Option<Instant> {
        let legs =
            self.stream.needs(now).map(|(_, need)| if let Need::Pause(until) = need { until } else { now });
        let due = legs.chain(self.span().map(|_| next_span_at)).min()?;
        Some(self.unreadable_until.map_or(due, |until| due.max(until)))
    }

    pub fn span(&self) -> Option<Span> {
        self.stream.span(self.partition.high_watermark())
    }

    /// Reads `span`, starts the stream on it, and returns a batch for each leg, by upstream partition.
    pub async fn begin(
        &mut self,
        node: &Node,
        span: Span,
        partitions: usize,
    ) -> Result<Vec<(i32, Unstamped)>, SourceError> {
        let placement = Placement::ByKey { partitions: partitions as i32 };
        let origin = self.origin(node);
        let (end, shares) =
            self.read(node, Rebatcher::new(span, placement, self.partition.index(), &origin)).await?;
        self.unreadable_until = None;
        self.stream.begin(end, shares.iter().map(|(intent, _)| intent.clone()));
        Ok(shares.into_iter().map(|(intent, batch)| (intent.partition, batch)).collect())
    }

    /// Builds the batch of `intent` again. After a split it may have no records.
    pub async fn rebuild(&mut self, node: &Node, intent: &Intent) -> Result<Option<Unstamped>, SourceError> {
        let origin = self.origin(node);
        let (_, mut shares) =
            self.read(node, Rebatcher::rebuilding(intent, self.partition.index(), &origin)).await?;
        self.unreadable_until = None;
        Ok(shares.pop().map(|(_, batch)| batch))
    }

    fn origin(&self, node: &Node) -> String {
        format!("{}/{}/{}/", node.gateway_name(), self.topic.id().simple(), self.partition.index())
    }

    async fn read(
        &self,
        node: &Node,
        mut rebatcher: Rebatcher<'_>,
    ) -> Result<(Offset, Vec<(Intent, Unstamped)>), SourceError> {
        while let Some(next) = rebatcher.wants() {
            let start = self.partition.start();
            if next < start {
                warn!("{self}: offsets {next} to {} were deleted before they were mirrored", start.0 - 1);
                rebatcher.skip_to(start);
            } else {
                rebatcher.take(&node.read(&self.partition, next, READ_BYTES).await?)?;
            }
            // Inflating and compressing take long enough for the gateway's clients to notice.
            smol::future::yield_now().await;
        }
        Ok(rebatcher.finish())
    }

    /// Rests the lane because its records cannot be read.
    pub fn report_unreadable(&mut self, error: &SourceError, until: Instant) {
        self.unreadable_until = Some(until);
        if self.becomes(Condition::Stalled) {
            warn!("{self}: cannot read the records to mirror: {error}");
        }
    }

    /// Logs `error` if it has changed how the lane is doing.
    pub fn report_failure(&mut self, error: &Error) {
        if let Some(offset) = self.stream.held_at() {
            if self.becomes(Condition::Held(offset)) {
                warn!(
                    "{self}: held at offset {offset}, and kept until the centre accepts that record: {error}"
                );
            }
        } else if self.is_resting() && self.trouble.is_serious(error) && self.becomes(Condition::Stalled) {
            warn!("{self}: mirroring is stalled: {error}");
        }
    }

    /// Lets go of the records that the centre has, and logs the end of trouble once its span is through.
    pub fn report_progress(&mut self) {
        self.partition.set_mirrored(self.stream.owed_from());
        if self.stream.is_between_spans() && self.unreadable_until.is_none() {
            self.trouble = Trouble::default();
            if self.becomes(Condition::Flowing) {
                info!("{self}: mirroring has resumed");
            }
        }
    }

    /// A batch that was rejected and split is tried again at once, and is no trouble.
    fn is_resting(&self) -> bool {
        self.stream.needs(Instant::now()).any(|(_, need)| matches!(need, Need::Pause(_)))
    }

    fn becomes(&mut self, condition: Condition) -> bool {
        std::mem::replace(&mut self.condition, condition) != condition
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "topic {:?} partition {}", self.topic.name(), self.partition.index())
    }
}
