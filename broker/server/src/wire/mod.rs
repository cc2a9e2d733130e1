//! Kafka's framing and encodings, within the memory budget.
//!
//! Produce is read and Fetch is written a partition at a time, so that records are never copied or held whole.
//! Everything else goes through `kafka-protocol`.

mod decode;
mod input;
mod output;
mod stall;

pub(crate) use decode::{decode, decoding_bytes};
pub(crate) use input::Input;
pub(crate) use output::Output;
