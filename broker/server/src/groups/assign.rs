//! The assignors of the consumer protocol. Members and topics are known here only by their positions.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Assignor {
    /// Evens out the members' loads over all topics, and moves as little as it can.
    #[default]
    Uniform,
    /// Gives each member a run of each topic, so that topics of one size can be joined by partition.
    Range,
}

/// One topic to share out.
#[derive(Clone, Debug)]
pub(super) struct Share {
    /// Never empty.
    pub(super) subscribers: Vec<usize>,
    /// The subscriber that has each partition.
    pub(super) owners: Vec<Option<usize>>,
}

impl Assignor {
    pub(super) fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|assignor| assignor.name() == name)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// Gives every partition an owner.
    pub(super) fn assign(self, topics: &mut [Share], member_count: usize) {
        match self {
            Self::Uniform => uniform(topics, member_count),
            Self::Range => topics.iter_mut().for_each(range),
        }
    }
}

fn range(Share { subscribers, owners }: &mut Share) {
    let (each, extra) = (owners.len() / subscribers.len(), owners.len() % subscribers.len());
    let run = |(rank, &member)| std::iter::repeat_n(Some(member), each + usize::from(rank < extra));
    *owners = subscribers.iter().enumerate().flat_map(run).collect();
}

fn uniform(topics: &mut [Share], member_count: usize) {
    let mut loads = vec![0_usize; member_count];
    topics.iter().flat_map(|topic| &topic.owners).flatten().for_each(|&owner| loads[owner] += 1);
    let lightest = |subscribers: &[usize], loads: &[usize]| {
        subscribers.iter().copied().min_by_key(|&member| loads[member]).unwrap_or_default()
    };
    for Share { subscribers, owners } in &mut *topics {
        for owner in owners.iter_mut().filter(|owner| owner.is_none()) {
            let member = *owner.insert(lightest(subscribers, &loads));
            loads[member] += 1;
        }
    }
    // The heaviest give first, or a middling member would give a partition only to be given another.
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        let (least, most) =
            loads.iter().fold((usize::MAX - 2, 0), |(a, b), &load| (a.min(load), b.max(load)));
        for level in (least + 2..=most).rev() {
            for Share { subscribers, owners } in &mut *topics {
                let mut taker = lightest(subscribers, &loads);
                for owner in owners.iter_mut().rev().flatten() {
                    if loads[*owner] >= level.max(loads[taker] + 2) {
                        (loads[*owner], loads[taker]) = (loads[*owner] - 1, loads[taker] + 1);
                        (*owner, taker, has_moved) = (taker, lightest(subscribers, &loads), true);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loads(topics: &[Share], member_count: usize) -> Vec<usize> {
        let owners = || topics.iter().flat_map(|topic| &topic.owners);
        (0..member_count).map(|member| owners().filter(|owner| **owner == Some(member)).count()).collect()
    }

    #[test]
    fn range_gives_the_first_members_the_longer_runs() {
        let mut topics = [Share { subscribers: vec![2, 0, 1], owners: vec![Some(1); 5] }];
        Assignor::Range.assign(&mut topics, 3);
        assert_eq!(topics[0].owners, [2, 2, 0, 0, 1].map(Some));
    }

    #[test]
    fn uniform_moves_only_what_a_newcomer_gets() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let topic = |_| Share { subscribers: Vec::new(), owners: vec![None; random.usize(1..20)] };
            let mut topics: Vec<_> = (0..3).map(topic).collect();
            for newcomer in 0..8 {
                topics.iter_mut().for_each(|topic| topic.subscribers.push(newcomer));
                let before: Vec<_> = topics.iter().flat_map(|topic| topic.owners.clone()).collect();
                Assignor::Uniform.assign(&mut topics, newcomer + 1);
                let mut changes = topics.iter().flat_map(|topic| &topic.owners).zip(&before);
                assert!(changes.all(|(now, was)| now == was || *now == Some(newcomer)), "seed {seed}");
                let loads = loads(&topics, newcomer + 1);
                assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1, "seed {seed}");
            }
        }
    }

    #[test]
    fn uniform_leaves_no_move_that_would_even_out_different_subscriptions() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let topic = |first| Share {
                subscribers: (0..6).filter(|&member| member == first || random.bool()).collect(),
                owners: (0..random.usize(1..30)).map(|_| random.bool().then_some(first)).collect(),
            };
            let mut topics: Vec<_> = (0..5).map(topic).collect();
            Assignor::Uniform.assign(&mut topics, 6);
            let loads = loads(&topics, 6);
            for Share { subscribers, owners } in &topics {
                for owner in owners.iter().map(|owner| owner.unwrap()) {
                    assert!(subscribers.contains(&owner), "seed {seed}");
                    assert!(subscribers.iter().all(|&other| loads[owner] <= loads[other] + 1), "seed {seed}");
                }
            }
        }
    }
}
