//! Real firmware in qemu's micro:bit, through its UART to a gateway and on to a Kafka consumer.
//!
//! `client/firmware/check` builds the firmware first.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use dormouse_harness::{Client, Gateway, Process, dormouse_command, run, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

const DORMOUSE: &str = env!("CARGO_BIN_EXE_dormouse");

/// A board that is wired to a gateway. It has not run yet.
struct Bench {
    gateway: Gateway,
    monitor: BufReader<UnixStream>,
    _qemu: Process,
    folder: TempDir,
}

impl Bench {
    fn new(firmware: &str) -> Self {
        let image = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../firmware").join(firmware);
        assert!(image.exists(), "{image:?} is missing; run client/firmware/check");
        let folder = TempDir::new().unwrap();
        let (socket, config) = (folder.path().join("monitor"), folder.path().join("dormouse.toml"));
        let mut command = Command::new("qemu-system-arm");
        command
            .args(["-machine", "microbit", "-display", "none", "-serial", "pty", "-S", "-kernel"])
            .arg(image);
        let qemu = Process::spawn(
            command.arg("-qmp").arg(format!("unix:{},server=on,wait=off", socket.display())),
            "",
        );

        let mut stream = None;
        wait_until("qemu listens", || {
            stream = UnixStream::connect(&socket).ok();
            stream.is_some()
        });
        let mut monitor = BufReader::new(stream.unwrap());
        order(&mut monitor, "qmp_capabilities", json!({}));
        let devices = order(&mut monitor, "query-chardev", json!({}));
        let mut names = devices.as_array().unwrap().iter().filter_map(|device| device["filename"].as_str());
        let uart = names.find_map(|name| name.strip_prefix("pty:")).unwrap();
        fs::write(&config, format!("[[serial]]\npath = {uart:?}\n")).unwrap();
        let gateway = Gateway::new(DORMOUSE).with("--config", config.display()).started();
        for topic in ["office", "tallies", "counts"] {
            Client::connect(gateway.address()).create_topic(topic, 1);
        }
        Self { gateway, monitor, _qemu: qemu, folder }
    }

    fn order(&mut self, command: &str) {
        order(&mut self.monitor, command, json!({}));
    }

    /// How deep the stack has ever been. The board's RAM starts as zeros, and its firmware has no statics.
    fn stack_bytes(&mut self) -> usize {
        let file = self.folder.path().join("ram");
        let arguments = json!({"val": 0x2000_0000, "size": 16 << 10, "filename": file, "cpu-index": 0});
        order(&mut self.monitor, "memsave", arguments);
        fs::read(file).unwrap().into_iter().skip_while(|&byte| byte == 0).count()
    }

    fn wait_for_more(&self, topic: &str, more: i64) {
        let mut client = Client::connect(self.gateway.address());
        let goal = client.end_offset(topic, 0).unwrap() + more;
        wait_until("more readings come", || client.end_offset(topic, 0).unwrap() >= goal);
    }

    /// What kcat reads, of the readings that have come so far.
    fn consume(&self, topic: &str) -> Vec<Value> {
        let mut kcat = Command::new("kcat");
        let count = Client::connect(self.gateway.address()).end_offset(topic, 0).unwrap().to_string();
        kcat.args(["-C", "-c", &count, "-q", "-t", topic, "-b", &self.gateway.address().to_string()]);
        run(&mut kcat, "").success().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Has qemu do something, and returns its answer.
fn order(monitor: &mut BufReader<UnixStream>, command: &str, arguments: Value) -> Value {
    writeln!(monitor.get_mut(), "{}", json!({"execute": command, "arguments": arguments})).unwrap();
    let mut messages = monitor.lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let answer = messages.find(|message| message.get("return").or(message.get("error")).is_some()).unwrap();
    answer.get("return").unwrap_or_else(|| panic!("{answer}")).clone()
}

#[test]
fn the_firmware_that_is_weighed_works_across_a_reset_of_each_end() {
    let mut bench = Bench::new("blocking");
    bench.order("cont");
    bench.wait_for_more("office", 5);
    bench.gateway.restart();
    bench.wait_for_more("office", 5);
    bench.order("system_reset");
    bench.wait_for_more("office", 5);
    let stack_bytes = bench.stack_bytes();
    println!("The firmware has used {stack_bytes} bytes of RAM, with its stack and two buffers of 256.");
    assert!((512..2048).contains(&stack_bytes));
    let readings = bench.consume("office");
    assert!(readings.len() >= 15);
    assert!(readings.iter().all(|reading| reading["device"] == "office-1" && reading["temperature"] == 23.7));
}

#[test]
fn an_rtic_task_loses_and_doubles_nothing_when_the_gateway_is_killed() {
    let mut bench = Bench::new("rtic");
    bench.order("cont");
    bench.wait_for_more("counts", 5);
    bench.gateway.restart();
    bench.wait_for_more("counts", 5);
    let readings = bench.consume("counts");
    assert!(
        readings.len() >= 10 && readings.iter().zip(0..).all(|(reading, count)| reading["value"] == count)
    );
}

#[test]
fn a_logger_with_a_key_and_a_spool_loses_and_doubles_nothing() {
    let mut bench = Bench::new("logger");
    let mut add = dormouse_command(DORMOUSE);
    add.args([
        "devices",
        "add",
        "logger-1",
        "--topic=tallies",
        "--key-from-stdin",
        "--broker",
        &bench.gateway.address().to_string(),
    ]);
    run(&mut add, format!("{:032x}", u128::from_be_bytes(*b"an example's key"))).success();

    bench.order("cont");
    bench.wait_for_more("tallies", 10);
    bench.order("system_reset");
    bench.wait_for_more("tallies", 10);
    // The board is reset with a backlog that only its flash holds, since the gateway is down.
    bench.gateway.kill();
    std::thread::sleep(std::time::Duration::from_secs(2));
    bench.order("system_reset");
    bench.gateway.restart();
    wait_until("the third boot's readings come", || {
        bench.wait_for_more("tallies", 5);
        bench.consume("tallies").last().is_some_and(|reading| reading["boot"] == 2)
    });

    let readings = bench.consume("tallies");
    let number = |reading: &Value, field: &str| reading[field].as_u64().unwrap();
    let tallies: Vec<_> =
        readings.iter().map(|reading| (number(reading, "boot"), number(reading, "count"))).collect();
    let follows =
        |&(boot, count): &(u64, u64), next: &(u64, u64)| [(boot, count + 1), (boot + 1, 0)].contains(next);
    assert!(tallies[0] == (0, 0) && tallies.is_sorted_by(follows), "{tallies:?}");
    assert!(readings.iter().any(|reading| reading["boot"] == 1 && reading["age_unknown"] == true));
}
