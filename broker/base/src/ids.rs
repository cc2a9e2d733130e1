//! Numbers that must not be mistaken for one another.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

identifier! {
    /// A record's place in its partition.
    Offset(i64)
}
identifier! {
    /// Counts a partition's leaders. It rises each time one takes over, and never falls.
    LeaderEpoch(i32)
}
identifier! {
    /// Names an idempotent producer or a device's session.
    ProducerId(i64)
}
identifier! {
    /// Names a gateway within its cluster.
    NodeId(i32)
}
identifier! {
    /// Names a log in storage. It is never reused, so a topic's name never becomes a path.
    LogId(u64)
}

impl LogId {
    /// The log of the commands that say what all other logs are.
    pub const METADATA: LogId = LogId(0);
}

impl Add<i64> for Offset {
    type Output = Offset;

    fn add(self, records: i64) -> Offset {
        Offset(self.0.saturating_add(records))
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Offset) -> i64 {
        self.0.saturating_sub(earlier.0)
    }
}
