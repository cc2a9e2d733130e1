//! The gateway's end of one link to a device: frames go in, and a reply comes out.

use std::fmt::Display;
use std::rc::Rc;
use std::time::Instant;

use dormouse_base::{Grant, Now, throttled};
use dormouse_client::wire::seal::{self, Key, Kind, Nonce};
use dormouse_client::wire::{
    Frame, FrameWriter, Hello, MAX_DEVICE_NAME_BYTES, MAX_FRAME_BYTES, MAX_REPLY_BYTES, Readings, Refusal,
    Reply, SESSION_READINGS,
};
use dormouse_node::{DEAD_LETTERS, Error, MAX_PARTITIONS, MAX_TOPICS, Node};

use super::convert::{BATCH_JSON_BYTES, Converter, WORKSPACE_BYTES};
use super::keys::KeyBytes;
use super::ledger::Ledger;
use super::tickets::Tickets;
use super::{Bridge, take_room};

/// How long a device is told to wait when nothing can be stored.
const WAIT_MS: u32 = 5000;

/// What [`Link::receive`] may need beside the frames and its workspace. Its caller charges that to the budget.
pub(super) const RECEIVE_BYTES: usize = 4 << 10;

/// Which devices a link takes. A name that has a key must use it on any link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Those with no key too.
    Anyone,
    /// Only those with a key.
    KeysOnly,
}

/// Serves whichever session was last greeted on it. Several links may serve one session at once.
pub(super) struct Link {
    bridge: Rc<Bridge>,
    admission: Admission,
    /// Present if the last greeting that was believed was sealed.
    sealing: Option<Box<Sealing>>,
    session: Option<Session>,
    owed: Owed,
    has_stored: bool,
}

struct Sealing {
    key: KeyBytes,
    greeting: Nonce,
}

struct Session {
    ledger: Ledger,
    salt: u32,
    /// How the keys stood when this device's was last checked.
    key_changes: u32,
    device: Rc<str>,
    converter: Rc<Converter>,
    _memory: Grant,
}

/// The one reply that answers all the frames since the last. A number is the salt of the greeting that it answers.
#[derive(Clone, Copy)]
enum Owed {
    Nothing,
    Ack,
    /// It acknowledges too.
    Welcome(u32),
    Refused(Refusal, u32),
    Wait,
    Greet,
}

/// Why a greeting opened no session.
enum Declined {
    Refused(Refusal),
    NotNow,
}

pub(super) fn is_device_name(name: &str) -> bool {
    (1..=MAX_DEVICE_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control)
}

impl Link {
    pub(super) fn new(bridge: Rc<Bridge>, admission: Admission) -> Self {
        Self { bridge, admission, sealing: None, session: None, owed: Owed::Nothing, has_stored: false }
    }

    pub(super) fn bridge(&self) -> &Bridge {
        &self.bridge
    }

    pub(super) fn node(&self) -> &Node {
        &self.bridge.node
    }

    /// Whether a device has been welcomed.
    pub(super) fn is_open(&self) -> bool {
        self.session.is_some()
    }

    /// Whether a device is known to be there. A welcome does not show that, since its greeting may be a recording.
    pub(super) fn is_proven(&self) -> bool {
        self.is_open() && self.has_stored
    }

