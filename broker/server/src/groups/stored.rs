//! How groups lie in their table.
//!
//! A key is the format's version, the length of the group's name in one byte, that name, and a [`Kind`] with what
//! follows it. Values are postcard. So a group's entries lie together, its own first.

use serde::Serialize;
use uuid::Uuid;

use super::{Committed, Group, Membership, PartitionId};

const VERSION: u8 = 1;
/// An entry costs many times what an offset does, so neighbours share one.
const PARTITIONS_PER_PAGE: i32 = 16;

/// The offsets of some neighbouring partitions, sorted by index. Never empty.
pub(super) type Page = Vec<(i32, Committed)>;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Group = 0,
    /// Followed by the member's id.
    Member = 1,
    /// Followed by a topic's id and the number of a [`Page`] of it.
    Offsets = 2,
}

/// What the keys of a group start with.
pub(super) fn group_prefix(group: &str) -> Vec<u8> {
    // No stored name is too long for its byte, and a longer one must match none of them.
    let version = if group.len() <= super::MAX_NAME_BYTES { VERSION } else { 0 };
    [&[version, group.len() as u8], group.as_bytes()].concat()
}

pub(super) fn key(group: &str, kind: Kind, rest: &[u8]) -> Vec<u8> {
    [&group_prefix(group), &[kind as u8][..], rest].concat()
}

/// The key of the page that holds a partition's offset.
pub(super) fn page_key(group: &str, (topic, index): PartitionId) -> Vec<u8> {
    key(group, Kind::Offsets, &[&topic.as_bytes()[..], &(index / PARTITIONS_PER_PAGE).to_be_bytes()].concat())
}

pub(super) fn share_a_page(a: PartitionId, b: PartitionId) -> bool {
    a.0 == b.0 && a.1 / PARTITIONS_PER_PAGE == b.1 / PARTITIONS_PER_PAGE
}

/// The group's name, the kind, and what follows. `None` if a later release wrote it.
fn split(key: &[u8]) -> Option<(&str, u8, &[u8])> {
    let (&length, rest) = key.strip_prefix(&[VERSION])?.split_first()?;
    let (group, rest) = rest.split_at_checked(length.into())?;
    Some((str::from_utf8(group).ok()?, *rest.first()?, &rest[1..]))
}

pub(super) fn group_of(key: &[u8]) -> Option<&str> {
    split(key).map(|(group, ..)| group)
}

/// The topic, if this is the key of a page.
pub(super) fn topic_of(key: &[u8]) -> Option<Uuid> {
    let (_, _, rest) = split(key).filter(|&(_, kind, _)| kind == Kind::Offsets as u8)?;
    rest.first_chunk().copied().map(Uuid::from_bytes)
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("groups are plain data")
}

pub(super) fn decode_page(value: &[u8]) -> Option<Page> {
    postcard::from_bytes(value).ok()
}

/// The entries of a group and its members.
pub(super) fn entries(name: &str, group: &Group) -> Vec<(Vec<u8>, Vec<u8>)> {
    let member = |id: &str, value| (key(name, Kind::Member, id.as_bytes()), value);
    let mut entries: Vec<_> = match &group.membership {
        Membership::Classic(group) => group.members.iter().map(|it| member(&it.id, encode(it))).collect(),
        Membership::Consumer(group) => group.members.iter().map(|it| member(&it.id, encode(it))).collect(),
    };
    entries.push((key(name, Kind::Group, &[]), encode(group)));
    entries
}

/// Adds an entry to its group. Members are left out unless they are `trusted`.
pub(super) fn restore(group: &mut Group, key: &[u8], value: &[u8], is_trusted: bool) -> Option<()> {
    const GROUP: u8 = Kind::Group as u8;
    const MEMBER: u8 = Kind::Member as u8;
    match (split(key)?.1, &mut group.membership) {
        (GROUP | MEMBER, _) if !is_trusted => {}
        (GROUP, _) => *group = postcard::from_bytes(value).ok()?,
        // Damage can leave behind a member of the protocol that the group used before.
        (MEMBER, Membership::Classic(group)) => group.members.extend(postcard::from_bytes(value).ok()),
        (MEMBER, Membership::Consumer(group)) => group.members.extend(postcard::from_bytes(value).ok()),
        _ => group.has_offsets = topic_of(key).and(decode_page(value)).map(|_| true)?,
    }
    Some(())
}
