//! One gateway, with its own network namespace, card and wall clock.

use std::fs::Permissions;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use dormouse_harness::{dormouse_command, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::card::Card;
use crate::log;
use crate::network::{DEVICE_PORT, KAFKA_PORT, NODES, address, namespace};

pub struct Node {
    pub id: usize,
    pub card: Card,
    command: Command,
    /// Tells libfaketime how far off the wall clock is.
    clock: PathBuf,
    process: Option<Child>,
}

impl Node {
    pub fn new(id: usize, binary: &Path, centre: SocketAddr) -> Self {
        let (card, clock) = (Card::new(id), env::temp_dir().join(format!("clock-{id}")));
        let faketime = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", env::consts::ARCH);
        assert!(Path::new(&faketime).exists(), "{faketime} is missing: install libfaketime");
        let peers = NODES.map(|node| format!("{node}@{}", address(node, KAFKA_PORT))).join(",");
        let secret = env::temp_dir().join("cluster-secret");
        fs::write(&secret, "for a network that nothing else can reach").unwrap();
        fs::set_permissions(&secret, Permissions::from_mode(0o600)).unwrap();
        let mut command = dormouse_command("nsenter");
        command
            .args([&format!("--net={}", namespace(id)), "env", &format!("LD_PRELOAD={faketime}")])
            .env("FAKETIME_TIMESTAMP_FILE", &clock)
            .envs([("FAKETIME_CACHE_DURATION", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")])
            .arg(binary)
            .args([
                "serve",
                "--allow-anonymous=kafka,devices",
                "--node-id",
                &id.to_string(),
                "--peers",
                &peers,
            ])
            .args(["--listen", &address(id, KAFKA_PORT), "--device-listen", &address(id, DEVICE_PORT)])
            .args(["--upstream", &centre.to_string(), "--data-dir"])
            .arg(card.folder())
            .arg("--cluster-secret-file")
            .arg(secret)
            .stderr(Stdio::piped());
        let node = Self { id, card, command, clock, process: None };
        node.set_clock_error(0);
        node
    }

    /// Starts it, or lets it go on after a pause. It does not wait.
    pub fn run(&mut self) {
        if self.process.is_none() {
            let child = self.process.insert(self.command.spawn().unwrap());
            log::follow(format!("node {}", self.id), child.stderr.take().unwrap());
        }
        self.signal(Signal::CONT);
    }

    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.process.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    /// Stops it cleanly.
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
        let Some(mut child) = self.process.take() else { return };
        wait_until(&format!("node {} stops", self.id), || child.try_wait().unwrap().is_some());
        let status = child.wait().unwrap();
        // One that has only just started has no handler yet.
        let is_clean = status.success() || status.signal() == Some(libc::SIGTERM);
        assert!(is_clean, "node {} did not stop cleanly: {status}", self.id);
    }

    pub fn set_clock_error(&self, seconds: i64) {
        let next = self.clock.with_extension("next");
        fs::write(&next, format!("{seconds:+}\n")).unwrap();
        fs::rename(next, &self.clock).unwrap();
    }

    pub fn assert_has_not_crashed(&mut self) {
        let status = self.process.as_mut().and_then(|child| child.try_wait().unwrap());
        assert_eq!(status, None, "node {} ended by itself", self.id);
    }

    fn signal(&self, signal: Signal) {
        self.process.iter().for_each(|child| kill_process(Pid::from_child(child), signal).unwrap());
    }
}
