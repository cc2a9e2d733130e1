//! What every part of the gateway shares: identifiers, the memory budget, the clock and throttled logging.

mod budget;
mod clock;
mod ids;
mod memory;
mod throttle;
pub mod time;
mod turn;

pub use budget::{Budget, Grant};
pub use clock::{Clock, Guess, Now, SimTime, TimeSource, UNSET_CLOCK_HEADER, wall_clock_ms};
pub use ids::{LeaderEpoch, LogId, NodeId, Offset, ProducerId};
pub use memory::Memory;
pub use throttle::Throttle;
pub use turn::{HeldTurn, Turn};

#[doc(hidden)]
pub use log;
