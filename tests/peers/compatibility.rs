//! Stock clients work against Dormouse. The same scenarios run against Kafka, which shows that they are fair.

use std::net::SocketAddr;

use dormouse_base::wall_clock_ms;
use dormouse_harness::{Client, Gateway, Kafka, Reading, Record, once_in_order, wait_until};
use dormouse_records::Codec;

use crate::DORMOUSE;
use crate::clients::{Admin, Franz, HEADER, Java, Kcat, Peer};

const CODECS: [(&str, Codec); 4] =
    [("gzip", Codec::Gzip), ("snappy", Codec::Snappy), ("lz4", Codec::Lz4), ("zstd", Codec::Zstd)];

#[test]
fn the_java_client_works() {
    java(Gateway::new(DORMOUSE).started().address());
}

#[test]
fn kcat_works() {
    kcat(Gateway::new(DORMOUSE).started().address());
}

#[test]
fn franz_go_works() {
    franz(Gateway::new(DORMOUSE).started().address());
}

#[test]
fn kafka_itself_passes_the_same_scenarios() {
    let kafka = Kafka::start();
    for scenarios in [java, kcat, franz] {
        scenarios(kafka.address());
    }
}

fn java(broker: SocketAddr) {
    round_trip(&Java(broker), broker, "java");
    seek_by_time(&Java(broker), broker, "java-times");
    administer(&Java(broker), broker, "java-admin");
}

fn kcat(broker: SocketAddr) {
    round_trip(&Kcat(broker), broker, "kcat");
    seek_by_time(&Kcat(broker), broker, "kcat-times");
}

fn franz(broker: SocketAddr) {
    // Alone among the three, it does not ask for topics to be created on first use.
    Client::connect(broker).create_topic("franz", 1);
    round_trip(&Franz(broker), broker, "franz");
    seek_by_time(&Franz(broker), broker, "franz-times");
    administer(&Franz(broker), broker, "franz-admin");
}

/// The peer writes with its default codec and with each of the four, and reads it all back.
fn round_trip(peer: &impl Peer, broker: SocketAddr, topic: &str) {
    let mut client = Client::connect(broker);
    let mut stored: Vec<Record> = Vec::new();
    for codec in [None].into_iter().chain(CODECS.map(Some)) {
        let readings = Reading::generate(codec.map_or("default", |(name, _)| name), 300);
        let lines: Vec<_> =
            readings.iter().map(|reading| format!("key-{}\t{}", reading.ts, reading.to_json())).collect();
        let started_ms = wall_clock_ms();
        peer.produce(topic, codec.map(|(name, _)| name), &(lines.join("\n") + "\n"));

        let added = client.read(topic, 0, stored.len() as i64);
        once_in_order(&lines, &added.iter().map(key_and_value).collect::<Vec<_>>()).unwrap();
        for record in &added {
            assert_eq!(record.headers, [(HEADER.0.to_owned(), HEADER.1.to_owned())]);
            assert!((started_ms..=wall_clock_ms()).contains(&record.timestamp_ms), "{record:?}");
        }
        if let Some((name, codec)) = codec {
            // Clients leave a batch alone when it is too small to shrink, so a few may be plain.
            let compressed = added.iter().filter(|record| record.codec == codec).count();
            assert!(compressed > added.len() / 2, "only {compressed} records were stored with {name}");
        }
        stored.extend(added);
    }
    assert!(stored.iter().map(|record| record.offset).eq(0..stored.len() as i64));
    assert_shows(&peer.consume(topic, None, stored.len()), &stored);
}

/// The peer starts from a time that falls between two records, inside a compressed batch.
fn seek_by_time(peer: &impl Peer, broker: SocketAddr, topic: &str) {
    let mut client = Client::connect(broker);
    client.create_topic(topic, 1);
    let mut producer = client.new_producer();
    let an_hour_ago_ms = wall_clock_ms() - 3_600_000;
    let times_ms: Vec<_> = (0..30).map(|second| an_hour_ago_ms + second * 1000).collect();
    for times_ms in times_ms.chunks(10) {
        let batch =
            producer.dated_batch(Codec::Lz4, Some("key"), times_ms.iter().map(|&time_ms| (time_ms, "value")));
        client.produce(topic, 0, &batch).unwrap();
    }
    let stored = client.read(topic, 0, 0);
    assert!(stored.iter().map(|record| &record.timestamp_ms).eq(&times_ms));
    assert_shows(&peer.consume(topic, Some(times_ms[13] + 500), 16), &stored[14..]);
}

/// The peer creates a topic and deletes it, and a new topic of the same name starts empty.
fn administer(admin: &impl Admin, broker: SocketAddr, topic: &str) {
    let mut client = Client::connect(broker);
    for partitions in [3, 2] {
        admin.create_topic(topic, partitions);
        wait_until("the topic serves", || client.end_offset(topic, 1).is_ok());
        assert_eq!(client.partition_count(topic), Some(partitions));
        let batch = client.new_producer().batch(Codec::None, None, ["first"]);
        assert_eq!(client.produce(topic, 1, &batch), Ok(0));
        admin.delete_topic(topic);
        wait_until("the topic is gone", || client.partition_count(topic).is_none());
    }
}

fn key_and_value(record: &Record) -> String {
    format!("{}\t{}", record.key.as_deref().unwrap(), record.value)
}

#[track_caller]
fn assert_shows(output: &str, records: &[Record]) {
    let line = |record: &Record| {
        let headers: Vec<_> = record.headers.iter().map(|(name, value)| format!("{name}={value}")).collect();
        format!(
            "{}\t{}\t{}\t{}",
            record.offset,
            record.timestamp_ms,
            headers.join(","),
            key_and_value(record)
        )
    };
    let expected: Vec<_> = records.iter().map(line).collect();
    once_in_order(&expected, &output.lines().map(str::to_owned).collect::<Vec<_>>()).unwrap();
}
