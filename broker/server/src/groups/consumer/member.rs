//! A member of a group that uses the consumer protocol.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
use serde::{Deserialize, Serialize};

use super::{Catalogue, JOIN, STEP_OUT, pattern};
use crate::codes::Denial;
use crate::groups::assign::Assignor;
use crate::groups::{Client, MEMBER_BYTES, Millis, PartitionId, millis, owned};

const SESSION_TIMEOUT_MS: Millis = 45_000;
/// What a topic's name costs beside its letters.
const NAME_BYTES: usize = 48;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) id: String,
    /// Set for a static member.
    pub(crate) instance: Option<String>,
    pub(crate) rack: Option<String>,
    pub(crate) client: Client,
    rebalance_timeout_ms: Millis,
    pub(crate) subscription: Subscription,
    pub(crate) epoch: i32,
    previous_epoch: i32,
    /// What it should have in the group's epoch, sorted.
    pub(crate) target: Vec<PartitionId>,
    /// What nobody else may be given, sorted.
    holdings: Vec<Holding>,
    #[serde(skip)]
    expires: Millis,
    /// When it is removed if it has not given up what it was asked to.
    #[serde(skip)]
    must_release_by: Option<Millis>,
    /// The catalogue's, when its subscription was last worked out.
    #[serde(skip)]
    pub(super) edition: u64,
}

#[derive(Debug, Serialize, Deserialize)]
struct Holding {
    partition: PartitionId,
    since_epoch: i32,
    is_revoked: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Subscription {
    /// Sorted.
    pub(crate) names: Vec<String>,
    /// Empty for none.
    pub(crate) pattern: String,
    /// Sorted.
    matches: Vec<String>,
    pub(super) assignor: Option<Assignor>,
}

impl Subscription {
    /// A heartbeat leaves out what has not changed.
    pub(super) fn updated(
        mut self,
        request: &ConsumerGroupHeartbeatRequest,
        catalogue: &dyn Catalogue,
    ) -> Result<Self, Denial> {
        if let Some(names) = &request.subscribed_topic_names {
            let mut names: Vec<_> = names.iter().map(|name| &***name).collect();
            names.sort_unstable();
            names.dedup();
            self.names = names.into_iter().map(str::to_owned).collect();
        }
        self.pattern = owned(&request.subscribed_topic_regex).unwrap_or(self.pattern);
        self.matches = match &*self.pattern {
            "" => Vec::new(),
            pattern => pattern::matching(pattern, catalogue.names())?,
        };
        self.assignor = request.server_assignor.as_deref().and_then(Assignor::named).or(self.assignor);
        Ok(self)
    }

    /// Whether they differ at most in what the pattern matches.
    pub(super) fn asks_the_same_as(&self, other: &Self) -> bool {
        (&self.names, &self.pattern, self.assignor) == (&other.names, &other.pattern, other.assignor)
    }

    pub(super) fn topics(&self) -> impl Iterator<Item = &str> {
        self.names.iter().chain(&self.matches).map(String::as_str)
    }

    pub(super) fn has(&self, topic: &String) -> bool {
        self.names.binary_search(topic).is_ok() || self.matches.binary_search(topic).is_ok()
    }

    /// With the member itself, but not its partitions.
    pub(super) fn bytes(&self) -> usize {
        MEMBER_BYTES + self.pattern.len() + self.topics().map(|name| NAME_BYTES + name.len()).sum::<usize>()
    }
}

impl Member {
    /// What it has been told to read, sorted.
    pub(crate) fn assigned(&self) -> Vec<PartitionId> {
        self.holdings.iter().filter(|it| !it.is_revoked).map(|it| it.partition).collect()
    }

    /// What it may be reading.
    pub(super) fn held(&self) -> impl Iterator<Item = PartitionId> {
        self.holdings.iter().map(|it| it.partition)
    }

    pub(super) fn shrink(&mut self) {
        self.holdings.shrink_to_fit();
    }

    pub(super) fn is_revoking(&self) -> bool {
        self.holdings.iter().any(|it| it.is_revoked)
    }

    pub(super) fn has_reached(&self, epoch: i32) -> bool {
        self.epoch == epoch && self.holdings.len() == self.target.len()
    }

    /// Its place among the members. A static one keeps it through a restart.
    pub(super) fn rank(&self) -> &str {
        self.instance.as_ref().unwrap_or(&self.id)
    }

