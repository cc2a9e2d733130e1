//! Processes, links and data for whole-product tests.
