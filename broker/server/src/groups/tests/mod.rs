//! Seeded runs of both protocols on virtual time, and of the coordinator on a disk that loses power.

mod classic;
mod consumer;
mod durability;

use std::collections::BTreeSet;
use std::fmt::Debug;

use super::{Claimant, Context, Group, Millis, stored};

const SEEDS: u64 = 300;

/// One group, with what a restart would find of it.
struct Host {
    group: Group,
    stored: Vec<(Vec<u8>, Vec<u8>)>,
    stores: usize,
    now: Millis,
    /// For whom there is memory.
    admitted: &'static [Claimant],
}

impl Host {
    fn new() -> Self {
        Self {
            group: Group::new(0),
            stored: Vec::new(),
            stores: 0,
            now: 0,
            admitted: &[Claimant::Newcomer, Claimant::Member],
        }
    }

    fn update<T>(&mut self, change: impl FnOnce(&mut Group, Context<'_>) -> T) -> T {
        let outcome =
            change(&mut self.group, Context { now: self.now, admit: &|who, _| self.admitted.contains(&who) });
        if self.group.take_must_store(1, self.now) {
            (self.stored, self.stores) = (stored::entries("group", &self.group), self.stores + 1);
            self.stored.sort();
        }
        outcome
    }

    fn pass(&mut self, duration_ms: Millis) {
        self.now += duration_ms;
        if self.group.deadline() <= self.now {
            let is_unused = self.update(|group, context| group.expire(context.now));
            assert!(is_unused || self.group.deadline() > self.now, "the timer would spin");
        }
    }

    fn restart(&mut self) {
        self.group = Group::new(self.now);
        self.stored
            .iter()
            .for_each(|(key, value)| stored::restore(&mut self.group, key, value, true).unwrap());
        self.group.resume(1, self.now);
    }
}

/// All of `owned`, of which none may come twice.
#[track_caller]
fn each_once<T: Ord + Debug + Copy>(seed: u64, owned: impl Iterator<Item = T>) -> BTreeSet<T> {
    let mut all = BTreeSet::new();
    for partition in owned {
        assert!(all.insert(partition), "seed {seed}: {partition:?} has two owners");
    }
    all
}
