//! The topic for readings that cannot be turned into JSON.

use dormouse_node::{Error, Node, Partition, Refusal, TopicSettings};

pub(crate) const DEAD_LETTERS: &str = "dead-letters";

/// Its first partition. The topic is made on first use, and keeps its records until a person deletes them.
pub(crate) async fn partition(node: &Node) -> Result<Partition, Error> {
    if node.topic(DEAD_LETTERS).is_none() {
        let mut settings = TopicSettings::default();
        settings.set("retention.ms", "-1")?;
        match node.create_topic(DEAD_LETTERS, 1, settings).await {
            Ok(_) | Err(Error::Refused(Refusal::Exists)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(node.topic(DEAD_LETTERS).ok_or(Error::Deleted)?.partitions()[0].clone())
}
