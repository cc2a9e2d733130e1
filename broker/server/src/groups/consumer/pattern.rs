//! Subscriptions by regular expression. Matching takes linear time, as with Kafka's RE2/J.

use kafka_protocol::ResponseError as Code;
use regex_lite::RegexBuilder;

use crate::codes::Denial;

const MAX_PATTERN_BYTES: usize = 1 << 10;
/// With the number and length of topics' names, this bounds the time that matching takes.
const MAX_COMPILED_BYTES: usize = 16 << 10;

/// Those of `names` that `pattern` matches from start to end.
pub(super) fn matching(pattern: &str, mut names: Vec<String>) -> Result<Vec<String>, Denial> {
    let invalid = |why: &dyn std::fmt::Display| {
        Denial::new(Code::InvalidRegularExpression, format!("the pattern cannot be used: {why}"))
    };
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(invalid(&format_args!("it has more than {MAX_PATTERN_BYTES} bytes")));
    }
    let compile = |pattern: &str| {
        RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build().map_err(|error| invalid(&error))
    };
    // On its own first, or `a)(b` would pass.
    compile(pattern)?;
    let whole = compile(&format!("^(?:{pattern})$"))?;
    names.retain(|name| whole.is_match(name));
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_or_is_refused() {
        let names = || ["hall", "hall.co2", "lab.co2"].map(String::from).to_vec();
        assert_eq!(matching("hall|lab", names()).unwrap(), ["hall"]);
        assert_eq!(matching(r"(^hall\..*)|(^l\w+.co\d)", names()).unwrap(), ["hall.co2", "lab.co2"]);
        for bad in ["a)(b", "[", "(a{1000}){1000}", &"a".repeat(2000)] {
            assert_eq!(matching(bad, names()).unwrap_err().code, Code::InvalidRegularExpression.code());
        }
    }
}
