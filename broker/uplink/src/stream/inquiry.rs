//! Finds out whether the centre stored a batch whose answer never came.
//!
//! Resending and trusting Kafka to drop the copy is not enough. Kafka forgets a producer once the
//! *timestamp* of its last batch is a day old, so it can forget a backlog's producer at any moment, and
//! it accepts anything from a producer it does not know. The inquiry asks instead, in this order:
//!
//! 1. The high watermark, which only the leader of the expected epoch gives.
//! 2. The producers that the partition remembers. Ours with an older epoch: the batch is absent.
//! 3. The log end, then the high watermark until it gets there. What step 2 saw is now replicated, so
//!    ours with the batch's epoch means stored.
//! 4. If ours was not listed, the batch headers from the ticket's floor to that log end.
//!
//! "Absent" is true only of the moment of asking: the unanswered request, a *stray*, may still be on its
//! way. If the batch is recent, the centre will remember whichever copy comes first and drop the other,
//! so it is resent at once. If not, the inquiry is repeated once the stray must have died.

use std::time::{Duration, Instant};

use dormouse_base::Offset;
use dormouse_net::client::KnownProducer;

use crate::position::Ticket;

/// How long a stray is assumed to live once its connection has been reset and the leader is answering
/// again. Counting from then leaves out the time for which a broken link or a stalled broker held it.
pub const STRAY_LIFE: Duration = Duration::from_secs(5);

/// A batch is recent while it is this young: far from any sensible expiry. After a longer outage, waiting
/// for a stray adds little.
const RECENT_MS: i64 = 60_000;

const REPLICATION_PAUSE: Duration = Duration::from_millis(100);

/// A question for the leader of an upstream partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Question {
    HighWatermark,
    Producers,
    LogEnd,
    Start,
    /// A search that has read so much already goes on from an offset.
    Batches {
        from: Offset,
        searched_bytes: u64,
    },
}

/// The leader's answer to a [`Question`].
#[derive(Debug)]
pub enum Answer {
    /// To `HighWatermark`, `LogEnd` and `Start`.
    Offset(Offset),
    /// Empty if the centre will not say. The wall clock is the gateway's.
    Producers { known: Vec<KnownProducer>, wall_clock_ms: i64 },
    /// Consecutive batches, beginning with the one that holds the offset asked for, or a later one.
    Batches(Vec<Header>),
    /// To `Batches`: retention has deleted that offset.
    Deleted,
    /// To `Batches`: we may not read the partition, or cannot afford to.
    Unreadable,
}

/// What a scan needs of an upstream batch.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub base: Offset,
    pub end: Offset,
    pub producer_id: i64,
    pub epoch: i16,
    pub size_bytes: usize,
}

/// What one answer established.
#[derive(Debug, PartialEq)]
pub enum Finding {
    Nothing,
    /// The batch is in the log, which ends here.
    Stored(Offset),
    /// Ask the next question no sooner than this.
    Pause(Instant),
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    Leader,
    Producers,
    LogEnd { listed: bool },
    Replication { listed: bool, end: Offset },
    Scan { end: Offset },
    Start { end: Offset },
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stray {
    None,
    /// The leader has not answered since the request was abandoned.
    Alive,
    Dying(Instant),
}

/// The search for one batch.
#[derive(Debug)]
pub struct Inquiry {
    stage: Stage,
    stray: Stray,
    recent: bool,
    /// The resend was rejected. Another would be too, and the batch cannot be split while the stray lives.
    must_outwait_stray: bool,
    has_gap: bool,
    is_overtaken: bool,
    searched_bytes: u64,
}

impl Inquiry {
    pub fn new() -> Self {
        Self {
            stage: Stage::Leader,
            stray: Stray::None,
            recent: false,
            must_outwait_stray: false,
            has_gap: false,
            is_overtaken: false,
            searched_bytes: 0,
        }
    }

    /// Starts over, because the leader changed, failed to answer, or was sent another copy.
    pub fn restart(&mut self) {
        self.stage = Stage::Leader;
    }

    /// A copy was sent and never answered.
    pub fn add_stray(&mut self) {
        self.stray = Stray::Alive;
    }

    pub fn has_stray(&self) -> bool {
        self.stray != Stray::None
    }

    /// Whether the batch was not found, and no copy of it is on its way.
    pub fn is_absent_for_good(&self) -> bool {
        matches!(self.stage, Stage::Absent) && !self.has_stray()
    }

    /// Whether part of the log could not be searched, so that a resend may be a duplicate.
    pub fn has_gap(&self) -> bool {
        self.has_gap
    }

    /// Whether another life of this gateway sent later batches.
    pub fn is_overtaken(&self) -> bool {
        self.is_overtaken
    }

    /// Starts over, and gives no verdict of absence while the stray lives.
    pub fn outwait_stray(&mut self) {
        self.must_outwait_stray = true;
        self.restart();
    }

