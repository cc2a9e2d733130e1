//! Starting, stopping and being killed.

use std::path::Path;

use dormouse_harness::{Client, Gateway, Outcome, Port, Reading, once_in_order, run};
use dormouse_records::Codec;
use kafka_protocol::ResponseError;
use tempfile::{NamedTempFile, TempDir};

use crate::{DORMOUSE, dormouse, running_gateway};

fn serve_from(folder: &Path, flags: &str) -> Outcome {
    let mut command = dormouse(&format!("serve --device-listen off {flags} --data-dir"));
    run(command.arg(folder), "")
}

#[test]
fn a_second_process_cannot_take_the_data_folder() {
    let first = running_gateway();
    serve_from(first.folder(), "--volatile --listen 127.0.0.1:0")
        .failure(&[first.folder().to_str().unwrap()]);
    Client::connect(first.address()).create_topic("unharmed", 1);
}

#[test]
fn a_port_in_use_is_named() {
    let first = running_gateway();
    let address = first.address().to_string();
    serve_from(TempDir::new().unwrap().path(), &format!("--volatile --listen {address}"))
        .failure(&[&address]);
}

#[test]
fn a_file_in_place_of_the_data_folder_is_named() {
    let file = NamedTempFile::new().unwrap();
    serve_from(file.path(), "--volatile --listen 127.0.0.1:0").failure(&[file.path().to_str().unwrap()]);
}

#[test]
fn a_data_folder_in_ram_takes_consent() {
    let in_ram = TempDir::new_in("/dev/shm").unwrap();
    serve_from(&in_ram.path().join("not/yet/made"), "--listen 127.0.0.1:0").failure(&["--volatile"]);
    let gateway = Gateway::new_in(DORMOUSE, in_ram.path()).started();
    Client::connect(gateway.address()).create_topic("fleeting", 1);
}

#[test]
fn sigterm_stops_it_cleanly_while_clients_and_the_uplink_wait() {
    let dead_centre = Port::reserve();
    let mut gateway = Gateway::new(DORMOUSE).with("--upstream", dead_centre.address()).started();
    let mut client = Client::connect(gateway.address());
    client.create_topic("kept", 1);
    let batch = client.new_producer().batch(Codec::None, None, ["before"]);
    client.produce("kept", 0, &batch).unwrap();

    gateway.terminate().success();
    gateway.restart();
    assert_eq!(Client::connect(gateway.address()).values("kept"), ["before"]);
}

#[test]
fn what_was_acknowledged_is_unchanged_after_each_kill() {
    let mut gateway = running_gateway();
    Client::connect(gateway.address()).create_topic("kept", 3);
    for (round, codec) in (0..).zip([Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd]) {
        let mut client = Client::connect(gateway.address());
        let batch = client.new_producer().batch(codec, Some("key"), ["first", "second"]);
        assert_eq!(client.produce("kept", 2, &batch), Ok(round * 2));
        let before = client.read("kept", 2, 0);
        assert_eq!(before.last().map(|record| (&*record.value, record.codec)), Some(("second", codec)));

        gateway.restart();
        let mut client = Client::connect(gateway.address());
        assert_eq!(client.partition_count("kept"), Some(3));
        assert_eq!(client.read("kept", 2, 0), before);
    }
}

#[test]
fn a_resent_batch_is_stored_once_across_a_kill_and_a_stop() {
    let mut gateway = running_gateway();
    let mut client = Client::connect(gateway.address());
    client.create_topic("once", 1);
    let mut producer = client.new_producer();
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|value| producer.batch(Codec::None, None, [value]));
    assert_eq!(client.produce("once", 0, &a), Ok(0));
    assert_eq!(client.produce("once", 0, &a), Ok(0));
    // Its answer is never read: the kill may come before or after it is stored.
    client.send_batches("once", [(0, b.clone())]);

    gateway.restart();
    let mut client = Client::connect(gateway.address());
    assert_eq!(client.produce("once", 0, &a), Ok(0));
    assert_eq!(client.produce("once", 0, &b), Ok(1));
    assert_eq!(client.produce("once", 0, &d), Err(ResponseError::OutOfOrderSequenceNumber));

    gateway.terminate().success();
    gateway.restart();
    let mut client = Client::connect(gateway.address());
    assert_eq!(client.produce("once", 0, &b), Ok(1));
    assert_eq!(client.produce("once", 0, &c), Ok(2));
    // An id given out twice would make this look like a resend of the first batch.
    let newcomer = client.new_producer().batch(Codec::None, None, ["new"]);
    assert_eq!(client.produce("once", 0, &newcomer), Ok(3));
    assert_eq!(client.values("once"), ["a", "b", "c", "new"]);
}

#[test]
fn a_load_that_outgrows_memory_is_stored_once_and_survives_a_kill() {
    const PARTITIONS: i32 = 16;
    const IN_FLIGHT: usize = 5;
    let mut gateway = running_gateway();
    let mut client = Client::connect(gateway.address());
    client.create_topic("busy", PARTITIONS);
    let mut producers = vec![client.new_producer(); PARTITIONS as usize];
    let values: Vec<_> = Reading::lines(None, 2000).iter().map(|line| line.repeat(5)).collect();
    for (number, value) in values.iter().enumerate() {
        let batches =
            producers.iter_mut().map(|producer| producer.batch(Codec::None, None, [value.as_str()]));
        client.send_batches("busy", (0..).zip(batches));
        if number >= IN_FLIGHT - 1 {
            client.acknowledgement().unwrap();
        }
    }
    for _ in 1..IN_FLIGHT {
        client.acknowledgement().unwrap();
    }

    gateway.restart();
    let mut client = Client::connect(gateway.address());
    for partition in 0..PARTITIONS {
        let stored: Vec<_> =
            client.read("busy", partition, 0).into_iter().map(|record| record.value).collect();
        once_in_order(&values, &stored).unwrap();
    }
}
