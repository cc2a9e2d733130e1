use fastrand::Rng;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use uuid::Uuid;

use super::{Host, SEEDS, each_once};
use crate::groups::consumer::{Catalogue, Consumers, by_topic, validate};
use crate::groups::{Claimant, Client, Committer, Membership, PartitionId, text};

const NAMES: [&str; 3] = ["hall", "lab", "loft"];

/// The id and size of each of [`NAMES`], and the edition.
struct Topics([(Uuid, usize); 3], u64);

impl Topics {
    fn new() -> Self {
        Self([1, 2, 3].map(|id| (Uuid::from_u128(id), 4)), 1)
    }
}

impl Catalogue for Topics {
    fn edition(&self) -> u64 {
        self.1
    }

    fn find(&self, name: &str) -> Option<(Uuid, usize)> {
        NAMES.iter().position(|it| *it == name).map(|at| self.0[at]).filter(|&(_, count)| count > 0)
    }

    fn names(&self) -> Vec<String> {
        NAMES.into_iter().filter(|name| self.find(name).is_some()).map(Into::into).collect()
    }
}

#[derive(Clone, Default)]
struct Consumer {
    id: String,
    instance: Option<&'static str>,
    /// Names, or a pattern if it has a star.
    wants: &'static [&'static str],
    assignor: Option<&'static str>,
    epoch: i32,
    assigned: Vec<PartitionId>,
    /// It takes partitions at once, and lets go of them when it gets round to it.
    reading: Vec<PartitionId>,
    is_in_step: bool,
    is_stopped: bool,
}

impl Consumer {
    fn new(id: impl ToString, wants: &'static [&'static str]) -> Self {
        Self { id: id.to_string(), wants, ..Self::default() }
    }

    fn send(&self, host: &mut Host, topics: &Topics) -> Result<(i32, Option<Vec<PartitionId>>), Code> {
        let owned = by_topic(&self.reading)
            .map(|(id, it)| TopicPartitions::default().with_topic_id(id).with_partitions(it));
        let mut request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text("group"))
            .with_member_id(text(&self.id))
            .with_instance_id(self.instance.map(text))
            .with_member_epoch(self.epoch)
            .with_topic_partitions(Some(owned.collect()));
        if !self.is_in_step {
            let (patterns, names): (Vec<&str>, Vec<&str>) =
                self.wants.iter().partition(|it| it.contains('*'));
            request.subscribed_topic_names = Some(names.into_iter().map(text).collect());
            request.subscribed_topic_regex = Some(text(&patterns.concat()));
            (request.rebalance_timeout_ms, request.server_assignor) = (30_000, self.assignor.map(text));
        }
        validate(&request, 1).unwrap();
        let response = host.update(|group, context| {
            group.adopt(Membership::Consumer(Consumers::default()));
            let Membership::Consumer(group) = &mut group.membership else { unreachable!() };
            group.heartbeat(context, &request, Client::default(), topics)
        });
        let response = response.map_err(|denial| Code::try_from_code(denial.code).unwrap())?;
        let each = |topics: Vec<_>| {
            use kafka_protocol::messages::consumer_group_heartbeat_response::TopicPartitions as Given;
            topics
                .iter()
                .flat_map(|it: &Given| it.partitions.iter().map(|&index| (it.topic_id, index)))
                .collect()
        };
        Ok((response.member_epoch, response.assignment.map(|assignment| each(assignment.topic_partitions))))
    }

    fn beat(&mut self, host: &mut Host, topics: &Topics) {
        match self.send(host, topics) {
            Ok((epoch, assigned)) => {
                (self.epoch, self.is_in_step) = (epoch, true);
                self.assigned = assigned.unwrap_or(self.assigned.clone());
                self.reading.extend(&self.assigned);
                self.reading.sort();
                self.reading.dedup();
            }
            Err(_) => (self.epoch, self.is_in_step, self.assigned, self.reading) = Default::default(),
        }
    }

    fn let_go(&mut self) {
        self.reading.clone_from(&self.assigned);
    }

    fn commit(&self, host: &mut Host, partitions: &[PartitionId]) -> Result<(), Code> {
        let who = Committer { member: &self.id, instance: None, epoch: self.epoch, version: 9 };
        host.update(|group, context| group.check_commit(context.now, who, partitions))
    }
}

/// What the members read. One that has been removed is fenced, whatever it thinks.
fn owned(seed: u64, host: &Host, consumers: &[Consumer]) -> usize {
    let Membership::Consumer(group) = &host.group.membership else { return 0 };
    each_once(
        seed,
        consumers.iter().filter(|it| group.member(&it.id).is_ok()).flat_map(|it| it.reading.clone()),
    )
    .len()
}

fn run_for(host: &mut Host, topics: &Topics, consumers: &mut [Consumer], seconds: u64) {
    for _ in 0..seconds / 5 {
        for consumer in consumers.iter_mut().filter(|consumer| !consumer.is_stopped) {
            consumer.beat(host, topics);
            consumer.let_go();
        }
        host.pass(5_000);
    }
}

