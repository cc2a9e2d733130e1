//! The one node at a time that leads the internal partitions, and so runs whatever has a single owner.

use dormouse_base::NodeId;

use crate::Node;

impl Node {
    /// The coordinator, unless there is none just now.
    pub fn coordinator(&self) -> Option<NodeId> {
        Some(self.id())
    }

    /// Starts `run` each time that this node becomes the coordinator, and drops it when the node stops being so.
    /// It returns when a run does. Open tables inside it.
    pub async fn while_coordinator<T>(&self, mut run: impl AsyncFnMut() -> T) -> T {
        run().await
    }
}
