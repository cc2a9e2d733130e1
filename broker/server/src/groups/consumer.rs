//! The consumer protocol (KIP-848): the coordinator assigns, and each member moves to its target by heartbeats.
//!
//! A partition goes to its next owner only once the last has said that it let go, or has been removed.

mod member;
mod pattern;

use std::collections::BTreeSet;

use dormouse_base::throttled;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub(crate) use self::member::Member;
use self::member::Subscription;
use super::assign::{Assignor, Share};
use super::{Claimant, Client, Context, MAX_MEMBERS, MAX_NAME_BYTES, Millis, PartitionId, text};
use crate::codes::Denial;

const HEARTBEAT_INTERVAL_MS: i32 = 5_000;
/// For a member that waits for partitions, so that they do not lie unread for a whole interval.
const WAITING_INTERVAL_MS: i32 = 500;
/// What a partition costs: in a target, with its owner, and in a response.
const PARTITION_BYTES: usize = 64;
/// The epochs by which a member says that it joins, leaves, or (if it is static) leaves for a while.
const JOIN: i32 = 0;
const LEAVE: i32 = -1;
const STEP_OUT: i32 = -2;

/// The topics, as the sender of a heartbeat may see them.
pub(crate) trait Catalogue {
    /// Changes when any topic does, or who may see it. Never zero.
    fn edition(&self) -> u64;
    /// A topic's id and number of partitions.
    fn find(&self, name: &str) -> Option<(Uuid, usize)>;
    /// The names that a pattern may match.
    fn names(&self) -> Vec<String>;
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Consumers {
    /// Rises with each new set of targets.
    pub(crate) epoch: i32,
    /// The subscribed topics that exist, sorted: name, id and number of partitions.
    topics: Vec<(String, Uuid, usize)>,
    #[serde(skip)]
    pub(crate) members: Vec<Member>,
    #[serde(skip)]
    pub(super) must_store: bool,
}

impl Consumers {
    pub(crate) fn state(&self) -> &'static str {
        match &self.members[..] {
            [] => "Empty",
            members if members.iter().all(|member| member.has_reached(self.epoch)) => "Stable",
            _ => "Reconciling",
        }
    }

    /// The one that most members ask for.
    pub(crate) fn assignor(&self) -> Assignor {
        let votes =
            |it| self.members.iter().filter(|member| member.subscription.assignor == Some(it)).count();
        if votes(Assignor::Range) > votes(Assignor::Uniform) { Assignor::Range } else { Assignor::Uniform }
    }

    pub(super) fn topics(&self) -> BTreeSet<&str> {
        let mut topics = BTreeSet::new();
        self.members.iter().for_each(|member| topics.extend(member.subscription.topics()));
        topics
    }

    pub(crate) fn topic_name(&self, id: Uuid) -> Option<&str> {
        self.topics.iter().find(|topic| topic.1 == id).map(|topic| &*topic.0)
    }

    pub(super) fn bytes(&self) -> usize {
        topic_bytes(&self.topics) + self.members.iter().map(|it| it.subscription.bytes()).sum::<usize>()
    }

    pub(super) fn shrink(&mut self) {
        self.topics.shrink_to_fit();
        self.members.shrink_to_fit();
        self.members.iter_mut().for_each(Member::shrink);
    }

    pub(crate) fn heartbeat(
        &mut self,
        context: Context<'_>,
        request: &ConsumerGroupHeartbeatRequest,
        client: Client,
        catalogue: &dyn Catalogue,
    ) -> Result<ConsumerGroupHeartbeatResponse, Denial> {
        let owned = request.topic_partitions.as_ref().map(|topics| {
            let each = topics.iter().flat_map(|it| it.partitions.iter().map(|&index| (it.topic_id, index)));
            let mut owned: Vec<_> = each.collect();
            owned.sort_unstable();
            owned
        });
        let id = match &*request.member_id {
            "" => Uuid::new_v4().to_string(),
            id => id.to_owned(),
        };
        let response = ConsumerGroupHeartbeatResponse::default().with_member_id(Some(text(&id)));
        let known = self.find(&id, request.instance_id.as_deref(), request.member_epoch)?;
        match known {
            Some(at) if request.member_epoch < JOIN => {
                self.leave(at, request.member_epoch);
                return Ok(response.with_member_epoch(request.member_epoch));
            }
            Some(at) if request.member_epoch > JOIN => {
                self.members[at].check_epoch(request.member_epoch, owned.as_deref())?;
                // It is alive, even if what it asks for is refused.
                self.members[at].heard(context.now);
            }
            None if self.members.len() >= MAX_MEMBERS => {
                let reason = format!("a group has at most {MAX_MEMBERS} members");
                return Err(Denial::new(Code::GroupMaxSizeReached, reason));
            }
            _ => {}
        }
        let at = self.subscribe(context, known, request, catalogue)?;
        let member = &mut self.members[at];
        self.must_store |= member.introduce(id, request, client);
        member.heard(context.now);

        let before = member.assigned();
        self.reconcile(context.now, at, owned.as_deref());
        let (member, assigned) = (&self.members[at], self.members[at].assigned());
        // A client sends every field when it may have missed an answer.
        let is_full = request.rebalance_timeout_ms != -1
            && (request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some())
            && owned.is_some();
        let assignment = (is_full || assigned != before).then(|| {
            let topic = |(id, indexes)| TopicPartitions::default().with_topic_id(id).with_partitions(indexes);
            Assignment::default().with_topic_partitions(by_topic(&assigned).map(topic).collect())
        });
        let is_waiting = member.epoch == self.epoch && !member.has_reached(self.epoch);
        Ok(response
            .with_member_epoch(member.epoch)
            .with_heartbeat_interval_ms(if is_waiting { WAITING_INTERVAL_MS } else { HEARTBEAT_INTERVAL_MS })
            .with_assignment(assignment))
    }

