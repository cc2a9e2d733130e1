//! The gateway's end of one link to a device: frames and the time go in, and a reply comes out.

use std::fmt::Display;
use std::time::Instant;

use dormouse_base::{Grant, throttled};
use dormouse_client::wire::{
    Frame, FrameWriter, Hello, MAX_DEVICE_NAME_BYTES, MAX_REPLY_BYTES, Readings, Refusal, Reply,
    SESSION_READINGS,
};
use dormouse_node::{Error, Node};

use super::convert::{Converter, WORKSPACE_BYTES};
use super::ledger::Ledger;
use crate::dead_letters::DEAD_LETTERS;

/// How long a device is told to wait when nothing can be stored.
const WAIT_MS: u32 = 5000;

/// Serves whichever session was last greeted on it. Several links may serve one session at once.
pub(crate) struct Link {
    node: Node,
    session: Option<Session>,
    owed: Owed,
}

struct Session {
    ledger: Ledger,
    salt: u32,
    converter: Converter,
    _memory: Grant,
}

/// The one reply that answers all the frames since the last.
#[derive(Clone, Copy)]
enum Owed {
    Nothing,
    Ack,
    /// It acknowledges too.
    Welcome {
        salt: u32,
    },
    Ready {
        reply: Reply,
        salt: u32,
    },
}

impl Owed {
    const GREET: Self = Self::Ready { reply: Reply::Greet, salt: 0 };
    const WAIT: Self = Self::Ready { reply: Reply::Wait { ms: WAIT_MS }, salt: 0 };
}

/// Why a greeting opened no session.
enum Declined {
    Refused(Refusal),
    NotNow,
}

impl Link {
    pub(crate) fn new(node: Node) -> Self {
        Self { node, session: None, owed: Owed::Nothing }
    }

    /// Whether a device has been welcomed.
    pub(crate) fn is_open(&self) -> bool {
        self.session.is_some()
    }

    /// Takes whole frames that arrived at `now_ms`, Unix time, and writes the readings that are new.
    pub(crate) async fn receive(&mut self, frames: &mut [u8], now_ms: i64) {
        for frame in frames.split_mut(|&byte| byte == 0).filter_map(Frame::open) {
            if let Some(hello) = Hello::parse(&frame) {
                self.session = None;
                // Boxed, so that every connection need not have room for what happens once.
                self.owed = match Box::pin(self.greet(hello)).await {
                    Ok(()) => Owed::Welcome { salt: frame.crc },
                    Err(Declined::Refused(why)) => {
                        Owed::Ready { reply: Reply::Refused(why), salt: frame.crc }
                    }
                    Err(Declined::NotNow) => Owed::WAIT,
                };
            } else if Readings::claimed_by(&frame) {
                match (self.store(&frame, now_ms).await, self.owed) {
                    (Err(error), _) => self.owed = self.fail(&error),
                    (Ok(false), Owed::Nothing | Owed::Ack) => self.owed = Owed::GREET,
                    (Ok(true), Owed::Nothing) => self.owed = Owed::Ack,
                    (Ok(_), _) => {}
                }
            }
        }
    }

