//! One gateway's partitions.
