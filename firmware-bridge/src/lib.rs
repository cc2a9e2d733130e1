//! Turns device traffic into records.
