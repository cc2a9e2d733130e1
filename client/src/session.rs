//! The device's side of a session: numbering, acknowledgements and resends, with no I/O and no clock.

mod bookmark;

use core::marker::PhantomData;

use postcard_schema::Schema;
use serde::Serialize;

pub use self::bookmark::Bookmark;
use crate::queue::{HEADER_BYTES, Queue, Time};
use crate::wire::{
    Frame, FrameWriter, Hello, MAX_FRAME_BYTES, MAX_IN_FLIGHT, MAX_REPLY_BYTES, Readings, Refusal, Reply,
    SESSION_READINGS, Ticket, schema,
};
use crate::{NoKey, Protection, QueueError};

/// The first wait for an answer. Each silence doubles it, [`MAX_DOUBLINGS`] times at most.
const RESEND_AFTER_MS: u32 = 2000;
const MAX_DOUBLINGS: u8 = 4;

/// Whether the gateway knows which session this link carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    MustGreet,
    Greeted,
    Open,
    /// Silent until the deadline, because the gateway is full or has refused.
    Resting,
}

/// Delivers readings of type `T`, given the bytes that arrive and the time.
///
/// `QUEUE` bytes hold the readings that are not yet acknowledged, each taking ten more than its
/// postcard encoding. `FRAME` bytes hold what is being sent. Times are milliseconds on any clock
/// that never goes back.
///
/// ```
/// use dormouse_client::Session;
///
/// # let (boot, now_ms, received) = (1, 0, []);
/// # let mut sent = Vec::new();
/// let mut session = Session::<f32>::new("boiler", "temperatures", boot);
/// session.queue(&61.5, now_ms)?;
///
/// // Whenever a reading is queued, bytes arrive, or `deadline_ms` passes:
/// session.receive(&received, now_ms).expect("the gateway takes this device");
/// while let Some(bytes) = session.transmit(now_ms) {
///     sent.extend_from_slice(bytes);
/// }
/// assert_eq!((session.unacknowledged(), session.deadline_ms()), (1, Some(2000)));
/// # Ok::<(), dormouse_client::QueueError>(())
/// ```
// The order is fixed because a Cortex-M0 reaches the first fields of a struct in one instruction.
#[repr(C)]
pub struct Session<'a, T: ?Sized, const QUEUE: usize = 256, const FRAME: usize = 256, K = NoKey> {
    phase: Phase,
    silences: u8,
    /// Whether a reply has been believed since a driver last asked.
    is_answered: bool,
    /// The number of the oldest queued reading.
    first: u32,
    /// How many of the queued readings have ever been sent.
    sent: u32,
    /// How many had been sent when the latest greeting was.
    sent_before_greeting: u32,
    /// How many have been sent since the latest greeting or silence, and the bytes that they take.
    cursor: u32,
    cursor_bytes: usize,
    /// How many were given up, and have not been reported.
    in_doubt: u32,
    boot: u32,
    greetings: u32,
    /// The salt of an answer to the latest greeting.
    answer_salt: u32,
    deadline_ms: Option<u64>,
    device: &'a str,
    topic: &'a str,
    schema: &'static [u8],
    ticket: Option<Ticket>,
    incoming: heapless::Vec<u8, MAX_REPLY_BYTES>,
    queue: Queue<QUEUE>,
    outgoing: [u8; FRAME],
    protection: K,
    reading: PhantomData<fn(&T)>,
}