    /// What to ask next, or `None` if the batch may be resent.
    pub fn question(&self, ticket: &Ticket, now: Instant) -> Option<Question> {
        Some(match self.stage {
            // A verdict that relies on the centre dropping a copy goes stale, as the centre forgets.
            Stage::Absent if !matches!(self.stray, Stray::Dying(death) if death <= now) => return None,
            Stage::Absent | Stage::Leader | Stage::Replication { .. } => Question::HighWatermark,
            Stage::Producers => Question::Producers,
            Stage::LogEnd { .. } => Question::LogEnd,
            Stage::Scan { .. } => {
                Question::Batches { from: Offset(ticket.floor), searched_bytes: self.searched_bytes }
            }
            Stage::Start { .. } => Question::Start,
        })
    }

    /// Takes the answer to the last question. The ticket's floor rises as the log is searched.
    pub fn answer(
        &mut self,
        answer: Answer,
        ticket: &mut Ticket,
        oldest_timestamp_ms: i64,
        now: Instant,
    ) -> Finding {
        match (self.stage, answer) {
            (Stage::Leader | Stage::Absent, Answer::Offset(high_watermark)) => {
                if high_watermark.0 < ticket.floor {
                    // The centre has lost records that it had acknowledged, and the floor with them.
                    (ticket.floor, self.has_gap) = (high_watermark.0, true);
                }
                self.stray = match self.stray {
                    Stray::Alive => Stray::Dying(now + STRAY_LIFE),
                    Stray::Dying(death) if now < death => Stray::Dying(death),
                    _ => Stray::None,
                };
                self.stage = Stage::Producers;
            }
            (Stage::Producers, Answer::Producers { known, wall_clock_ms }) => {
                // Other producers' timestamps give away a gateway clock that is behind.
                let latest_ms =
                    known.iter().map(|producer| producer.last_timestamp_ms).fold(wall_clock_ms, i64::max);
                self.recent = oldest_timestamp_ms > latest_ms.saturating_sub(RECENT_MS);
                match known.iter().find(|producer| producer.id.0 == ticket.producer_id) {
                    Some(ours) if ours.epoch < ticket.epoch.into() => return self.absent(),
                    // A later epoch is the work of the gateway that this one was copied or restored from,
                    // which would not have gone on without delivering these records.
                    ours => {
                        self.is_overtaken |= ours.is_some_and(|ours| ours.epoch > ticket.epoch.into());
                        self.stage = Stage::LogEnd { listed: ours.is_some() };
                    }
                }
            }
            (Stage::LogEnd { listed }, Answer::Offset(end)) => {
                self.stage = Stage::Replication { listed, end }
            }
            (Stage::Replication { end, .. }, Answer::Offset(high_watermark)) if high_watermark < end => {
                return Finding::Pause(now + REPLICATION_PAUSE);
            }
            (Stage::Replication { listed: true, end }, Answer::Offset(_)) => return Finding::Stored(end),
            (Stage::Replication { end, .. }, Answer::Offset(_)) => return self.scan(end, ticket),
            (Stage::Scan { end }, Answer::Batches(headers)) => {
                for header in headers {
                    if (header.producer_id, header.epoch) == (ticket.producer_id, ticket.epoch) {
                        return Finding::Stored(header.end);
                    } else if header.base.0 > ticket.floor {
                        // Compaction has removed whole batches.
                        return self.skip_to(header.base, end, ticket);
                    }
                    ticket.floor = ticket.floor.max(header.end.0);
                    self.searched_bytes += header.size_bytes as u64;
                }
                return self.scan(end, ticket);
            }
            (Stage::Scan { end }, Answer::Deleted) => self.stage = Stage::Start { end },
            (Stage::Scan { end }, Answer::Unreadable) => return self.skip_to(end, end, ticket),
            (Stage::Start { end }, Answer::Offset(start)) if start.0 > ticket.floor => {
                return self.skip_to(start, end, ticket);
            }
            _ => {
                self.restart();
                return Finding::Pause(now + STRAY_LIFE);
            }
        }
        Finding::Nothing
    }

    fn skip_to(&mut self, floor: Offset, end: Offset, ticket: &mut Ticket) -> Finding {
        ticket.floor = floor.0;
        self.has_gap = true;
        self.scan(end, ticket)
    }

    fn scan(&mut self, end: Offset, ticket: &Ticket) -> Finding {
        if ticket.floor >= end.0 {
            return self.absent();
        }
        self.stage = Stage::Scan { end };
        Finding::Nothing
    }

    fn absent(&mut self) -> Finding {
        match self.stray {
            Stray::Dying(death) if self.must_outwait_stray || !self.recent => {
                self.restart();
                Finding::Pause(death)
            }
            _ => {
                self.stage = Stage::Absent;
                Finding::Nothing
            }
        }
    }
}
