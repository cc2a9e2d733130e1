//! Makes records of MQTT messages and lines, and writes them.

use std::io::{Cursor, Write};
use std::rc::Rc;

use dormouse_base::{Now, UNSET_CLOCK_HEADER, throttled};
use dormouse_cluster::Metadata;
use dormouse_node::{DEAD_LETTERS, Error, Node, Partition};
use dormouse_records::{BatchBuilder, partition_for_key};

use crate::flat::{FlatObject, Unfit};

/// A source stops to write once it has made this much.
const AMPLE_BYTES: usize = 16 << 10;
/// The memory for that, and for the record that passes it. A large message needs room for its copies as well.
pub(crate) const WORKSPACE_BYTES: usize = 56 << 10;
/// Holds one ordinary reading without growing.
const USUAL_BATCH_BYTES: usize = 384;
/// The longest text of a clock's guess.
const GUESS_BYTES: usize = 32;

/// Checks the name of a topic that a setting sends readings to.
pub(crate) fn check_topic(name: &str) -> Result<(), String> {
    if name == DEAD_LETTERS || name.starts_with("__") {
        return Err(format!("the topic {name:?} is reserved"));
    }
    Metadata::check_name(name).map_err(|cause| format!("the topic {name:?} cannot be used: {cause}"))
}

/// Who sent a message, and where it should go.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub(crate) device: &'a str,
    pub(crate) topic: &'a Rc<str>,
    /// A field that says more of where it came from.
    pub(crate) detail: Option<(&'static str, &'a str)>,
    pub(crate) now: Now,
}

/// Records of one device, for one topic.
pub(crate) struct Parcel {
    /// `None` for dead letters.
    topic: Option<Rc<str>>,
    device: Box<str>,
    pub(crate) batch: BatchBuilder,
    /// Whether an acknowledgement waits for it. If it is a dead letter, room has then been found for it already.
    pub(crate) is_owed: bool,
}

/// Records that have yet to be written, in order.
#[derive(Default)]
pub(crate) struct Parcels {
    pub(crate) list: Vec<Parcel>,
    /// All the JSON that was made, kept or not, since it took time.
    made_bytes: usize,
    is_last_closed: bool,
}

/// Gives messages the one shape.
pub(crate) struct Shaper {
    gateway: String,
    object: FlatObject,
}

impl Shaper {
    pub(crate) fn new(gateway: String) -> Self {
        Self { gateway, object: FlatObject::new() }
    }

    /// Adds the object that `fill` completes, or else a dead letter with all of `original`.
    pub(crate) fn shape(
        &mut self,
        parcels: &mut Parcels,
        origin: Origin,
        original: &[u8],
        fill: &mut dyn FnMut(&mut FlatObject) -> Result<(), Unfit>,
    ) {
        let reason = match self.begin(origin).and_then(|()| fill(&mut self.object)) {
            Ok(()) => return parcels.push(Some(origin.topic), origin, self.object.finish(), None),
            Err(reason) => reason.to_string(),
        };
        throttled!(Warn, "a message from {:?} is a dead letter: {reason}", origin.device);
        parcels.made_bytes += self.object.size_bytes();
        self.begin(origin)
            .and_then(|()| Ok(self.object.field("topic", &**origin.topic)?))
            .and_then(|()| Ok(self.object.field("reason", &*reason)?))
            .expect("names are well within the limit");
        parcels.push(None, origin, &self.object.finish_with_original(original), None);
    }

    fn begin(&mut self, origin: Origin) -> Result<(), Unfit> {
        self.object.begin(origin.device, &self.gateway, origin.time_ms())?;
        Ok(origin.detail.map_or(Ok(()), |(name, text)| self.object.field(name, text))?)
    }
}

impl Origin<'_> {
    /// Kafka has no time before 1970, which is where a gateway with no clock may think it is.
    fn time_ms(&self) -> i64 {
        self.now.unix_ms.max(0)
    }
}

impl Parcels {
    /// Adds a message as it is. Its detail becomes a header.
    pub(crate) fn push_raw(&mut self, origin: Origin, value: &[u8]) {
        self.push(Some(origin.topic), origin, value, origin.detail);
    }

    /// Keeps the next record out of the last parcel.
    pub(crate) fn close_last(&mut self) {
        self.is_last_closed = true;
    }

    /// Whether it is time to write them, and to let other sources have a turn.
    pub(crate) fn are_ample(&self) -> bool {
        self.made_bytes >= AMPLE_BYTES
    }

    /// The most memory that they take.
    pub(crate) fn size_bytes(&self) -> usize {
        2 * self.made_bytes
    }

    fn push(&mut self, topic: Option<&Rc<str>>, origin: Origin, value: &[u8], header: Option<(&str, &str)>) {
        let is_same = |last: &Parcel| last.topic.as_ref() == topic && *last.device == *origin.device;
        if std::mem::take(&mut self.is_last_closed) || !self.list.last().is_some_and(is_same) {
            let batch = BatchBuilder::with_capacity(USUAL_BATCH_BYTES);
            self.list.push(Parcel {
                topic: topic.cloned(),
                device: origin.device.into(),
                batch,
                is_owed: false,
            });
            self.made_bytes += size_of::<Parcel>() + origin.device.len();
        }
        let mut buffer = Cursor::new([0; GUESS_BYTES]);
        let guess = origin.now.unset.map(|guess| {
            write!(buffer, "{guess}").expect("it fits");
            (UNSET_CLOCK_HEADER, Some(&buffer.get_ref()[..buffer.position() as usize]))
        });
        let header = header.map(|(name, text)| (name, Some(text.as_bytes())));
        let headers: Vec<_> = header.into_iter().chain(guess).collect();
        let batch = &mut self.list.last_mut().expect("there is one now").batch;
        let before = batch.size_bytes();
        batch.push(origin.time_ms(), Some(origin.device.as_bytes()), Some(value), &headers);
        self.made_bytes += batch.size_bytes() - before;
    }
}

impl Parcel {
    pub(crate) fn is_dead_letter(&self) -> bool {
        self.topic.is_none()
    }

    /// Where it goes. The topic is made if need be.
    pub(crate) async fn partition(&self, node: &Node) -> Result<Partition, Error> {
        let Some(name) = &self.topic else {
            let promised =
                || Some(node.topic(DEAD_LETTERS).filter(|_| self.is_owed)?.partitions()[0].clone());
            return Box::pin(node.room_for_dead_letter()).await?.or_else(promised).ok_or(Error::DiskFull);
        };
        let topic = node.topic_or_create(name).await?;
        Ok(topic.partitions()[partition_for_key(self.device.as_bytes(), topic.partitions().len())].clone())
    }
}
