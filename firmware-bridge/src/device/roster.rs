//! When each device was last heard, since the gateway started.

use std::collections::BTreeMap;
use std::rc::Rc;

use dormouse_base::{Budget, Grant};

/// What an entry costs beside its name: its place in the tree, and the name's allocation.
const ENTRY_BYTES: usize = 72;
/// The roster takes at most one part in this many of the pool. Then it forgets those longest silent.
const POOL_SHARE: usize = 4;

pub(super) struct Roster {
    /// By the machine's uptime, since its calendar may jump.
    heard_ms: BTreeMap<Rc<str>, i64>,
    pool: Budget,
    memory: Option<Grant>,
}

impl Roster {
    pub(super) fn new(pool: &Budget) -> Self {
        Self { heard_ms: BTreeMap::new(), pool: pool.clone(), memory: pool.try_take(0) }
    }

    /// The roster's copy of a name, or else a new one.
    pub(super) fn name(&self, device: &str) -> Rc<str> {
        self.heard_ms.get_key_value(device).map_or_else(|| device.into(), |(name, _)| name.clone())
    }

    pub(super) fn heard(&mut self, device: &Rc<str>, uptime_ms: i64) {
        if let Some(heard_ms) = self.heard_ms.get_mut(device) {
            return *heard_ms = uptime_ms;
        }
        let Some(memory) = &mut self.memory else { return };
        if memory.bytes() > self.pool.capacity_bytes() / POOL_SHARE {
            let mut times: Vec<i64> = self.heard_ms.values().copied().collect();
            let last_forgotten_ms = *times.select_nth_unstable(self.heard_ms.len() / 8).1;
            self.heard_ms.retain(|_, heard_ms| *heard_ms > last_forgotten_ms);
            memory.shrink_to(self.heard_ms.keys().map(|name| ENTRY_BYTES + name.len()).sum());
        }
        if memory.try_resize(memory.bytes() + ENTRY_BYTES + device.len()) {
            self.heard_ms.insert(device.clone(), uptime_ms);
        }
    }

    pub(super) fn forget(&mut self, device: &str) {
        if let (Some(_), Some(memory)) = (self.heard_ms.remove(device), &mut self.memory) {
            memory.shrink_to(memory.bytes() - ENTRY_BYTES - device.len());
        }
    }

    /// Each device, and the uptime at which it was last heard.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        self.heard_ms.iter().map(|(name, &heard_ms)| (&**name, heard_ms))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_pushes_out_the_longest_silent_and_stays_within_its_share() {
        let pool = Budget::new(40_000);
        let mut roster = Roster::new(&pool);
        for now_ms in 0..5000 {
            roster.heard(&format!("passer-{now_ms}").into(), now_ms);
            roster.heard(&"regular".into(), now_ms);
        }
        assert!(roster.iter().any(|entry| entry == ("regular", 4999)));
        assert!(roster.iter().all(|(_, heard_ms)| heard_ms > 4800));
        assert!(pool.free_bytes() > 29_000);
    }
}