    /// Takes in who it says that it is, and says whether that is news.
    pub(super) fn introduce(
        &mut self,
        id: String,
        request: &ConsumerGroupHeartbeatRequest,
        client: Client,
    ) -> bool {
        let instance = owned(&request.instance_id).or(self.instance.clone());
        let rack = owned(&request.rack_id).or(self.rack.clone());
        let timeout_ms = match request.rebalance_timeout_ms {
            -1 => self.rebalance_timeout_ms,
            timeout_ms => millis(timeout_ms),
        };
        let is_news = (&id, &rack, &client, timeout_ms)
            != (&self.id, &self.rack, &self.client, self.rebalance_timeout_ms);
        (self.id, self.instance, self.rack, self.client) = (id, instance, rack, client);
        self.rebalance_timeout_ms = timeout_ms;
        is_news
    }

    pub(in crate::groups) fn heard(&mut self, now: Millis) {
        self.expires = now + SESSION_TIMEOUT_MS;
        if self.is_revoking() {
            self.must_release_by.get_or_insert(now + self.rebalance_timeout_ms);
        }
    }

    pub(super) fn deadline(&self) -> Millis {
        self.must_release_by.map_or(self.expires, |deadline| deadline.min(self.expires))
    }

    /// The epoch before will do if the answer that ended it was lost, and the member claims nothing else.
    pub(super) fn check_epoch(&self, epoch: i32, owned: Option<&[PartitionId]>) -> Result<(), Denial> {
        let is_modest = |owned: &[PartitionId]| {
            owned.iter().all(|partition| self.holding(partition).is_some_and(|it| !it.is_revoked))
        };
        let has_missed_one =
            epoch == self.previous_epoch && epoch < self.epoch && owned.is_some_and(is_modest);
        if epoch == self.epoch || has_missed_one {
            return Ok(());
        }
        let reason =
            format!("the member's epoch is {}; it must give up its partitions and rejoin", self.epoch);
        Err(Denial::new(Code::FencedMemberEpoch, reason))
    }

    /// A commit may cross the heartbeat that raises the epoch. That is harmless for partitions held all along.
    pub(in crate::groups) fn check_commit(&self, epoch: i32, partitions: &[PartitionId]) -> Result<(), Code> {
        let was_held = |partition| self.holding(partition).is_some_and(|it| it.since_epoch <= epoch);
        let is_valid = epoch == self.epoch || epoch < self.epoch && partitions.iter().all(was_held);
        if is_valid { Ok(()) } else { Err(Code::StaleMemberEpoch) }
    }

    /// Its partitions wait for it, or for its successor, until its session ends.
    pub(super) fn step_out(&mut self) {
        self.holdings.retain(|it| !it.is_revoked);
        self.holdings.iter_mut().for_each(|it| it.since_epoch = JOIN);
        (self.epoch, self.must_release_by) = (STEP_OUT, None);
    }

    /// Frees what is not `owned` (sorted), and revokes what is not in its target. Says whether anything changed.
    pub(super) fn release(&mut self, now: Millis, owned: Option<&[PartitionId]>) -> bool {
        let is_owned = |it: &Holding| owned.is_none_or(|owned| owned.binary_search(&it.partition).is_ok());
        if self.holdings.iter().any(|it| it.is_revoked && is_owned(it)) {
            return false;
        }
        let count = self.holdings.len();
        self.holdings.retain(|it| !it.is_revoked);
        self.holdings
            .iter_mut()
            .for_each(|it| it.is_revoked = self.target.binary_search(&it.partition).is_err());
        let must_wait = self.holdings.iter().any(|it| it.is_revoked && is_owned(it));
        self.must_release_by = must_wait.then_some(now + self.rebalance_timeout_ms);
        self.holdings.retain(|it| must_wait || !it.is_revoked);
        must_wait || self.holdings.len() < count
    }

    /// Enters `epoch`, with all of its target that is not `taken`. Says whether anything changed.
    pub(super) fn acquire(&mut self, epoch: i32, taken: &[PartitionId]) -> bool {
        let before = (self.epoch, self.holdings.len());
        for &partition in self.target.iter().filter(|partition| taken.binary_search(partition).is_err()) {
            let at = self.holdings.partition_point(|it| it.partition < partition);
            self.holdings.insert(at, Holding { partition, since_epoch: epoch, is_revoked: false });
        }
        if epoch != self.epoch {
            (self.previous_epoch, self.epoch) = (self.epoch, epoch);
        }
        before != (self.epoch, self.holdings.len())
    }

    fn holding(&self, partition: &PartitionId) -> Option<&Holding> {
        self.holdings.binary_search_by_key(partition, |it| it.partition).ok().map(|at| &self.holdings[at])
    }
}
