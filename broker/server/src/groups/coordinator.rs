//! All groups, for as long as this node coordinates: their timers, their memory, and storing them.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dormouse_base::{Grant, throttled};
use dormouse_node::{Error, Node};
use event_listener::Event;
use kafka_protocol::ResponseError as Code;
use smol::Timer;
use smol::future::{FutureExt, pending};

use super::ledger::Ledger;
use super::stored::{self, Kind};
use super::{Claimant, Context, Group, MAX_NAME_BYTES, Millis};

/// Members are in memory once as they are and once in answers that wait. The ledger counts its own copy.
const COPIES: usize = 2;

/// Why this node cannot coordinate.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Node(#[from] Error),
    #[error("the consumer groups were stored by a newer release; upgrade Dormouse")]
    Newer,
}

/// A request works on it in one step, then waits for [`settled`](Self::settled) before it answers.
pub(crate) struct Coordinator {
    pub(super) node: Node,
    pub(super) ledger: Ledger,
    groups: RefCell<BTreeMap<String, Group>>,
    /// The sum of the groups' sizes.
    group_bytes: Cell<usize>,
    memory: RefCell<Grant>,
    /// One moment by both clocks.
    loaded: (Instant, Millis),
    /// No group has an earlier deadline.
    alarm: Cell<Millis>,
    alarm_moved: Event,
    topics_edition: Cell<u64>,
}

impl Coordinator {
    pub(super) async fn load(node: &Node) -> Result<Self, Failure> {
        let (ledger, now) = (Ledger::open(node).await?, node.running_ms());
        let (mut groups, mut is_legible) = (BTreeMap::new(), true);
        // An offset that is older than it should be only repeats records. Such a member could share a partition.
        let is_trusted = !ledger.is_damaged();
        ledger.scan(&[], &mut |key, value| {
            let group =
                stored::group_of(key).map(|name| groups.entry(name.to_owned()).or_insert(Group::new(now)));
            is_legible &= group.and_then(|group| stored::restore(group, key, value, is_trusted)).is_some();
        });
        if !is_legible {
            return Err(Failure::Newer);
        }
        // Once the table has been written out again, nothing would show that these are in doubt.
        for name in groups.keys().filter(|_| !is_trusted) {
            ledger.change(
                ledger.deletions(&stored::group_prefix(name), &|key| stored::topic_of(key).is_none()),
            );
        }
        groups.values_mut().for_each(|group| group.resume(node.id().0, now));
        Ok(Self {
            node: node.clone(),
            ledger,
            group_bytes: Cell::new(groups.values().map(Group::bytes).sum()),
            groups: RefCell::new(groups),
            memory: RefCell::new(node.memory().sessions.try_take(0).ok_or(Error::TableFull)?),
            loaded: (Instant::now(), now),
            alarm: Cell::new(0),
            alarm_moved: Event::new(),
            topics_edition: Cell::new(0),
        })
    }

    /// Does all that no request does, until a write fails.
    pub(super) async fn run(&self) -> Error {
        let write = async {
            loop {
                self.charge();
                if let Err(error) = self.ledger.write_next().await {
                    return error;
                }
            }
        };
        let follow_topics = async {
            loop {
                let changed = self.node.topics_changed();
                self.topics_edition.set(self.topics_edition.get() + 1);
                self.forget_deleted_topics();
                changed.await;
            }
        };
        let keep_time = async {
            loop {
                if self.alarm.get() <= self.now() {
                    self.expire();
                }
                let ring = async {
                    match self.alarm.get() {
                        Millis::MAX => pending().await,
                        at => _ = Timer::after(Duration::from_millis(at.saturating_sub(self.now()))).await,
                    }
                };
                self.alarm_moved.listen().or(ring).await;
            }
        };
        follow_topics.or(keep_time).or(write).await
    }

    /// Fails the requests that wait.
    pub(super) fn resign(&self) {
        self.ledger.close();
        self.groups.take();
    }

    /// Waits until all that has happened so far would survive a power cut or a failover.
    pub(crate) async fn settled(&self) -> Result<(), Code> {
        self.ledger.settled().await
    }

