//! How far behind the groups are, for a gateway's status.

use std::rc::Rc;

use dormouse_node::{Answering, Node};
use serde::{Deserialize, Serialize};

use super::{Coordinator, Groups, stored};

const SUBJECT: &str = "group-lag-1";
/// A status is read at a glance. `dormouse groups list` shows them all.
const MAX_LISTED: usize = 10;

/// One consumer group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupLag {
    /// Its name.
    pub group: String,
    /// How many members it has.
    pub members: usize,
    /// How many records follow its committed offsets.
    pub lag: i64,
}

/// The groups that are furthest behind, of those with members or a lag. `None` while there is no coordinator.
pub async fn group_lags(node: &Node) -> Option<Vec<GroupLag>> {
    postcard::from_bytes(&node.ask_node(node.coordinator()?, SUBJECT, Vec::new()).await.ok()?).ok()
}

pub(super) fn answer(groups: Rc<Groups>) -> Answering {
    groups.node.clone().answer(SUBJECT, async move |_| {
        Ok(stored::encode(&groups.coordinator().await.map_err(|code| code.to_string())?.lags()))
    })
}

impl Coordinator {
    fn lags(&self) -> Vec<GroupLag> {
        let (topics, mut lags) = (self.topics(), Vec::<GroupLag>::new());
        for (name, group) in self.groups().iter() {
            let behind = self.offsets(name).into_iter().filter_map(|((topic, index), committed)| {
                let end = topics.get(&topic)?.partition(index)?.high_watermark();
                (0..end.0).contains(&committed.offset).then(|| end.0 - committed.offset)
            });
            let (members, lag) = (group.member_count(), behind.sum());
            if members > 0 || lag > 0 {
                let at = lags.partition_point(|other| other.lag >= lag);
                lags.insert(at, GroupLag { group: name.clone(), members, lag });
                lags.truncate(MAX_LISTED);
            }
        }
        lags
    }
}
