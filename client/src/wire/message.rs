//! The messages that frames carry.

use super::frame::{Frame, FrameWriter, crc32};
use super::{MAX_DEVICE_NAME_BYTES, MAX_IN_FLIGHT, VERSION};

const HELLO: u8 = 1;
const WELCOME: u8 = 2;
const REFUSED: u8 = 3;
const ACK: u8 = 4;
const WAIT: u8 = 5;
const GREET: u8 = 6;
/// Set in the first two bytes of [`Readings`], above the low bits of the first reading's number.
const READINGS: u16 = 0x8000;

/// Names a session. The first eight bytes name the cluster; the rest is the gateway's own affair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub [u8; 24]);

impl Ticket {
    /// The salt of this session's frames.
    pub fn salt(&self) -> u32 {
        crc32(&self.0)
    }
}

impl From<&[u8; 24]> for Ticket {
    fn from(bytes: &[u8; 24]) -> Self {
        Self(*bytes)
    }
}

/// A device introduces itself, to open a session or to carry one on over this link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello<'a> {
    /// Differs between boots of the device, so that an answer to an earlier boot is not believed.
    pub boot: u32,
    /// Differs between the greetings of one boot, for the same reason.
    pub attempt: u32,
    /// The session to carry on, or `None` to ask for a new one.
    pub resume: Option<Resume>,
    /// The device's name.
    pub device: &'a str,
    /// The topic for its readings.
    pub topic: &'a str,
    /// The type of its readings, as [`schema`](super::schema) describes it.
    pub schema: &'a [u8],
}

/// Where a device stands in its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resume {
    /// The session.
    pub ticket: Ticket,
    /// The number of the first reading that has not been acknowledged.
    pub first: u32,
    /// Whether that reading was sent before this greeting, and so may be stored already.
    pub in_doubt: bool,
}

impl<'a> Hello<'a> {
    /// The most that a greeting's body holds beside its names and schema.
    pub(crate) const OVERHEAD_BYTES: usize = 45;

    /// Writes the frame, and returns the salt that its answer will have.
    pub fn write(&self, out: &mut FrameWriter) -> u32 {
        out.delimit();
        let resume = self.resume.as_ref().map(|resume| (&resume.ticket, resume.first, resume.in_doubt));
        Self::begin(out, self.boot, self.attempt, resume);
        Self::describe(out, self.device, self.topic, self.schema);
        out.finish(0)
    }

    /// The first half of the body. A session writes it from its own fields, which saves copying them.
    pub(crate) fn begin(
        out: &mut FrameWriter,
        boot: u32,
        attempt: u32,
        resume: Option<(&Ticket, u32, bool)>,
    ) {
        out.bytes(&[HELLO, VERSION]);
        out.u32(boot);
        out.u32(attempt);
        match resume {
            None => out.byte(0),
            Some((ticket, first, in_doubt)) => {
                out.byte(1 + u8::from(in_doubt));
                out.bytes(&ticket.0);
                out.u32(first);
            }
        }
    }

    /// The second half.
    pub(crate) fn describe(out: &mut FrameWriter, device: &str, topic: &str, schema: &[u8]) {
        out.prefixed(device.as_bytes());
        out.prefixed(topic.as_bytes());
        out.prefixed(schema);
    }

    /// Returns `None` unless `frame` is an intact greeting.
    pub fn parse(frame: &'a Frame) -> Option<Result<Self, Refusal>> {
        match &*frame.body {
            _ if frame.salt != 0 => None,
            [HELLO, VERSION, fields @ ..] => Some(Self::parse_fields(fields).ok_or(Refusal::Malformed)),
            [HELLO, ..] => Some(Err(Refusal::Version)),
            _ => None,
        }
    }

    fn parse_fields(fields: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(fields);
        let (boot, attempt) = (reader.u32()?, reader.u32()?);
        let resume = match *reader.array()? {
            [0] => None,
            [state @ (1 | 2)] => {
                Some(Resume { ticket: reader.array()?.into(), first: reader.u32()?, in_doubt: state == 2 })
            }
            _ => return None,
        };
        let (device, topic, schema) = postcard::from_bytes(reader.0).ok()?;
        Some(Self { boot, attempt, resume, device, topic, schema })
    }
}

/// When a reading was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stamp {
    /// This many milliseconds before its frame was sent.
    AgeMs(u64),
    /// At this many milliseconds after 1970 began, by the device's own clock.
    UnixMs(u64),
    /// Before a reset of a device that does not know the date.
    Unknown,
}

/// One reading in a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    /// When it was taken.
    pub stamp: Stamp,
    /// Its value, in postcard.
    pub payload: &'a [u8],
}

/// Consecutive readings of one session; iterating yields them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Readings<'a> {
    /// The number of the reading that comes next.
    pub number: u32,
    entries: &'a [u8],
}

impl<'a> Readings<'a> {
    /// The most that a body of one reading holds beside the payload.
    pub(crate) const OVERHEAD_BYTES: usize = 14;

    /// Whether `frame` claims to hold readings, of any session.
    pub fn claimed_by(frame: &Frame) -> bool {
        frame.body.first_chunk().is_some_and(|header| u16::from_be_bytes(*header) & READINGS != 0)
    }

    /// Returns `None` unless `frame` is intact, is of the session with `salt`, and starts near `expected`.
    pub fn parse(frame: &'a Frame, salt: u32, expected: u32) -> Option<Self> {
        let (header, entries) = frame.body.split_first_chunk()?;
        let number = frame.salt.wrapping_sub(salt);
        // The header's bits and the distance together leave one number, so all 32 bits are checked.
        let near = number.wrapping_sub(expected).wrapping_add(MAX_IN_FLIGHT) < 2 * MAX_IN_FLIGHT;
        if !near || *header != Self::header(number) {
            return None;
        }
        let mut walked = Self { number, entries };
        walked.by_ref().count();
        walked.entries.is_empty().then_some(Self { number, entries })
    }

