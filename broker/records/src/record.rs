//! The records inside a batch. Each is, in varints where it is not bytes:
//!
//! ```text
//! length, attributes (a byte), timestamp delta, offset delta, key, value, header count, (key, value)...
//! ```
//!
//! Keys and values are a length, then bytes. A length of -1 is null.

use std::borrow::Cow;
use std::io::Read;

use dormouse_base::Offset;

use crate::codec::{self, Inflated};
use crate::header::LOG_APPEND_TIME;
use crate::{Error, Header, MAX_BATCH_BYTES, MAX_INFLATED_BYTES, varint};

const MALFORMED: Error = Error::Invalid("a record is malformed");
const INFLATE_STEP_BYTES: usize = 32 << 10;

/// One record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// Its offset.
    pub offset: Offset,
    /// Its time, in milliseconds since 1970.
    pub timestamp_ms: i64,
    /// Its key.
    pub key: Option<&'a [u8]>,
    /// Its value. None is a tombstone.
    pub value: Option<&'a [u8]>,
    /// Its headers.
    pub headers: Headers<'a>,
}

/// A record's headers, as names and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Headers<'a> {
    pub(crate) count: usize,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.count = self.count.checked_sub(1)?;
        Some((take_bytes(&mut self.bytes)??, take_bytes(&mut self.bytes)?))
    }
}

/// Reads a batch's records. It holds the decoder's window and one record, never all that they inflate to.
pub struct Records<'a> {
    header: Header,
    unread: i32,
    buffer: Cow<'a, [u8]>,
    position: usize,
    /// Where more bytes come from, until it ends.
    stream: Option<Box<dyn Read + 'a>>,
    inflated_bytes: usize,
}

impl<'a> Records<'a> {
    pub(crate) fn new(header: Header, payload: &'a [u8]) -> Result<Self, Error> {
        let (buffer, stream) = match codec::inflate(header.codec()?, payload)? {
            Inflated::Whole(bytes) => (bytes, None),
            Inflated::Stream(stream) => (Cow::Owned(Vec::new()), Some(stream)),
        };
        let inflated_bytes = buffer.len();
        Ok(Self { header, unread: header.record_count, buffer, position: 0, stream, inflated_bytes })
    }

    /// How many bytes of records there have been so far.
    pub fn inflated_bytes(&self) -> usize {
        self.inflated_bytes
    }

    /// The next record, or `None` after the last.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, Error> {
        // Enough for any length, or to see that bytes follow the last record.
        self.buffer_up_to(10)?;
        let mut rest = &self.buffer[self.position..];
        if self.unread <= 0 {
            return if rest.is_empty() {
                Ok(None)
            } else {
                Err(Error::Invalid("it has more records than it says"))
            };
        }
        self.unread -= 1;
        let length =
            varint::take_short(&mut rest).and_then(|length| usize::try_from(length).ok()).ok_or(MALFORMED)?;
        self.position = self.buffer.len() - rest.len();
        if length > MAX_BATCH_BYTES && matches!(self.buffer, Cow::Owned(_)) {
            return Err(Error::TooLarge("a record inflates to more than 1,048,588 bytes"));
        }
        self.buffer_up_to(length)?;
        let body = self.buffer[self.position..].get(..length).ok_or(MALFORMED)?;
        self.position += length;
        parse(&self.header, body).map(Some).ok_or(MALFORMED)
    }

    #[inline]
    fn buffer_up_to(&mut self, bytes: usize) -> Result<(), Error> {
        if self.stream.is_some() && self.buffer.len() - self.position < bytes {
            self.inflate(bytes)
        } else {
            Ok(())
        }
    }

    fn inflate(&mut self, bytes: usize) -> Result<(), Error> {
        let Some(stream) = &mut self.stream else { return Ok(()) };
        let buffer = self.buffer.to_mut();
        buffer.drain(..std::mem::take(&mut self.position));
        let wanted = (bytes - buffer.len()).max(INFLATE_STEP_BYTES);
        buffer.reserve_exact(wanted);
        let got = stream.take(wanted as u64).read_to_end(buffer).map_err(|_| Error::Compression)?;
        if got < wanted {
            self.stream = None;
        }
        self.inflated_bytes += got;
        if self.inflated_bytes > MAX_INFLATED_BYTES {
            return Err(Error::TooLarge("the batch inflates to more than 32 MiB"));
        }
        Ok(())
    }
}

#[inline]
fn parse<'a>(header: &Header, body: &'a [u8]) -> Option<Record<'a>> {
    let rest = &mut body.get(1..)?;
    let own_timestamp_ms = header.first_timestamp_ms.wrapping_add(varint::take(rest)?);
    let timestamp_ms =
        if header.attributes & LOG_APPEND_TIME == 0 { own_timestamp_ms } else { header.max_timestamp_ms };
    let offset = header.base_offset + varint::take_short(rest)?;
    let (key, value) = (take_bytes(rest)?, take_bytes(rest)?);
    let headers = Headers { count: usize::try_from(varint::take_short(rest)?).ok()?, bytes: rest };
    let mut unchecked = headers;
    for _ in 0..headers.count {
        unchecked.next()?;
    }
    unchecked.bytes.is_empty().then_some(Record { offset, timestamp_ms, key, value, headers })
}

/// The key and value of a record that fills `bytes`, has nothing else set, and pads none of its varints.
#[inline]
pub(crate) fn plain(bytes: &[u8]) -> Option<[Option<&[u8]>; 2]> {
    let mut rest = bytes;
    let length = varint::take_short(&mut rest)?;
    rest = rest.strip_prefix(&[0; 3])?;
    let [key, value] = [take_bytes(&mut rest)?, take_bytes(&mut rest)?];
    let least_bytes = 4 + field_bytes(key) + field_bytes(value);
    let is_plain =
        rest == [0] && length == least_bytes as i64 && bytes.len() == varint::size(length) + least_bytes;
    is_plain.then_some([key, value])
}

#[inline]
fn field_bytes(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint::size(bytes.len() as i64) + bytes.len())
}

/// The outer `None` is malformed input; the inner one is null.
#[inline]
fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match varint::take_short(input)? {
        -1 => Some(None),
        length => input.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

impl Record<'_> {
    /// Appends the record as it stands in an uncompressed batch with this `header`, with `extra` headers
    /// after its own.
    pub fn write(&self, out: &mut Vec<u8>, header: &Header, extra: &[(&str, Option<&[u8]>)]) {
        let timestamp_delta = self.timestamp_ms.wrapping_sub(header.first_timestamp_ms);
        let offset_delta = self.offset - header.base_offset;
        let header_count = (self.headers.count + extra.len()) as i64;
        let extra_fields = || extra.iter().flat_map(|&(name, value)| [Some(name.as_bytes()), value]);
        let fields = [self.key, self.value].into_iter().chain(extra_fields());
        let length = 1
            + [timestamp_delta, offset_delta, header_count].into_iter().map(varint::size).sum::<usize>()
            + fields.map(field_bytes).sum::<usize>()
            + self.headers.bytes.len();
        out.reserve(length + 5);
        varint::put(out, length as i64);
        out.push(0);
        varint::put(out, timestamp_delta);
        varint::put(out, offset_delta);
        put_bytes(out, self.key);
        put_bytes(out, self.value);
        varint::put(out, header_count);
        out.extend_from_slice(self.headers.bytes);
        extra_fields().for_each(|field| put_bytes(out, field));
    }
}

fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    varint::put(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}
