//! Who has subscribed to what.
//!
//! One ordered map serves as a tree of levels: a key is a filter, a zero and a session's number, so the filters that
//! begin alike lie together.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::memory::{Charge, SAVED_BYTES, Share};
use super::saved::{Kind, Shelf};
use super::session::Session;

/// An entry, with its places in the tree and in its session's list.
const ENTRY_BYTES: usize = 144;
/// The zero and the number.
const SUFFIX_BYTES: usize = 9;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Options {
    pub(super) max_qos: u8,
    pub(super) no_local: bool,
    pub(super) retain_as_published: bool,
    pub(super) identifier: Option<u32>,
}

pub(super) struct Subscription {
    pub(super) session: Rc<Session>,
    pub(super) options: Options,
    _memory: Charge,
}

#[derive(Default)]
pub(super) struct Subscriptions(BTreeMap<Rc<[u8]>, Subscription>);

impl Subscriptions {
    /// Adds or replaces a subscription, and says whether it is new. `None` if there is no room.
    pub(super) fn add(
        &mut self,
        session: &Rc<Session>,
        filter: &str,
        options: Options,
        share: &Share,
    ) -> Option<bool> {
        let key = key(filter, session);
        if let Some(known) = self.0.get_mut(&*key) {
            known.options = options;
            return Some(false);
        }
        let saved_bytes = if session.is_persistent { SAVED_BYTES + filter.len() } else { 0 };
        let _memory = share.take(ENTRY_BYTES + key.len() + saved_bytes)?;
        session.state().subscriptions.push(key.clone());
        self.0.insert(key, Subscription { session: session.clone(), options, _memory });
        Some(true)
    }

    /// Returns whether there was one.
    pub(super) fn remove(&mut self, session: &Session, filter: &str, shelf: Shelf) -> bool {
        let key = key(filter, session);
        let existed = self.delete(&key, shelf);
        if existed {
            session.state().subscriptions.retain(|other| *other != key);
        }
        existed
    }

    pub(super) fn remove_all(&mut self, session: &Session, shelf: Shelf) {
        for key in std::mem::take(&mut session.state().subscriptions) {
            self.delete(&key, shelf);
        }
    }

    /// Those that match `topic`, with each session's together.
    pub(super) fn matching(&self, topic: &str) -> Vec<&Subscription> {
        let mut found = Vec::new();
        if !self.0.is_empty() {
            self.descend(&mut Vec::with_capacity(topic.len() + 8), topic, &mut found);
            found.sort_unstable_by_key(|subscription| subscription.session.number);
        }
        found
    }

    /// `path` holds the levels that have matched, each with its slash, and `rest` those of the topic that are left.
    fn descend<'a>(&'a self, path: &mut Vec<u8>, rest: &str, found: &mut Vec<&'a Subscription>) {
        let (level, below) = rest.split_once('/').map_or((rest, None), |(level, below)| (level, Some(below)));
        let (start, has_wildcards) = (path.len(), !(path.is_empty() && level.starts_with('$')));
        if has_wildcards {
            self.collect(path, b"#\0", found);
        }
        for name in [level].into_iter().chain(has_wildcards.then_some("+")) {
            path.extend_from_slice(name.as_bytes());
            if let Some(below) = below {
                path.push(b'/');
                if self.starting_with(path).next().is_some() {
                    self.descend(path, below, found);
                }
            } else {
                self.collect(path, b"\0", found);
                self.collect(path, b"/#\0", found);
            }
            path.truncate(start);
        }
    }

    #[inline(never)]
    fn collect<'a>(&'a self, path: &mut Vec<u8>, end: &[u8], found: &mut Vec<&'a Subscription>) {
        path.extend_from_slice(end);
        found.extend(self.starting_with(path));
        path.truncate(path.len() - end.len());
    }

    fn starting_with<'a>(&'a self, prefix: &[u8]) -> impl Iterator<Item = &'a Subscription> {
        (self.0.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded)))
            .map_while(move |(key, subscription)| key.starts_with(prefix).then_some(subscription))
    }

    fn delete(&mut self, key: &[u8], shelf: Shelf) -> bool {
        shelf.delete(Kind::Subscription, &key[..key.len() - SUFFIX_BYTES]);
        self.0.remove(key).is_some()
    }
}

fn key(filter: &str, session: &Session) -> Rc<[u8]> {
    [filter.as_bytes(), &[0], &session.number.to_be_bytes()].concat().into()
}
