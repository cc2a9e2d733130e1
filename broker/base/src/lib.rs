//! Identifiers, the memory budget, the clock and throttled logging.