    pub(crate) fn groups(&self) -> Ref<'_, BTreeMap<String, Group>> {
        self.groups.borrow()
    }

    /// Changes when any topic does, or who may see it.
    pub(crate) fn topics_edition(&self) -> u64 {
        self.topics_edition.get() + self.node.rights_edition()
    }

    /// Whether damage may be why a group has no members, or does not exist.
    pub(crate) fn may_have_lost(&self, name: &str) -> bool {
        self.ledger.is_damaged() && self.groups().get(name).is_none_or(Group::is_empty)
    }

    /// Makes an empty group, unless there is one.
    pub(crate) fn create(&self, name: &str) -> Result<(), Code> {
        if self.groups().contains_key(name) {
            return Ok(());
        }
        let group = Group::new(self.now());
        if name.len() > MAX_NAME_BYTES {
            return Err(Code::InvalidGroupId);
        } else if !self.admit(Claimant::Newcomer, (COPIES + 1) * group.bytes()) {
            return Err(Code::CoordinatorNotAvailable);
        }
        self.group_bytes.update(|bytes| bytes + group.bytes());
        self.wake_by(group.deadline());
        self.groups.borrow_mut().insert(name.to_owned(), group);
        Ok(())
    }

    /// Lets `change` work on a group, if there is one, and stores the outcome if need be.
    pub(crate) fn update<T>(
        &self,
        name: &str,
        change: impl FnOnce(&mut Group, Context<'_>) -> T,
    ) -> Option<T> {
        let mut groups = self.groups.borrow_mut();
        let (group, now) = (groups.get_mut(name)?, self.now());
        let old_bytes = group.bytes();
        let outcome =
            change(group, Context { now, admit: &|who, bytes| self.admit(who, (COPIES + 1) * bytes) });
        self.updated(name, group, old_bytes, now);
        Some(outcome)
    }

    /// Deletes an empty group, with its offsets.
    pub(crate) fn delete(&self, name: &str) -> Result<(), Code> {
        let mut groups = self.groups.borrow_mut();
        let group = groups.get(name).ok_or(Code::GroupIdNotFound)?;
        if !group.is_empty() {
            return Err(Code::NonEmptyGroup);
        }
        self.group_bytes.update(|bytes| bytes - group.bytes());
        groups.remove(name);
        self.ledger.change(self.ledger.deletions(&stored::group_prefix(name), &|_| true));
        self.charge();
        Ok(())
    }

    /// Takes memory for `bytes` more.
    pub(super) fn admit(&self, who: Claimant, bytes: usize) -> bool {
        let wanted = self.bytes() + bytes + if who == Claimant::Newcomer { self.headroom_bytes() } else { 0 };
        let is_admitted = wanted <= self.limit_bytes() && self.memory.borrow_mut().try_resize(wanted);
        if !is_admitted {
            throttled!(
                Warn,
                "refusing new groups, members and offsets for lack of memory; delete unused groups, or raise --memory"
            );
        }
        is_admitted
    }

    fn now(&self) -> Millis {
        self.loaded.1 + self.loaded.0.elapsed().as_millis() as Millis
    }

    fn bytes(&self) -> usize {
        COPIES * self.group_bytes.get() + self.ledger.bytes()
    }

    /// Groups leave half of their pool to connections and sessions.
    fn limit_bytes(&self) -> usize {
        self.node.memory().sessions.capacity_bytes() / 2
    }

    /// Held for members to grow into, so that neither newcomers nor connections can take it.
    fn headroom_bytes(&self) -> usize {
        if self.group_bytes.get() == 0 { 0 } else { self.limit_bytes() / 8 }
    }

    /// What was loaded may be more than a lowered budget has. It is kept all the same, and cannot grow.
    fn charge(&self) {
        let (bytes, mut memory) = (self.bytes(), self.memory.borrow_mut());
        let wanted = (bytes + self.headroom_bytes()).min(self.limit_bytes()).max(bytes);
        let available = memory.bytes() + self.node.memory().sessions.free_bytes();
        _ = memory.try_resize(wanted.min(available));
    }

    fn updated(&self, name: &str, group: &mut Group, old_bytes: usize, now: Millis) {
        if group.take_must_store(self.node.id().0, now) {
            let entries = stored::entries(name, group);
            let has_left = |key: &[u8]| entries.iter().all(|(kept, _)| kept != key);
            let mut changes = self.ledger.deletions(&stored::key(name, Kind::Member, &[]), &has_left);
            changes.extend(entries.into_iter().map(|(key, value)| (key, Some(value))));
            self.ledger.change(changes);
        }
        group.shrink();
        self.group_bytes.update(|bytes| bytes + group.bytes() - old_bytes);
        self.charge();
        self.wake_by(group.deadline());
    }

    fn wake_by(&self, deadline: Millis) {
        if deadline < self.alarm.get() {
            self.alarm.set(deadline);
            self.alarm_moved.notify(1);
        }
    }

    fn expire(&self) {
        let (now, mut unused) = (self.now(), Vec::new());
        self.alarm.set(Millis::MAX);
        for (name, group) in self.groups.borrow_mut().iter_mut() {
            let old_bytes = group.bytes();
            if group.deadline() > now {
                self.wake_by(group.deadline());
            } else if group.expire(now) {
                unused.push(name.clone());
            } else {
                self.updated(name, group, old_bytes, now);
            }
        }
        unused.iter().for_each(|name| _ = self.delete(name));
    }
}
