//! The one shape that every reading takes, whatever its source: a flat JSON object.

mod json;
mod text;

use std::ops::Range;

use serde::Serialize;

pub(crate) use self::text::{as_text, is_word, number};

/// The largest object.
pub(crate) const MAX_BYTES: usize = 16 << 10;

/// Joins the names on the way to a nested value.
const SEPARATOR: u8 = b'_';
/// Goes before a key, as often as it takes, when that key is in the object already.
const CLASH_PREFIX: &[u8] = b"reading_";
/// The key of a value that has no name, such as a bare number.
const UNNAMED: &str = "value";

/// The object grew past [`MAX_BYTES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("its JSON would be longer than {MAX_BYTES} bytes")]
pub(crate) struct TooLarge;

/// Why a message or a line cannot become an object.
#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    /// The object would pass its limit.
    #[error("its JSON would be longer than {MAX_BYTES} bytes")]
    TooLarge,
    /// It should be JSON.
    #[error("it is not valid JSON: {0}")]
    Json(#[from] serde_json::Error),
    /// Anything else.
    #[error("{0}")]
    Other(&'static str),
}

impl From<TooLarge> for Unfit {
    fn from(_: TooLarge) -> Self {
        Self::TooLarge
    }
}

/// Builds objects one after another, reusing its buffers.
///
/// An object starts with `device`, `gateway` and `ts`. No key appears twice, and no value is dropped.
#[derive(Debug)]
pub(crate) struct FlatObject {
    json: Vec<u8>,
    /// Where each key lies in `json`, by length, which is quick to compare, and then by text.
    keys: Vec<Range<usize>>,
    /// The names on the way to the current value, escaped, each with a separator before it.
    path: Vec<u8>,
}

/// A place in the path to come back to.
#[must_use]
pub(crate) struct Level(usize);

impl FlatObject {
    pub(crate) fn new() -> Self {
        Self { json: Vec::with_capacity(256), keys: Vec::with_capacity(16), path: Vec::with_capacity(64) }
    }

    /// Starts a new object with the gateway's own fields.
    pub(crate) fn begin(&mut self, device: &str, gateway: &str, ts_ms: i64) -> Result<(), TooLarge> {
        self.json.clear();
        self.keys.clear();
        self.path.clear();
        self.json.extend_from_slice(b"{\"device\":");
        write_json(&mut self.json, device);
        let gateway_at = self.json.len() + 2;
        self.json.extend_from_slice(b",\"gateway\":");
        write_json(&mut self.json, gateway);
        let ts_at = self.json.len() + 2;
        self.json.extend_from_slice(b",\"ts\":");
        write_json(&mut self.json, ts_ms);
        self.keys.extend(
            [(ts_at, "ts"), (2, "device"), (gateway_at, "gateway")].map(|(at, key)| at..at + key.len()),
        );
        self.check_size()
    }

    /// Steps into the part called `name`.
    pub(crate) fn enter(&mut self, name: &str) -> Level {
        let level = self.path.len();
        write_json(&mut self.path, name);
        // The opening quote becomes the separator, and the closing one goes.
        self.path[level] = SEPARATOR;
        self.path.pop();
        Level(level)
    }

    /// The same, for a name that JSON needs no escapes for.
    fn enter_plain(&mut self, name: &str) -> Level {
        let level = self.path.len();
        self.path.push(SEPARATOR);
        self.path.extend_from_slice(name.as_bytes());
        Level(level)
    }

    /// Steps into the element at `index` of an array.
    pub(crate) fn enter_index(&mut self, index: usize) -> Level {
        let level = if self.path.is_empty() { self.enter(UNNAMED) } else { Level(self.path.len()) };
        self.path.push(SEPARATOR);
        write_json(&mut self.path, index);
        level
    }

    /// Steps back out.
    pub(crate) fn leave(&mut self, level: Level) {
        self.path.truncate(level.0);
    }

    /// Adds a scalar under the current path. `()` and floats that are not finite become `null`.
    pub(crate) fn put(&mut self, value: impl Serialize) -> Result<(), TooLarge> {
        self.write_key();
        write_json(&mut self.json, value);
        self.check_size()
    }

    /// Adds a scalar that is JSON already, so that a number keeps its digits.
    fn put_verbatim(&mut self, json: &str) -> Result<(), TooLarge> {
        if json.len() >= MAX_BYTES {
            return Err(TooLarge);
        }
        self.write_key();
        self.json.extend_from_slice(json.as_bytes());
        self.check_size()
    }

    /// Adds text. What cannot fit is not copied, since the buffer never shrinks.
    fn put_text(&mut self, text: &str) -> Result<(), TooLarge> {
        if text.len() < MAX_BYTES { self.put(text) } else { Err(TooLarge) }
    }

    fn check_size(&self) -> Result<(), TooLarge> {
        if self.json.len() < MAX_BYTES { Ok(()) } else { Err(TooLarge) }
    }

    /// Adds a scalar called `name`.
    pub(crate) fn field(&mut self, name: &str, value: impl Serialize) -> Result<(), TooLarge> {
        let level = self.enter(name);
        self.put(value)?;
        self.leave(level);
        Ok(())
    }

    /// How much has been written since the object began.
    pub(crate) fn size_bytes(&self) -> usize {
        self.json.len()
    }

    /// Closes the object.
    pub(crate) fn finish(&mut self) -> &[u8] {
        self.json.push(b'}');
        &self.json
    }

    /// A copy of the object, closed with all of `bytes` whatever their size: as `text` if they are, else as `payload`.
    pub(crate) fn finish_with_original(&self, bytes: &[u8]) -> Vec<u8> {
        let mut json = self.json.clone();
        // Neither way more than doubles them.
        let is_plain = |text: &&str| text.chars().all(|char| !char.is_control() || "\t\r\n".contains(char));
        if let Some(text) = str::from_utf8(bytes).ok().filter(is_plain) {
            json.extend_from_slice(b",\"text\":");
            write_json(&mut json, text);
        } else {
            json.extend_from_slice(b",\"payload\":");
            write_json(&mut json, Hex(bytes));
        }
        json.push(b'}');
        json
    }

    fn write_key(&mut self) {
        let Self { json, keys, path } = self;
        json.extend_from_slice(b",\"");
        let start = json.len();
        json.extend_from_slice(path.get(1..).unwrap_or(UNNAMED.as_bytes()));
        loop {
            let new = &json[start..];
            match keys
                .binary_search_by(|key| key.len().cmp(&new.len()).then_with(|| json[key.clone()].cmp(new)))
            {
                Ok(_) => {
                    json.extend_from_slice(CLASH_PREFIX);
                    json[start..].rotate_right(CLASH_PREFIX.len());
                }
                Err(place) => break keys.insert(place, start..json.len()),
            }
        }
        json.extend_from_slice(b"\":");
    }
}

/// Bytes, which JSON holds as a string of hexadecimal digits.
pub(crate) struct Hex<'a>(pub(crate) &'a [u8]);