    /// Takes whole frames that have just arrived, and writes the readings that are new, to be flushed by `flush_by`.
    /// Returns whether there were any frames of readings.
    pub(super) async fn receive(&mut self, frames: &mut [u8], flush_by: Instant) -> bool {
        let (now, mut had_readings, mut turn_bytes) = (self.node().clock().now(), false, 0);
        let frames = frames.split_mut(|&byte| byte == 0).filter(|frame| frame.len() < MAX_FRAME_BYTES);
        for frame in frames.filter_map(Frame::open) {
            if Readings::claimed_by(&frame) || Kind::Readings.claimed_by(&frame) {
                had_readings = true;
                match (self.store(frame, now, &mut turn_bytes).await, self.owed) {
                    (Err(error), _) => self.owed = self.fail(&error),
                    (Ok(false), Owed::Nothing | Owed::Ack) => self.owed = Owed::Greet,
                    (Ok(true), Owed::Nothing) => self.owed = Owed::Ack,
                    (Ok(_), _) => {}
                }
                if turn_bytes >= BATCH_JSON_BYTES {
                    turn_bytes = 0;
                    smol::future::yield_now().await;
                }
            } else if Hello::parse(&frame).is_some() || Kind::Hello.claimed_by(&frame) && frame.salt == 0 {
                let salt = frame.crc;
                // Boxed, so that every connection need not have room for what happens once.
                self.owed = match Box::pin(self.greet(frame)).await {
                    Ok(()) => Owed::Welcome(salt),
                    Err(Declined::Refused(why)) => Owed::Refused(why, salt),
                    Err(Declined::NotNow) => Owed::Wait,
                };
                // A greeting is dear, and one read can hold hundreds.
                smol::future::yield_now().await;
            }
        }
        if self.session.as_ref().is_some_and(|session| !session.ledger.is_flushed()) {
            self.node().commit_by(flush_by);
        }
        had_readings
    }

    /// Waits until what was received is flushed.
    pub(super) async fn flushed(&mut self) {
        if let (Owed::Ack | Owed::Welcome(_), Some(session)) = (self.owed, &mut self.session)
            && let Err(error) = session.ledger.flush().await
        {
            self.owed = self.fail(&error);
        }
    }

    pub(super) fn owes_reply(&self) -> bool {
        !matches!(self.owed, Owed::Nothing)
    }

