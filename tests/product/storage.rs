//! Retention, the disk budget, damage and `dormouse check`.

use std::fs;
use std::path::Path;

use dormouse_harness::{Client, Gateway, Outcome, Port, folder_bytes, run, wait_until};
use dormouse_records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::{DeleteRecordsRequest, TopicName};
use tempfile::TempDir;

use crate::{DORMOUSE, dormouse, running_gateway};

fn check(folder: &Path) -> Outcome {
    run(dormouse("check").arg(folder), "")
}

fn contents(folder: &Path) -> Vec<Vec<u8>> {
    fs::read_dir(folder).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect()
}

/// Stores batches of one incompressible record of 200 KB, until there are `count` or one is refused.
pub fn fill(client: &mut Client, topic: &str, count: usize) -> Result<(), ResponseError> {
    let mut random = fastrand::Rng::with_seed(1);
    let value: String = (0..200_000).map(|_| char::from(random.u8(..128))).collect();
    let mut producer = client.new_producer();
    (0..count)
        .try_for_each(|_| client.produce(topic, 0, &producer.batch(Codec::None, None, [&*value])).map(drop))
}

fn delete_records(client: &mut Client, topic: &'static str, before: i64) -> Result<i64, ResponseError> {
    let topic = DeleteRecordsTopic::default().with_name(TopicName(topic.into()));
    let topic = topic.with_partitions(vec![DeleteRecordsPartition::default().with_offset(before)]);
    let answer =
        &client.call(&DeleteRecordsRequest::default().with_topics(vec![topic]), 2).topics[0].partitions[0];
    ResponseError::try_from_code(answer.error_code).map_or(Ok(answer.low_watermark), Err)
}

#[test]
fn check_changes_nothing_and_finds_damage_which_is_then_never_served() {
    let mut gateway = running_gateway();
    let mut client = Client::connect(gateway.address());
    client.create_topic("kept", 1);
    fill(&mut client, "kept", 4).unwrap();
    check(gateway.folder()).failure(&["in use"]);
    gateway.kill();
    let before = contents(gateway.folder());
    assert!(check(gateway.folder()).success().starts_with("4 records"));
    assert!(before == contents(gateway.folder()));

    gateway.restart();
    gateway.terminate().success();
    let mut files = fs::read_dir(gateway.folder()).unwrap().map(|entry| entry.unwrap().path());
    let segment =
        files.find(|path| path.extension().is_some_and(|extension| extension == "segment")).unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    bytes[300_000] ^= 1;
    fs::write(segment, bytes).unwrap();
    let checked = check(gateway.folder());
    checked.failure(&["damaged", "3 other records"]);
    assert!(checked.stdout.contains("offsets 1 to 1 of topic \"kept\""), "{}", checked.stdout);

    gateway.restart();
    let read = Client::connect(gateway.address()).read("kept", 0, 0);
    assert_eq!(read.iter().map(|record| record.offset).collect::<Vec<_>>(), [0, 2, 3]);
    assert!(gateway.process().log().contains("offsets 1 to 1 of topic \"kept\""));
}

#[test]
fn check_names_a_folder_that_is_not_a_gateways() {
    let empty = TempDir::new().unwrap();
    check(empty.path()).failure(&["not a Dormouse data folder"]);
    check(&empty.path().join("absent")).failure(&["absent"]);
}

#[test]
fn deleted_records_stay_deleted_after_a_kill() {
    let mut gateway = running_gateway();
    let mut client = Client::connect(gateway.address());
    client.create_topic("trimmed", 1);
    fill(&mut client, "trimmed", 3).unwrap();
    assert_eq!(delete_records(&mut client, "trimmed", 4), Err(ResponseError::OffsetOutOfRange));
    assert_eq!(delete_records(&mut client, "trimmed", 2), Ok(2));
    gateway.restart();
    assert_eq!(Client::connect(gateway.address()).offset_at("trimmed", 0, -2), Ok(2));
}

#[test]
fn a_topic_is_kept_within_its_size() {
    let gateway = running_gateway();
    run(
        &mut dormouse(&format!(
            "topics create small --config retention.bytes=1000000 --broker {}",
            gateway.address()
        )),
        "",
    )
    .success();
    run(
        &mut dormouse(&format!("topics create odd --config preallocate=true --broker {}", gateway.address())),
        "",
    )
    .failure(&["preallocate"]);
    let mut client = Client::connect(gateway.address());
    fill(&mut client, "small", 30).unwrap();
    wait_until("the oldest records are deleted", || client.offset_at("small", 0, -2).unwrap() >= 15);
    assert!(client.offset_at("small", 0, -2).unwrap() <= 25);
}

#[test]
fn a_compacted_topic_keeps_each_keys_last_value_and_then_drops_its_tombstones() {
    let gateway = running_gateway();
    let mut client = Client::connect(gateway.address());
    let settings =
        [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1"), ("delete.retention.ms", "1")];
    client.create_topic_with("state", 1, &settings);
    let keyless = client.new_producer().batch(Codec::None, None, ["no key"]);
    assert_eq!(client.produce("state", 0, &keyless), Err(ResponseError::InvalidRecord));

    let mut builder = BatchBuilder::new();
    for (key, value) in [("a", Some("1")), ("b", Some("2")), ("a", Some("3")), ("b", None)] {
        builder.push(0, Some(key.as_bytes()), value.map(str::as_bytes), &[]);
    }
    client.produce("state", 0, &builder.finish(Codec::Gzip, None).into_bytes().into()).unwrap();
    let mut consume =
        dormouse(&format!("consume state --key-separator = --exit-at-end --broker {}", gateway.address()));
    wait_until("only the last value is left", || run(&mut consume, "").success() == "a=3\n");
}

#[test]
fn a_full_disk_keeps_what_is_owed_and_frees_itself_once_the_centre_has_it() {
    let mut centre = Gateway::new(DORMOUSE);
    let gateway =
        Gateway::new(DORMOUSE).with("--disk", "64MiB").with("--upstream", centre.address()).started();
    let mut client = Client::connect(gateway.address());
    client.create_topic("owed", 1);
    assert_eq!(fill(&mut client, "owed", 1_000), Err(ResponseError::KafkaStorageError));
    assert!(folder_bytes(gateway.folder()) <= 64 << 20);
    assert_eq!(client.offset_at("owed", 0, -2), Ok(0));
    assert_eq!(delete_records(&mut client, "owed", 1), Err(ResponseError::PolicyViolation));

    centre.restart();
    wait_until("there is room again", || fill(&mut client, "owed", 1).is_ok());
    let start = client.offset_at("owed", 0, -2).unwrap();
    assert!(start > 0 && Client::connect(centre.address()).end_offset("owed", 0).unwrap() >= start);
}

#[test]
fn a_topic_that_is_still_owed_is_deleted_only_by_force() {
    let dead_centre = Port::reserve();
    let gateway = Gateway::new(DORMOUSE).with("--upstream", dead_centre.address()).started();
    let command = |words: &str| dormouse(&format!("{words} --broker {}", gateway.address()));
    run(&mut command("produce owed"), "21.5\n").success();
    run(&mut command("topics delete owed"), "").failure(&["not been mirrored", "--force"]);
    run(&mut command("topics delete owed --force"), "").success();
    assert_eq!(Client::connect(gateway.address()).partition_count("owed"), None);
}
