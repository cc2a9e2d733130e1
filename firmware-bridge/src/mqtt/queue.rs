//! The messages that one session has yet to receive or acknowledge.

use std::collections::VecDeque;
use std::rc::Weak;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::memory::{Charge, SAVED_BYTES, Share, Shares};
use super::message::{Kept, Message};
use super::output::{Output, Step};
use super::retained::Retained;
use super::saved::{Kind, Saved, Shelf};

/// The most messages that a subscriber has unacknowledged.
pub(super) const MAX_WINDOW: u16 = 64;
/// How much one subscriber is sent before the others have a turn.
const TURN_BYTES: usize = 16 << 10;
const PACKET_IDS: u64 = u16::MAX as u64;
/// With the spare room of the queue.
const ENTRY_BYTES: usize = size_of::<Entry>() * 3 / 2;

/// How one subscriber gets a message.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) qos: u8,
    pub(super) retain: bool,
    /// Of the subscriptions that it matches.
    pub(super) identifiers: Vec<u32>,
}

pub(super) enum Content {
    Message(Kept),
    /// Fetched when its turn comes, so that subscribing to everything takes little memory. If it has been replaced
    /// by then, its successor is further down the queue.
    Retained(Weak<Retained>),
    /// The subscriber has the message, and is owed a PUBREL.
    Release,
}

struct Entry {
    /// Counts the entries of QoS 1 and 2, and so gives each the same packet id after a restart.
    number: u64,
    terms: Terms,
    content: Content,
    may_have_been_sent: bool,
    memory: Charge,
}

/// A saved entry. It has no message once that is released.
pub(super) type SavedEntry<'a> = (Terms, Option<&'a [u8]>);

/// What a connection can take.
#[derive(Clone, Copy)]
pub(super) struct Appetite {
    pub(super) window: u16,
    pub(super) max_packet_bytes: u32,
}

#[derive(Default)]
pub(super) struct Queue {
    entries: VecDeque<Entry>,
    /// How many, from the front, have been sent on this connection.
    in_flight: usize,
    next_number: u64,
    /// What its entries take: those that only point to a retained message, and the others.
    pointer_bytes: usize,
    message_bytes: usize,
}

impl Queue {
    /// Returns whether there was room. A queue may hold a quarter of what is left of the share, so that however many
    /// subscribers stall, some remains for those that keep up.
    pub(super) fn push(&mut self, content: Content, terms: Terms, share: &Share, shelf: Shelf) -> bool {
        let may_grow = match content {
            Content::Retained(_) => self.pointer_bytes <= share.free_bytes(),
            _ => self.message_bytes <= share.free_bytes() / 4,
        };
        let Some(memory) = share.take(cost(&content, &terms, shelf)).filter(|_| may_grow) else {
            return false;
        };
        let entry = Entry { number: self.next_number, terms, content, may_have_been_sent: false, memory };
        entry.save(shelf);
        self.add(entry);
        true
    }

    /// Entries must come in order. Returns whether there was room.
    pub(super) fn restore(
        &mut self,
        number: u64,
        content: Content,
        terms: Terms,
        share: &Share,
        shelf: Shelf,
    ) -> bool {
        let Some(memory) = share.take(cost(&content, &terms, shelf)) else { return false };
        let may_have_been_sent = self.entries.len() < MAX_WINDOW.into();
        self.add(Entry { number, terms, content, may_have_been_sent, memory });
        true
    }

    /// A new connection is sent again all that is unacknowledged.
    pub(super) fn rewind(&mut self) {
        self.in_flight = 0;
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.in_flight < self.entries.len()
    }

