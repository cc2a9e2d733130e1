//! Committed offsets. They are kept by the topic's id, so a new topic of an old name starts without any.

use std::collections::BTreeMap;

use dormouse_node::Topic;
use kafka_protocol::ResponseError as Code;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::ledger::ENTRY_BYTES;
use super::stored::{self, Kind, Page};
use super::{Claimant, Committer, Coordinator, Millis, PartitionId};

/// The most that an offset takes in its page, beside its metadata.
const OFFSET_BYTES: usize = 20;
/// The pages of one commit must fit in one batch, with their keys.
const MAX_COMMIT_BYTES: usize = 512 << 10;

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
            self.store(name, Claimant::member_if(!group.is_empty()), &partitions, offsets)?;
            group.has_offsets |= !offsets.is_empty();
            group.set_retention(retention_ms);
            Ok(())
        });
        committed.unwrap_or(Err(Code::NotCoordinator))
    }

    pub(crate) fn offset(&self, name: &str, partition: PartitionId) -> Option<Committed> {
        let mut page = self.page(&stored::page_key(name, partition)).into_iter();
        page.find(|&(index, _)| index == partition.1).map(|(_, committed)| committed)
    }

    /// All of a group's offsets.
    pub(crate) fn offsets(&self, name: &str) -> BTreeMap<PartitionId, Committed> {
        let mut offsets = BTreeMap::new();
        self.ledger.scan(&stored::key(name, Kind::Offsets, &[]), &mut |key, value| {
            if let Some((topic, page)) = stored::topic_of(key).zip(stored::decode_page(value)) {
                offsets.extend(page.into_iter().map(|(index, committed)| ((topic, index), committed)));
            }
        });
        offsets
    }

    pub(crate) fn delete_offsets(&self, name: &str, mut partitions: Vec<PartitionId>) {
        partitions.sort_unstable();
        for neighbours in partitions.chunk_by(|&a, &b| stored::share_a_page(a, b)) {
            let key = stored::page_key(name, neighbours[0]);
            let mut page = self.page(&key);
            page.retain(|(index, _)| neighbours.binary_search_by_key(index, |it| it.1).is_err());
            self.ledger.change(vec![(key, (!page.is_empty()).then(|| stored::encode(&page)))]);
        }
        self.note_deletions(name);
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
        let is_gone = |key: &[u8]| stored::topic_of(key).is_some_and(|id| !topics.contains_key(&id));
        for name in names {
            let deletions = self.ledger.deletions(&stored::key(&name, Kind::Offsets, &[]), &is_gone);
            if !deletions.is_empty() {
                self.ledger.change(deletions);
                self.note_deletions(&name);
            }
        }
    }

    fn note_deletions(&self, name: &str) {
        self.update(name, |group, _| group.has_offsets = !self.offsets(name).is_empty());
    }

    fn page(&self, key: &[u8]) -> Page {
        self.ledger.get(key).as_deref().and_then(stored::decode_page).unwrap_or_default()
    }

    /// Queues the pages that `offsets` change. `partitions` are its keys.
    fn store(
        &self,
        name: &str,
        who: Claimant,
        partitions: &[PartitionId],
        offsets: &BTreeMap<PartitionId, Committed>,
    ) -> Result<(), Code> {
        // It leaves the numbers' own lengths out, so that a group that is there already can always move on.
        let size = |page: &Page| page.iter().map(|(_, it)| OFFSET_BYTES + it.metadata.len()).sum::<usize>();
        let (mut changes, mut more_bytes, mut total_bytes) = (Vec::new(), 0, 0);
        for neighbours in partitions.chunk_by(|&a, &b| stored::share_a_page(a, b)) {
            let key = stored::page_key(name, neighbours[0]);
            let mut page = self.page(&key);
            let old_bytes = size(&page);
            for partition @ &(_, index) in neighbours {
                match page.binary_search_by_key(&index, |&(index, _)| index) {
                    Ok(at) => page[at].1.clone_from(&offsets[partition]),
                    Err(at) => page.insert(at, (index, offsets[partition].clone())),
                }
            }
            more_bytes += size(&page).saturating_sub(old_bytes);
            more_bytes += if old_bytes == 0 { ENTRY_BYTES + key.len() } else { 0 };
            total_bytes += size(&page);
            if total_bytes > MAX_COMMIT_BYTES {
                return Err(Code::InvalidCommitOffsetSize);
            }
            changes.push((key, Some(stored::encode(&page))));
        }
        if more_bytes > 0 && !self.admit(who, more_bytes) {
            return Err(Code::CoordinatorNotAvailable);
        }
        self.ledger.change(changes);
        Ok(())
    }
}
