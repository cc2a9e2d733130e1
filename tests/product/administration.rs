//! Changing topics while they are in use. The differential test in `tests/peers` covers each answer's form.

use dormouse_client::TcpDevice;
use dormouse_harness::{Client, Gateway, Outcome, run, wait_until};
use dormouse_records::{Codec, partition_for_key};
use kafka_protocol::ResponseError;
use serde_json::{Value, json};

use crate::{DORMOUSE, dormouse, running_gateway};

fn topics(gateway: &Gateway, arguments: &str) -> Outcome {
    run(&mut dormouse(&format!("topics {arguments} --broker {}", gateway.address())), "")
}

fn json_of(gateway: &Gateway, arguments: &str) -> Value {
    serde_json::from_str(&topics(gateway, &format!("{arguments} --json")).success()).unwrap()
}

#[test]
fn a_topic_is_altered_whole_or_not_at_all_and_stays_so_after_a_kill() {
    let mut gateway = running_gateway();
    topics(&gateway, "create t --config retention.ms=-1 --config segment.ms=5000").success();
    topics(&gateway, "alter t --partitions 2 --config max.message.bytes=100 --delete-config segment.ms")
        .success();
    for (arguments, cause) in [
        ("alter t", "--partitions"),
        ("alter absent --partitions 3", "absent"),
        ("alter t --partitions 1 --config retention.ms=1", "only be raised"),
        ("alter t --partitions 2049", "2048"),
        ("alter t --partitions 3 --config preallocate=true", "preallocate"),
        (
            "alter t --config retention.ms=1 --config message.timestamp.type=LogAppendTime",
            "message.timestamp.type",
        ),
        ("alter t --delete-config retention.m", "retention.m"),
    ] {
        topics(&gateway, arguments).failure(&[cause]);
    }
    gateway.restart();

    let mut client = Client::connect(gateway.address());
    let mut producer = client.new_producer();
    client.produce("t", 1, &producer.batch(Codec::None, None, ["short"])).unwrap();
    let long = producer.batch(Codec::None, None, [&*"long".repeat(20)]);
    assert_eq!(client.produce("t", 1, &long), Err(ResponseError::MessageTooLarge));
    let described = json_of(&gateway, "describe t");
    assert_eq!(described["settings"], json!({ "max.message.bytes": "100", "retention.ms": "-1" }));
    assert_eq!(
        described["partitions"][1],
        json!({ "partition": 1, "leader": 1, "replicas": [1], "in_sync": [1], "start": 0, "end": 1 })
    );
    assert_eq!(json_of(&gateway, "list"), json!([{ "name": "t", "id": described["id"], "partitions": 2 }]));
    assert!(topics(&gateway, "describe t --all").success().contains("\n  segment.ms=604800000\n"));
}

#[test]
fn a_mirrored_topic_grows_and_is_compacted_and_each_record_still_arrives_once() {
    let mut centre = Gateway::new(DORMOUSE);
    let gateway = Gateway::new(DORMOUSE).with("--upstream", centre.address()).started();
    let mut device = TcpDevice::connect(gateway.device_address(), "pump", "t");
    device.send(&0u8).unwrap();
    let moved_to = partition_for_key(b"pump", 4) as i32;
    assert_ne!(moved_to, 0);
    topics(&gateway, "alter t --partitions 4 --config cleanup.policy=compact --config segment.ms=1")
        .success();
    device.send(&1).unwrap();
    TcpDevice::connect(gateway.device_address(), "pump", "t").send(&2u8).unwrap();
    let mut local = Client::connect(gateway.address());
    assert_eq!([0, moved_to].map(|partition| local.end_offset("t", partition)), [Ok(2), Ok(1)]);

    centre.restart();
    let mut remote = Client::connect(centre.address());
    wait_until("the centre has the readings", || remote.total_records("t", 4) >= 3);
    assert_eq!(remote.partition_count("t"), Some(4));
    let mut values: Vec<_> = (remote.read("t", moved_to, 0).iter())
        .map(|record| serde_json::from_str::<Value>(&record.value).unwrap()["value"].as_u64().unwrap())
        .collect();
    values.sort_unstable();
    assert_eq!(values, [0, 1, 2]);
    wait_until("what has been mirrored is compacted", || local.read("t", 0, 0).len() == 1);
}

#[test]
fn a_dormouse_centre_gets_records_that_are_older_than_its_retention() {
    let centre = running_gateway();
    let mut remote = Client::connect(centre.address());
    remote.create_topic_with("t", 1, &[("retention.ms", "3600000")]);
    let gateway = Gateway::new(DORMOUSE).with("--upstream", centre.address()).started();
    let mut local = Client::connect(gateway.address());
    local.create_topic("t", 1);
    let batch = local.new_producer().dated_batch(Codec::None, None, [(1_400_000_000_000, "old")].into_iter());
    local.produce("t", 0, &batch).unwrap();
    wait_until("the centre has it", || remote.end_offset("t", 0) == Ok(1));
    // A record that the centre might have deleted on arrival would be kept, and the topic with it.
    wait_until("nothing is owed", || topics(&gateway, "delete t").status.success());
}
