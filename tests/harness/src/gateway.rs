//! A `dormouse serve` process.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use crate::{Link, Outcome, Port, Process};

/// What `dormouse serve` logs, followed by its address, once it serves.
pub const READY: &str = "listening for Kafka clients on";

/// A command for the Dormouse binary at `program`, blind to the settings in the caller's environment.
pub fn dormouse_command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    for (name, _) in env::vars_os() {
        if name == "RUST_LOG" || name.to_string_lossy().starts_with("DORMOUSE_") {
            command.env_remove(name);
        }
    }
    command
}

/// A Dormouse whose ports and data folder last through its restarts.
pub struct Gateway {
    // First, so that it dies before its folder is removed.
    process: Option<Process>,
    program: PathBuf,
    flags: Vec<String>,
    kafka_port: Port,
    device_port: Port,
    folder: TempDir,
}

impl Gateway {
    /// Reserves ports and a temporary data folder for the binary at `program`. Nothing runs yet.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self::new_in(program, &env::temp_dir())
    }

    /// Like [`Gateway::new`], with the data folder inside `parent`.
    pub fn new_in(program: impl Into<PathBuf>, parent: &Path) -> Self {
        Self {
            process: None,
            program: program.into(),
            flags: Vec::new(),
            kafka_port: Port::reserve(),
            device_port: Port::reserve(),
            folder: TempDir::with_prefix_in("dormouse-", parent).unwrap(),
        }
    }

    /// Adds a flag to `dormouse serve`.
    pub fn with(mut self, flag: &str, value: impl ToString) -> Self {
        self.flags.extend([flag.to_owned(), value.to_string()]);
        self
    }

    /// Starts it and waits until it serves.
    pub fn started(mut self) -> Self {
        self.restart();
        self
    }

    /// Starts it as a centre: it sends its clients through the link that is returned.
    pub fn started_behind_a_link(self) -> (Self, Link) {
        let link = Link::to(self.address());
        (self.with("--advertise", link.address()).started(), link)
    }

    /// Kills it if it is running, starts it and waits until it serves.
    pub fn restart(&mut self) {
        self.kill();
        let mut command = dormouse_command(&self.program);
        // The temporary folder is in RAM on many systems.
        command.args(["serve", "--volatile", "--data-dir"]).arg(self.folder.path());
        command.args(["--listen", &self.address().to_string()]);
        command.args(["--device-listen", &self.device_address().to_string()]).args(&self.flags);
        self.process.insert(Process::spawn(&mut command, "")).wait_for_log(READY);
    }

    /// Ends it with SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it and empties its data folder, as if its card had been replaced.
    pub fn wipe(&mut self) {
        self.kill();
        fs::remove_dir_all(self.folder()).and_then(|()| fs::create_dir(self.folder())).unwrap();
    }

    /// `dormouse` with these arguments, which are split at spaces, against this gateway.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = dormouse_command(&self.program);
        command.args(arguments.split_whitespace()).args(["--broker", &self.address().to_string()]);
        command
    }

    /// Ends it with SIGTERM.
    pub fn terminate(&mut self) -> Outcome {
        self.process.take().expect("the gateway is running").terminate()
    }

    /// The running process.
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the gateway is running")
    }

    /// Where Kafka clients connect.
    pub fn address(&self) -> SocketAddr {
        self.kafka_port.address()
    }

    /// Where devices connect.
    pub fn device_address(&self) -> SocketAddr {
        self.device_port.address()
    }

    /// Its data folder.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}