    /// An administrator removes a member with the classic protocol's LeaveGroup.
    pub(crate) fn remove(&mut self, id: &str, instance: Option<&str>) -> Result<(), Code> {
        let at = match instance {
            Some(instance) if id.is_empty() => self.instance(instance),
            _ => self.find(id, instance, LEAVE).map_err(|denial| code_of(&denial))?,
        };
        at.map(|at| self.leave(at, LEAVE)).ok_or(Code::UnknownMemberId)
    }

    pub(super) fn member(&self, id: &str) -> Result<&Member, Code> {
        self.members.iter().find(|member| member.id == id).ok_or(Code::UnknownMemberId)
    }

    /// When [`expire`](Self::expire) may next have something to do.
    pub(super) fn deadline(&self) -> Option<Millis> {
        self.members.iter().map(Member::deadline).min()
    }

    pub(super) fn expire(&mut self, now: Millis) {
        while let Some(at) = self.members.iter().position(|member| member.deadline() <= now) {
            self.leave(at, LEAVE);
        }
    }

    fn instance(&self, instance: &str) -> Option<usize> {
        self.members.iter().position(|member| member.instance.as_deref() == Some(instance))
    }

    /// The member that sent a heartbeat, or whose place it takes. `None` is a newcomer.
    fn find(&self, id: &str, instance: Option<&str>, epoch: i32) -> Result<Option<usize>, Denial> {
        let by_id = self.members.iter().position(|member| member.id == id);
        let fenced = || Err(Denial::new(Code::FencedInstanceId, "another member has that instance id"));
        match instance.map_or(by_id, |instance| self.instance(instance)) {
            at if at == by_id && (at.is_some() || epoch == JOIN) => Ok(at),
            None if epoch != JOIN => Err(Denial::new(Code::UnknownMemberId, "the group has no such member")),
            _ if epoch != JOIN || by_id.is_some() => fenced(),
            Some(at) if self.members[at].epoch == STEP_OUT => Ok(Some(at)),
            _ => {
                Err(Denial::new(Code::UnreleasedInstanceId, "the member with that instance id has not left"))
            }
        }
    }

    fn leave(&mut self, at: usize, epoch: i32) {
        self.must_store = true;
        if epoch == STEP_OUT {
            return self.members[at].step_out();
        }
        self.members.remove(at);
        let members = &self.members;
        self.topics.retain(|(name, ..)| members.iter().any(|member| member.subscription.has(name)));
        self.retarget();
    }

    /// Takes in a member's subscription and the topics as they are now, or changes nothing. Returns its position.
    fn subscribe(
        &mut self,
        context: Context<'_>,
        known: Option<usize>,
        request: &ConsumerGroupHeartbeatRequest,
        catalogue: &dyn Catalogue,
    ) -> Result<usize, Denial> {
        let at = known.unwrap_or(self.members.len());
        let old = known.map(|at| &self.members[at].subscription);
        let is_silent = request.subscribed_topic_names.is_none()
            && request.subscribed_topic_regex.is_none()
            && request.server_assignor.is_none();
        if is_silent && known.is_some_and(|at| self.members[at].edition == catalogue.edition()) {
            return Ok(at);
        }
        let new = old.cloned().unwrap_or_default().updated(request, catalogue)?;
        let others = self.members.iter().enumerate().filter(|&(other, _)| other != at);
        let mut names: Vec<_> =
            others.flat_map(|(_, member)| member.subscription.topics()).chain(new.topics()).collect();
        names.sort_unstable();
        names.dedup();
        let describe = |name: &str| catalogue.find(name).map(|(id, count)| (name.to_owned(), id, count));
        let topics: Vec<_> = names.into_iter().filter_map(describe).collect();
        let old_bytes = old.map_or(0, Subscription::bytes) + topic_bytes(&self.topics);
        let who = Claimant::member_if(known.is_some());
        if let Err(code) = context.make_room(who, self.bytes(), old_bytes, new.bytes() + topic_bytes(&topics))
        {
            if !old.is_some_and(|old| old.asks_the_same_as(&new)) {
                return Err(Denial::new(code, "the gateway has no room for the subscription"));
            }
            // Only the topics have grown. It keeps what it has, and its next heartbeat tries again.
            let group = &**request.group_id;
            throttled!(Warn, "group {group:?} has no room for its new partitions, so nobody reads them yet");
            return Ok(at);
        }

        let has_changed = old != Some(&new) || topics != self.topics;
        self.members.resize_with(self.members.len().max(at + 1), Member::default);
        let member = &mut self.members[at];
        (member.subscription, member.edition, self.topics) = (new, catalogue.edition(), topics);
        if known.is_none() {
            // Ranges follow the members' names.
            member.introduce(request.member_id.to_string(), request, Client::default());
        }
        if has_changed {
            self.retarget();
        }
        Ok(at)
    }

