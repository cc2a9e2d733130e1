//! Small batches taken apart, so that they compress together and come back byte for byte.
//!
//! A lone reading is a third header, and most of that follows from the batch before. Each header field becomes a
//! column of signed varints that holds only the difference from what was expected. Lengths and checksums are
//! computed again. Keys and values go to a separate run of text.

use std::collections::BTreeMap;

use dormouse_base::{LeaderEpoch, Offset, ProducerId};
use dormouse_records::{Batch, Header, Headers, Record, varint};

const HEADER_COLUMNS: usize = 10;
/// The header's columns, then a key's length (or [`WHOLE_PAYLOAD`]) and a value's or payload's.
const COLUMNS: usize = HEADER_COLUMNS + 2;
/// In place of a key's length: the records were not taken apart. A length of -1 is null.
const WHOLE_PAYLOAD: i64 = -2;

/// What the next header is expected to be.
struct Expectation {
    previous: Header,
    next_sequences: BTreeMap<ProducerId, i32>,
}

impl Expectation {
    fn new() -> Self {
        Self { previous: Header::EMPTY, next_sequences: BTreeMap::new() }
    }

    fn differences(&mut self, header: Header) -> [i64; HEADER_COLUMNS] {
        let previous = std::mem::replace(&mut self.previous, header);
        let next_sequence = self.next_sequences.insert(header.producer_id, next_sequence(&header));
        [
            header.base_offset.0.wrapping_sub(previous.end_offset().0),
            i64::from(header.leader_epoch.0) - i64::from(previous.leader_epoch.0),
            header.attributes.into(),
            header.last_offset_delta.into(),
            i64::from(header.record_count) - i64::from(header.last_offset_delta) - 1,
            header.max_timestamp_ms.wrapping_sub(header.first_timestamp_ms),
            header.producer_epoch.into(),
            header.first_timestamp_ms.wrapping_sub(previous.first_timestamp_ms),
            header.producer_id.0.wrapping_sub(previous.producer_id.0),
            header.base_sequence.wrapping_sub(next_sequence.unwrap_or(0)).into(),
        ]
    }

    fn header(&mut self, differences: [i64; HEADER_COLUMNS]) -> Header {
        let [
            offset,
            epoch,
            attributes,
            last_delta,
            missing,
            span_ms,
            producer_epoch,
            time_ms,
            producer,
            sequence,
        ] = differences;
        let previous = self.previous;
        let first_timestamp_ms = previous.first_timestamp_ms.wrapping_add(time_ms);
        let producer_id = ProducerId(previous.producer_id.0.wrapping_add(producer));
        let expected_sequence = self.next_sequences.entry(producer_id).or_default();
        self.previous = Header {
            base_offset: Offset(previous.end_offset().0.wrapping_add(offset)),
            leader_epoch: LeaderEpoch(previous.leader_epoch.0.wrapping_add(epoch as i32)),
            attributes: attributes as i16,
            last_offset_delta: last_delta as i32,
            first_timestamp_ms,
            max_timestamp_ms: first_timestamp_ms.wrapping_add(span_ms),
            producer_id,
            producer_epoch: producer_epoch as i16,
            base_sequence: expected_sequence.wrapping_add(sequence as i32),
            record_count: (last_delta as i32).wrapping_add(missing as i32).wrapping_add(1),
        };
        *expected_sequence = next_sequence(&self.previous);
        self.previous
    }
}

fn next_sequence(header: &Header) -> i32 {
    if header.producer_id.0 < 0 {
        header.base_sequence
    } else {
        header.base_sequence.wrapping_add(header.record_count)
    }
}

/// Takes batches apart into `(numbers, text)`. The numbers are each column's length, then the columns.
pub(super) fn split<'a>(batches: impl Iterator<Item = Batch<'a>>, raw_bytes: usize) -> (Vec<u8>, Vec<u8>) {
    let mut columns: [Vec<u8>; COLUMNS] = Default::default();
    let (mut text, mut expectation) = (Vec::with_capacity(raw_bytes), Expectation::new());
    let [header_columns @ .., key_lengths, value_lengths] = &mut columns;
    for batch in batches {
        for (column, number) in header_columns.iter_mut().zip(&expectation.differences(batch.header())) {
            varint::put(column, *number);
        }
        let mut take = |bytes: Option<&[u8]>| {
            text.extend_from_slice(bytes.unwrap_or_default());
            bytes.map_or(-1, |bytes| bytes.len() as i64)
        };
        let (key_length, value_length) = match batch.lone_record() {
            Some([key, value]) => (take(key), take(value)),
            None => (WHOLE_PAYLOAD, take(Some(batch.payload()))),
        };
        varint::put(key_lengths, key_length);
        varint::put(value_lengths, value_length);
    }
    let mut numbers = Vec::new();
    columns.iter().for_each(|column| varint::put_unsigned(&mut numbers, column.len() as u64));
    columns.iter().for_each(|column| numbers.extend_from_slice(column));
    (numbers, text)
}

fn write_lone_record(out: &mut Vec<u8>, header: &Header, key: Option<&[u8]>, value: Option<&[u8]>) {
    let (offset, timestamp_ms) = (header.base_offset, header.first_timestamp_ms);
    Record { offset, timestamp_ms, key, value, headers: Headers::default() }.write(out, header, &[]);
}

/// Appends the batches that [`split`] took apart. `None` if the parts do not fit together.
pub(super) fn join(mut numbers: &[u8], mut text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let lengths: [_; COLUMNS] = std::array::from_fn(|_| varint::take_unsigned(&mut numbers));
    let mut columns = [&[][..]; COLUMNS];
    for (column, length) in columns.iter_mut().zip(lengths) {
        *column = numbers.split_off(..length? as usize)?;
    }
    let mut take =
        |length: i64| if length < 0 { Some(None) } else { text.split_off(..length as usize).map(Some) };
    let mut expectation = Expectation::new();
    while !columns[0].is_empty() {
        let mut row = [0; COLUMNS];
        for (number, column) in row.iter_mut().zip(&mut columns) {
            *number = varint::take(column)?;
        }
        let [differences @ .., key_length, value_length] = row;
        let (header, start) = (expectation.header(differences), out.len());
        out.resize(start + Header::BYTES, 0);
        match key_length {
            WHOLE_PAYLOAD => out.extend_from_slice(take(value_length)??),
            _ => write_lone_record(out, &header, take(key_length)?, take(value_length)?),
        }
        header.seal(&mut out[start..]);
    }
    Some(())
}