    /// Waits until what was received is flushed, and returns the bytes to send, if any.
    pub(crate) async fn reply<'a>(
        &mut self,
        flush_by: Instant,
        buffer: &'a mut [u8; MAX_REPLY_BYTES],
    ) -> &'a [u8] {
        let mut owed = std::mem::replace(&mut self.owed, Owed::Nothing);
        if let (Owed::Ack | Owed::Welcome { .. }, Some(session)) = (owed, &mut self.session) {
            let ticket = session.ledger.ticket();
            owed = match (session.ledger.flush(&self.node, flush_by).await, owed) {
                (Ok(stored), Owed::Welcome { salt }) => {
                    Owed::Ready { reply: Reply::Welcome { ticket, stored }, salt }
                }
                (Ok(stored), _) => Owed::Ready { reply: Reply::Ack { stored }, salt: session.salt },
                (Err(error), _) => self.fail(&error),
            };
        }
        let mut out = FrameWriter::new(buffer);
        if let Owed::Ready { reply, salt } = owed {
            reply.write(&mut out, salt);
        }
        out.into_bytes()
    }

    async fn greet(&mut self, hello: Result<Hello<'_>, Refusal>) -> Result<(), Declined> {
        let hello = hello.map_err(|why| {
            throttled!(Warn, "refused a device: {why}");
            Declined::Refused(why)
        })?;
        let Hello { device, topic, .. } = hello;
        let refuse = |why, cause: &dyn Display| {
            throttled!(Warn, "refused device {device:?}, sending to {topic:?}: {cause}");
            Declined::Refused(why)
        };
        let postpone = |cause: &dyn Display| {
            throttled!(Warn, "told device {device:?} to wait: {cause}");
            Declined::NotNow
        };
        if !(1..=MAX_DEVICE_NAME_BYTES).contains(&device.len()) || device.contains(char::is_control) {
            return Err(refuse(Refusal::DeviceName, &Refusal::DeviceName));
        }
        if topic == DEAD_LETTERS || topic.starts_with("__") {
            return Err(refuse(Refusal::Topic, &"that topic is reserved"));
        }
        let converter = Converter::new(&hello, self.node.gateway_name())
            .map_err(|cause| refuse(Refusal::Schema, &cause))?;
        let memory = self.node.memory().sessions.try_take(converter.size_bytes());
        let memory = memory.ok_or_else(|| postpone(&"the memory budget has no room for it"))?;
        let ledger = match hello.resume {
            Some(resume) => Ledger::resume(&self.node, &hello, resume).await,
            None => Ledger::open(&self.node, &hello).await.map(Ok),
        };
        let ledger = match ledger {
            Ok(Ok(ledger)) => ledger,
            Ok(Err(cause)) => {
                throttled!(Warn, "device {device:?} must open a new session: {cause}");
                return Err(Declined::Refused(Refusal::UnknownSession));
            }
            Err(Error::Refused(cause)) => return Err(refuse(Refusal::Topic, &cause)),
            Err(cause) => return Err(postpone(&cause)),
        };
        self.session = Some(Session { salt: ledger.ticket().salt(), ledger, converter, _memory: memory });
        Ok(())
    }

    /// Returns whether the frame was of this link's session.
    async fn store(&mut self, frame: &Frame<'_>, now_ms: i64) -> Result<bool, Error> {
        let (node, Some(Session { ledger, salt, converter, .. })) = (&self.node, &mut self.session) else {
            return Ok(false);
        };
        let Some(mut readings) = Readings::parse(frame, *salt, ledger.written()) else { return Ok(false) };
        let end = readings.number.saturating_add(readings.clone().count() as u32);
        if end > SESSION_READINGS {
            return Ok(false);
        }
        loop {
            let mut workspace = node.memory().for_request(WORKSPACE_BYTES).await;
            ledger.catch_up(node).await?;
            let first = ledger.written();
            while readings.number < first && readings.next().is_some() {}
            if readings.number == first
                && let Some((destination, batch)) = converter.batch(readings.clone(), now_ms)
            {
                workspace.shrink_to(batch.size_bytes());
                ledger.append(node, destination, batch).await?;
            }
            // After a gap nothing can be stored, and the device will send it all again.
            if !(readings.number..end).contains(&ledger.written()) {
                return Ok(true);
            }
            // One frame can make many batches; other devices get their turn between them.
            drop(workspace);
            smol::future::yield_now().await;
        }
    }

    /// Lets the session go, so that the device's next greeting finds out afresh what is stored.
    fn fail(&mut self, error: &Error) -> Owed {
        self.session = None;
        if matches!(error, Error::Deleted) {
            return Owed::GREET;
        }
        throttled!(Warn, "told a device to wait: {error}");
        Owed::WAIT
    }
}
