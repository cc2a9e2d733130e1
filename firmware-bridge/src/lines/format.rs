//! What a line may hold, and how it becomes an object.

use super::csv::Columns;
use crate::Unfit;
use crate::flat::{FlatObject, as_text, is_word, number};

/// What each line holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum Format {
    /// A JSON object.
    Json,
    /// One value for each column.
    Csv,
    /// A number or a word.
    Value,
}

impl std::str::FromStr for Format {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match &*name.to_ascii_lowercase() {
            "json" => Ok(Self::Json),
            "csv" => Ok(Self::Csv),
            "value" => Ok(Self::Value),
            _ => Err("the formats are json, csv and value"),
        }
    }
}

impl TryFrom<String> for Format {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse()
    }
}

pub(super) struct Parser {
    format: Format,
    /// Of CSV, once they are known.
    columns: Option<Columns>,
    /// A sensor also prints what is not a reading, so less is believed of it than of a file.
    is_noisy: bool,
}

impl Parser {
    pub(super) fn for_sensor(format: Format, columns: Option<Vec<String>>) -> Self {
        Self { format, columns: columns.map(Columns::named), is_noisy: true }
    }

    /// Whether half a line cannot pass for a whole one.
    pub(super) fn shows_its_ends(&self) -> bool {
        self.format == Format::Json
    }

    /// Whether the line only repeats the names of the columns.
    pub(super) fn take_header(&mut self, line: &[u8]) -> bool {
        self.columns.as_mut().is_some_and(|columns| row(line).is_ok_and(|line| columns.take_header(line)))
    }

    pub(super) fn fill(&self, line: &[u8], object: &mut FlatObject) -> Result<(), Unfit> {
        let text = as_text(line)?;
        match (&self.columns, self.format) {
            (Some(columns), _) => columns.fill(row(line)?, self.is_noisy, object),
            (_, Format::Json) if text.starts_with('{') => object.put_json(text),
            (_, Format::Json) => Err(Unfit::Other("it is not a JSON object")),
            _ if self.is_noisy && number(text).is_none() && (text.is_empty() || !is_word(text)) => {
                Err(Unfit::Other("it is not a number or a word"))
            }
            _ => Ok(object.put_bare(text)?),
        }
    }
}

/// It keeps the tabs at its ends, which stand for empty cells.
fn row(line: &[u8]) -> Result<&str, Unfit> {
    let text = str::from_utf8(line).map_err(|_| Unfit::Other("it is not UTF-8 text"))?;
    match text.contains(|char: char| char.is_control() && char != '\t') {
        true => Err(Unfit::Other("it holds control characters")),
        false => Ok(text),
    }
}

/// Gives the lines of a file the shape of a device's readings. The first line of CSV names its columns.
pub struct Converter {
    parser: Parser,
    device: String,
    gateway: String,
    object: FlatObject,
}

impl Converter {
    /// The names are for the fields `device` and `gateway`.
    pub fn new(format: Format, device: String, gateway: String) -> Self {
        let parser = Parser { format, columns: None, is_noisy: false };
        Self { parser, device, gateway, object: FlatObject::new() }
    }

    /// Whether the next line must name the columns.
    pub fn awaits_header(&self) -> bool {
        self.parser.format == Format::Csv && self.parser.columns.is_none()
    }

    /// The line as flat JSON, or `None` if it is a header.
    pub fn convert(&mut self, line: &[u8], ts_ms: i64) -> Result<Option<&[u8]>, Unfit> {
        if self.awaits_header() {
            self.parser.columns = Some(Columns::from_header(row(line)?)?);
            return Ok(None);
        }
        if self.parser.take_header(line) {
            return Ok(None);
        }
        self.object.begin(&self.device, &self.gateway, ts_ms)?;
        self.parser.fill(line, &mut self.object)?;
        Ok(Some(self.object.finish()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fields of each reading, or why there is none.
    fn read(parser: Parser, text: &str) -> Vec<String> {
        let mut converter = Converter { parser, ..Converter::new(Format::Json, "d".into(), "g".into()) };
        let convert = |line: &str| match converter.convert(line.as_bytes(), 5) {
            Ok(json) => Some(str::from_utf8(json?).unwrap().split_once(":5,").unwrap().1.replace('"', "'")),
            Err(reason) => Some(reason.to_string()),
        };
        text.lines().filter_map(convert).collect()
    }

    fn csv_file(text: &str) -> Vec<String> {
        read(Parser { format: Format::Csv, columns: None, is_noisy: false }, text)
    }

    #[test]
    fn a_spreadsheet_is_read_however_it_was_saved() {
        let expected = ["'t':21.50,'note':'a, b'}", "'t':null,'note':'c'}"];
        assert_eq!(csv_file("t,note\n21.50,\"a, b\"\nT,Note\n,c"), expected);
        assert_eq!(csv_file("t;note\n21,50;a, b\n;c"), expected);
        assert_eq!(csv_file("\"t\"\tnote\n21.50\ta, b\n\tc"), expected);
        assert_eq!(csv_file(",a\n0, \"x\"\"y\" \n,a"), ["'column_1':0,'a':'x\\'y'}"]);
    }

    #[test]
    fn a_bad_row_or_header_says_why() {
        assert_eq!(csv_file("a,b\n1\n1,2,3\n1,\"2"), ["it does not have one value for each column"; 3]);
        assert_eq!(csv_file("1,2"), ["it should name the columns"]);
    }

    #[test]
    fn a_boot_loader_makes_no_reading_in_any_format() {
        let noise = " ets Jan  8 2013,rst cause:2, boot mode:(3,6)\nload 0x4010f000, len 1384, room 16\ntail 8\n\
                     v2843a5ac\n~ld\nconfigsip: 0, SPIWP:0xee\n[  12][I] up\n\u{1}\u{2},3\n\0";
        let columns = |count: usize| Some(["a", "b", "c", "d"].map(String::from)[..count].to_vec());
        let parsers = (1..=4).map(|count| Parser::for_sensor(Format::Csv, columns(count)));
        for parser in parsers.chain([Format::Json, Format::Value].map(|it| Parser::for_sensor(it, None))) {
            let results = read(parser, noise);
            assert!(
                results.len() == 9 && results.iter().all(|result| result.starts_with("it ")),
                "{results:?}"
            );
        }
    }

    #[test]
    fn a_sensors_header_may_change_the_order_of_its_columns() {
        let parser = Parser::for_sensor(Format::Csv, Some(vec!["t".into(), "rh".into()]));
        let readings = read(parser, "21.5,40,\nRH\tT\n41\tnan");
        assert_eq!(readings, ["'t':21.5,'rh':40}", "'rh':41,'t':null}"]);
    }
}
