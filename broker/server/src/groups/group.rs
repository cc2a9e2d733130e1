//! A group of either protocol, and how long it lasts without members.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use serde::{Deserialize, Serialize};

use super::classic::Classic;
use super::consumer::Consumers;
use super::{Millis, PartitionId};

const DAY_MS: Millis = 86_400_000;
/// How long an unused group keeps its offsets, as in Kafka.
const RETENTION_MS: Millis = 7 * DAY_MS;
/// How long any unused group lasts. Kafka looks for them this often.
const SHORTEST_RETENTION_MS: Millis = 10 * 60_000;
/// How far the stored time of last use may lag, so that commits that change nothing need not be written.
const STORED_USE_LAG_MS: Millis = DAY_MS;
/// What a group costs beside its members.
const GROUP_BYTES: usize = 512;
/// The first version of OffsetCommit that knows the consumer protocol's errors.
const MEMBER_EPOCH_VERSION: i16 = 9;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Membership {
    Classic(Classic),
    Consumer(Consumers),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Group {
    pub(crate) membership: Membership,
    /// What an old client's commit asked for instead of [`RETENTION_MS`].
    retention_ms: Option<Millis>,
    /// The node that stored it and that node's time, since each counts its own.
    stored: Option<(i32, Millis)>,
    /// When it last had a member or a commit.
    #[serde(skip)]
    used: Millis,
    #[serde(skip)]
    pub(super) has_offsets: bool,
}

/// Who commits offsets.
#[derive(Clone, Copy)]
pub(crate) struct Committer<'a> {
    pub(crate) member: &'a str,
    pub(crate) instance: Option<&'a str>,
    /// The generation or the member's epoch. It is negative from outside the group.
    pub(crate) epoch: i32,
    /// Of OffsetCommit.
    pub(crate) version: i16,
}

impl Committer<'_> {
    /// Checks that it may commit for a group that does not exist.
    pub(super) fn check_founding(&self) -> Result<(), Code> {
        match self.epoch {
            ..0 => Ok(()),
            _ if self.version >= MEMBER_EPOCH_VERSION => Err(Code::GroupIdNotFound),
            _ => Err(Code::IllegalGeneration),
        }
    }
}

impl Group {
    pub(super) fn new(now: Millis) -> Self {
        let membership = Membership::Classic(Classic::default());
        Self { membership, retention_ms: None, stored: None, used: now, has_offsets: false }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.member_count() == 0
    }

    pub(super) fn member_count(&self) -> usize {
        match &self.membership {
            Membership::Classic(group) => group.members.len(),
            Membership::Consumer(group) => group.members.len(),
        }
    }

    /// Kafka's names for its type, its members' kind of protocol, and its state.
    pub(crate) fn labels(&self) -> [&str; 3] {
        match &self.membership {
            Membership::Classic(group) => ["classic", &group.protocol_type, group.state()],
            Membership::Consumer(group) => ["consumer", "consumer", group.state()],
        }
    }

    /// The topics that its members read, if that is known.
    pub(crate) fn topics(&self) -> Option<BTreeSet<&str>> {
        match &self.membership {
            Membership::Classic(group) => group.topics(),
            Membership::Consumer(group) => Some(group.topics()),
        }
    }

    /// Its classic side, for a request that only a member can send.
    pub(crate) fn classic(&mut self) -> Result<&mut Classic, Code> {
        match &mut self.membership {
            Membership::Classic(group) => Ok(group),
            Membership::Consumer(_) => Err(Code::UnknownMemberId),
        }
    }

