//! Listeners, sockets and the Kafka client.
