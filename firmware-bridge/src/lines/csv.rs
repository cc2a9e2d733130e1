//! Rows of CSV, one to a line.

use std::borrow::Cow;

use crate::Unfit;
use crate::flat::{FlatObject, number};

/// A comma comes last, since it may be a decimal one.
const SEPARATORS: [char; 3] = ['\t', ';', ','];

/// The names of the columns.
#[derive(Clone, Debug)]
pub(super) struct Columns {
    names: Vec<String>,
    /// What the header had. With none, each row has whichever gives it the right number of cells.
    separator: Option<char>,
}

impl Columns {
    pub(super) fn named(names: Vec<String>) -> Self {
        Self { names, separator: None }
    }

    /// The columns that a file's first line names.
    pub(super) fn from_header(line: &str) -> Result<Self, Unfit> {
        let splits =
            SEPARATORS.into_iter().filter_map(|separator| Some((separator, cells(line, separator)?)));
        let (separator, names) = splits
            .max_by_key(|(_, names)| names.len())
            .ok_or(Unfit::Other("it has a quote that is not closed"))?;
        if names.iter().all(|name| name.is_empty() || number(name).is_some()) {
            return Err(Unfit::Other("it should name the columns"));
        }
        let name = |(name, place): (Cow<str>, u32)| match name.is_empty() {
            true => format!("column_{place}"),
            false => name.into_owned(),
        };
        Ok(Self { names: names.into_iter().zip(1..).map(name).collect(), separator: Some(separator) })
    }

    /// Whether `line` names these columns. If it does so in another order, that is their order from now on.
    pub(super) fn take_header(&mut self, line: &str) -> bool {
        let Some((_, cells)) = self.split(line) else { return false };
        let (mut left, mut ordered) = (self.names.iter().collect::<Vec<_>>(), Vec::new());
        for (cell, place) in cells.iter().zip(1..) {
            let is_named = |name: &&String| {
                name.eq_ignore_ascii_case(cell) || cell.is_empty() && **name == format!("column_{place}")
            };
            let Some(found) = left.iter().position(is_named) else { return false };
            ordered.push(left.remove(found).clone());
        }
        self.names = ordered;
        true
    }

    /// Adds a row's cells. A sensor's row needs a number, which tells it from the messages of a boot loader.
    pub(super) fn fill(&self, line: &str, needs_number: bool, object: &mut FlatObject) -> Result<(), Unfit> {
        let (separator, cells) =
            self.split(line).ok_or(Unfit::Other("it does not have one value for each column"))?;
        let mut has_number = false;
        for (name, cell) in self.names.iter().zip(cells) {
            // Where the decimal mark is a comma, spreadsheets separate with semicolons.
            let pointed = (separator == ';' && cell.contains(',')).then(|| cell.replace(',', "."));
            let cell = pointed.filter(|pointed| number(pointed).is_some()).map_or(cell, Cow::Owned);
            has_number |= number(&cell).is_some();
            let level = object.enter(name);
            object.put_bare(&cell)?;
            object.leave(level);
        }
        if needs_number && !has_number { Err(Unfit::Other("it holds no number")) } else { Ok(()) }
    }

    fn split<'a>(&self, line: &'a str) -> Option<(char, Vec<Cow<'a, str>>)> {
        let separators = if self.separator.is_some() { self.separator.as_slice() } else { &SEPARATORS };
        // With one column, any separator that is absent would seem to fit.
        let is_in_use =
            |separator: &char| separators.len() == 1 || *separator == ',' || line.contains(*separator);
        separators.iter().copied().filter(is_in_use).find_map(|separator| {
            let mut cells = cells(line, separator)?;
            // A loop that prints each value and then a comma leaves one over.
            if cells.len() == self.names.len() + 1 {
                cells.pop_if(|last| last.is_empty());
            }
            (cells.len() == self.names.len()).then_some((separator, cells))
        })
    }
}

/// `None` if a quote is not closed, or is followed by more than spaces.
fn cells(mut rest: &str, separator: char) -> Option<Vec<Cow<'_, str>>> {
    let mut cells = Vec::new();
    loop {
        let quoted = match rest.trim_start_matches(' ').strip_prefix('"') {
            Some(inner) => {
                let mut end = inner.find('"')?;
                while inner[end..].starts_with("\"\"") {
                    end += 2 + inner[end + 2..].find('"')?;
                }
                rest = &inner[end + 1..];
                Some(inner[..end].replace("\"\"", "\""))
            }
            None => None,
        };
        let (plain, after) =
            rest.split_once(separator).map_or((rest, None), |(cell, after)| (cell, Some(after)));
        cells.push(match quoted {
            Some(_) if !plain.trim_ascii().is_empty() => return None,
            Some(quoted) => Cow::Owned(quoted),
            None => Cow::Borrowed(plain.trim_ascii()),
        });
        let Some(after) = after else { return Some(cells) };
        rest = after;
    }
}
