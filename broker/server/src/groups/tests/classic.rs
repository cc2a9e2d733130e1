use fastrand::Rng;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse};
use kafka_protocol::protocol::StrBytes;
use smol::channel::{Receiver, TryRecvError};

use super::{Host, SEEDS, each_once};
use crate::groups::consumer::Consumers;
use crate::groups::{Claimant, Client, Committer, Group, MAX_MEMBERS, Membership, stored};

const PARTITIONS: u8 = 7;
const SESSION_MS: u64 = 10_000;
const REBALANCE_MS: u64 = 20_000;

#[derive(Default)]
enum Step {
    #[default]
    Join,
    Joining(Receiver<JoinGroupResponse>),
    Syncing(Receiver<SyncGroupResponse>),
    Reading(Vec<u8>),
    Stopped,
}

/// An eager consumer.
#[derive(Default)]
struct Consumer {
    id: StrBytes,
    instance: Option<StrBytes>,
    version: i16,
    generation: i32,
    step: Step,
}

pub(super) fn join_request(id: &StrBytes, protocols: &[&'static str]) -> JoinGroupRequest {
    let protocol = |&name: &&'static str| JoinGroupRequestProtocol::default().with_name(name.into());
    JoinGroupRequest::default()
        .with_member_id(id.clone())
        .with_session_timeout_ms(SESSION_MS as i32)
        .with_rebalance_timeout_ms(REBALANCE_MS as i32)
        .with_protocol_type("consumer".into())
        .with_protocols(protocols.iter().map(protocol).collect())
}

fn join(
    host: &mut Host,
    request: &JoinGroupRequest,
    version: i16,
) -> Result<Receiver<JoinGroupResponse>, Code> {
    host.update(|group, context| group.classic()?.join(context, request, version, Client::default()))
}

impl Consumer {
    fn new(instance: Option<&'static str>, version: i16) -> Self {
        Self { instance: instance.map(Into::into), version, ..Self::default() }
    }

    fn act(&mut self, host: &mut Host) {
        let outcome = match &self.step {
            Step::Stopped => return,
            Step::Join => {
                let request =
                    join_request(&self.id, &["range"]).with_group_instance_id(self.instance.clone());
                join(host, &request, self.version).map(Step::Joining)
            }
            Step::Joining(answer) => match answer.try_recv() {
                Ok(joined) => self.sync(host, joined),
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Closed) => Err(Code::NotCoordinator),
            },
            Step::Syncing(answer) => match answer.try_recv() {
                Ok(it) => {
                    Code::try_from_code(it.error_code).map_or(Ok(Step::Reading(it.assignment.into())), Err)
                }
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Closed) => Err(Code::NotCoordinator),
            },
            Step::Reading(partitions) => host
                .update(|it, context| {
                    it.classic()?.heartbeat(context, &self.id, self.instance.as_deref(), self.generation)
                })
                .map(|()| Step::Reading(partitions.clone())),
        };
        // A restart can bring back the id from before its last.
        if let Err(Code::UnknownMemberId | Code::FencedInstanceId) = outcome {
            self.id = StrBytes::new();
        }
        self.step = outcome.unwrap_or(Step::Join);
    }

    fn sync(&mut self, host: &mut Host, joined: JoinGroupResponse) -> Result<Step, Code> {
        (self.id, self.generation) = (joined.member_id, joined.generation_id);
        Code::try_from_code(joined.error_code).map_or(Ok(()), Err)?;
        let shares =
            joined.members.iter().enumerate().filter(|_| !joined.skip_assignment).map(|(at, member)| {
                let share = (0..PARTITIONS)
                    .filter(|&it| (it as usize + self.generation as usize) % joined.members.len() == at);
                let given = SyncGroupRequestAssignment::default().with_member_id(member.member_id.clone());
                given.with_assignment(share.collect())
            });
        let request = SyncGroupRequest::default()
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_generation_id(self.generation)
            .with_assignments(shares.collect());
        host.update(|group, context| group.classic()?.sync(context, &request)).map(Step::Syncing)
    }

    /// What it reads, if the group would take its commits. Asking counts as a heartbeat.
    fn owned(&self, host: &mut Host) -> Vec<u8> {
        let Step::Reading(partitions) = &self.step else { return Vec::new() };
        let who = Committer {
            member: &self.id,
            instance: self.instance.as_deref(),
            epoch: self.generation,
            version: 8,
        };
        let may_commit = host.update(|group, context| group.check_commit(context.now, who, &[])).is_ok();
        if may_commit { partitions.clone() } else { Vec::new() }
    }
}

fn run_for(host: &mut Host, consumers: &mut [Consumer], duration_ms: u64) {
    for _ in 0..duration_ms / 500 {
        consumers.iter_mut().for_each(|consumer| consumer.act(host));
        host.pass(500);
    }
}

