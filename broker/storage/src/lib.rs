//! Logs that survive power cuts.