    fn retarget(&mut self) {
        let mut order: Vec<_> = self.members.iter().enumerate().map(|(at, it)| (it.rank(), at)).collect();
        order.sort_unstable();
        let share = |(name, id, count): &(String, Uuid, usize)| {
            let everyone = order.iter().map(|&(_, at)| at);
            let subscribers: Vec<_> =
                everyone.filter(|&at| self.members[at].subscription.has(name)).collect();
            let mut owners = vec![None; *count];
            for &at in &subscribers {
                for &(_, index) in self.members[at].target.iter().filter(|(topic, _)| topic == id) {
                    owners.get_mut(index as usize).into_iter().for_each(|owner| *owner = Some(at));
                }
            }
            Share { subscribers, owners }
        };
        let mut shares: Vec<_> = self.topics.iter().map(share).collect();
        self.assignor().assign(&mut shares, self.members.len());
        self.members.iter_mut().for_each(|member| member.target = Vec::new());
        for ((_, id, _), share) in self.topics.iter().zip(shares) {
            for (index, owner) in (0..).zip(share.owners.into_iter().flatten()) {
                self.members[owner].target.push((*id, index));
            }
        }
        self.members.iter_mut().for_each(|member| member.target.sort_unstable());
        // In Kafka, epoch 1 is that of a group that nobody has joined.
        (self.epoch, self.must_store) = (self.epoch.max(1).saturating_add(1), true);
    }

    /// Moves a member towards its target: first it gives up what it must, then it gets what is free.
    fn reconcile(&mut self, now: Millis, at: usize, owned: Option<&[PartitionId]>) {
        let member = &mut self.members[at];
        if member.has_reached(self.epoch) {
            return;
        }
        self.must_store |= member.release(now, owned);
        if !member.is_revoking() {
            let mut taken: Vec<_> = self.members.iter().flat_map(Member::held).collect();
            taken.sort_unstable();
            self.must_store |= self.members[at].acquire(self.epoch, &taken);
        }
    }
}

/// Checks what can be checked of a heartbeat without its group.
pub(crate) fn validate(request: &ConsumerGroupHeartbeatRequest, version: i16) -> Result<(), Denial> {
    let is_blank = |name: &str| name.trim().is_empty();
    let names = [Some(&*request.member_id), request.instance_id.as_deref(), request.rack_id.as_deref()];
    let is_joining = request.member_epoch == JOIN;
    let problem = if is_blank(&request.member_id) && (version > 0 || !is_joining) {
        "MemberId can't be empty."
    } else if is_blank(&request.group_id) {
        "GroupId can't be empty."
    } else if request.instance_id.as_deref().is_some_and(is_blank) {
        "InstanceId can't be empty."
    } else if request.rack_id.as_deref().is_some_and(is_blank) {
        "RackId can't be empty."
    } else if names.iter().flatten().any(|name| name.len() > MAX_NAME_BYTES) {
        "The ids of a member, its instance and its rack have at most 255 bytes."
    } else if is_joining && request.rebalance_timeout_ms == -1 {
        "RebalanceTimeoutMs must be provided in first request."
    } else if is_joining && request.topic_partitions.as_ref().is_none_or(|owned| !owned.is_empty()) {
        "TopicPartitions must be empty when (re-)joining."
    } else if is_joining
        && request.subscribed_topic_names.is_none()
        && request.subscribed_topic_regex.is_none()
    {
        "Either SubscribedTopicNames or SubscribedTopicRegex must be non-null when (re-)joining."
    } else if request.member_epoch == STEP_OUT && request.instance_id.is_none() {
        "InstanceId can't be null."
    } else if request.member_epoch < STEP_OUT {
        "MemberEpoch is invalid."
    } else if request.server_assignor.as_deref().is_some_and(|name| Assignor::named(name).is_none()) {
        return Err(Denial::new(Code::UnsupportedAssignor, "The assignors are uniform and range."));
    } else {
        return Ok(());
    };
    Err(Denial::new(Code::InvalidRequest, problem))
}

/// The indexes of each topic in a sorted list.
pub(crate) fn by_topic(partitions: &[PartitionId]) -> impl Iterator<Item = (Uuid, Vec<i32>)> {
    partitions.chunk_by(|a, b| a.0 == b.0).map(|run| (run[0].0, run.iter().map(|it| it.1).collect()))
}

fn topic_bytes(topics: &[(String, Uuid, usize)]) -> usize {
    topics.iter().map(|(name, _, count)| name.len() + (count + 1) * PARTITION_BYTES).sum()
}

fn code_of(denial: &Denial) -> Code {
    Code::try_from_code(denial.code).unwrap_or(Code::UnknownServerError)
}