    /// The bytes to send, if any. It follows [`flushed`](Self::flushed).
    pub(super) fn reply<'a>(&mut self, buffer: &'a mut [u8; MAX_REPLY_BYTES]) -> &'a [u8] {
        let session = self.session.as_ref().filter(|session| session.ledger.is_flushed());
        let (reply, salt) = match (std::mem::replace(&mut self.owed, Owed::Nothing), session) {
            (Owed::Nothing, _) => return &[],
            (Owed::Ack, Some(Session { ledger, salt, .. })) => {
                (Reply::Ack { stored: ledger.written() }, *salt)
            }
            (Owed::Welcome(salt), Some(Session { ledger, .. })) => {
                (Reply::Welcome { ticket: ledger.ticket(), stored: ledger.written() }, salt)
            }
            (Owed::Refused(why, salt), _) => (Reply::Refused(why), salt),
            (Owed::Wait, _) => (Reply::Wait { ms: WAIT_MS }, 0),
            (Owed::Greet | Owed::Ack | Owed::Welcome(_), _) => (Reply::Greet, 0),
        };
        let mut out = FrameWriter::new(buffer);
        match &self.sealing {
            Some(sealing) if !matches!(reply, Reply::Greet | Reply::Refused(Refusal::Key)) => {
                seal::begin(&mut out, Kind::Reply);
                reply.write_body(&mut out);
                Key::new(&sealing.key).seal(
                    &mut out,
                    self.bridge.keys.take_nonce(),
                    salt,
                    &sealing.greeting.0,
                );
                out.finish(salt);
            }
            _ => reply.write(&mut out, salt),
        }
        out.into_bytes()
    }

    /// Checks who greets, and then opens the session. A stranger's greeting leaves the link as it was.
    async fn greet(&mut self, mut frame: Frame<'_>) -> Result<(), Declined> {
        let bridge = self.bridge.clone();
        let key_changes = bridge.keys.changes();
        let is_sealed = Kind::Hello.claimed_by(&frame);
        let claimed = if is_sealed { seal::addressee(&frame) } else { Some(hello(&frame)?.device) };
        let device = claimed.unwrap_or_default().to_owned();
        let stranger = |cause: &str| {
            throttled!(Warn, "refused device {device:?}: {cause}");
            Declined::Refused(Refusal::Key)
        };
        let entry = bridge.keys.get(&device).await.map_err(|cause| postpone(&device, &cause))?;
        let sealing = match (entry.as_ref().map(|entry| entry.key), is_sealed) {
            (Some(key), true) => {
                let opened = Key::new(&key).open(frame, Kind::Hello, &[]);
                let (inner, greeting) =
                    opened.ok_or_else(|| stranger("its key is not the one that was added"))?;
                frame = inner;
                Some(Box::new(Sealing { key, greeting }))
            }
            (Some(_), false) => return Err(stranger("that name has a key, and it did not use it")),
            (None, false) if self.admission == Admission::Anyone => None,
            (None, false) => {
                return Err(stranger(
                    "it needs a key from `dormouse devices add`, or --allow-anonymous devices",
                ));
            }
            (None, true) => return Err(stranger("it uses a key, and that name has none here")),
        };
        (self.sealing, self.session) = (sealing, None);
        let hello = hello(&frame)?;
        if hello.device != device {
            return Err(stranger("it gave another name inside its greeting"));
        }
        if entry.is_some_and(|entry| !entry.covers(hello.topic)) {
            throttled!(Warn, "refused device {device:?}: its key is not for the topic {:?}", hello.topic);
            return Err(Declined::Refused(Refusal::Topic));
        }
        let sealing_bytes = self.sealing.as_deref().map_or(0, size_of_val);
        self.session = Some(open_session(&bridge, &hello, key_changes, sealing_bytes).await?);
        Ok(())
    }

    /// Returns whether the frame was of this link's session. `turn_bytes` counts the JSON made since the last yield.
    async fn store(&mut self, frame: Frame<'_>, now: Now, turn_bytes: &mut usize) -> Result<bool, Error> {
        if self.session.as_ref().is_some_and(|session| session.key_changes != self.bridge.keys.changes()) {
            Box::pin(self.check_key()).await?;
        }
        let (Bridge { node, roster, scratch, .. }, Some(session)) = (&*self.bridge, &mut self.session) else {
            return Ok(false);
        };
        let key = self.sealing.as_ref().map(|sealing| &sealing.key);
        let Session { ledger, salt, device, converter, .. } = session;
        let frame = match key {
            Some(key) => {
                Key::new(key).open(frame, Kind::Readings, &ledger.ticket().0).map(|(frame, _)| frame)
            }
            None => Some(frame),
        };
        let readings = frame.as_ref().and_then(|frame| Readings::parse(frame, *salt, ledger.written()));
        let Some(mut readings) = readings else { return Ok(false) };
        let end = readings.number.saturating_add(readings.clone().count() as u32);
        if end > SESSION_READINGS {
            return Ok(false);
        }
        // Another link may have filled the gap. If it has written these very readings, the append finds that out.
        if readings.number > ledger.written() {
            Box::pin(ledger.catch_up(node)).await?;
        }
        loop {
            let mut workspace = node.memory().for_payload(WORKSPACE_BYTES).await;
            let first = ledger.written();
            while readings.number < first && readings.next().is_some() {}
            let convert = || converter.batch(device, readings.clone(), now, &mut scratch.borrow_mut());
            if let Some((destination, batch, made_bytes)) = (readings.number == first).then(convert).flatten()
            {
                *turn_bytes += made_bytes;
                workspace.shrink_to(batch.size_bytes());
                // Only for what is new, so that a recording cannot keep a dead device looking alive.
                roster.borrow_mut().heard(device, node.clock().uptime_ms());
                ledger.append(node, destination, batch).await?;
                self.has_stored = true;
            }
            // After a gap nothing can be stored, and the device will send it all again.
            if !(readings.number..end).contains(&ledger.written()) {
                return Ok(true);
            }
            // One frame can make many batches; other devices get their turn between them.
            drop(workspace);
            *turn_bytes = 0;
            smol::future::yield_now().await;
        }
    }

    /// Whether its session has a key.
    pub(super) fn is_sealed(&self) -> bool {
        self.is_open() && self.sealing.is_some()
    }

    /// Completes once the session has ended because its key is gone.
    pub(super) async fn revoked(&mut self) {
        while let Some(session) = &self.session {
            if session.key_changes == self.bridge.keys.changes() {
                self.bridge.keys.changed().await;
            } else if let Err(error) = Box::pin(self.check_key()).await {
                self.fail(&error);
            }
        }
    }

    /// Ends the session unless its device's key is still what it was, and still covers its topic.
    async fn check_key(&mut self) -> Result<(), Error> {
        let (keys, Some(session)) = (&self.bridge.keys, &mut self.session) else { return Ok(()) };
        let (changes, entry) = (keys.changes(), keys.get(&session.device).await?);
        session.key_changes = changes;
        let stands = match (entry, &self.sealing) {
            (Some(entry), Some(sealing)) => {
                entry.key == sealing.key && entry.covers(session.converter.topic())
            }
            (entry, sealing) => entry.is_none() && sealing.is_none(),
        };
        self.session.take_if(|_| !stands);
        Ok(())
    }

    /// Lets the session go, so that the device's next greeting finds out afresh what is stored.
    fn fail(&mut self, error: &Error) -> Owed {
        self.session = None;
        if matches!(error, Error::Deleted) {
            return Owed::Greet;
        }
        throttled!(Warn, "told a device to wait: {error}");
        Owed::Wait
    }
}

