//! What was lost after it had been acknowledged.

use std::ops::Range;

use dormouse_base::{LogId, Offset};
use serde::{Deserialize, Serialize};

/// Offsets whose records cannot be read any more.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    /// The log that they belong to.
    pub log: LogId,
    /// The offsets. After damage to the journal, some may never have been used.
    pub offsets: Range<Offset>,
}