#[test]
fn each_partition_has_one_owner_through_faults_and_all_have_one_in_the_end() {
    let subscriptions: [&[&str]; 4] = [&NAMES, &["hall"], &["l.*"], &["hall", "lo.*"]];
    for seed in 0..SEEDS {
        let (mut random, mut host, mut topics) = (Rng::with_seed(seed), Host::new(), Topics::new());
        let assignor = [None, Some("range")][seed as usize % 2];
        let mut consumers = [None, None, None, Some("a"), Some("b")].map(|instance| Consumer {
            instance,
            assignor,
            ..Consumer::new(random.u64(..), &NAMES)
        });
        for _ in 0..300 {
            let consumer = &mut consumers[random.usize(..5)];
            match random.u8(..100) {
                0 => host.restart(),
                1 => consumer.is_stopped = true,
                2..=5 => {
                    if random.bool() {
                        consumer.epoch = if consumer.instance.is_some() { -2 } else { -1 };
                        _ = consumer.send(&mut host, &topics);
                    }
                    let new = Consumer::new(random.u64(..), consumer.wants);
                    *consumer = Consumer { instance: consumer.instance, assignor, ..new };
                }
                6..=8 => (consumer.wants, consumer.is_in_step) = (subscriptions[random.usize(..4)], false),
                9 => (topics.0[random.usize(..3)].1, topics.1) = (12, topics.1 + 1),
                10 => {
                    topics.0[random.usize(..3)] = (Uuid::from_u128(random.u128(..)), random.usize(..6));
                    topics.1 += 1;
                }
                11 => host.pass(random.u64(..60_000)),
                12..=25 => host.pass(random.u64(..3_000)),
                _ if consumer.is_stopped => {}
                // The answer is lost.
                26..=32 => (_, consumer.is_in_step) = (consumer.send(&mut host, &topics), false),
                33..=55 => consumer.let_go(),
                _ => consumer.beat(&mut host, &topics),
            }
            owned(seed, &host, &consumers);
        }
        run_for(&mut host, &topics, &mut consumers, 120);
        let stores = host.stores;
        host.restart();
        run_for(&mut host, &topics, &mut consumers, 60);
        assert_eq!(host.stores, stores, "seed {seed}: a restart or idling changed a settled group");
        assert_ne!(host.group.labels()[2], "Reconciling", "seed {seed}");
        let wants = || consumers.iter().filter(|it| !it.is_stopped).flat_map(|it| it.wants);
        let is_wanted = |name: &&str| wants().any(|want| name.starts_with(want.trim_end_matches(".*")));
        let wanted = NAMES.into_iter().filter(is_wanted).filter_map(|name| topics.find(name));
        assert_eq!(owned(seed, &host, &consumers), wanted.map(|(_, count)| count).sum(), "seed {seed}");
    }
}

#[test]
fn a_member_that_does_not_let_go_is_removed_at_its_rebalance_timeout() {
    let (mut host, topics) = (Host::new(), Topics::new());
    let [mut stuck, mut newcomer] = ["stuck", "new"].map(|id| Consumer::new(id, &["hall"]));
    for _ in 0..7 {
        stuck.beat(&mut host, &topics);
        newcomer.beat(&mut host, &topics);
        assert_eq!((stuck.reading.len(), newcomer.reading.len()), (4, 0));
        host.pass(5_000);
    }
    newcomer.beat(&mut host, &topics);
    assert_eq!((stuck.send(&mut host, &topics), newcomer.reading.len()), (Err(Code::UnknownMemberId), 4));
}

#[test]
fn an_old_epoch_commits_only_what_it_has_held_since() {
    let (mut host, topics) = (Host::new(), Topics::new());
    let mut consumers = ["first", "second"].map(|id| Consumer::new(id, &["hall"]));
    consumers[0].beat(&mut host, &topics);
    let old = consumers[0].clone();
    run_for(&mut host, &topics, &mut consumers, 20);
    assert!(consumers[0].epoch > old.epoch);
    assert_eq!(old.commit(&mut host, &consumers[0].reading), Ok(()));
    assert_eq!(old.commit(&mut host, &old.reading), Err(Code::StaleMemberEpoch));
    assert_eq!(old.send(&mut host, &topics), Err(Code::FencedMemberEpoch));
}

#[test]
fn a_static_member_gets_its_partitions_back_only_after_its_last_run_has_left() {
    let (mut host, topics) = (Host::new(), Topics::new());
    let run = |id| Consumer { instance: Some("pump"), ..Consumer::new(id, &NAMES) };
    let (mut consumers, mut next) = ([run("first"), Consumer::new("other", &NAMES)], run("second"));
    run_for(&mut host, &topics, &mut consumers, 20);
    assert_eq!(next.send(&mut host, &topics), Err(Code::UnreleasedInstanceId));
    Consumer { epoch: -2, ..consumers[0].clone() }.send(&mut host, &topics).unwrap();
    next.beat(&mut host, &topics);
    assert_eq!((next.epoch, &next.reading), (consumers[0].epoch, &consumers[0].reading));
    assert_eq!(consumers[0].send(&mut host, &topics), Err(Code::FencedInstanceId));
}

#[test]
fn members_keep_what_they_have_until_there_is_memory_for_new_partitions() {
    let (mut host, mut topics) = (Host::new(), Topics::new());
    let mut consumers = [Consumer::new("named", &["hall"]), Consumer::new("matched", &["h.*"])];
    run_for(&mut host, &topics, &mut consumers, 20);
    (host.admitted, topics.0[0].1, topics.1) = (&[], 12, 2);
    consumers[0].is_in_step = false;
    run_for(&mut host, &topics, &mut consumers, 120);
    assert_eq!((owned(0, &host, &consumers), host.group.labels()[2]), (4, "Stable"));

    let greedy = Consumer { wants: &NAMES, is_in_step: false, ..consumers[0].clone() };
    for _ in 0..20 {
        assert_eq!(greedy.send(&mut host, &topics), Err(Code::CoordinatorNotAvailable));
        run_for(&mut host, &topics, &mut consumers[1..], 5);
    }
    assert_eq!(host.group.member_count(), 2);

    host.admitted = &[Claimant::Member];
    run_for(&mut host, &topics, &mut consumers, 20);
    assert_eq!(owned(0, &host, &consumers), 12);
    assert_eq!(Consumer::new("new", &["hall"]).send(&mut host, &topics), Err(Code::CoordinatorNotAvailable));
}
