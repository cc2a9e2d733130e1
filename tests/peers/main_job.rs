//! From devices to real Apache Kafka, through outages, as Kafka's own console consumer sees it.

use std::env;
use std::path::PathBuf;

use dormouse_harness::{Client, Gateway, Kafka, Outages, Reading};

use crate::DORMOUSE;
use crate::clients::Java;

/// Set `DORMOUSE_TEST_READINGS` to send a JSON Lines file of office readings instead of generated ones.
#[test]
fn each_reading_reaches_kafka_once_and_in_order() {
    let file = env::var_os("DORMOUSE_TEST_READINGS").map(PathBuf::from);
    let readings: Vec<_> =
        Reading::lines(file.as_deref(), 3000).iter().map(|line| Reading::from_json(line)).collect();
    // The readings are years old, so a topic with Kafka's default retention would lose them at the first sweep.
    let sweep_often = ["log.initial.task.delay.ms=0", "log.retention.check.interval.ms=1000"];
    let kafka = Kafka::start_in(&env::temp_dir(), &sweep_often);
    let mut gateway = Gateway::new(DORMOUSE).with("--upstream", kafka.link().address()).started();

    let outages = Outages { gateway: &mut gateway, link: kafka.link(), centre: kafka.address() };
    outages.play(&readings, 3, |news| println!("{news}"));

    let held = Client::connect(kafka.address()).end_offset(Outages::TOPIC, 0).unwrap() as usize;
    let shown = Java(kafka.address()).console_consumer(Outages::TOPIC, held, "--offset 0");
    Reading::assert_arrived(&readings, &shown.lines().collect::<Vec<_>>());
    println!("Kafka's console consumer showed {} readings, each once and in order.", readings.len());
}
