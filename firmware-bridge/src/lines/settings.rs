//! One `[[lines]]` table.

use std::num::NonZeroU32;
use std::path::PathBuf;

use super::Format;
use crate::SerialPort;
use crate::intake::check_topic;
use crate::serial::DEFAULT_BAUD;

const MAX_NAME_BYTES: usize = 64;
const MAX_COLUMNS: usize = 128;

/// A source of lines.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The address to listen on, if it is not a serial port.
    pub listen: Option<String>,
    path: Option<PathBuf>,
    baud: Option<NonZeroU32>,
    pub(super) format: Format,
    pub(super) columns: Option<Vec<String>>,
    pub(super) topic: String,
    pub(super) device: Option<String>,
}

impl Settings {
    /// Says what is wrong with them, if anything.
    pub fn check(&self) -> Result<(), String> {
        let is_name =
            |name: &String| (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
        let fault = match &self.columns {
            _ if self.listen.is_some() == self.path.is_some() => "give either `path` or `listen`",
            _ if self.listen.is_some() && self.baud.is_some() => "`baud` is for a serial port",
            None if self.format == Format::Csv => {
                "CSV needs `columns`, since a sensor prints its header, if any, only when it starts"
            }
            Some(_) if self.format != Format::Csv => "`columns` is for the format csv",
            Some(columns) if !(1..=MAX_COLUMNS).contains(&columns.len()) => "give 1 to 128 `columns`",
            columns if !columns.iter().flatten().chain(&self.device).all(is_name) => {
                "a name is 1 to 64 bytes, with no control characters"
            }
            _ => return check_topic(&self.topic),
        };
        Err(fault.into())
    }

    /// What a copy of the columns takes.
    pub(super) fn size_bytes(&self) -> usize {
        self.columns.iter().flatten().map(|name| size_of_val(name) + name.len()).sum()
    }

    /// The serial port, if it is one.
    pub fn port(&self) -> Option<SerialPort> {
        Some(SerialPort { path: self.path.clone()?, baud: self.baud.unwrap_or(DEFAULT_BAUD) })
    }
}
