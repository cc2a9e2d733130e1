//! Counts the dead letters that each route has written, and that still wait for a person.

use dormouse_base::Offset;
use dormouse_node::DEAD_LETTERS;
use dormouse_records::Batches;
use smol::lock::Mutex;
use uuid::Uuid;

use crate::Shared;
use crate::lane::SourceError;

/// The header in which a dead letter names the route whose centre rejected it.
pub const ROUTE_HEADER: &str = "dormouse.route";

const READ_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Letters(Mutex<Tally>);

/// Each route's letters in `start..end`.
#[derive(Default)]
struct Tally {
    topic: Uuid,
    start: Offset,
    end: Offset,
    counts: Vec<u64>,
}

impl Shared {
    /// Reads only the letters that it has not seen, unless some have been deleted.
    pub(crate) async fn dead_letters_of(&self, route: usize) -> Result<u64, SourceError> {
        let mut tally = self.letters.0.lock().await;
        let Some(topic) = self.node.topic(DEAD_LETTERS) else { return Ok(0) };
        let partition = &topic.partitions()[0];
        let start = partition.start();
        if (tally.topic, tally.start) != (topic.id(), start) {
            *tally = Tally { topic: topic.id(), start, end: start, counts: vec![0; self.routes.len()] };
        }
        while tally.end < partition.high_watermark() {
            for batch in Batches::new(&self.node.read(partition, tally.end, READ_BYTES).await?) {
                tally.end = batch.end_offset();
                let mut records = batch.records()?;
                while let Some(mut letter) = records.next_record()? {
                    let name = letter.headers.find(|(name, _)| *name == ROUTE_HEADER.as_bytes());
                    let name = name.and_then(|(_, value)| value);
                    let writer = self.routes.iter().position(|it| Some(it.settings.name.as_bytes()) == name);
                    writer.into_iter().for_each(|writer| tally.counts[writer] += 1);
                }
            }
        }
        Ok(tally.counts[route])
    }
}
