//! Turns a device's readings into batches of records.

use dormouse_client::wire::{Entry, Hello, Readings, Stamp};
use dormouse_records::BatchBuilder;

use super::decode::{DecodeError, decode};
use super::shape::{Shape, ShapeError};
use crate::flat::{self, FlatObject, Hex, TooLarge};

/// A batch ends once this much JSON has been made for it, which bounds the time that it takes too.
const BATCH_JSON_BYTES: usize = 16 << 10;

/// The memory that making one batch may need: the batch, its last reading, and that reading's keys.
pub(crate) const WORKSPACE_BYTES: usize = BATCH_JSON_BYTES + 3 * flat::MAX_BYTES;

/// The end of the year 9999, past which few consumers can show a time.
const LATEST_TIME_MS: u64 = 253_402_300_799_999;

/// Where a reading goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Destination {
    /// The topic that its device named.
    Topic,
    /// The topic for what could not be decoded.
    DeadLetters,
}

/// What a device said about itself and its readings.
#[derive(Debug)]
pub(crate) struct Converter {
    device: Box<str>,
    gateway: Box<str>,
    topic: Box<str>,
    description: Box<[u8]>,
    shape: Shape,
}

impl Converter {
    pub(crate) fn new(hello: &Hello, gateway: String) -> Result<Self, ShapeError> {
        let shape = Shape::parse(hello.schema)?;
        Ok(Self {
            device: hello.device.into(),
            gateway: gateway.into(),
            topic: hello.topic.into(),
            description: hello.schema.into(),
            shape,
        })
    }

    /// The memory that it holds.
    pub(crate) fn size_bytes(&self) -> usize {
        self.device.len()
            + self.gateway.len()
            + self.topic.len()
            + self.description.len()
            + self.shape.size_bytes()
    }

    /// Converts the first of `readings`, as many as share a destination and fit in a batch.
    pub(crate) fn batch(&self, mut readings: Readings, now_ms: i64) -> Option<(Destination, BatchBuilder)> {
        let mut object = FlatObject::new();
        let mut batch = BatchBuilder::new();
        let (mut batch_destination, mut json_bytes) = (None, 0);
        while json_bytes < BATCH_JSON_BYTES
            && let Some(entry) = readings.next()
        {
            let time = time_ms(entry.stamp, now_ms);
            let ts_ms = time.unwrap_or(now_ms);
            let decoded = time.ok_or(DecodeError::Time).and_then(|ts_ms| {
                object.begin(&self.device, &self.gateway, ts_ms)?;
                decode(&self.shape, entry.payload, &mut object)
            });
            let destination = if decoded.is_ok() { Destination::Topic } else { Destination::DeadLetters };
            if *batch_destination.get_or_insert(destination) != destination {
                break;
            }
            if let Err(reason) = decoded {
                json_bytes += object.size_bytes();
                let letter = object.begin(&self.device, &self.gateway, ts_ms);
                let letter = letter.and_then(|()| self.dead_letter(entry, &reason, &mut object));
                letter.expect("a frame and a description, in hexadecimal, are well within the limit");
            }
            json_bytes += object.size_bytes();
            batch.push(ts_ms, Some(self.device.as_bytes()), Some(object.finish()), &[]);
        }
        Some((batch_destination?, batch))
    }

    fn dead_letter(
        &self,
        entry: Entry,
        reason: &DecodeError,
        object: &mut FlatObject,
    ) -> Result<(), TooLarge> {
        let Self { device, topic, description, .. } = self;
        dormouse_base::throttled!(Warn, "a reading from device {device:?} is a dead letter: {reason}");
        object.field("topic", &**topic)?;
        object.field("reason", reason.to_string())?;
        object.field("payload", Hex(entry.payload))?;
        object.field("schema", Hex(description))?;
        match entry.stamp {
            Stamp::UnixMs(stated_ms) if *reason == DecodeError::Time => object.field("ts", stated_ms),
            _ => Ok(()),
        }
    }
}

fn time_ms(stamp: Stamp, now_ms: i64) -> Option<i64> {
    match stamp {
        // Kafka has no time before 1970, which is where a gateway with no clock may think it is.
        Stamp::AgeMs(age_ms) => Some(now_ms.saturating_sub_unsigned(age_ms).max(0)),
        Stamp::UnixMs(unix_ms) => (unix_ms <= LATEST_TIME_MS).then_some(unix_ms as i64),
    }
}
