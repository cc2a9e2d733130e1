//! What can go wrong, and what then became of the reading.

use core::fmt;

use crate::Refusal;

/// Why a reading was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum QueueError {
    /// The queue has no room until earlier readings are acknowledged.
    Full,
    /// The reading would never fit in the queue, or in a frame.
    TooLarge,
    /// The device's name, its topic and the description of its type do not fit in one frame.
    GreetingTooLarge,
    /// The reading's `Serialize` failed, or did something that postcard cannot encode.
    Unserializable,
}

impl fmt::Display for QueueError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "the queue is full of readings that the gateway has not acknowledged",
            Self::TooLarge => "the reading is too large for the queue or for a frame",
            Self::GreetingTooLarge => "the device's name, topic and type are too long for a frame",
            Self::Unserializable => "the reading cannot be serialized",
        })
    }
}

impl core::error::Error for QueueError {}

/// Why readings were not all acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Error<E> {
    /// The reading was not queued. After any other error it was: do not send it again.
    NotQueued(QueueError),
    /// Patience ran out; this holds the link's last error. The next call tries the queue again.
    TimedOut(Option<E>),
    /// The gateway will not take this device. The next call tries the queue again.
    Refused(Refusal),
    /// The queue is empty, but this many of its readings may or may not be stored: the gateway no
    /// longer knew their session.
    InDoubt(u32),
    /// The connection under an `AsyncLink` has ended. Open it again, and the next call carries on.
    Closed,
    /// The flash under a `Spool` failed. The next call tries again.
    Flash,
}

impl<E> From<QueueError> for Error<E> {
    fn from(error: QueueError) -> Self {
        Self::NotQueued(error)
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NotQueued(error) => error.fmt(f),
            Self::TimedOut(Some(error)) => write!(f, "cannot reach the gateway: {error}"),
            Self::TimedOut(None) => f.write_str("the gateway acknowledges nothing: it is silent or full"),
            Self::Refused(refusal) => write!(f, "the gateway refused the device: {refusal}"),
            Self::InDoubt(count) => {
                write!(f, "the gateway does not know the session, leaving {count} reading(s) in doubt")
            }
            Self::Closed => f.write_str("the connection has ended"),
            Self::Flash => f.write_str("the spool's flash failed"),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> core::error::Error for Error<E> {}

/// What a flush returns once its queue is empty.
pub(crate) fn unless_in_doubt<E>(in_doubt: u32) -> Result<(), Error<E>> {
    if in_doubt == 0 { Ok(()) } else { Err(Error::InDoubt(in_doubt)) }
}
