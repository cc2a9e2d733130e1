//! What a voter must not forget, and the records that it is kept in.
//!
//! The records are ours, not openraft's own types, so that another release of openraft cannot change the format.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use openraft::alias::{EntryOf, LogIdOf, SnapshotMetaOf, VoteOf};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::{EmptyNode, EntryPayload, LogId, Membership, StoredMembership, Vote};
use serde::{Deserialize, Serialize};

use crate::{Proposal, Types, Voter};

/// A variant's position is part of the stored format, so new ones go last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Record {
    Vote(Ballot),
    /// Takes the place of any other with its index.
    Entry(Entry),
    /// Deletes the entries from this index on.
    Truncate(u64),
    Snapshot(Snapshot),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Ballot {
    term: u64,
    leader: Voter,
    is_elected: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Stamp {
    term: u64,
    leader: Voter,
    pub(crate) index: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) stamp: Stamp,
    payload: Payload,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Payload {
    Blank,
    Command(Bytes),
    Members(Members),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Members {
    /// More than one set while they are changing.
    voters: Vec<BTreeSet<Voter>>,
    all: BTreeSet<Voter>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) last: Option<Stamp>,
    members_since: Option<Stamp>,
    members: Members,
    pub(crate) state: Bytes,
}

/// A voter's durable state. The default is that of one that has never taken part.
#[derive(Debug, Default)]
pub struct Stored {
    pub(crate) vote: Option<Ballot>,
    pub(crate) snapshot: Option<Snapshot>,
    pub(crate) entries: BTreeMap<u64, Entry>,
}

impl Stored {
    /// The start of a group, as its `founder` holds it. The other `voters` get it from whoever is elected.
    pub fn founded(founder: Voter, voters: BTreeSet<Voter>, state: Bytes) -> Self {
        let (term, leader) = (1, founder);
        let first = Some(Stamp { term, leader, index: 1 });
        let members = Members { all: voters.clone(), voters: vec![voters] };
        Self {
            vote: Some(Ballot { term, leader, is_elected: false }),
            snapshot: Some(Snapshot { last: first, members_since: first, members, state }),
            entries: BTreeMap::new(),
        }
    }

    /// Takes in the next record that was given to [`Host::store`](crate::Host::store). False if it is not one.
    pub fn replay(&mut self, record: &[u8]) -> bool {
        postcard::from_bytes(record).map(|record| self.take(record)).is_ok()
    }

    /// The records that replay to this.
    pub fn records(&self) -> Vec<Vec<u8>> {
        let head = self.snapshot.clone().map(Record::Snapshot).into_iter().chain(self.vote.map(Record::Vote));
        let entries = self.recent().cloned().map(Record::Entry);
        head.chain(entries).map(|record| record.encode()).collect()
    }

    /// The state at the last snapshot.
    pub fn state(&self) -> Option<&[u8]> {
        self.snapshot.as_ref().map(|snapshot| &*snapshot.state)
    }

    /// The commands since then, committed or not.
    pub fn commands(&self) -> impl Iterator<Item = &[u8]> {
        self.recent().filter_map(|entry| match &entry.payload {
            Payload::Command(command) => Some(&**command),
            _ => None,
        })
    }

    /// Everybody that has been in the group since then.
    pub fn members(&self) -> BTreeSet<Voter> {
        let later = self.recent().filter_map(|entry| match &entry.payload {
            Payload::Members(members) => Some(members),
            _ => None,
        });
        let all = self.snapshot.iter().map(|snapshot| &snapshot.members).chain(later);
        all.flat_map(|members| members.all.iter().copied()).collect()
    }

    pub(crate) fn take(&mut self, record: Record) {
        match record {
            Record::Vote(vote) => self.vote = Some(vote),
            Record::Entry(entry) => _ = self.entries.insert(entry.stamp.index, entry),
            Record::Truncate(index) => _ = self.entries.split_off(&index),
            Record::Snapshot(snapshot) => self.snapshot = Some(snapshot),
        }
    }

    pub(crate) fn first_after_snapshot(&self) -> u64 {
        self.snapshot.as_ref().and_then(|snapshot| snapshot.last).map_or(0, |last| last.index + 1)
    }

    fn recent(&self) -> impl Iterator<Item = &Entry> {
        self.entries.range(self.first_after_snapshot()..).map(|(_, entry)| entry)
    }
}

impl Record {
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a record is plain data")
    }
}

impl From<&VoteOf<Types>> for Ballot {
    fn from(vote: &VoteOf<Types>) -> Self {
        Self {
            term: vote.leader_id().term,
            leader: vote.leader_id().node_id,
            is_elected: vote.is_committed(),
        }
    }
}

impl From<Ballot> for VoteOf<Types> {
    fn from(Ballot { term, leader, is_elected }: Ballot) -> Self {
        if is_elected { Vote::new_committed(term, leader) } else { Vote::new(term, leader) }
    }
}

impl From<LogIdOf<Types>> for Stamp {
    fn from(id: LogIdOf<Types>) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<Stamp> for LogIdOf<Types> {
    fn from(Stamp { term, leader, index }: Stamp) -> Self {
        LogId::new(LeaderId { term, node_id: leader }, index)
    }
}

impl From<&Membership<Voter, EmptyNode>> for Members {
    fn from(members: &Membership<Voter, EmptyNode>) -> Self {
        Self { voters: members.get_joint_config().clone(), all: members.nodes().map(|(&id, _)| id).collect() }
    }
}

impl From<&Members> for Membership<Voter, EmptyNode> {
    fn from(members: &Members) -> Self {
        Self::new_with_defaults(members.voters.clone(), members.all.clone())
    }
}

impl From<EntryOf<Types>> for Entry {
    fn from(entry: EntryOf<Types>) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(Proposal(command)) => Payload::Command(command),
            EntryPayload::Membership(members) => Payload::Members((&members).into()),
        };
        Self { stamp: entry.log_id.into(), payload }
    }
}

impl From<&Entry> for EntryOf<Types> {
    fn from(entry: &Entry) -> Self {
        let payload = match &entry.payload {
            Payload::Blank => EntryPayload::Blank,
            Payload::Command(command) => EntryPayload::Normal(Proposal(command.clone())),
            Payload::Members(members) => EntryPayload::Membership(members.into()),
        };
        Self { log_id: entry.stamp.into(), payload }
    }
}

impl Snapshot {
    pub(crate) fn new(meta: &SnapshotMetaOf<Types>, state: Bytes) -> Self {
        Self {
            last: meta.last_log_id.map(Stamp::from),
            members_since: meta.last_membership.log_id().map(Stamp::from),
            members: meta.last_membership.membership().into(),
            state,
        }
    }

    pub(crate) fn meta(&self) -> SnapshotMetaOf<Types> {
        SnapshotMetaOf::<Types> {
            last_log_id: self.last.map(Into::into),
            last_membership: StoredMembership::new(
                self.members_since.map(LogIdOf::<Types>::from),
                (&self.members).into(),
            ),
        }
    }
}
