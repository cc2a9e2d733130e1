//! The end of the disk, which a backlog may not take from what matters more.

use std::cell::RefCell;

use dormouse_storage::Rank;

use crate::{DEAD_LETTERS, Node, Partition};

pub(crate) type PriorityTopics = RefCell<Option<Box<dyn Fn(&str) -> bool>>>;

impl Node {
    /// Keeps `bytes` of the disk for the topics that have priority, present or future. The share of dead letters
    /// is kept too, or one rejected record could keep a full disk from ever draining.
    pub fn reserve_disk(&self, bytes: u64, has_priority: impl Fn(&str) -> bool + 'static) {
        self.0.priority_topics.replace(Some(Box::new(has_priority)));
        self.store_mut().reserve_disk(bytes + self.dead_letter_share_bytes());
    }

    pub(crate) fn rank(&self, partition: &Partition) -> Rank {
        let name = partition.topic_name();
        match &*self.0.priority_topics.borrow() {
            _ if partition.is_internal() => Rank::Internal,
            Some(has_priority) if name == DEAD_LETTERS || has_priority(name) => Rank::Priority,
            _ => Rank::Ordinary,
        }
    }
}
