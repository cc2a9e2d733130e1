//! Mirrors partitions to a central Kafka cluster.
