//! The classic protocol: all members join, one of them works out the assignments, and all collect theirs.
//!
//! Subscriptions and assignments are opaque, so it serves eager and cooperative consumers, Connect and Streams alike.

mod member;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse};
use kafka_protocol::protocol::StrBytes;
use serde::{Deserialize, Serialize};
use smol::channel::{self, Receiver};
use uuid::Uuid;

pub(crate) use self::member::Member;
use super::{Claimant, Client, Context, MAX_MEMBERS, MAX_NAME_BYTES, MEMBER_BYTES, Millis, text};

/// Clients offer one to three. Finding those that all members share takes the square of this.
const MAX_PROTOCOLS: usize = 32;
/// A newcomer cannot send heartbeats while it waits, so it may be long dead.
const NEWCOMER_TIMEOUT_MS: Millis = 5 * 60_000;
/// The first version of JoinGroup whose newcomers are given an id, and must come back with it.
const ID_REQUIRED_VERSION: i16 = 4;
/// The first version of JoinGroup that can tell a leader not to assign.
const SKIP_ASSIGNMENT_VERSION: i16 = 9;

/// A group is stored only when it is settled, which includes empty.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Settled,
    Joining,
    Syncing,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Classic {
    generation: i32,
    /// Empty until the first member joins.
    pub(crate) protocol_type: String,
    protocol: String,
    leader: String,
    #[serde(skip)]
    pub(crate) members: Vec<Member>,
    /// Ids that were given out and not yet used, and until when they can be.
    #[serde(skip)]
    invited: Vec<(String, Millis)>,
    #[serde(skip)]
    phase: Phase,
    /// When those that have not joined, or have not synced, are left behind.
    #[serde(skip)]
    phase_ends: Option<Millis>,
    #[serde(skip)]
    pub(super) must_store: bool,
}

