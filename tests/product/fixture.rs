//! Data folders that earlier releases wrote. Every later one must open them whole, so never change one.
//!
//! For a new format, run `NEW_FIXTURE=tests/fixtures/format-N cargo test --test product fixture`.

use std::fs::{self, File};
use std::path::Path;

use bytes::Bytes;
use dormouse_harness::{Client, Gateway, Port, Producer, run, wait_until};
use dormouse_records::Codec;

use crate::{DORMOUSE, dormouse};

/// More than fit in the smallest memory budget.
const LONE_READINGS: i64 = 6_000;
const DEVICE_READINGS: usize = 40;

fn reading(number: i64) -> String {
    format!("{{\"temperature\":{}.{}}}", 18 + number % 7, number % 10)
}

fn lone_batch(number: i64) -> Bytes {
    Producer::new(1_000_000 + number).dated_batch(
        Codec::None,
        Some("key"),
        [(number, &*reading(number))].into_iter(),
    )
}

/// Leaves every kind of file and packing: segments, producers on disk, tails in a checkpoint, and commits after it.
fn write(gateway: &mut Gateway) {
    let mut client = Client::connect(gateway.address());
    client.create_topic("lone", 1);
    client.create_topic("large", 2);
    client.create_topic_with(
        "compacted",
        1,
        &[("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1")],
    );
    for first in (0..LONE_READINGS - 100).step_by(100) {
        client.send_batches("lone", (first..first + 100).map(|number| (0, lone_batch(number))));
        client.acknowledgement().unwrap();
    }
    let readings: Vec<_> = (0..5_000).map(reading).collect();
    let mut producer = client.new_producer();
    for codec in Codec::ALL {
        client
            .produce("large", 1, &producer.batch(codec, None, readings.iter().map(String::as_str)))
            .unwrap();
    }
    client.produce("compacted", 0, &producer.batch(Codec::None, Some("key"), ["old", "new"])).unwrap();
    wait_until("the topic is compacted", || client.values("compacted") == ["new"]);
    gateway.terminate().success();

    gateway.restart();
    let simulate =
        format!("simulate --topic devices --devices 2 --count 20 --gateway {}", gateway.device_address());
    run(&mut dormouse(&simulate), "").success();
    let mut client = Client::connect(gateway.address());
    client.send_batches("lone", (LONE_READINGS - 100..LONE_READINGS).map(|number| (0, lone_batch(number))));
    client.acknowledgement().unwrap();
    gateway.kill();
}

fn verify(gateway: &Gateway) {
    let mut client = Client::connect(gateway.address());
    let lone: Vec<_> =
        client.read("lone", 0, 0).into_iter().map(|record| (record.timestamp_ms, record.value)).collect();
    assert_eq!(lone, (0..LONE_READINGS).map(|number| (number, reading(number))).collect::<Vec<_>>());
    for number in [0, LONE_READINGS / 2, LONE_READINGS - 1] {
        assert_eq!(client.produce("lone", 0, &lone_batch(number)), Ok(number));
    }
    let large: Vec<_> =
        client.read("large", 1, 0).into_iter().map(|record| (record.codec, record.value)).collect();
    assert_eq!(
        large,
        Codec::ALL
            .iter()
            .flat_map(|&codec| (0..5_000).map(move |number| (codec, reading(number))))
            .collect::<Vec<_>>()
    );
    assert_eq!(client.values("compacted"), ["new"]);
    assert_eq!(client.values("devices").len(), DEVICE_READINGS);
}

#[test]
fn every_released_format_opens_whole() {
    if let Some(folder) = std::env::var_os("NEW_FIXTURE") {
        let centre = Gateway::new(DORMOUSE).started();
        let mut gateway =
            Gateway::new(DORMOUSE).with("--memory", "16MiB").with("--upstream", centre.address()).started();
        write(&mut gateway);
        fs::create_dir_all(&folder).unwrap();
        for file in fs::read_dir(gateway.folder()).unwrap().map(Result::unwrap) {
            let packed =
                File::create_new(Path::new(&folder).join(format!("{}.zst", file.file_name().display())));
            zstd::stream::copy_encode(File::open(file.path()).unwrap(), packed.unwrap(), 19).unwrap();
        }
    }
    let fixtures: Vec<_> = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"))
        .unwrap()
        .map(Result::unwrap)
        .collect();
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        // With an uplink, so that its stored positions are read too.
        let dead_centre = Port::reserve();
        let mut gateway = Gateway::new(DORMOUSE).with("--upstream", dead_centre.address());
        for packed in fs::read_dir(fixture.path()).unwrap().map(|entry| entry.unwrap().path()) {
            let file = File::create(gateway.folder().join(packed.file_stem().unwrap())).unwrap();
            zstd::stream::copy_decode(File::open(packed).unwrap(), file).unwrap();
        }
        run(dormouse("check").arg(gateway.folder()), "").success();
        gateway.restart();
        verify(&gateway);
        gateway.terminate().success();
    }
}
