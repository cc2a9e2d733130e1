//! Committed offsets. They are kept by the topic's id, so a new topic of an old name starts without any.

use std::collections::BTreeMap;

use dormouse_node::Topic;
use kafka_protocol::ResponseError as Code;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::ledger::{Change, ENTRY_BYTES};
use super::stored::{self, Kind};
use super::{Committer, Coordinator, Millis, PartitionId};

/// Where a group is in one partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Committed {
    pub(crate) offset: i64,
    pub(crate) leader_epoch: i32,
    pub(crate) metadata: String,
}

impl Coordinator {
    /// Commits all of `offsets` or none. Those that have not changed are not written.
    pub(crate) fn commit(
        &self,
        name: &str,
        who: Committer<'_>,
        offsets: &BTreeMap<PartitionId, Committed>,
        retention_ms: Option<Millis>,
    ) -> Result<(), Code> {
        if !self.groups().contains_key(name) {
            who.check_founding()?;
            self.create(name)?;
        }
        let partitions: Vec<_> = offsets.keys().copied().collect();
        let committed = self.update(name, |group, context| {
            group.check_commit(context.now, who, &partitions)?;
            let (mut changes, mut more_bytes) = (Vec::with_capacity(offsets.len()), 0);
            for (&partition, committed) in offsets {
                let key = stored::offset_key(name, partition);
                // A group that is there already can always move on.
                more_bytes += match self.ledger.get(&key).as_deref().and_then(stored::decode_offset) {
                    Some(old) if old == *committed => continue,
                    Some(old) => committed.metadata.len().saturating_sub(old.metadata.len()),
                    None => ENTRY_BYTES + key.len() + committed.metadata.len(),
                };
                changes.push((key, Some(stored::encode(committed))));
            }
            if more_bytes > 0 && !self.admit(more_bytes) {
                return Err(Code::CoordinatorNotAvailable);
            }
            self.ledger.change(changes);
            group.has_offsets |= !offsets.is_empty();
            group.set_retention(retention_ms);
            Ok(())
        });
        committed.unwrap_or(Err(Code::NotCoordinator))
    }

    pub(crate) fn offset(&self, name: &str, partition: PartitionId) -> Option<Committed> {
        stored::decode_offset(&self.ledger.get(&stored::offset_key(name, partition))?)
    }

    /// All of a group's offsets.
    pub(crate) fn offsets(&self, name: &str) -> BTreeMap<PartitionId, Committed> {
        let mut offsets = BTreeMap::new();
        self.ledger.scan(&stored::key(name, Kind::Offset, &[]), &mut |key, value| {
            offsets.extend(stored::partition_of(key).zip(stored::decode_offset(value)));
        });
        offsets
    }

    /// About what a group's offsets take in memory.
    pub(crate) fn offset_bytes(&self, name: &str) -> usize {
        let mut bytes = 0;
        self.ledger
            .scan(&stored::key(name, Kind::Offset, &[]), &mut |_, value| bytes += ENTRY_BYTES + value.len());
        bytes
    }

    pub(crate) fn delete_offsets(&self, name: &str, partitions: &[PartitionId]) {
        self.remove(name, partitions.iter().map(|&it| (stored::offset_key(name, it), None)).collect());
    }

    /// The users' topics, by id.
    pub(crate) fn topics(&self) -> BTreeMap<Uuid, Topic> {
        let mut topics = BTreeMap::new();
        topics.extend(self.node.topics().into_iter().map(|topic| (topic.id(), topic)));
        topics
    }

    pub(super) fn forget_deleted_topics(&self) {
        let names: Vec<_> = self.groups().keys().cloned().collect();
        let topics = if names.is_empty() { return } else { self.topics() };
        let is_gone = |key: &[u8]| stored::partition_of(key).is_some_and(|(id, _)| !topics.contains_key(&id));
        for name in names {
            self.remove(&name, self.ledger.deletions(&stored::key(&name, Kind::Offset, &[]), &is_gone));
        }
    }

    fn remove(&self, name: &str, deletions: Vec<Change>) {
        if !deletions.is_empty() {
            self.ledger.change(deletions);
            self.update(name, |group, _| group.has_offsets = self.offset_bytes(name) > 0);
        }
    }
}