#[test]
fn each_partition_has_one_owner_through_faults_and_all_have_one_in_the_end() {
    for seed in 0..SEEDS {
        let (mut random, mut host) = (Rng::with_seed(seed), Host::new());
        let kinds = [(None, 2), (None, 9), (None, 5), (Some("a"), 5), (Some("b"), 9)];
        let mut consumers = kinds.map(|(instance, version)| Consumer::new(instance, version));
        let mut zombies = Vec::new();
        for _ in 0..400 {
            let consumer = &mut consumers[random.usize(..kinds.len())];
            match random.u8(..100) {
                0 => host.restart(),
                1 => consumer.step = Step::Stopped,
                2 => {
                    _ = host.update(|it, context| it.classic()?.leave(context, &consumer.id, None));
                    consumer.step = Step::Stopped;
                }
                // The program starts again, while its last run still thinks that it reads.
                3..=5 => {
                    let (instance, version) = (consumer.instance.clone(), consumer.version);
                    zombies.push(std::mem::replace(
                        consumer,
                        Consumer { instance, version, ..Consumer::default() },
                    ));
                }
                // Its connection breaks, and any answer is lost.
                6..=7 => consumer.step = Step::Join,
                8 => host.pass(random.u64(..2 * SESSION_MS)),
                9..=25 => host.pass(random.u64(..1000)),
                26..=45 => {
                    _ = each_once(seed, consumers.iter().chain(&zombies).flat_map(|it| it.owned(&mut host)))
                }
                _ => consumer.act(&mut host),
            }
        }
        run_for(&mut host, &mut consumers, 4 * REBALANCE_MS);
        let is_any_running = consumers.iter().any(|consumer| !matches!(consumer.step, Step::Stopped));
        let stores = host.stores;
        host.restart();
        run_for(&mut host, &mut consumers, 2 * REBALANCE_MS);
        assert_eq!(host.stores, stores, "seed {seed}: a restart or idling changed a settled group");
        assert_eq!(host.group.labels()[2], if is_any_running { "Stable" } else { "Empty" }, "seed {seed}");
        let owned = each_once(seed, consumers.iter().chain(&zombies).flat_map(|it| it.owned(&mut host)));
        assert_eq!(owned.len(), if is_any_running { PARTITIONS.into() } else { 0 }, "seed {seed}");
    }
}

#[test]
fn a_static_member_restarts_without_a_rebalance_and_fences_its_last_run() {
    for version in [5, 9] {
        let mut host = Host::new();
        let mut consumers = [Consumer::new(Some("leader"), version), Consumer::new(None, version)];
        run_for(&mut host, &mut consumers, 5_000);
        let share = consumers[0].owned(&mut host);
        let old = std::mem::replace(&mut consumers[0], Consumer::new(Some("leader"), version));
        run_for(&mut host, &mut consumers, 5_000);
        assert_eq!((consumers[0].owned(&mut host), consumers[1].generation), (share, old.generation));
        host.restart();
        let beat = host
            .update(|it, context| it.classic()?.heartbeat(context, &old.id, Some("leader"), old.generation));
        assert_eq!(beat, Err(Code::FencedInstanceId));
    }
}

#[test]
fn a_member_that_only_sends_heartbeats_is_left_behind_at_the_rebalance_timeout() {
    let (mut host, mut stuck, mut newcomer) =
        (Host::new(), [Consumer::new(None, 9)], [Consumer::new(None, 9)]);
    run_for(&mut host, &mut stuck, 3_000);
    for _ in 0..REBALANCE_MS / 1000 {
        assert_eq!((stuck[0].owned(&mut host).len(), newcomer[0].owned(&mut host).len()), (7, 0));
        run_for(&mut host, &mut newcomer, 1_000);
    }
    run_for(&mut host, &mut newcomer, 3_000);
    assert_eq!((stuck[0].owned(&mut host).len(), newcomer[0].owned(&mut host).len()), (0, 7));
}

#[test]
fn the_protocol_is_the_favourite_of_most_among_those_that_all_speak() {
    let (mut host, nobody) = (Host::new(), StrBytes::new());
    let first = join(&mut host, &join_request(&nobody, &["a", "b", "c"]), 3).unwrap().try_recv().unwrap();
    assert_eq!(first.protocol_name.as_deref(), Some("a"));
    assert_eq!(
        join(&mut host, &join_request(&nobody, &["d"]), 3).unwrap_err(),
        Code::InconsistentGroupProtocol
    );
    for protocols in [&["d", "c", "b"][..], &["a", "c", "b"]] {
        join(&mut host, &join_request(&nobody, protocols), 3).unwrap();
    }
    let second =
        join(&mut host, &join_request(&first.member_id, &["a", "b", "c"]), 3).unwrap().try_recv().unwrap();
    assert_eq!((second.protocol_name.as_deref(), second.members.len()), (Some("c"), 3));
}

#[test]
fn a_group_refuses_members_past_its_limits() {
    let (mut host, mut request) = (Host::new(), join_request(&StrBytes::new(), &["range"]));
    (0..MAX_MEMBERS).for_each(|_| drop(join(&mut host, &request, 9).unwrap()));
    assert_eq!(join(&mut host, &request, 9).unwrap_err(), Code::GroupMaxSizeReached);
    host.pass(SESSION_MS);
    assert_eq!(
        join(&mut host, &join_request(&StrBytes::new(), &["a"; 33]), 9).unwrap_err(),
        Code::InvalidRequest
    );
    request.protocols[0].metadata = vec![0; 300 << 10].into();
    join(&mut host, &request, 3).unwrap();
    assert_eq!(join(&mut host, &request, 3).unwrap_err(), Code::GroupMaxSizeReached);
}

#[test]
fn members_are_given_their_assignments_when_newcomers_are_refused() {
    let (mut host, mut consumers) = (Host::new(), [Consumer::new(None, 3)]);
    consumers[0].act(&mut host);
    host.admitted = &[Claimant::Member];
    run_for(&mut host, &mut consumers, 3_000);
    assert_eq!(consumers[0].owned(&mut host).len(), PARTITIONS.into());
}

#[test]
fn a_member_of_the_other_protocol_that_damage_left_behind_is_passed_over() {
    let mut host = Host::new();
    run_for(&mut host, &mut [Consumer::new(None, 9)], 3_000);
    let mut changed = Group::new(0);
    changed.adopt(Membership::Consumer(Consumers::default()));
    host.stored[0] = stored::entries("group", &changed).remove(0);
    host.restart();
    assert_eq!((host.stored.len(), host.group.labels()), (2, ["consumer", "consumer", "Empty"]));
}
