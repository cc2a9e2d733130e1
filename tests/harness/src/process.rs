//! Child processes that never outlive their test, and whose output is shown when it fails.

use std::fs;
use std::io::{Seek, Write};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::wait_until;

const LOG_LINES_SHOWN: usize = 40;

/// A running program. Dropping it kills it.
pub struct Process {
    description: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// How a program ended.
#[derive(Debug)]
pub struct Outcome {
    /// Its exit status.
    pub status: ExitStatus,
    /// All that it wrote to standard output.
    pub stdout: String,
    /// All that it wrote to standard error.
    pub stderr: String,
}

/// Runs `command` to its end, with `input` on standard input.
pub fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Outcome {
    Process::spawn(command, input).wait()
}

impl Process {
    /// Starts `command` with `input` on standard input. All three streams are files, so none can block.
    pub fn spawn(command: &mut Command, input: impl AsRef<[u8]>) -> Self {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input.as_ref()).unwrap();
        stdin.rewind().unwrap();
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.stdin(stdin).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let description = format!("{command:?}");
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {description}: {error}"));
        Self { description, child, stdout, stderr }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has written to standard output so far.
    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    /// What it has written to standard error so far.
    pub fn log(&self) -> String {
        text_of(&self.stderr)
    }

    /// Waits until standard error holds `text`, and panics if the program ends without writing it.
    pub fn wait_for_log(&mut self, text: &str) {
        wait_until(&format!("the log says {text:?}"), || {
            let ended = self.child.try_wait().unwrap();
            let found = self.log().contains(text);
            assert!(found || ended.is_none(), "the program ended ({ended:?}) before it logged {text:?}");
            found
        });
    }

    /// Sends SIGSTOP.
    pub fn pause(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
    }

    /// Sends SIGCONT.
    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Sends SIGHUP.
    pub fn hang_up(&self) {
        kill_process(Pid::from_child(&self.child), Signal::HUP).unwrap();
    }

    /// Sends SIGTERM and waits for the end.
    pub fn terminate(self) -> Outcome {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        self.wait()
    }

    /// Waits for the end.
    pub fn wait(mut self) -> Outcome {
        wait_until(&format!("{} ends", self.description), || self.child.try_wait().unwrap().is_some());
        Outcome { status: self.child.wait().unwrap(), stdout: self.stdout(), stderr: self.log() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let skipped = log.lines().count().saturating_sub(LOG_LINES_SHOWN);
            eprintln!("---- end of the log of {} ----", self.description);
            log.lines().skip(skipped).for_each(|line| eprintln!("{line}"));
        }
    }
}

impl Outcome {
    /// Asserts that the program succeeded, and returns its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        self.stdout
    }

    /// Asserts that the program exited by itself with an error, not a panic, that mentions each of `causes`.
    #[track_caller]
    pub fn failure(&self, causes: &[&str]) {
        assert!(matches!(self.status.code(), Some(1 | 2)), "expected an error exit: {self:?}");
        for cause in causes {
            assert!(self.stderr.contains(cause), "the error should mention {cause:?}: {}", self.stderr);
        }
    }
}

fn text_of(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file.path()).unwrap_or_default()).into_owned()
}
