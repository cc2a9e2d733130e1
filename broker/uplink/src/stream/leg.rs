//! The share of a span that goes to one upstream partition.

use std::time::Instant;

use dormouse_base::LeaderEpoch;

use super::{Inquiry, Need};
use crate::backoff::Backoff;
use crate::position::Intent;

pub struct Leg {
    pub intent: Intent,
    /// Whether the intent's ticket is on disk.
    pub saved: bool,
    /// `None` as long as no copy with this ticket can have been stored.
    pub inquiry: Option<Inquiry>,
    /// The epoch of the leader that the inquiry is asking.
    pub reign: Option<LeaderEpoch>,
    pub paused_until: Option<Instant>,
    pub backoff: Backoff,
    /// The centre rejects the leg's first record.
    pub held: bool,
    /// How many large requests with a batch of this leg went unanswered.
    pub broken_uploads: u32,
    /// The batch is to be halved once it is certainly absent.
    pub must_split: bool,
}

impl Leg {
    pub fn new(intent: Intent) -> Self {
        Self {
            intent,
            saved: false,
            inquiry: None,
            reign: None,
            paused_until: None,
            backoff: Backoff::default(),
            held: false,
            broken_uploads: 0,
            must_split: false,
        }
    }

    pub fn need(&self, now: Instant) -> Need {
        match (self.paused_until, &self.intent.ticket) {
            (Some(until), _) if now < until => Need::Pause(until),
            (_, None) => Need::Ticket,
            _ if !self.saved => Need::Save,
            (_, Some(ticket)) => self
                .inquiry
                .as_ref()
                .and_then(|inquiry| inquiry.question(ticket, now))
                .map_or(Need::Send, Need::Ask),
        }
    }

    pub fn doubt(&mut self) -> &mut Inquiry {
        let inquiry = self.inquiry.get_or_insert_with(Inquiry::new);
        inquiry.restart();
        inquiry
    }

    /// Gives up the ticket, under which nothing of `from..to` has been or will be stored.
    pub fn recut(&mut self, from: i64, to: i64) {
        (self.intent.from, self.intent.to, self.intent.ticket) = (from, to, None);
        (self.saved, self.inquiry, self.held, self.must_split) = (false, None, false, false);
    }

    /// Goes on to the next batch. After a split, each is twice the last, so that one bad record does not
    /// have all that follow it uploaded in vain.
    pub fn advance(&mut self) {
        let Intent { from, to, end, .. } = self.intent;
        self.recut(to, end.min(to + 2 * (to - from)));
        (self.backoff, self.paused_until) = (Backoff::default(), None);
    }
}