impl<'a, T: Serialize + Schema + ?Sized, const QUEUE: usize, const FRAME: usize>
    Session<'a, T, QUEUE, FRAME>
{
    /// Prepares to send to `topic` as `device`. Nothing is sent until there is a reading.
    ///
    /// `boot` must differ from one start of the device to the next, as a counter or a random number
    /// does, if the link can repeat an old frame. TCP and a serial line cannot, so any value will do.
    // Out of line, so that it is built in place and not copied.
    #[inline(never)]
    pub const fn new(device: &'a str, topic: &'a str, boot: u32) -> Self {
        const {
            assert!(FRAME <= MAX_FRAME_BYTES, "FRAME is larger than a gateway takes");
            assert!(QUEUE > HEADER_BYTES, "QUEUE is too small for any reading");
            assert!(QUEUE / HEADER_BYTES <= MAX_IN_FLIGHT as usize, "QUEUE holds more than may be in flight");
            assert!(
                Hello::OVERHEAD_BYTES + schema::of::<T>().len() < Self::MAX_BODY_BYTES,
                "FRAME is too small for the description of this reading's type"
            );
        }
        Self {
            phase: Phase::MustGreet,
            silences: 0,
            is_answered: false,
            first: 0,
            sent: 0,
            sent_before_greeting: 0,
            cursor: 0,
            cursor_bytes: 0,
            in_doubt: 0,
            boot,
            greetings: 0,
            answer_salt: 0,
            deadline_ms: None,
            device,
            topic,
            schema: schema::of::<T>(),
            ticket: None,
            incoming: heapless::Vec::new(),
            queue: Queue::new(),
            outgoing: [0; FRAME],
            protection: NoKey,
            reading: PhantomData,
        }
    }

    /// Makes a new session seal its frames with `key`, which `dormouse devices add` prints.
    ///
    /// `boot` must never repeat under one key, or the cipher protects nothing. Take it from a counter
    /// in flash that is raised before this call, or from a true random source. It replaces the other `boot`.
    ///
    /// # Panics
    /// If a reading has been queued.
    #[cfg(feature = "keys")]
    pub fn with_key(self, key: &[u8; 16], boot: u64) -> Session<'a, T, QUEUE, FRAME, crate::Keyed> {
        Session {
            phase: self.phase,
            silences: self.silences,
            is_answered: self.is_answered,
            first: self.first,
            sent: self.sent,
            sent_before_greeting: self.sent_before_greeting,
            cursor: self.cursor,
            cursor_bytes: self.cursor_bytes,
            in_doubt: self.in_doubt,
            boot: boot as u32,
            greetings: self.greetings,
            answer_salt: self.answer_salt,
            deadline_ms: self.deadline_ms,
            device: self.device,
            topic: self.topic,
            schema: self.schema,
            ticket: self.ticket,
            incoming: self.incoming,
            // What was queued in the clear might not fit in a sealed frame.
            queue: {
                assert!(self.queue.len() == 0, "a key is given before the first reading");
                self.queue
            },
            outgoing: self.outgoing,
            protection: crate::Keyed::new(key, boot),
            reading: PhantomData,
        }
    }
}

impl<const QUEUE: usize, const FRAME: usize> Session<'_, [u8], QUEUE, FRAME> {
    /// Has each reading of a new session stored as it is, not as JSON.
    pub const fn raw(mut self) -> Self {
        self.schema = &[];
        self
    }
}

