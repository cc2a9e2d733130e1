//! openraft's log and state machine. Both are in memory, and each change is also handed to the host to store.

use std::cell::RefCell;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::rc::Rc;

use bytes::Bytes;
use futures_channel::oneshot;
use openraft::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::{EntryPayload, LogState, RaftLogReader, RaftSnapshotBuilder, StoredMembership};
use smol::channel::{self, Receiver, Sender};
use smol::stream::{Stream, StreamExt};

use crate::stored::{Record, Snapshot, Stored};
use crate::{Host, Types};

type Done = Box<dyn FnOnce(io::Result<()>)>;

/// Records on their way to the host, which must get them in order.
pub(crate) struct Write {
    records: Vec<Vec<u8>>,
    replaces_all: bool,
    done: Done,
}

#[derive(Clone)]
pub(crate) struct Storage(Rc<Shared>);

struct Shared {
    host: Rc<dyn Host>,
    stored: RefCell<Stored>,
    purged: RefCell<Option<LogIdOf<Types>>>,
    applied: RefCell<SnapshotMetaOf<Types>>,
    writes: Sender<Write>,
}

/// Hands the writes to the host, one at a time.
pub(crate) async fn write_in_order(host: Rc<dyn Host>, writes: Receiver<Write>) {
    while let Ok(Write { records, replaces_all, done }) = writes.recv().await {
        done(host.store(records, replaces_all).await);
    }
}

impl Storage {
    pub(crate) fn open(mut stored: Stored, host: Rc<dyn Host>) -> io::Result<(Self, Receiver<Write>)> {
        stored.entries = stored.entries.split_off(&stored.first_after_snapshot());
        let applied = stored.snapshot.as_ref().map(Snapshot::meta).unwrap_or_default();
        if let Some(snapshot) = &stored.snapshot {
            host.restore(snapshot.last.map_or(0, |last| last.index), &snapshot.state)?;
        }
        let (writes, queued) = channel::unbounded();
        let (purged, applied) = (RefCell::new(applied.last_log_id), RefCell::new(applied));
        Ok((Self(Rc::new(Shared { host, stored: RefCell::new(stored), purged, applied, writes })), queued))
    }

    fn write(&self, changes: Vec<Record>, done: Done) {
        let mut stored = self.0.stored.borrow_mut();
        let replaces_all = matches!(changes[..], [Record::Snapshot(_)]);
        let mut records = Vec::new();
        for change in changes {
            records.extend((!replaces_all).then(|| change.encode()));
            stored.take(change);
        }
        let records = if replaces_all { stored.records() } else { records };
        self.0.writes.try_send(Write { records, replaces_all, done }).ok();
    }

    async fn write_and_wait(&self, change: Record) -> io::Result<()> {
        let (sender, outcome) = oneshot::channel();
        self.write(vec![change], Box::new(|result| _ = sender.send(result)));
        outcome.await.map_err(io::Error::other)?
    }

    async fn keep_snapshot(&self, meta: &SnapshotMetaOf<Types>, state: Bytes) -> io::Result<()> {
        self.write_and_wait(Record::Snapshot(Snapshot::new(meta, state))).await
    }
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let stored = self.0.stored.borrow();
        let wanted = stored.entries.values().filter(|entry| range.contains(&entry.stamp.index));
        Ok(wanted.map(Into::into).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.0.stored.borrow().vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = *self.0.purged.borrow();
        let last = self.0.stored.borrow().entries.values().next_back().map(|entry| entry.stamp.into());
        Ok(LogState { last_purged_log_id, last_log_id: last.or(last_purged_log_id) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.write_and_wait(Record::Vote(vote.into())).await
    }

    /// It does not wait for the flush, so a slow card cannot hold up heartbeats.
    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        callback: IOFlushed<Types>,
    ) -> io::Result<()> {
        let records = entries.into_iter().map(|entry| Record::Entry(entry.into())).collect();
        self.write(records, Box::new(|result| callback.io_completed(result)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.write_and_wait(Record::Truncate(last.map_or(0, |last| last.index + 1))).await
    }

    /// On disk, the snapshot has already taken their place.
    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        let entries = &mut self.0.stored.borrow_mut().entries;
        *entries = entries.split_off(&(last.index + 1));
        self.0.purged.replace(Some(last));
        Ok(())
    }
}

impl RaftStateMachine<Types> for Storage {
    type SnapshotData = Bytes;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let applied = self.0.applied.borrow();
        Ok((applied.last_log_id, applied.last_membership.clone()))
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        while let Some((entry, responder)) = entries.try_next().await? {
            let command = match &entry.payload {
                EntryPayload::Blank => None,
                EntryPayload::Normal(command) => Some(&*command.0),
                EntryPayload::Membership(members) => {
                    self.0.applied.borrow_mut().last_membership =
                        StoredMembership::new(Some(entry.log_id), members.clone());
                    None
                }
            };
            let outcome = self.0.host.apply(entry.log_id.index, command)?;
            self.0.applied.borrow_mut().last_log_id = Some(entry.log_id);
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, state: Bytes) -> io::Result<()> {
        self.0.host.restore(meta.last_log_id.map_or(0, |last| last.index), &state)?;
        self.0.applied.replace(meta.clone());
        self.keep_snapshot(meta, state).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Bytes>>> {
        let convert = |it: &Snapshot| openraft::Snapshot { meta: it.meta(), snapshot: it.state.clone() };
        Ok(self.0.stored.borrow().snapshot.as_ref().map(convert))
    }
}

impl RaftSnapshotBuilder<Types> for Storage {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Bytes>> {
        let (meta, snapshot) = (self.0.applied.borrow().clone(), self.0.host.snapshot());
        self.keep_snapshot(&meta, snapshot.clone()).await?;
        Ok(openraft::Snapshot { meta, snapshot })
    }
}
