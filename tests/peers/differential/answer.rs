//! A response in a form that two brokers can be expected to agree on.

use std::fmt::Debug;

/// Fields whose values each broker makes up. They are compared by when each value first appeared.
const IDS: [&str; 5] = ["cluster_id", "topic_id", "member_id", "leader", "port"];
const NO_ID: [&str; 3] = ["\"\"", "-1", "00000000-0000-0000-0000-000000000000"];

/// One line for each value, such as `topics[name="a"].error_code = 3`, in no order that a broker chose.
#[derive(Debug, PartialEq)]
pub struct Answer(Vec<String>);

/// The made-up values that a broker has shown so far.
#[derive(Default)]
pub struct Ids(Vec<String>);

/// A value, and the values that `{:#?}` shows indented below it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Node {
    text: String,
    children: Vec<Node>,
}

impl Ids {
    pub fn alias(&mut self, value: &str) -> String {
        if NO_ID.contains(&value) {
            return value.to_owned();
        }
        let known = self.0.iter().position(|known| known == value);
        self.0.extend(known.is_none().then(|| value.to_owned()));
        format!("id {}", known.unwrap_or(self.0.len() - 1))
    }
}

impl Answer {
    /// `None` stands for a closed connection.
    pub fn of(response: Option<&impl Debug>, ids: &mut Ids) -> Self {
        let Some(response) = response else { return Self(vec!["the connection is closed".into()]) };
        let (text, mut lines) = (format!("{response:#?}"), Vec::new());
        for node in Node::parse(&mut text.lines().skip(1), ids) {
            node.flatten("", &mut lines);
        }
        Self(lines)
    }

    /// Whether the request, or some part of it, was granted.
    pub fn has_success(&self) -> bool {
        let is_refused = |line: &String| line.starts_with(".error_code") && !line.ends_with(" 0");
        self.0.iter().any(|line| line.ends_with("error_code: 0")) && !self.0.iter().any(is_refused)
    }

    /// The lines in which this answer, Dormouse's, differs from Kafka's.
    pub fn against(&self, kafka: &Self) -> String {
        let only_in = |label: &str, one: &Self, other: &Self| -> String {
            let lines = one.0.iter().filter(|line| !other.0.contains(line));
            lines.take(12).map(|line| format!("  {label} {line}\n")).collect()
        };
        only_in("Dormouse", self, kafka) + &only_in("Kafka   ", kafka, self)
    }
}

impl Node {
    /// Reads nodes up to the bracket that closes their parent.
    fn parse<'a>(lines: &mut impl Iterator<Item = &'a str>, ids: &mut Ids) -> Vec<Self> {
        let mut nodes = Vec::new();
        while let Some(line) = lines.next().map(|line| line.trim().trim_end_matches(',')) {
            let node = match line.chars().last() {
                _ if line.len() == 1 && "}])".contains(line) => break,
                Some('{' | '[') => Self {
                    text: line[..line.len() - 1].trim_end_matches([' ', ':']).into(),
                    children: Self::parse(lines, ids),
                },
                // `Some(..)` and the newtypes of names.
                Some('(') => {
                    let inner = Self::parse(lines, ids).remove(0);
                    let field = line.split_once(": ").map(|(field, _)| format!("{field}: "));
                    Self { text: field.unwrap_or_default() + &inner.text, ..inner }
                }
                _ => Self { text: line.into(), children: Vec::new() },
            };
            nodes.push(node);
        }
        // Each broker explains itself in its own words.
        nodes.retain(|node| !node.text.starts_with("error_message"));
        for node in &mut nodes {
            if let Some((field, value)) = node.text.split_once(": ").filter(|(field, _)| IDS.contains(field))
            {
                node.text = format!("{field}: {}", ids.alias(value));
            }
        }
        nodes
    }

    fn flatten(&self, path: &str, lines: &mut Vec<String>) {
        if self.children.is_empty() {
            return lines.push(format!("{path}.{}", self.text));
        }
        let is_item = self.text.starts_with(char::is_uppercase);
        let name = self.children.iter().find(|child| NAMES.iter().any(|name| child.text.starts_with(name)));
        let path = match name.filter(|_| is_item) {
            Some(name) => format!("{path}[{}]", name.text),
            None => format!("{path}.{}", self.text.trim_end_matches([' ', ':'])),
        };
        let mut parts: Vec<_> = (self.children.iter())
            .map(|child| {
                let mut part = Vec::new();
                child.flatten(&path, &mut part);
                part
            })
            .collect();
        parts.sort();
        lines.extend(parts.concat());
    }
}

/// Fields that tell an item of a list from the others.
const NAMES: [&str; 9] = [
    "member_id:",
    "name:",
    "topic:",
    "resource_name:",
    "group_id:",
    "key:",
    "partition_index:",
    "partition:",
    "index:",
];