    /// Writes the next messages. Returns whether the session must be durable before they are sent: once a subscriber
    /// has seen a packet id of QoS 2, a restart must not give the message another, nor take back its release.
    pub(super) fn send(
        &mut self,
        out: &mut Output,
        appetite: Appetite,
        (shares, saved, shelf): (&Shares, &Saved, Shelf),
    ) -> bool {
        let mut must_save = false;
        while self.has_unsent() && !is_full(out) {
            let (now, first_number) = (Instant::now(), self.entries[0].number);
            let entry = &mut self.entries[self.in_flight];
            let is_window_full =
                self.in_flight >= appetite.window.into() || entry.number - first_number >= PACKET_IDS;
            if entry.terms.qos > 0 && is_window_full {
                break;
            }
            let kept = match &entry.content {
                Content::Message(kept) => Some(kept.clone()),
                Content::Retained(retained) => retained.upgrade().and_then(|retained| retained.fetch(saved)),
                Content::Release => {
                    out.step(Step::Release, entry.id(), 0);
                    (must_save, self.in_flight) = (true, self.in_flight + 1);
                    continue;
                }
            };
            let is_fresh = |kept: &Kept| entry.may_have_been_sent || kept.expires().is_none_or(|at| at > now);
            let Some(kept) = kept.filter(is_fresh) else {
                self.remove(self.in_flight, shelf);
                continue;
            };
            // Whatever finds no memory here is tried again in a second.
            if kept.bytes().len() > TURN_BYTES {
                out.memory = shares.output.take(kept.bytes().len() + 2 * TURN_BYTES);
                if out.memory.is_none() {
                    break;
                }
            }
            if entry.terms.qos > 0 && matches!(entry.content, Content::Retained(_)) {
                let content = Content::Message(kept.clone());
                let Some(memory) = shares.queues.take(cost(&content, &entry.terms, shelf)) else { break };
                self.pointer_bytes -= entry.memory.bytes();
                self.message_bytes += memory.bytes();
                (entry.content, entry.memory) = (content, memory);
                entry.save(shelf);
                must_save = true;
            }
            let (&Terms { qos, retain, ref identifiers }, start) = (&entry.terms, out.bytes.len());
            out.publish(
                &Message { qos, retain, ..kept.at(now) },
                entry.id(),
                entry.may_have_been_sent,
                identifiers,
            );
            let is_too_large = out.bytes.len() - start > appetite.max_packet_bytes as usize;
            if is_too_large {
                out.bytes.truncate(start);
            }
            if qos == 0 || is_too_large {
                self.remove(self.in_flight, shelf);
            } else {
                entry.may_have_been_sent = true;
                (must_save, self.in_flight) = (must_save || qos == 2, self.in_flight + 1);
            }
        }
        must_save && shelf.saved.is_some()
    }

    /// The subscriber has finished with this packet id.
    pub(super) fn done(&mut self, id: u16, shelf: Shelf) {
        if let Some(index) = self.find(id) {
            self.remove(index, shelf);
        }
    }

    /// The subscriber has this message of QoS 2. Returns whether there is one.
    pub(super) fn received(&mut self, id: u16, shelf: Shelf) -> bool {
        let Some(index) = self.find(id).filter(|&index| self.entries[index].terms.qos == 2) else {
            return false;
        };
        self.entries[index].content = Content::Release;
        self.entries[index].save(shelf);
        true
    }

    pub(super) fn clear(&mut self, shelf: Shelf) {
        while !self.entries.is_empty() {
            self.remove(0, shelf);
        }
    }

    fn find(&self, id: u16) -> Option<usize> {
        self.entries.iter().take_while(|entry| entry.may_have_been_sent).position(|entry| entry.id() == id)
    }

    fn tally(&mut self, entry: &Entry) -> &mut usize {
        if matches!(entry.content, Content::Retained(_)) {
            &mut self.pointer_bytes
        } else {
            &mut self.message_bytes
        }
    }

    fn add(&mut self, entry: Entry) {
        self.next_number = entry.number + u64::from(entry.terms.qos > 0);
        *self.tally(&entry) += entry.memory.bytes();
        self.entries.push_back(entry);
    }

    #[inline(never)]
    fn remove(&mut self, index: usize, shelf: Shelf) {
        let entry = self.entries.remove(index).expect("it is in the queue");
        if entry.terms.qos > 0 {
            shelf.delete(Kind::Queued, &entry.number.to_be_bytes());
        }
        *self.tally(&entry) -= entry.memory.bytes();
        self.in_flight -= usize::from(index < self.in_flight);
        if self.entries.len() <= self.entries.capacity() / 4 {
            self.entries.shrink_to_fit();
        }
    }
}

/// Whether a subscriber has had its turn.
pub(super) fn is_full(out: &Output) -> bool {
    out.bytes.len() >= TURN_BYTES
}

impl Entry {
    fn id(&self) -> u16 {
        (self.number % PACKET_IDS) as u16 + 1
    }

    #[inline(never)]
    fn save(&self, shelf: Shelf) {
        let message = match &self.content {
            _ if self.terms.qos == 0 => return,
            Content::Retained(_) => return,
            Content::Message(kept) => Some(kept.bytes()),
            Content::Release => None,
        };
        shelf.put(Kind::Queued, &self.number.to_be_bytes(), &(&self.terms, message));
    }
}

/// Each subscriber pays for all of a message, since it may be the last to hold it.
fn cost(content: &Content, terms: &Terms, shelf: Shelf) -> usize {
    let own_bytes = ENTRY_BYTES + size_of_val(&*terms.identifiers);
    match content {
        Content::Message(kept) if terms.qos > 0 && shelf.saved.is_some() => {
            own_bytes + SAVED_BYTES + 2 * kept.bytes().len()
        }
        Content::Message(kept) => own_bytes + kept.bytes().len(),
        Content::Retained(_) | Content::Release => own_bytes,
    }
}
