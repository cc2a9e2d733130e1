//! The last retained message of each topic. The messages themselves are in the table alone.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::time::Instant;

use dormouse_base::throttled;

use super::filter::{covers, stem};
use super::memory::{Charge, SAVED_BYTES, Share};
use super::message::Kept;
use super::saved::{Kind, Saved};

/// An entry, and its place in the tree.
const ENTRY_BYTES: usize = 128;
/// One SUBSCRIBE may search all the messages this many times, or else this many of them. Everyone waits meanwhile.
const FULL_SEARCHES: usize = 8;
const MIN_SEARCHED: usize = 1 << 16;

pub(super) struct Retained {
    pub(super) topic: Rc<str>,
    pub(super) qos: u8,
    since: Instant,
    expires: Option<Instant>,
    _memory: Charge,
}

impl Retained {
    pub(super) fn fetch(&self, saved: &Saved) -> Option<Kept> {
        Kept::restore(&saved.get(&key(&self.topic))?, self.since)
    }
}

#[derive(Default)]
pub(super) struct RetainedMessages {
    by_topic: BTreeMap<Rc<str>, Rc<Retained>>,
    has_expiring: bool,
}

impl RetainedMessages {
    /// An empty message deletes its topic's. So does one that has no room, since the old one is out of date.
    pub(super) fn set(&mut self, kept: &Kept, now: Instant, share: &Share, saved: &Saved) {
        let message = kept.message();
        self.by_topic.remove(message.topic);
        let is_kept = !message.payload.is_empty() && self.index(kept, now, share);
        if !is_kept && !message.payload.is_empty() {
            throttled!(Warn, "the memory budget has no room to retain the message for {:?}", message.topic);
        }
        let (key, value) = (key(message.topic), is_kept.then(|| kept.bytes()));
        // Many devices repeat their state, which need not wear the card.
        if saved.get(&key).as_deref() != value {
            saved.set(key, value.map(<[u8]>::to_vec));
        }
    }

    /// Lists a message that is, or will be, in the table. Returns whether there was room.
    pub(super) fn index(&mut self, kept: &Kept, since: Instant, share: &Share) -> bool {
        let (message, expires) = (kept.message(), kept.expires());
        let bytes = ENTRY_BYTES + SAVED_BYTES + 2 * message.topic.len() + kept.bytes().len();
        let Some(_memory) = share.take(bytes) else { return false };
        let topic = Rc::<str>::from(message.topic);
        self.by_topic
            .insert(topic.clone(), Rc::new(Retained { topic, qos: message.qos, since, expires, _memory }));
        self.has_expiring |= expires.is_some();
        true
    }

    /// How many messages the filters of one SUBSCRIBE may be compared with.
    pub(super) fn search_allowance(&self) -> usize {
        (FULL_SEARCHES * self.by_topic.len()).max(MIN_SEARCHED)
    }

    /// Takes one from `allowance` for each message that it looks at, but does not stop at zero.
    pub(super) fn matching<'a>(
        &'a self,
        filter: &'a str,
        allowance: &'a mut usize,
    ) -> impl Iterator<Item = &'a Rc<Retained>> {
        let stem = stem(filter);
        (self.by_topic.range::<str, _>((Bound::Included(stem), Bound::Unbounded)))
            .take_while(move |(topic, _)| topic.starts_with(stem))
            .inspect(move |_| *allowance = allowance.saturating_sub(1))
            .filter_map(move |(topic, retained)| covers(filter, topic).then_some(retained))
    }

    pub(super) fn expire(&mut self, now: Instant, saved: &Saved) {
        if !std::mem::take(&mut self.has_expiring) {
            return;
        }
        let mut expired = Vec::new();
        for retained in self.by_topic.values() {
            match retained.expires {
                Some(at) if at <= now => expired.push(retained.topic.clone()),
                expires => self.has_expiring |= expires.is_some(),
            }
        }
        for topic in expired {
            self.by_topic.remove(&*topic);
            saved.set(key(&topic), None);
        }
    }
}

fn key(topic: &str) -> Vec<u8> {
    [&[Kind::Retained as u8], topic.as_bytes()].concat()
}