impl<T: Serialize + Schema + ?Sized, const QUEUE: usize, const FRAME: usize, K: Protection>
    Session<'_, T, QUEUE, FRAME, K>
{
    const MAX_BODY_BYTES: usize = FrameWriter::max_body_bytes(FRAME);

    /// Queues a reading taken at `now_ms`. The gateway works out its time from its age.
    pub fn queue(&mut self, reading: &T, now_ms: u64) -> Result<(), QueueError> {
        self.push(reading, Time::Monotonic, now_ms)
    }

    /// Queues a reading taken at `unix_ms`, by a clock that knows the date.
    pub fn queue_at(&mut self, reading: &T, unix_ms: u64) -> Result<(), QueueError> {
        self.push(reading, Time::Unix, unix_ms)
    }

    /// How many readings are in the queue. They leave it oldest first.
    pub fn unacknowledged(&self) -> u32 {
        self.queue.len()
    }

    /// How many readings have left the queue unacknowledged since the last call.
    ///
    /// This happens when a gateway no longer knows the session, and so cannot say whether it stored
    /// what was in flight. Sending those again might double them.
    pub fn take_in_doubt(&mut self) -> u32 {
        core::mem::take(&mut self.in_doubt)
    }

    /// When to call [`transmit`](Self::transmit) if nothing else happens first.
    pub fn deadline_ms(&self) -> Option<u64> {
        self.deadline_ms
    }

    /// Notes that the link broke, or was off during a sleep, so that whatever is sent next starts with a greeting.
    pub fn link_lost(&mut self) {
        self.incoming.clear();
        if self.phase != Phase::Resting {
            self.enter(Phase::MustGreet);
        }
    }

    /// Returns whole frames to send. Call it until it returns `None`.
    pub fn transmit(&mut self, now_ms: u64) -> Option<&[u8]> {
        if self.deadline_ms.is_some_and(|deadline_ms| now_ms >= deadline_ms) {
            // One silence is most likely a lost frame; more suggest a gateway that has restarted.
            let resend = self.phase == Phase::Open && self.silences == 0;
            self.enter(if resend { Phase::Open } else { Phase::MustGreet });
            self.silences = MAX_DOUBLINGS.min(self.silences + 1);
            (self.cursor, self.cursor_bytes) = (0, 0);
        }
        if self.queue.len() == 0 || self.phase == Phase::Resting {
            return None;
        }
        self.deadline_ms.get_or_insert(now_ms + u64::from(RESEND_AFTER_MS << self.silences));

        let mut out = FrameWriter::new(&mut self.outgoing);
        if self.phase == Phase::MustGreet {
            self.greetings = self.greetings.wrapping_add(1);
            out.delimit();
            self.protection.begin(&mut out, Some(self.device));
            let resume = self.ticket.as_ref().map(|ticket| (ticket, self.first, self.sent > 0));
            Hello::begin(&mut out, self.boot, self.greetings, resume);
            Hello::describe(&mut out, self.device, self.topic, self.schema);
            self.protection.end(&mut out, 0, None);
            self.answer_salt = out.finish(0);
            self.phase = Phase::Greeted;
            self.sent_before_greeting = self.sent;
            (self.cursor, self.cursor_bytes) = (0, 0);
        }
        // With nothing in doubt, readings follow the greeting at once and one round trip does for both.
        if let Some(ticket) = &self.ticket
            && (self.phase == Phase::Open || self.sent_before_greeting == 0)
        {
            let start = self.cursor;
            self.protection.begin(&mut out, None);
            Readings::begin(&mut out, self.first + start);
            while self.cursor < self.queue.len().min(SESSION_READINGS - self.first)
                && out.has_room(
                    K::OVERHEAD_BYTES + Readings::OVERHEAD_BYTES - 2
                        + self.queue.payload_bytes(self.cursor_bytes),
                )
            {
                self.cursor_bytes = self.queue.write(self.cursor_bytes, now_ms, &mut out);
                self.cursor += 1;
            }
            if self.cursor > start {
                let salt = ticket.salt().wrapping_add(self.first + start);
                self.protection.end(&mut out, salt, Some(ticket));
                out.finish(salt);
                self.sent = self.sent.max(self.cursor);
            }
        }
        Some(out.into_bytes()).filter(|bytes| !bytes.is_empty())
    }

    /// Takes bytes from the gateway, cut anywhere. Noise and stale frames are ignored.
    ///
    /// After a refusal the readings stay queued, and the session asks again at its deadline.
    pub fn receive(&mut self, bytes: &[u8], now_ms: u64) -> Result<(), Refusal> {
        let mut outcome = Ok(());
        for &byte in bytes {
            if byte != 0 {
                // What overflows is no reply, and its check will fail.
                let _ = self.incoming.push(byte);
                continue;
            }
            let frame = Frame::open(&mut self.incoming).and_then(|frame| self.protection.open(frame));
            if let Some(frame) = frame
                && let Some(reply) = Reply::<&[u8; 24]>::parse(frame.body)
            {
                let salt = frame.salt;
                let answers = self.phase == Phase::Greeted && salt == self.answer_salt;
                let mut is_believed = true;
                match reply {
                    Reply::Welcome { ticket, stored } if answers => {
                        // Byte by byte, since `memcpy` is a tenth of the client's size.
                        let kept = self.ticket.get_or_insert(Ticket([0; 24]));
                        kept.0
                            .iter_mut()
                            .zip(ticket)
                            .for_each(|(kept, &byte)| *kept = core::hint::black_box(byte));
                        self.enter(Phase::Open);
                        self.acknowledge(stored);
                    }
                    Reply::Ack { stored }
                        if self.ticket.as_ref().is_some_and(|ticket| ticket.salt() == salt) =>
                    {
                        self.acknowledge(stored);
                    }
                    Reply::Refused(Refusal::UnknownSession) if answers => {
                        self.end_session(self.sent_before_greeting)
                    }
                    Reply::Refused(refusal) if answers => {
                        (self.phase, outcome) = (Phase::Resting, Err(refusal))
                    }
                    Reply::Wait { ms } if salt == 0 => {
                        self.phase = Phase::Resting;
                        self.deadline_ms = Some(now_ms + u64::from(ms));
                    }
                    Reply::Greet if salt == 0 && self.phase == Phase::Open => self.enter(Phase::MustGreet),
                    _ => is_believed = false,
                }
                self.is_answered |= is_believed;
            }
            self.incoming.clear();
        }
        outcome
    }

    /// Whether a gateway has answered since the last call. Noise and echoes do not count.
    pub(crate) fn take_answered(&mut self) -> bool {
        core::mem::take(&mut self.is_answered)
    }

    pub(crate) fn push<R: Serialize + ?Sized>(
        &mut self,
        reading: &R,
        time: Time,
        ms: u64,
    ) -> Result<(), QueueError> {
        self.queue.push(reading, time, ms, self.max_payload_bytes()?)
    }

    pub(crate) fn max_payload_bytes(&self) -> Result<usize, QueueError> {
        let described_bytes = self.device.len() + self.topic.len() + self.schema.len();
        if K::greeting_overhead_bytes(self.device) + Hello::OVERHEAD_BYTES + described_bytes
            > Self::MAX_BODY_BYTES
        {
            return Err(QueueError::GreetingTooLarge);
        }
        Ok((QUEUE - HEADER_BYTES).min(Self::MAX_BODY_BYTES - K::OVERHEAD_BYTES - Readings::OVERHEAD_BYTES))
    }

    #[cfg(feature = "async")]
    pub(crate) fn outgoing(&self) -> &[u8] {
        &self.outgoing
    }

    /// The ticket, and the number of the oldest queued reading.
    #[cfg(feature = "spool")]
    pub(crate) fn standing(&self) -> Option<(Ticket, u32)> {
        Some((self.ticket?, self.first))
    }

    /// Takes up where an earlier boot stood, which may have sent all that is queued.
    #[cfg(feature = "spool")]
    pub(crate) fn restore(&mut self, ticket: Ticket, first: u32) {
        (self.ticket, self.first, self.sent) = (Some(ticket), first, self.queue.len());
    }

    /// Differs if readings mean something else, or if more or fewer can be queued.
    #[cfg(feature = "spool")]
    pub(crate) fn fingerprint(&self) -> u32 {
        let sizes = (QUEUE as u32) << 12 | (FRAME - K::OVERHEAD_BYTES) as u32;
        crate::wire::crc32(self.schema) ^ sizes
    }

    fn acknowledge(&mut self, stored: u32) {
        let count = stored.saturating_sub(self.first);
        if count > self.sent {
            // Someone else wrote under this ticket, as when a gateway restored from a backup grants it twice.
            self.end_session(self.sent);
        } else if count > 0 {
            self.remove(count);
            self.silences = 0;
            self.enter(Phase::Open);
            if self.first == SESSION_READINGS {
                self.end_session(0);
            }
        }
    }

    /// Gives up the oldest `in_doubt` readings. The others are known not to be stored, and start anew.
    fn end_session(&mut self, in_doubt: u32) {
        self.remove(in_doubt);
        self.in_doubt = self.in_doubt.saturating_add(in_doubt);
        (self.ticket, self.first, self.sent) = (None, 0, 0);
        self.enter(Phase::MustGreet);
    }

    fn remove(&mut self, count: u32) {
        self.cursor_bytes = self.cursor_bytes.saturating_sub(self.queue.pop(count));
        self.first += count;
        self.sent -= count;
        self.cursor = self.cursor.saturating_sub(count);
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.deadline_ms = None;
    }
}

#[cfg(test)]
mod tests;
