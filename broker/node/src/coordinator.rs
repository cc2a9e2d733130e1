//! The one node at a time that leads the internal partitions, and so runs whatever has a single owner.

use std::future::poll_fn;
use std::task::Poll;

use dormouse_base::{LeaderEpoch, NodeId};
use smol::future::FutureExt;

use crate::Node;

impl Node {
    /// The coordinator, unless there is none just now.
    pub fn coordinator(&self) -> Option<NodeId> {
        self.0.metadata.borrow().coordination.leader.filter(|_| self.is_serving())
    }

    /// Starts `run` each time that this node becomes the coordinator, and drops it when the node stops being so.
    /// It returns when a run does. Open tables inside it.
    pub async fn while_coordinator<T>(&self, mut run: impl AsyncFnMut() -> T) -> T {
        loop {
            let Some(term) = self.term() else {
                self.0.cluster_changed.listen().await;
                continue;
            };
            let mut changed = self.0.cluster_changed.listen();
            // It is checked before every step of the run, since a node that was paused has been told nothing yet.
            let ended = poll_fn(|context| {
                while self.term() == Some(term) {
                    if changed.poll(context).is_pending() {
                        return Poll::Pending;
                    }
                    changed = self.0.cluster_changed.listen();
                }
                Poll::Ready(None)
            });
            if let Some(outcome) = ended.or(async { Some(run().await) }).await {
                return outcome;
            }
        }
    }

    fn term(&self) -> Option<LeaderEpoch> {
        (self.coordinator() == Some(self.id())).then(|| self.0.metadata.borrow().coordination.epoch)
    }
}
