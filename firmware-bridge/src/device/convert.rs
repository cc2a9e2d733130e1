//! Turns a device's readings into batches of records.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use dormouse_base::{Grant, Now, UNSET_CLOCK_HEADER};
use dormouse_client::wire::{Entry, Hello, Readings, Stamp};
use dormouse_node::Node;
use dormouse_records::BatchBuilder;

use super::decode::{DecodeError, decode, raw};
use super::shape::{Shape, ShapeError};
use super::take_room;
use crate::flat::{self, FlatObject, Hex, TooLarge};

/// A batch ends once this much JSON has been made for it, which bounds the time that it takes too.
pub(crate) const BATCH_JSON_BYTES: usize = 16 << 10;

/// Holds one ordinary reading without growing.
const USUAL_BATCH_BYTES: usize = 384;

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

/// A topic and a type of reading. All the devices that name the same two share one.
#[derive(Debug)]
pub(crate) struct Converter {
    gateway: Box<str>,
    topic: Box<str>,
    description: Box<[u8]>,
    /// `None` for raw bytes.
    shape: Option<Shape>,
    _memory: Grant,
}

/// The converters that sessions hold.
#[derive(Default)]
pub(crate) struct Converters(RefCell<Vec<Weak<Converter>>>);

impl Converters {
    /// `None` if the memory budget has no room for another.
    pub(crate) fn get(&self, node: &Node, hello: &Hello) -> Result<Option<Rc<Converter>>, ShapeError> {
        let (mut known, &Hello { topic, schema, .. }) = (self.0.borrow_mut(), hello);
        let is_same = |known: &Rc<Converter>| *known.topic == *topic && *known.description == *schema;
        if let Some(converter) = known.iter().filter_map(Weak::upgrade).find(is_same) {
            return Ok(Some(converter));
        }
        known.retain(|converter| converter.strong_count() > 0);
        let shape = (!schema.is_empty()).then(|| Shape::parse(schema)).transpose()?;
        let gateway = node.gateway_name();
        let text_bytes = gateway.len() + topic.len() + schema.len();
        let bytes = size_of::<Converter>() + text_bytes + shape.as_ref().map_or(0, Shape::size_bytes);
        let Some(_memory) = take_room(&node.memory().sessions, bytes) else { return Ok(None) };
        let (gateway, topic, description) = (gateway.into(), topic.into(), schema.into());
        let converter = Rc::new(Converter { gateway, topic, description, shape, _memory });
        known.push(Rc::downgrade(&converter));
        Ok(Some(converter))
    }
}

impl Converter {
    pub(crate) fn topic(&self) -> &str {
        &self.topic
    }

    /// Converts the first of `readings`, as many as share a destination and fit in a batch.
    /// Also returns how much JSON was made, whether or not it was kept.
    pub(crate) fn batch(
        &self,
        device: &str,
        mut readings: Readings,
        now: Now,
        object: &mut FlatObject,
    ) -> Option<(Destination, BatchBuilder, usize)> {
        let guess = now.unset.map(|guess| guess.to_string());
        let unset_clock = guess.as_ref().map(|guess| (UNSET_CLOCK_HEADER, Some(guess.as_bytes())));
        let mut batch = BatchBuilder::with_capacity(USUAL_BATCH_BYTES);
        let (mut batch_destination, mut wasted_bytes) = (None, 0);
        while batch.size_bytes() + wasted_bytes < BATCH_JSON_BYTES
            && let Some(entry) = readings.next()
        {
            let time = time_ms(entry.stamp, now.unix_ms);
            let ts_ms = time.unwrap_or(now.unix_ms);
            let raw =
                time.ok_or(DecodeError::Time).and_then(|ts_ms| self.convert(device, entry, ts_ms, object));
            let destination = if raw.is_ok() { Destination::Topic } else { Destination::DeadLetters };
            if *batch_destination.get_or_insert(destination) != destination {
                break;
            }
            if let Err(reason) = &raw {
                wasted_bytes += object.size_bytes();
                let letter = object.begin(device, &self.gateway, ts_ms);
                let letter = letter.and_then(|()| self.dead_letter(device, entry, reason, object));
                letter.expect("a frame and a description, in hexadecimal, are well within the limit");
            }
            let is_own_time = matches!(entry.stamp, Stamp::UnixMs(_)) && time.is_some();
            let headers = if is_own_time { &[] } else { unset_clock.as_slice() };
            let value = raw.ok().flatten().unwrap_or_else(|| object.finish());
            batch.push(ts_ms, Some(device.as_bytes()), Some(value), headers);
        }
        let made_bytes = batch.size_bytes() + wasted_bytes;
        Some((batch_destination?, batch, made_bytes))
    }

    /// Returns a raw reading's bytes, or else fills `object`.
    fn convert<'a>(
        &self,
        device: &str,
        entry: Entry<'a>,
        ts_ms: i64,
        object: &mut FlatObject,
    ) -> Result<Option<&'a [u8]>, DecodeError> {
        let Some(shape) = &self.shape else { return raw(entry.payload).map(Some) };
        object.begin(device, &self.gateway, ts_ms)?;
        if entry.stamp == Stamp::Unknown {
            object.field("age_unknown", true)?;
        }
        decode(shape, entry.payload, object).map(|()| None)
    }

    fn dead_letter(
        &self,
        device: &str,
        entry: Entry,
        reason: &DecodeError,
        object: &mut FlatObject,
    ) -> Result<(), TooLarge> {
        let Self { topic, description, .. } = self;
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
        Stamp::Unknown => Some(now_ms.max(0)),
        Stamp::UnixMs(unix_ms) => (unix_ms <= LATEST_TIME_MS).then_some(unix_ms as i64),
    }
}