impl Classic {
    pub(crate) fn state(&self) -> &'static str {
        match self.phase {
            Phase::Settled if self.members.is_empty() => "Empty",
            Phase::Settled => "Stable",
            Phase::Joining => "PreparingRebalance",
            Phase::Syncing => "CompletingRebalance",
        }
    }

    /// The protocol in use, unless it may be about to change.
    pub(crate) fn settled_protocol(&self) -> Option<&str> {
        (self.phase == Phase::Settled && !self.members.is_empty()).then_some(&self.protocol)
    }

    /// The topics that the members read, if they are consumers and have said so legibly.
    pub(super) fn topics(&self) -> Option<BTreeSet<&str>> {
        let mut topics = BTreeSet::new();
        for member in &self.members {
            topics.extend(member.topics().filter(|_| self.protocol_type == "consumer")?);
        }
        Some(topics)
    }

    pub(super) fn bytes(&self) -> usize {
        let names = self.protocol_type.len() + self.protocol.len();
        names + self.invited.len() * MEMBER_BYTES + self.members.iter().map(Member::bytes).sum::<usize>()
    }

    pub(super) fn shrink(&mut self) {
        self.members.shrink_to_fit();
        self.invited.shrink_to_fit();
    }

    /// The answer comes when all have joined.
    pub(crate) fn join(
        &mut self,
        context: Context<'_>,
        request: &JoinGroupRequest,
        version: i16,
        client: Client,
    ) -> Result<Receiver<JoinGroupResponse>, Code> {
        let names = request.protocols.iter().map(|protocol| &protocol.name).chain([&request.protocol_type]);
        let mut names = names.chain(&request.group_instance_id);
        if request.protocols.len() > MAX_PROTOCOLS || names.any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(Code::InvalidRequest);
        }
        let (reply, answer) = channel::bounded(1);
        let mut joiner = Member::new(request, client);
        let invitation = self.invited.iter().position(|(id, _)| *id == joiner.id);
        let instance = request.group_instance_id.as_deref();
        if !self.supports(&request.protocol_type, &joiner) {
            return Err(Code::InconsistentGroupProtocol);
        }
        let known = if joiner.id.is_empty() {
            let prefix = instance.unwrap_or(&joiner.client.id);
            joiner.id = format!("{prefix}-{}", Uuid::new_v4());
            instance.and_then(|instance| self.instance(instance))
        } else if invitation.is_some() && instance.is_none() {
            None
        } else {
            Some(self.find(&joiner.id, instance)?)
        };
        if known.is_none() && invitation.is_none() && self.members.len() + self.invited.len() >= MAX_MEMBERS {
            return Err(Code::GroupMaxSizeReached);
        }
        let old_bytes = known.map_or(0, |at| self.members[at].bytes() - self.members[at].assignment.len());
        let type_bytes = if self.members.is_empty() { request.protocol_type.len() } else { 0 };
        context.make_room(
            Claimant::member_if(known.is_some()),
            self.bytes(),
            old_bytes,
            joiner.bytes() + type_bytes,
        )?;

        if request.member_id.is_empty() && instance.is_none() && version >= ID_REQUIRED_VERSION {
            _ = reply.try_send(refusal(Code::MemberIdRequired, &joiner.id));
            self.invited.push((joiner.id, context.now + joiner.session_timeout_ms));
            return Ok(answer);
        }
        joiner.join = Some(reply);
        match known {
            Some(at) if request.member_id.is_empty() => self.replace(context.now, at, joiner, version),
            Some(at) => self.rejoin(context.now, at, joiner),
            None => {
                self.invited.retain(|(id, _)| *id != joiner.id);
                if self.members.is_empty() {
                    self.protocol_type = request.protocol_type.to_string();
                }
                (joiner.is_new, joiner.expires) = (true, context.now + NEWCOMER_TIMEOUT_MS);
                self.members.push(joiner);
                self.rebalance(context.now);
            }
        }
        Ok(answer)
    }

    /// The answer comes when the leader has sent the assignments.
    pub(crate) fn sync(
        &mut self,
        context: Context<'_>,
        request: &SyncGroupRequest,
    ) -> Result<Receiver<SyncGroupResponse>, Code> {
        let at =
            self.check(&request.member_id, request.group_instance_id.as_deref(), request.generation_id)?;
        let differs = |theirs: &Option<StrBytes>, ours: &str| theirs.as_deref().is_some_and(|it| it != ours);
        if differs(&request.protocol_type, &self.protocol_type)
            || differs(&request.protocol_name, &self.protocol)
        {
            return Err(Code::InconsistentGroupProtocol);
        }
        match self.phase {
            Phase::Joining => return Err(Code::RebalanceInProgress),
            Phase::Syncing if self.members[at].id == self.leader => self.assign(context, request)?,
            Phase::Syncing | Phase::Settled => {}
        }
        let (reply, answer) = channel::bounded(1);
        self.members[at].refuse_waiting(context.now, Code::RebalanceInProgress);
        (self.members[at].sync, self.members[at].owes_sync) = (Some(reply), false);
        if self.phase == Phase::Settled {
            for member in &mut self.members {
                let Some(reply) = member.sync.take() else { continue };
                let response = SyncGroupResponse::default()
                    .with_protocol_type(Some(text(&self.protocol_type)))
                    .with_protocol_name(Some(text(&self.protocol)))
                    .with_assignment(member.assignment.clone().into());
                _ = reply.try_send(response);
                member.heard(context.now);
            }
        }
        Ok(answer)
    }

    pub(crate) fn heartbeat(
        &mut self,
        context: Context<'_>,
        id: &str,
        instance: Option<&str>,
        generation: i32,
    ) -> Result<(), Code> {
        let at = self.check(id, instance, generation)?;
        self.members[at].heard(context.now);
        if self.phase == Phase::Joining { Err(Code::RebalanceInProgress) } else { Ok(()) }
    }

    /// An administrator can remove a static member by its instance alone.
    pub(crate) fn leave(
        &mut self,
        context: Context<'_>,
        id: &str,
        instance: Option<&str>,
    ) -> Result<(), Code> {
        if let Some(at) = self.invited.iter().position(|(invited, _)| invited == id) {
            self.invited.remove(at);
            self.end_join_if_all_came(context.now);
            return Ok(());
        }
        let at = match instance {
            Some(instance) if id.is_empty() => self.instance(instance).ok_or(Code::UnknownMemberId)?,
            _ => self.find(id, instance)?,
        };
        self.members.remove(at).refuse_waiting(context.now, Code::UnknownMemberId);
        self.rebalance(context.now);
        Ok(())
    }

    /// A commit counts as a heartbeat.
    pub(super) fn check_commit(
        &mut self,
        now: Millis,
        id: &str,
        instance: Option<&str>,
        generation: i32,
    ) -> Result<(), Code> {
        let at = self.check(id, instance, generation)?;
        if self.phase == Phase::Syncing {
            return Err(Code::RebalanceInProgress);
        }
        self.members[at].heard(now);
        Ok(())
    }

    /// When [`expire`](Self::expire) may next have something to do.
    pub(super) fn deadline(&self) -> Option<Millis> {
        let invitations = self.invited.iter().map(|&(_, until)| until);
        self.members.iter().filter_map(Member::deadline).chain(invitations).chain(self.phase_ends).min()
    }

    pub(super) fn expire(&mut self, now: Millis) {
        self.invited.retain(|&(_, until)| now < until);
        let is_over = self.phase_ends.take_if(|ends| *ends <= now).is_some();
        let (count, phase) = (self.members.len(), self.phase);
        self.members.retain_mut(|member| {
            let is_late = match phase {
                Phase::Joining => member.join.is_none() && member.instance.is_none(),
                Phase::Syncing | Phase::Settled => member.owes_sync,
            };
            let is_gone = is_over && is_late || member.deadline().is_some_and(|deadline| deadline <= now);
            if is_gone {
                member.refuse_waiting(now, Code::UnknownMemberId);
            }
            !is_gone
        });
        match phase {
            Phase::Joining if is_over => self.end_join(now),
            _ if self.members.len() < count => self.rebalance(now),
            _ => self.end_join_if_all_came(now),
        }
    }

    fn instance(&self, instance: &str) -> Option<usize> {
        self.members.iter().position(|member| member.instance.as_deref() == Some(instance))
    }

    fn find(&self, id: &str, instance: Option<&str>) -> Result<usize, Code> {
        let at = match instance {
            Some(instance) => self.instance(instance),
            None => self.members.iter().position(|member| member.id == id),
        };
        let at = at.ok_or(Code::UnknownMemberId)?;
        if self.members[at].id == id { Ok(at) } else { Err(Code::FencedInstanceId) }
    }

    fn check(&self, id: &str, instance: Option<&str>, generation: i32) -> Result<usize, Code> {
        let at = self.find(id, instance)?;
        if generation == self.generation { Ok(at) } else { Err(Code::IllegalGeneration) }
    }

    fn all_speak(&self, protocol: &str) -> bool {
        self.members.iter().all(|member| member.metadata(protocol).is_some())
    }

    fn supports(&self, protocol_type: &str, joiner: &Member) -> bool {
        let is_same_type = if self.members.is_empty() {
            !protocol_type.is_empty()
        } else {
            protocol_type == self.protocol_type
        };
        is_same_type && joiner.protocols().any(|protocol| self.all_speak(protocol))
    }

    /// Each member votes for the first of its protocols that all speak. The oldest member breaks a tie.
    fn elect_protocol(&self) -> String {
        let Some(oldest) = self.members.first() else { return String::new() };
        let common: Vec<_> = oldest.protocols().filter(|protocol| self.all_speak(protocol)).collect();
        let votes: Vec<_> = self
            .members
            .iter()
            .filter_map(|member| member.protocols().find(|it| common.contains(it)))
            .collect();
        let count = |protocol: &&str| Reverse(votes.iter().filter(|vote| *vote == protocol).count());
        common.into_iter().min_by_key(count).unwrap_or_default().to_owned()
    }

    fn rejoin(&mut self, now: Millis, at: usize, joiner: Member) {
        let member = &mut self.members[at];
        // Its answer may have been lost. But a leader joins a settled group to say that the topics have changed.
        let is_repeat = member.has_protocols_of(&joiner)
            && (self.phase == Phase::Syncing || self.phase == Phase::Settled && member.id != self.leader);
        member.refuse_waiting(now, Code::RebalanceInProgress);
        member.update(joiner);
        if is_repeat { self.answer_join(now, at, self.joined(at)) } else { self.rebalance(now) }
    }

    /// A static member has restarted. It gets its assignment back without disturbing the others.
    fn replace(&mut self, now: Millis, at: usize, joiner: Member, version: i16) {
        let (member, old_leader) = (&mut self.members[at], self.leader.clone());
        member.refuse_waiting(now, Code::FencedInstanceId);
        if member.id == self.leader {
            self.leader.clone_from(&joiner.id);
        }
        member.update(joiner);
        if self.phase != Phase::Settled || self.elect_protocol() != self.protocol {
            return self.rebalance(now);
        }
        let mut response = self.joined(at);
        if version >= SKIP_ASSIGNMENT_VERSION {
            response.skip_assignment = !response.members.is_empty();
        } else {
            // An older client assigns if it thinks that it leads, and a settled group would not pass that on.
            (response.leader, response.members) = (text(&old_leader), Vec::new());
        }
        self.must_store = true;
        self.answer_join(now, at, response);
    }

    fn rebalance(&mut self, now: Millis) {
        if self.phase != Phase::Joining {
            for member in self.members.iter_mut().filter(|member| member.sync.is_some()) {
                member.refuse_waiting(now, Code::RebalanceInProgress);
            }
            self.enter(Phase::Joining, now);
        }
        self.end_join_if_all_came(now);
    }

    fn enter(&mut self, phase: Phase, now: Millis) {
        let timeout_ms = self.members.iter().map(|member| member.rebalance_timeout_ms).max();
        // Never zero, or a group whose static members are all away would be looked at without pause.
        (self.phase, self.phase_ends) = (phase, Some(now + timeout_ms.unwrap_or(0).max(100)));
    }

    fn end_join_if_all_came(&mut self, now: Millis) {
        let have_all_come = self.invited.is_empty() && self.members.iter().all(|it| it.join.is_some());
        if self.phase == Phase::Joining && (have_all_come || self.members.is_empty()) {
            self.end_join(now);
        }
    }

    fn end_join(&mut self, now: Millis) {
        let present = self.members.iter().filter(|member| member.join.is_some());
        let leader = present.min_by_key(|member| member.id != self.leader).map(|member| member.id.clone());
        if leader.is_none() && !self.members.is_empty() {
            // Only static members are left, and none has come. Their sessions will tell.
            return self.enter(Phase::Joining, now);
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        (self.leader, self.protocol) = (leader.unwrap_or_default(), self.elect_protocol());
        if self.members.is_empty() {
            (self.phase, self.phase_ends, self.must_store) = (Phase::Settled, None, true);
            return;
        }
        self.enter(Phase::Syncing, now);
        for at in 0..self.members.len() {
            (self.members[at].is_new, self.members[at].owes_sync) = (false, true);
            self.answer_join(now, at, self.joined(at));
        }
    }

    fn joined(&self, at: usize) -> JoinGroupResponse {
        let introduce = |member: &Member| {
            JoinGroupResponseMember::default()
                .with_member_id(text(&member.id))
                .with_group_instance_id(member.instance.as_deref().map(text))
                .with_metadata(member.metadata(&self.protocol).unwrap_or_default().to_vec().into())
        };
        let id = &self.members[at].id;
        JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text(&self.protocol_type)))
            .with_protocol_name(Some(text(&self.protocol)))
            .with_leader(text(&self.leader))
            .with_member_id(text(id))
            .with_members(self.members.iter().filter(|_| *id == self.leader).map(introduce).collect())
    }

    fn answer_join(&mut self, now: Millis, at: usize, response: JoinGroupResponse) {
        if let Some(reply) = self.members[at].join.take() {
            _ = reply.try_send(response);
            self.members[at].heard(now);
        }
    }

    fn assign(&mut self, context: Context<'_>, request: &SyncGroupRequest) -> Result<(), Code> {
        let share = |member: &Member| {
            let given = request.assignments.iter().rfind(|given| *given.member_id == member.id);
            given.map_or(&[][..], |given| &given.assignment)
        };
        let old_bytes = self.members.iter().map(|member| member.assignment.len()).sum();
        let new_bytes = self.members.iter().map(|member| share(member).len()).sum();
        context.make_room(Claimant::Member, self.bytes(), old_bytes, new_bytes)?;
        self.members.iter_mut().for_each(|member| member.assignment = share(member).to_vec());
        (self.phase, self.must_store) = (Phase::Settled, true);
        Ok(())
    }
}

/// The answer to a JoinGroup that failed.
pub(crate) fn refusal(code: Code, member_id: &str) -> JoinGroupResponse {
    JoinGroupResponse::default().with_error_code(code.code()).with_member_id(text(member_id))
}