    pub(crate) fn begin(out: &mut FrameWriter, number: u32) {
        out.bytes(&Self::header(number));
    }

    /// Starts a reading; its payload follows.
    pub(crate) fn begin_entry(out: &mut FrameWriter, stamp: Stamp, payload_bytes: usize) {
        let (clock, ms) = match stamp {
            Stamp::AgeMs(ms) => (0, ms),
            Stamp::UnixMs(ms) => (1, ms),
            Stamp::Unknown => (2, 0),
        };
        out.varint((payload_bytes << 2 | clock) as u64);
        out.varint(ms);
    }

    fn header(number: u32) -> [u8; 2] {
        (number as u16 | READINGS).to_be_bytes()
    }
}

impl<'a> Iterator for Readings<'a> {
    type Item = Entry<'a>;

    fn next(&mut self) -> Option<Entry<'a>> {
        let ((header, ms), rest) = postcard::take_from_bytes::<(u16, u64)>(self.entries).ok()?;
        let stamp = match header & 3 {
            0 => Stamp::AgeMs(ms),
            1 => Stamp::UnixMs(ms),
            2 => Stamp::Unknown,
            _ => return None,
        };
        let (payload, rest) = rest.split_at_checked(usize::from(header >> 2))?;
        self.entries = rest;
        self.number = self.number.wrapping_add(1);
        Some(Entry { stamp, payload })
    }
}

/// Why a gateway turned a greeting down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Refusal {
    /// A reason that this version does not know.
    Other = 0,
    /// The gateway does not speak the device's version of the format.
    Version = 1,
    /// The greeting does not follow the format.
    Malformed = 2,
    /// The gateway cannot carry the session on. The client opens a new one by itself.
    UnknownSession = 3,
    /// The device's name is empty, too long, or has control characters.
    DeviceName = 4,
    /// The topic's name is not legal, or devices may not write to it, or it cannot be created.
    Topic = 5,
    /// The type of the readings is malformed, or past a limit.
    Schema = 6,
    /// The device needs a key, or its key is not the one that the gateway has for its name.
    Key = 7,
}

impl Refusal {
    fn from_code(code: u8) -> Self {
        match code {
            1 => Self::Version,
            2 => Self::Malformed,
            3 => Self::UnknownSession,
            4 => Self::DeviceName,
            5 => Self::Topic,
            6 => Self::Schema,
            7 => Self::Key,
            _ => Self::Other,
        }
    }
}

impl core::fmt::Display for Refusal {
    fn fmt(&self, f: &mut core::fmt::Formatter) -> core::fmt::Result {
        f.write_str(match self {
            Self::Other => "its log has the reason",
            Self::Version => "it does not speak this version of the device format",
            Self::Malformed => "the greeting is malformed",
            Self::UnknownSession => "it does not know this session",
            Self::DeviceName => {
                return write!(
                    f,
                    "a name takes 1 to {MAX_DEVICE_NAME_BYTES} bytes and no control characters"
                );
            }
            Self::Topic => "the topic is illegal, reserved or cannot be created",
            Self::Schema => "the type of the readings is not supported",
            Self::Key => "its key is missing or wrong",
        })
    }
}

/// What a gateway says to a device. Firmware borrows the ticket, as `&[u8; 24]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply<T = Ticket> {
    /// The answer to a greeting: this link now carries the session.
    Welcome {
        /// The session.
        ticket: T,
        /// Every reading with a lower number is flushed.
        stored: u32,
    },
    /// The other answer to a greeting.
    Refused(Refusal),
    /// The answer to readings.
    Ack {
        /// Every reading with a lower number is flushed.
        stored: u32,
    },
    /// The gateway can store nothing now: be silent, then greet it.
    Wait {
        /// For how long.
        ms: u32,
    },
    /// Readings came that are not of the session on this link: greet the gateway.
    Greet,
}

impl Reply {
    /// Writes the frame.
    pub fn write(&self, out: &mut FrameWriter, salt: u32) {
        self.write_body(out);
        out.finish(salt);
    }

    /// Writes the body alone, for an envelope.
    pub fn write_body(&self, out: &mut FrameWriter) {
        match *self {
            Self::Welcome { ticket, stored } => {
                out.byte(WELCOME);
                out.bytes(&ticket.0);
                out.u32(stored);
            }
            Self::Refused(refusal) => out.bytes(&[REFUSED, refusal as u8]),
            Self::Ack { stored } => {
                out.byte(ACK);
                out.u32(stored);
            }
            Self::Wait { ms } => {
                out.byte(WAIT);
                out.u32(ms);
            }
            Self::Greet => out.byte(GREET),
        }
    }
}

impl<'a, T: From<&'a [u8; 24]>> Reply<T> {
    /// Reads a frame's body; the caller checks its salt. Bytes after the known fields are ignored.
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(body);
        Some(match reader.array()? {
            [WELCOME] => Self::Welcome { ticket: reader.array()?.into(), stored: reader.u32()? },
            [REFUSED] => Self::Refused(Refusal::from_code(*reader.0.first()?)),
            [ACK] => Self::Ack { stored: reader.u32()? },
            [WAIT] => Self::Wait { ms: reader.u32()? },
            [GREET] => Self::Greet,
            _ => return None,
        })
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn array<const N: usize>(&mut self) -> Option<&'a [u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(bytes)
    }

    #[inline(never)]
    fn u32(&mut self) -> Option<u32> {
        self.array().copied().map(u32::from_le_bytes)
    }
}
