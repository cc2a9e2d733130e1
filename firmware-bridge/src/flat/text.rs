//! Values that come as text, with nothing to say what type they have.

use super::{FlatObject, TooLarge, Unfit};

/// What an Arduino prints for a float that JSON has no number for.
const NOT_FINITE: [&str; 5] = ["nan", "-nan", "inf", "-inf", "ovf"];

impl FlatObject {
    /// Adds a whole message: JSON, or else a bare value.
    pub(crate) fn put_message(&mut self, message: &[u8]) -> Result<(), Unfit> {
        let text = as_text(message)?;
        let is_valid = || serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
        // A log line may start with a bracket or a quote, but only JSON starts with a brace.
        if text.starts_with('{') || text.starts_with(['[', '"']) && is_valid() {
            self.put_json(text)
        } else {
            Ok(self.put_bare(text)?)
        }
    }

    /// Adds a number, a boolean or `null` if `text` spells one, and else the text.
    pub(crate) fn put_bare(&mut self, text: &str) -> Result<(), TooLarge> {
        match number(text) {
            Some(json) => self.put_verbatim(json),
            None if matches!(text, "true" | "false" | "null") => self.put_verbatim(text),
            None if text.is_empty() => self.put_verbatim("null"),
            None => self.put_text(text),
        }
    }
}

/// Without a byte order mark, the spaces around it, or the zero that ends a string in C.
pub(crate) fn as_text(bytes: &[u8]) -> Result<&str, Unfit> {
    let text = str::from_utf8(bytes).ok().map(|text| text.trim_end_matches('\0'));
    let text = text.filter(|text| !text.contains('\0')).ok_or(Unfit::Other("it is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').trim_ascii())
}

/// The JSON for `text`, if it is a number. `007` is not, since as a number it would lose digits.
pub(crate) fn number(text: &str) -> Option<&str> {
    if NOT_FINITE.iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Some("null");
    }
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_number = digits.starts_with(|char: char| char.is_ascii_digit())
        && serde_json::from_str::<serde::de::IgnoredAny>(digits).is_ok();
    is_number.then(|| text.strip_prefix('+').unwrap_or(text))
}

/// Whether `text` could be a state, such as `ON` or `half_open`.
pub(crate) fn is_word(text: &str) -> bool {
    text.chars().all(|char| char.is_alphabetic() || char == '_')
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flat::tests::built;

    #[test]
    fn a_bare_message_goes_under_value() {
        for (message, value) in [
            ("21.50", "21.50"),
            ("\u{feff} +21.5\r\n\0", "21.5"),
            ("-4e2", "-4e2"),
            ("ON", r#""ON""#),
            ("true", "true"),
            ("NaN", "null"),
            ("", "null"),
            ("007", r#""007""#),
            ("1.2.3", r#""1.2.3""#),
            ("+-1", r#""+-1""#),
            ("[I] up \"now\"", r#""[I] up \"now\"""#),
        ] {
            assert_eq!(
                built(|object| object.put_message(message.as_bytes())),
                format!("\"value\":{value}}}")
            );
        }
    }

    #[test]
    fn broken_json_and_binary_are_not_taken_for_text() {
        for message in [&b"{\"a\":"[..], b"\xff\x01", b"a\0b"] {
            assert!(FlatObject::new().put_message(message).is_err());
        }
    }
}
