//! The group coordinator. `docs/groups.md` says how it behaves.
//!
//! [`classic`] and [`consumer`] are the two protocols, as state machines that are told the time. The
//! [`Coordinator`] holds every group, runs their timers, and stores what they change through a [`ledger`].

mod assign;
pub(crate) mod classic;
pub(crate) mod consumer;
mod coordinator;
mod group;
mod lag;
mod ledger;
mod offsets;
mod stored;
#[cfg(test)]
mod tests;
mod unread;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use dormouse_base::throttled;
use dormouse_node::Node;
use event_listener::Event;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;
use smol::Timer;
use smol::future::FutureExt;

pub(crate) use self::coordinator::Coordinator;
use self::coordinator::Failure;
pub(crate) use self::group::{Committer, Group, Membership};
pub use self::lag::{GroupLag, group_lags};
pub(crate) use self::offsets::Committed;

/// The longest name of a group, a member, an instance or a protocol.
pub(crate) const MAX_NAME_BYTES: usize = 255;
const MAX_MEMBERS: usize = 256;
/// What a group's members may hold together. All of it must fit in one batch.
const MAX_GROUP_BYTES: usize = 512 << 10;
/// What a member costs beside its names and lists, a request that waits included.
const MEMBER_BYTES: usize = 1 << 10;
/// How long a request waits for the groups to load, before its client is told to come back.
const LOAD_WAIT: Duration = Duration::from_secs(2);
const RELOAD_PAUSE: Duration = Duration::from_secs(1);

/// How long this node has run, over all of its starts.
type Millis = u64;
/// A topic's id, and an index.
pub(crate) type PartitionId = (uuid::Uuid, i32);

/// Who wants more memory.
#[derive(Clone, Copy, PartialEq)]
enum Claimant {
    Newcomer,
    /// One that is in its group already. To refuse it could stall the whole group.
    Member,
}

impl Claimant {
    fn member_if(is_known: bool) -> Self {
        if is_known { Self::Member } else { Self::Newcomer }
    }
}

/// What a state machine is told of the world, with each request.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    now: Millis,
    /// Takes memory for a group to grow by so many bytes, if there is any.
    admit: &'a dyn Fn(Claimant, usize) -> bool,
}

impl Context<'_> {
    /// Asks whether a group of `group_bytes` may replace a part of `old_bytes` by one of `new_bytes`.
    fn make_room(
        &self,
        who: Claimant,
        group_bytes: usize,
        old_bytes: usize,
        new_bytes: usize,
    ) -> Result<(), Code> {
        match new_bytes.saturating_sub(old_bytes) {
            0 => Ok(()),
            more if group_bytes + more > MAX_GROUP_BYTES => Err(Code::GroupMaxSizeReached),
            more if (self.admit)(who, more) => Ok(()),
            _ => Err(Code::CoordinatorNotAvailable),
        }
    }
}

/// The program behind a member.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Client {
    pub(crate) id: String,
    pub(crate) host: String,
}

/// The way to the groups, on any node.
pub(crate) struct Groups {
    node: Node,
    loaded: RefCell<Option<Rc<Coordinator>>>,
    has_loaded: Event,
}

impl Groups {
    pub(crate) fn new(node: &Node) -> Rc<Self> {
        Rc::new(Self { node: node.clone(), loaded: RefCell::default(), has_loaded: Event::new() })
    }

    /// Coordinates whenever this node should. It returns only if the stored groups cannot be understood.
    pub(crate) async fn run(self: Rc<Self>) -> io::Error {
        let _answering = lag::answer(self.clone());
        let coordinate = self.node.while_coordinator(async || {
            loop {
                match Box::pin(self.coordinate()).await {
                    error @ Failure::Newer => return io::Error::other(error),
                    Failure::Node(error) if error.is_retriable() => {}
                    Failure::Node(error) => throttled!(Warn, "cannot store consumer groups: {error}"),
                }
                Timer::after(RELOAD_PAUSE).await;
            }
        });
        coordinate.or(unread::protect(self.clone())).await
    }

    /// The coordinator, or why a client should look for it again.
    pub(crate) async fn coordinator(&self) -> Result<Rc<Coordinator>, Code> {
        let is_here = || self.node.coordinator() == Some(self.node.id());
        if self.loaded.borrow().is_none() && is_here() {
            self.has_loaded.listen().or(async { _ = Timer::after(LOAD_WAIT).await }).await;
        }
        if !is_here() {
            return Err(Code::NotCoordinator);
        }
        self.loaded.borrow().clone().ok_or(Code::CoordinatorLoadInProgress)
    }

    /// The same, for a request that can queue far more than its own size. It must do so before it next waits.
    pub(crate) async fn coordinator_with_room(&self) -> Result<Rc<Coordinator>, Code> {
        let coordinator = self.coordinator().await?;
        coordinator.ledger.room().await.map(|()| coordinator)
    }

    /// After a failed write, memory is ahead of the table. So all is dropped, to be loaded again.
    async fn coordinate(&self) -> Failure {
        let coordinator = match Coordinator::load(&self.node).await {
            Ok(coordinator) => Rc::new(coordinator),
            Err(failure) => return failure,
        };
        self.loaded.replace(Some(coordinator.clone()));
        self.has_loaded.notify(usize::MAX);
        let _term = Term(self);
        coordinator.run().await.into()
    }
}

/// Sends waiting clients elsewhere when it is dropped.
struct Term<'a>(&'a Groups);

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.loaded.take().inspect(|coordinator| coordinator.resign());
    }
}

/// A copy of `text` for a response.
pub(crate) fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

/// A copy of a request's text. A slice would keep the whole request alive.
fn owned(text: &Option<StrBytes>) -> Option<String> {
    text.as_deref().map(str::to_owned)
}

fn millis(ms: i32) -> Millis {
    ms.max(0) as Millis
}
