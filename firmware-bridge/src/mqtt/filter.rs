//! Topic names, and the filters that match them.

/// The longest name or filter.
pub(super) const MAX_BYTES: usize = 1024;

pub(super) fn is_topic(name: &str) -> bool {
    (1..=MAX_BYTES).contains(&name.len()) && !name.bytes().any(|byte| matches!(byte, b'+' | b'#' | 0))
}

pub(super) fn is_filter(filter: &str) -> bool {
    let is_level = |level: &str| level == "+" || !level.contains(['+', '#', '\0']);
    let before_hash = if filter == "#" { "" } else { filter.strip_suffix("/#").unwrap_or(filter) };
    (1..=MAX_BYTES).contains(&filter.len()) && before_hash.split('/').all(is_level)
}

/// Whether `filter` matches the topic `other`. If that is a filter too, whether it matches all that `other` does.
pub(super) fn covers(filter: &str, other: &str) -> bool {
    let mut levels = other.split('/');
    for wanted in filter.split('/') {
        match levels.next() {
            _ if wanted == "#" => return !hides(filter, other),
            Some(level) if level == wanted || wanted == "+" && level != "#" => {}
            _ => return false,
        }
    }
    levels.next().is_none() && !hides(filter, other)
}

/// Whether some topic matches both filters.
pub(super) fn overlap(one: &str, other: &str) -> bool {
    let (mut ones, mut others) = (one.split('/'), other.split('/'));
    loop {
        match (ones.next(), others.next()) {
            (Some("#"), _) | (_, Some("#")) | (None, None) => {
                return !hides(one, other) && !hides(other, one);
            }
            (Some(one), Some(other)) if one == other || one == "+" || other == "+" => {}
            _ => return false,
        }
    }
}

/// What every topic that `filter` matches begins with.
pub(super) fn stem(filter: &str) -> &str {
    filter.find(['+', '#']).map_or(filter, |wildcard| &filter[..wildcard.saturating_sub(1)])
}

/// A wildcard never stands for a first level that begins with `$`.
fn hides(filter: &str, topic: &str) -> bool {
    topic.starts_with('$') && filter.starts_with(['+', '#'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_must_be_a_whole_level() {
        assert!(["#", "+", "a/#", "+/+/#", "/", "a//+"].into_iter().all(is_filter));
        assert!(!["", "a#", "#/a", "a/#/#", "+a", "a/b+", "a\0"].into_iter().any(is_filter));
        assert!(is_topic("/") && !["", "a/+", "#", &"a".repeat(MAX_BYTES + 1)].into_iter().any(is_topic));
    }

    #[test]
    fn filters_match_as_the_specification_shows() {
        for (filter, matched, missed) in [
            ("sport/#", &["sport", "sport/", "sport/a/b"][..], &["sports", "/sport"][..]),
            ("sport/+", &["sport/", "sport/a"], &["sport", "sport/a/b"]),
            ("+/+", &["/a", "a/b"], &["a", "$SYS/a"]),
            ("#", &["a", "/", "a/$b"], &["$SYS", "$SYS/a"]),
            ("$SYS/#", &["$SYS/a"], &["SYS/a"]),
        ] {
            assert!(matched.iter().all(|topic| covers(filter, topic) && topic.starts_with(stem(filter))));
            assert!(!missed.iter().any(|topic| covers(filter, topic)), "{filter}");
        }
    }

    #[test]
    fn filters_are_compared_by_what_they_match() {
        assert!(
            covers("a/#", "a/+/c") && covers("a/+", "a/+") && !covers("a/+", "a/#") && !covers("a/b", "a/+")
        );
        assert!(overlap("a/+", "+/b") && overlap("a", "a/#") && !overlap("a/+", "a") && !overlap("$a", "#"));
    }
}