fn hello<'a>(frame: &'a Frame) -> Result<Hello<'a>, Declined> {
    Hello::parse(frame).unwrap_or(Err(Refusal::Malformed)).map_err(|why| {
        throttled!(Warn, "refused a device: {why}");
        Declined::Refused(why)
    })
}

fn postpone(device: &str, cause: &dyn Display) -> Declined {
    throttled!(Warn, "told device {device:?} to wait: {cause}");
    Declined::NotNow
}

/// The last eighth of each limit is kept for dead letters, Kafka clients and commands.
fn has_topics_to_spare(node: &Node) -> bool {
    let topics = node.topics();
    let partition_count: usize = topics.iter().map(|topic| topic.partitions().len()).sum();
    topics.len() < MAX_TOPICS / 8 * 7 && partition_count < MAX_PARTITIONS / 8 * 7
}

async fn open_session(
    bridge: &Bridge,
    hello: &Hello<'_>,
    key_changes: u32,
    sealing_bytes: usize,
) -> Result<Session, Declined> {
    let (node, &Hello { device, topic, .. }) = (&bridge.node, hello);
    let refuse = |why, cause: &dyn Display| {
        throttled!(Warn, "refused device {device:?}, sending to {topic:?}: {cause}");
        Declined::Refused(why)
    };
    if !is_device_name(device) {
        return Err(refuse(Refusal::DeviceName, &Refusal::DeviceName));
    }
    if topic == DEAD_LETTERS || topic.starts_with("__") {
        return Err(refuse(Refusal::Topic, &"that topic is reserved"));
    }
    if hello.resume.is_none() && node.topic(topic).is_none() && !has_topics_to_spare(node) {
        return Err(refuse(
            Refusal::Topic,
            &"the gateway has too many topics for a device to create another",
        ));
    }
    let converter = bridge.converters.get(node, hello).map_err(|cause| refuse(Refusal::Schema, &cause))?;
    let memory = take_room(&node.memory().sessions, device.len() + sealing_bytes);
    let (converter, memory) =
        converter.zip(memory).ok_or_else(|| postpone(device, &"the memory budget has no room for it"))?;
    let tickets = bridge.tickets.get_or_try_init(|| Box::pin(Tickets::open(node))).await;
    let tickets = tickets.map_err(|cause| postpone(device, &cause))?;
    let ledger = match hello.resume {
        Some(resume) => Ledger::resume(node, tickets, hello, resume).await,
        None => Ledger::open(node, tickets, hello).await.map(Ok),
    };
    match ledger {
        Ok(Ok(ledger)) => {
            let (salt, device) = (ledger.ticket().salt(), bridge.roster.borrow().name(device));
            Ok(Session { ledger, salt, key_changes, device, converter, _memory: memory })
        }
        Ok(Err(cause)) => {
            throttled!(Warn, "device {device:?} must open a new session: {cause}");
            Err(Declined::Refused(Refusal::UnknownSession))
        }
        Err(Error::Refused(cause)) => Err(refuse(Refusal::Topic, &cause)),
        Err(cause) => Err(postpone(device, &cause)),
    }
}

#[cfg(test)]
impl Link {
    /// The sizes of the futures that a greeting has at once.
    pub(super) fn greeting_bytes(&mut self) -> usize {
        let receive_bytes = size_of_val(&self.receive(&mut [], Instant::now()));
        receive_bytes + size_of_val(&self.greet(Frame { body: &mut [], crc: 0, salt: 0 }))
    }
}
