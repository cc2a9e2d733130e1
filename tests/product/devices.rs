//! Devices on UDP and serial ports, and their keys.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Instant;

use dormouse_client::{Device, Error, Refusal, Session, TcpDevice, Transport, UdpDevice};
use dormouse_harness::{Client, Gateway, Outcome, PATIENCE, run, wait_until};
use rustix::pty::{self, OpenptFlags};
use tempfile::TempDir;

use crate::{DORMOUSE, dormouse, running_gateway};

fn devices(gateway: &Gateway, arguments: &str, input: &str) -> Outcome {
    run(&mut dormouse(&format!("devices {arguments} --broker {}", gateway.address())), input)
}

fn values(gateway: &Gateway, topic: &str, field: &str) -> Vec<u64> {
    let records = Client::connect(gateway.address()).read(topic, 0, 0);
    let value =
        |json: &str| serde_json::from_str::<serde_json::Value>(json).unwrap()[field].as_u64().unwrap();
    records.iter().map(|record| value(&record.value)).collect()
}

#[test]
fn a_key_is_added_used_listed_and_removed_and_never_shown_again() {
    let mut gateway = running_gateway();
    let printed = devices(&gateway, "add pump --topic t", "").success();
    let key = u128::from_str_radix(printed.trim(), 16).unwrap().to_be_bytes();
    devices(&gateway, "add pump --topic t", "").failure(&["pump", "already"]);
    devices(
        &gateway,
        "add spare --topic s* --topic u --key-from-stdin",
        &format!("\u{feff}{}\r\n", printed.trim().to_uppercase()),
    )
    .success();
    let short = devices(&gateway, "add other --topic t --key-from-stdin", &printed[1..]);
    short.failure(&["32 hexadecimal"]);
    let first_log = gateway.process().log();
    gateway.restart();

    let address = gateway.device_address();
    let mut pump = UdpDevice::connect(address, "pump", "t").with_key(&key);
    pump.send(&1u8).unwrap();
    TcpDevice::connect(address, "guest", "t").send(&2u8).unwrap();
    assert!(matches!(TcpDevice::connect(address, "pump", "t").send(&3u8), Err(Error::Refused(Refusal::Key))));
    let listed = devices(&gateway, "list", "").success();
    let rows: Vec<_> = listed.lines().map(|line| (&line[..6], line.contains(" ago"), &line[39..])).collect();
    assert_eq!(
        rows,
        [
            ("DEVICE", false, "KEY FOR"),
            ("guest ", true, "no key"),
            ("pump  ", true, "t"),
            ("spare ", false, "s* u")
        ]
    );

    let mut spare = TcpDevice::connect(address, "spare", "sheds").with_key(&key);
    spare.send(&5u8).unwrap();
    devices(&gateway, "remove spare", "").success();
    wait_until("its idle connection ends", || gateway.process().log().contains("its key has been removed"));
    devices(&gateway, "remove pump", "").success();
    devices(&gateway, "remove pump", "").failure(&["pump", "no key"]);
    assert!(matches!(pump.send(&4), Err(Error::Refused(Refusal::Key))));
    assert_eq!(values(&gateway, "t", "value"), [1, 2]);
    for text in [first_log, gateway.process().log(), listed, short.stderr] {
        assert!(!text.contains(&printed[1..32]), "{text}");
    }
}

#[test]
fn a_new_key_that_nobody_reads_is_a_failure() {
    let gateway = running_gateway();
    let (_, unread) = io::pipe().unwrap();
    let mut add = dormouse(&format!("devices add pump --topic readings --broker {}", gateway.address()));
    let output = add.stdout(unread).output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("add it again"));
}

#[test]
fn simulated_devices_send_over_udp() {
    let gateway = running_gateway();
    let arguments = format!("simulate --udp --devices 3 --count 20 --gateway {}", gateway.device_address());
    run(&mut dormouse(&arguments), "").success();
    assert_eq!(values(&gateway, "readings", "count").len(), 60);
}

/// The device's end of a pseudo-terminal. Dropping it pulls the plug.
struct Cable {
    file: File,
    started: Instant,
}

impl Cable {
    /// Appears at `path`, and waits until the gateway has opened it.
    fn plug_in(path: &Path, gateway: &Gateway) -> Self {
        let openings = || gateway.process().log().matches("listening on the serial port").count();
        let before = openings();
        let device_end = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&device_end).unwrap();
        rustix::io::ioctl_fionbio(&device_end, true).unwrap();
        std::os::unix::fs::symlink(pty::ptsname(&device_end, []).unwrap().to_str().unwrap(), path).unwrap();
        wait_until("the gateway opens the port", || openings() > before);
        fs::remove_file(path).unwrap();
        Self { file: device_end.into(), started: Instant::now() }
    }
}

impl Transport for Cable {
    type Error = io::Error;

    fn now_ms(&mut self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).or_else(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                std::thread::sleep(std::time::Duration::from_millis(1));
                Ok(0)
            }
            _ => Err(error),
        })
    }
}

#[test]
fn a_serial_port_is_served_whenever_it_is_plugged_in_and_after_noise() {
    let folder = TempDir::new().unwrap();
    let (path, config) = (folder.path().join("usb-sensor"), folder.path().join("dormouse.toml"));
    fs::write(&config, format!("[[serial]]\npath = {path:?}\nbaud = 9600\n")).unwrap();
    let gateway = Gateway::new(DORMOUSE).with("--config", config.display()).started();
    for plugging in 0..2u8 {
        let mut cable = Cable::plug_in(&path, &gateway);
        cable.write(&[b"boot loader v1\r\n\0\xff\x03\0", &[b'x'; 3000][..]].concat()).unwrap();
        let mut device = Device::new(Session::<u8>::new("d", "t", 0), cable);
        device.set_patience_ms(PATIENCE.as_millis() as u64);
        // These are the bytes that a terminal would act on.
        [3, 10, 13, 17, 19, plugging].iter().for_each(|value| device.send(value).unwrap());
    }
    assert_eq!(values(&gateway, "t", "value"), [3, 10, 13, 17, 19, 0, 3, 10, 13, 17, 19, 1]);

    fs::write(&config, "[[serial]]\npath = 'x'\nspeed = 9600\n").unwrap();
    run(dormouse("serve --check --config").arg(&config), "").failure(&["[[serial]]", "speed"]);
}
