//! Programs that people point at a broker as they are: Kafka's own tools, and Telegraf.

use std::fs;
use std::process::Command;

use dormouse_client::TcpDevice;
use dormouse_harness::{Client, Gateway, Outcome, Process, java_tool, peer_path, run, wait_until};
use tempfile::TempDir;

use crate::DORMOUSE;

/// Runs one of Kafka's tools, such as `TopicCommand`, which is what `kafka-topics.sh` starts.
pub fn try_tool(gateway: &Gateway, class: &str, arguments: &str) -> Outcome {
    let mut command = java_tool(&format!("org.apache.kafka.tools.{class}"));
    run(
        command
            .args(arguments.split_whitespace())
            .args(["--bootstrap-server", &gateway.address().to_string()]),
        "",
    )
}

/// What the tool prints, with single spaces between its words.
#[track_caller]
pub fn tool(gateway: &Gateway, class: &str, arguments: &str) -> String {
    let outcome = try_tool(gateway, class, arguments);
    // Some of them report a failure and exit with 0.
    assert!(!format!("{outcome:?}").contains("Exception"), "{class} {arguments}: {outcome:?}");
    outcome.success().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
pub fn assert_shows(output: String, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(output.contains(part), "{part:?} is not in: {output}"));
}

#[test]
fn kafkas_tools_for_topics_and_settings_work() {
    let gateway = Gateway::new(DORMOUSE).started();
    let topics = |arguments| tool(&gateway, "TopicCommand", arguments);
    let configs = |arguments| tool(&gateway, "ConfigCommand", arguments);
    topics("--create --topic t --partitions 2 --config segment.ms=5000");
    topics("--alter --topic t --partitions 3");
    configs(
        "--alter --topic t --add-config retention.ms=9000,cleanup.policy=[compact,delete] --delete-config segment.ms",
    );
    let described = topics("--describe");
    assert!(!described.contains("segment.ms"), "{described}");
    assert_shows(
        described,
        &["PartitionCount: 3", "cleanup.policy=compact,delete", "Partition: 2 Leader: 1 Replicas: 1 Isr: 1"],
    );
    assert_shows(
        configs("--describe --topic t"),
        &["retention.ms=9000", "DEFAULT_CONFIG:log.retention.ms=604800000"],
    );
    assert_shows(
        configs("--describe --all --entity-type brokers"),
        &["num.partitions=1", "message.max.bytes=1048588"],
    );
    try_tool(&gateway, "ConfigCommand", "--alter --topic t --add-config preallocate=true")
        .failure(&["preallocate"]);
    assert_shows(tool(&gateway, "LogDirsCommand", "--describe"), &[r#""partition":"t-2""#]);
    assert_shows(
        tool(&gateway, "ClusterTool", "list-endpoints"),
        &[&format!("1 127.0.0.1 {}", gateway.address().port())],
    );
}

#[test]
fn kafkas_tools_for_groups_offsets_and_performance_work() {
    let gateway = Gateway::new(DORMOUSE).started();
    let groups = |arguments| tool(&gateway, "consumer.group.ConsumerGroupCommand", arguments);
    let produced = tool(
        &gateway,
        "ProducerPerformance",
        "--topic t --num-records 20000 --record-size 100 --throughput -1",
    );
    assert_shows(produced, &["20000 records sent"]);
    assert_shows(
        tool(&gateway, "ConsumerPerformance", "--topic t --num-records 20000 --group g"),
        &[" 20000, "],
    );
    assert_eq!(groups("--list"), "g");
    groups("--group g --topic t --reset-offsets --to-offset 15000 --execute");
    assert_shows(groups("--group g --describe"), &["g t 0 15000 20000 5000"]);
    assert_shows(groups("--group g --topic t --delete-offsets"), &["t 0 Successful"]);
    assert_shows(groups("--group g --delete"), &["was successful"]);

    let records = Client::connect(gateway.address()).read("t", 0, 0);
    let latest = records.iter().min_by_key(|record| -record.timestamp_ms).unwrap();
    assert_eq!(
        tool(&gateway, "GetOffsetShell", "--topic t --time max-timestamp"),
        format!("t:0:{}", latest.offset)
    );
}

/// The settings are those in `docs/kafka.md`.
#[test]
fn telegraf_reads_devices_readings_on_its_default_protocol_version() {
    let gateway = Gateway::new(DORMOUSE).started();
    let mut device = TcpDevice::connect(gateway.device_address(), "hall", "readings");
    let mut send = |count: u32| device.send(&count).unwrap();
    (0..5).for_each(&mut send);

    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/kafka.md")).unwrap();
    let input = page.split("```toml").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let input = input.replace("127.0.0.1:9092", &gateway.address().to_string());
    let folder = TempDir::new().unwrap();
    let settings = folder.path().join("telegraf.conf");
    fs::write(&settings, format!("[agent]\nflush_interval = '200ms'\n[[outputs.file]]\n{input}")).unwrap();
    let start = || Process::spawn(Command::new(peer_path("telegraf")).arg("--config").arg(&settings), "");
    let read = |telegraf: Process, count| {
        wait_until("Telegraf has the readings", || telegraf.stdout().lines().count() >= count);
        telegraf.terminate().success()
    };
    let mut shown = read(start(), 5);
    (5..10).for_each(&mut send);
    shown += &read(start(), 5);

    let stored = Client::connect(gateway.address()).read("readings", 0, 0);
    assert_eq!(shown.lines().count(), stored.len(), "{shown}");
    for (count, (line, record)) in shown.lines().zip(stored).enumerate() {
        assert_shows(
            line.to_owned(),
            &["device=hall", &format!(" value={count} {}000000", record.timestamp_ms)],
        );
    }
}
