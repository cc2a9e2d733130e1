//! Puts snapshots in a topic that the uplink mirrors, so that a fleet can be watched from the centre.

use std::convert::Infallible;
use std::time::Duration;

use dormouse_base::{UNSET_CLOCK_HEADER, throttled};
use dormouse_node::{Error, Node, Refusal, TopicSettings};
use dormouse_records::{BatchBuilder, Codec};
use dormouse_uplink::STATUS_TOPIC;
use smol::Timer;

use crate::Snapshot;

/// A gateway that runs for only a short time each day still reports.
const FIRST_WAIT: Duration = Duration::from_secs(300);

/// What must change for a snapshot to be worth its bytes.
#[derive(PartialEq)]
struct Gist {
    written_records: i64,
    dropped_records: u64,
    dead_letters: i64,
    clock_set: bool,
    cluster_problems: Vec<String>,
    /// Each route's kept records, marked batches and number of problems.
    routes: Vec<(i64, u64, usize)>,
}

/// Writes a snapshot every `interval` in which there was other traffic or news.
pub async fn send_regularly(node: Node, interval: Duration) -> Infallible {
    let mut last = None;
    Timer::after(interval.min(FIRST_WAIT)).await;
    loop {
        if let Err(error) = send(&node, &mut last).await {
            throttled!(Warn, "cannot write to the topic {STATUS_TOPIC:?}: {error}");
        }
        Timer::after(interval).await;
    }
}

async fn send(node: &Node, last: &mut Option<Gist>) -> Result<(), Error> {
    let snapshot = Snapshot::take(node).await?;
    let topics = node.topics();
    let partitions =
        topics.iter().filter(|topic| topic.name() != STATUS_TOPIC).flat_map(|topic| topic.partitions());
    let gist = Gist {
        written_records: partitions.map(|partition| partition.high_watermark().0).sum(),
        dropped_records: snapshot.dropped_records,
        dead_letters: snapshot.dead_letters,
        clock_set: snapshot.clock_set,
        cluster_problems: snapshot.cluster_problems.clone(),
        routes: snapshot
            .routes
            .iter()
            .map(|it| (it.kept_records, it.marked_batches, it.problems.len()))
            .collect(),
    };
    if last.as_ref() == Some(&gist) {
        return Ok(());
    }
    if node.topic(STATUS_TOPIC).is_none() {
        match node.create_topic(STATUS_TOPIC, 1, TopicSettings::default()).await {
            Ok(_) | Err(Error::Refused(Refusal::Exists)) => {}
            Err(error) => return Err(error),
        }
    }
    let (topic, now) = (node.topic(STATUS_TOPIC).ok_or(Error::Deleted)?, node.clock().now());
    let (snapshot, guess) =
        (Snapshot { ts: now.unix_ms, ..snapshot }, now.unset.map(|guess| guess.to_string()));
    let header = guess.as_ref().map(|guess| (UNSET_CLOCK_HEADER, Some(guess.as_bytes())));
    let mut batch = BatchBuilder::new();
    batch.push(snapshot.ts, Some(snapshot.gateway.as_bytes()), Some(&snapshot.to_json()), header.as_slice());
    node.append(&topic.partitions()[0], batch.finish(Codec::None, None)).await?.committed_in_time().await?;
    *last = Some(gist);
    Ok(())
}