    /// An empty group takes the protocol of whoever joins it.
    pub(crate) fn adopt(&mut self, membership: Membership) {
        if self.is_empty() && std::mem::discriminant(&self.membership) != std::mem::discriminant(&membership)
        {
            self.membership = membership;
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        GROUP_BYTES
            + match &self.membership {
                Membership::Classic(group) => group.bytes(),
                Membership::Consumer(group) => group.bytes(),
            }
    }

    /// Frees what its lists no longer use, since [`bytes`](Self::bytes) does not count that.
    pub(super) fn shrink(&mut self) {
        match &mut self.membership {
            Membership::Classic(group) => group.shrink(),
            Membership::Consumer(group) => group.shrink(),
        }
    }

    /// Checks that `who` may commit offsets for `partitions`, and counts that as a use of the group.
    pub(super) fn check_commit(
        &mut self,
        now: Millis,
        who: Committer<'_>,
        partitions: &[PartitionId],
    ) -> Result<(), Code> {
        let is_outsider = who.epoch < 0 && self.is_empty();
        match &mut self.membership {
            _ if is_outsider => {}
            Membership::Classic(group) => group.check_commit(now, who.member, who.instance, who.epoch)?,
            Membership::Consumer(group) => match group.member(who.member)? {
                _ if who.version < MEMBER_EPOCH_VERSION => return Err(Code::UnsupportedVersion),
                member => member.check_commit(who.epoch, partitions)?,
            },
        }
        self.used = self.used.max(now);
        Ok(())
    }

    /// Checks that a member, or with `None` and a negative epoch anybody, may read the offsets.
    pub(crate) fn check_fetch(&self, member: Option<&str>, epoch: i32) -> Result<(), Code> {
        match &self.membership {
            Membership::Consumer(group) if member.is_some() || epoch >= 0 => {
                let is_current = group.member(member.unwrap_or_default())?.epoch == epoch;
                if is_current { Ok(()) } else { Err(Code::StaleMemberEpoch) }
            }
            _ => Ok(()),
        }
    }

    pub(super) fn set_retention(&mut self, retention_ms: Option<Millis>) {
        if std::mem::replace(&mut self.retention_ms, retention_ms) != retention_ms && self.is_empty() {
            self.stored = None;
        }
    }

    /// When [`expire`](Self::expire) may next have something to do.
    pub(super) fn deadline(&self) -> Millis {
        let members = match &self.membership {
            Membership::Classic(group) => group.deadline(),
            Membership::Consumer(group) => group.deadline(),
        };
        let retention_ms = if self.has_offsets { self.retention_ms.unwrap_or(RETENTION_MS) } else { 0 };
        members.unwrap_or(self.used.saturating_add(retention_ms.max(SHORTEST_RETENTION_MS)))
    }

    /// Removes the members that are overdue, and says whether the group itself is.
    pub(super) fn expire(&mut self, now: Millis) -> bool {
        let was_empty = self.is_empty();
        match &mut self.membership {
            Membership::Classic(group) => group.expire(now),
            Membership::Consumer(group) => group.expire(now),
        }
        was_empty && self.deadline() <= now
    }

    /// Says whether it must be stored, and if so notes that `node` does that `now`.
    pub(super) fn take_must_store(&mut self, node: i32, now: Millis) -> bool {
        let has_changed = std::mem::take(match &mut self.membership {
            Membership::Classic(group) => &mut group.must_store,
            Membership::Consumer(group) => &mut group.must_store,
        });
        let lags = |(by, at): (i32, Millis)| by != node || self.used > at + STORED_USE_LAG_MS;
        let must_store = has_changed || self.is_empty() && self.has_offsets && self.stored.is_none_or(lags);
        if must_store {
            (self.stored, self.used) = (Some((node, now)), now);
        }
        must_store
    }

    /// Starts the timers of a group that `node` has loaded. Each member has a whole session in which to find it.
    pub(super) fn resume(&mut self, node: i32, now: Millis) {
        let own_time = self.stored.filter(|&(by, _)| by == node);
        self.used = own_time.map_or(now, |(_, at)| now.min(at + STORED_USE_LAG_MS));
        match &mut self.membership {
            Membership::Classic(group) => group.members.iter_mut().for_each(|member| member.heard(now)),
            Membership::Consumer(group) => group.members.iter_mut().for_each(|member| member.heard(now)),
        }
    }
}
