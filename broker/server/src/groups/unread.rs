//! Keeps a full disk from taking mirrored records that a group with members has yet to read.
//!
//! Only the coordinator knows where the groups are, and every node has a disk, so each asks it regularly.

use std::collections::BTreeMap;
use std::future::pending;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use dormouse_base::Offset;
use smol::Timer;

use super::ledger::TABLE;
use super::{Coordinator, Groups, PartitionId, stored};

const SUBJECT: &str = "unread-1";
const INTERVAL: Duration = Duration::from_secs(2);

/// Never returns.
pub(super) async fn protect(groups: Rc<Groups>) -> io::Error {
    let node = groups.node.clone();
    let _answering = node.answer(SUBJECT, async move |_| {
        let coordinator = groups.coordinator().await.map_err(|code| code.to_string())?;
        Ok(stored::encode(&coordinator.first_unread().into_iter().collect::<Vec<_>>()))
    });
    if !node.is_mirrored() {
        return pending().await;
    }
    while !node.has_table(TABLE) {
        node.topics_changed().await;
    }
    loop {
        // Without an answer, the last one stands.
        if let Some(coordinator) = node.coordinator()
            && let Ok(answer) = node.ask_node(coordinator, SUBJECT, Vec::new()).await
            && let Ok(unread) = postcard::from_bytes::<Vec<(PartitionId, i64)>>(&answer)
        {
            for topic in node.topics() {
                for partition in topic.partitions() {
                    let at = unread.binary_search_by_key(&(topic.id(), partition.index()), |&(id, _)| id);
                    partition.set_unread(at.ok().map(|at| Offset(unread[at].1)));
                }
            }
        }
        Timer::after(INTERVAL).await;
    }
}

impl Coordinator {
    /// The lowest offset that any group has committed in each partition that its members read.
    fn first_unread(&self) -> BTreeMap<PartitionId, i64> {
        let (mut unread, topics) = (BTreeMap::new(), self.topics());
        for (name, group) in self.groups().iter().filter(|(_, group)| !group.is_empty()) {
            let subscribed = group.topics();
            let is_read = |id| {
                topics
                    .get(&id)
                    .is_some_and(|it| subscribed.as_ref().is_none_or(|all| all.contains(it.name())))
            };
            for (partition, committed) in self.offsets(name) {
                if committed.offset >= 0 && is_read(partition.0) {
                    let first = unread.entry(partition).or_insert(i64::MAX);
                    *first = committed.offset.min(*first);
                }
            }
        }
        unread
    }
}
