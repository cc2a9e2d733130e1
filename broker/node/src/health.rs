//! What the node can say of its own state.

use crate::Node;

/// The state of the disk.
#[derive(Clone, Copy, Debug)]
pub struct DiskHealth {
    /// What the data folder takes.
    pub used_bytes: u64,
    /// The most that it may take.
    pub budget_bytes: u64,
    /// Records with no copy upstream that were dropped for a full disk.
    pub dropped_records: u64,
}

impl Node {
    /// The state of the disk.
    pub fn disk_health(&self) -> DiskHealth {
        let store = self.store();
        DiskHealth {
            used_bytes: store.disk_bytes(),
            budget_bytes: self.0.config.disk_bytes,
            dropped_records: store.logs().map(|log| store.dropped_records(log)).sum(),
        }
    }
}
