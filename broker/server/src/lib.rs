//! Kafka's API.
