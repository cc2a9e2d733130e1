//! Flattens JSON text. `serde_json` checks it, and this walks what is then known to be valid, since a value that
//! `serde_json` has read no longer has its digits.

use serde::de::IgnoredAny;

use super::{FlatObject, MAX_BYTES, Unfit};

const MAX_DEPTH: usize = 32;

impl FlatObject {
    /// Adds every scalar of a JSON document.
    pub(crate) fn put_json(&mut self, json: &str) -> Result<(), Unfit> {
        serde_json::from_str::<IgnoredAny>(json)?;
        Walk { rest: json, object: self }.value(0)
    }
}

struct Walk<'a> {
    rest: &'a str,
    object: &'a mut FlatObject,
}

impl<'a> Walk<'a> {
    fn value(&mut self, depth: usize) -> Result<(), Unfit> {
        match self.peek() {
            b'{' | b'[' if depth == MAX_DEPTH => Err(Unfit::Other("it is nested more than 32 deep")),
            opening @ (b'{' | b'[') => self.parts(opening == b'{', depth),
            b'"' => match self.string() {
                (quoted, false) => Ok(self.object.put_verbatim(quoted)?),
                (quoted, true) => Ok(self.object.put_text(&unescape(quoted)?)?),
            },
            _ => {
                let is_end = |byte| matches!(byte, b',' | b'}' | b']' | ..=b' ');
                let scalar = self.take(self.rest.bytes().position(is_end).unwrap_or(self.rest.len()));
                Ok(self.object.put_verbatim(scalar)?)
            }
        }
    }

    fn parts(&mut self, are_named: bool, depth: usize) -> Result<(), Unfit> {
        self.punctuation();
        if matches!(self.peek(), b'}' | b']') {
            self.punctuation();
            return Ok(self.object.put_verbatim("null")?);
        }
        for index in 0.. {
            let level = if are_named {
                self.peek();
                let (quoted, has_escapes) = self.string();
                self.punctuation();
                match has_escapes {
                    _ if self.object.path.len() + quoted.len() > MAX_BYTES => return Err(Unfit::TooLarge),
                    true => self.object.enter(&unescape(quoted)?),
                    false => self.object.enter_plain(&quoted[1..quoted.len() - 1]),
                }
            } else {
                self.object.enter_index(index)
            };
            self.value(depth + 1)?;
            self.object.leave(level);
            if self.punctuation() != b',' {
                break;
            }
        }
        Ok(())
    }

    /// A string with its quotes, and whether it has escapes.
    fn string(&mut self) -> (&'a str, bool) {
        let (bytes, mut end, mut has_escapes) = (self.rest.as_bytes(), 1, false);
        while bytes[end] != b'"' {
            let is_escape = bytes[end] == b'\\';
            has_escapes |= is_escape;
            end += 1 + usize::from(is_escape);
        }
        (self.take(end + 1), has_escapes)
    }

    fn punctuation(&mut self) -> u8 {
        let mark = self.peek();
        self.take(1);
        mark
    }

    fn peek(&mut self) -> u8 {
        self.rest = self.rest.trim_ascii_start();
        self.rest.as_bytes()[0]
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(bytes);
        taken
    }
}

/// One spelling for each name lets clashes be seen. It also refuses half a surrogate pair, as consumers would.
fn unescape(quoted: &str) -> serde_json::Result<String> {
    serde_json::from_str(quoted)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::flat::tests::built;

    #[test]
    fn documents_are_flattened_and_numbers_keep_their_digits() {
        for (json, flat) in [
            (r#"{"AM2301":{"Temperature":21.50}}"#, r#""AM2301_Temperature":21.50}"#),
            (" {\r\n\"a\" : [ 1e999 , { \"b\" : -0.0 } ] } ", r#""a_0":1e999,"a_1_b":-0.0}"#),
            (r#"{"id":123456789012345678901234567890}"#, r#""id":123456789012345678901234567890}"#),
            (r#"{"a":{},"b":[],"c":null,"ts":true}"#, r#""a":null,"b":null,"c":null,"reading_ts":true}"#),
            (r#"{"a":"\"}\\","\u0061":"\u00e9"}"#, r#""a":"\"}\\","reading_a":"é"}"#),
            ("[7,[8]]", r#""value_0":7,"value_1_0":8}"#),
            (r#""ON""#, r#""value":"ON"}"#),
        ] {
            assert_eq!(built(|object| object.put_json(json)), flat);
        }
    }

    #[test]
    fn what_cannot_be_flattened_says_why() {
        for (json, reason) in [
            (r#"{"a":1"#.to_owned(), "not valid JSON"),
            (r#"{"a":"\ud800"}"#.to_owned(), "not valid JSON"),
            ("[".repeat(33) + &"]".repeat(33), "32 deep"),
            (format!(r#"{{"{}":[{}0]}}"#, "k".repeat(200), "0,".repeat(100)), "longer than"),
        ] {
            let error = FlatObject::new().put_json(&json).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }

    #[test]
    fn any_text_is_refused_or_becomes_a_flat_object() {
        let pieces =
            ["{", "}", "[", "]", ",", ":", "\"a\"", "\"\\\"é\"", "\"", "\\", "1.0", "null", " ", "{\"b\":"];
        let (mut random, mut object, mut flattened) = (fastrand::Rng::with_seed(1), FlatObject::new(), 0);
        for _ in 0..50_000 {
            let json: String = (0..random.u8(1..8)).map(|_| random.choice(pieces).unwrap()).collect();
            object.begin("d", "g", 5).unwrap();
            assert_eq!(
                object.put_json(&json).is_ok(),
                serde_json::from_str::<Value>(&json).is_ok(),
                "{json}"
            );
            if serde_json::from_str::<Value>(&json).is_ok() {
                let flat: serde_json::Map<_, _> = serde_json::from_slice(object.finish()).unwrap();
                assert!(flat.len() > 3 && flat.values().all(|value| !value.is_object() && !value.is_array()));
                flattened += 1;
            }
        }
        assert!(flattened > 1000);
    }
}