impl std::fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl Serialize for Hex<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

fn write_json(out: &mut Vec<u8>, scalar: impl Serialize) {
    serde_json::to_writer(out, &scalar).expect("a scalar can be written to memory");
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What follows the gateway's fields.
    pub(super) fn built<E: std::fmt::Debug>(fill: impl FnOnce(&mut FlatObject) -> Result<(), E>) -> String {
        let mut object = FlatObject::new();
        object.begin("d", "g", 5).unwrap();
        fill(&mut object).unwrap();
        let json = str::from_utf8(object.finish()).unwrap();
        json.strip_prefix(r#"{"device":"d","gateway":"g","ts":5,"#).unwrap().to_owned()
    }

    #[test]
    fn a_clashing_field_is_kept_under_another_name() {
        let json = built(|object| {
            ["ts", "device", "gateway", "reading_ts", "a", "a"]
                .iter()
                .zip(1..)
                .try_for_each(|(name, value)| object.field(name, value))
        });
        let expected = r#""reading_ts":1,"reading_device":2,"reading_gateway":3,"reading_reading_ts":4,"a":5,"reading_a":6}"#;
        assert_eq!(json, expected);
    }

    #[test]
    fn a_nested_name_can_clash_with_a_plain_one() {
        let json = built(|object| {
            object.field("wind_speed", 1)?;
            let _wind = object.enter("wind");
            object.field("speed", 2)
        });
        assert_eq!(json, r#""wind_speed":1,"reading_wind_speed":2}"#);
    }

    #[test]
    fn names_and_text_are_escaped() {
        let json = built(|object| object.field("a\"\n\\é", "\u{1}\"").and(object.field("", Hex(&[0, 0xab]))));
        assert_eq!(json, r#""a\"\n\\é":"\u0001\"","":"00ab"}"#);
    }

    #[test]
    fn the_limit_counts_the_closing_brace() {
        let fill = |length| {
            let mut object = FlatObject::new();
            object.begin("d", "g", 5).and(object.put("x".repeat(length))).map(|()| object.finish().len())
        };
        let spare = MAX_BYTES - fill(0).unwrap();
        assert_eq!((fill(spare), fill(spare + 1)), (Ok(MAX_BYTES), Err(TooLarge)));
    }
}
