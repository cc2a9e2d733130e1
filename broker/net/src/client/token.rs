//! Gets a token from the user's command.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use smol::Timer;

const PATIENCE: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(10);
const MAX_TOKEN_BYTES: u64 = 32 << 10;

/// A command that is ended, with whatever it started, if it is given up.
struct Running(Child);

/// What `command` prints. Neither that nor its complaints are ever shown, since either may hold a secret.
pub(super) async fn fetch(command: &str) -> io::Result<String> {
    let failed =
        |cause: &dyn std::fmt::Display| io::Error::other(format!("the token command failed: {cause}"));
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", command])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .process_group(0);
    let (mut running, deadline) =
        (Running(shell.spawn().map_err(|error| failed(&error))?), Instant::now() + PATIENCE);
    loop {
        match running.0.try_wait()? {
            Some(status) if status.success() => break,
            Some(status) => return Err(failed(&status)),
            None if Instant::now() > deadline => return Err(failed(&"it did not end within 30 s")),
            None => _ = Timer::after(LOOK_INTERVAL).await,
        }
    }
    // Something that it started may hold the pipe open, so the end is not waited for.
    let (pipe, mut output) = (running.0.stdout.take().expect("it was piped"), Vec::new());
    rustix::io::ioctl_fionbio(&pipe, true)?;
    pipe.take(MAX_TOKEN_BYTES + 1).read_to_end(&mut output).ok();
    match output.trim_ascii() {
        token
            if output.len() as u64 <= MAX_TOKEN_BYTES
                && !token.is_empty()
                && token.iter().all(u8::is_ascii_graphic) =>
        {
            Ok(String::from_utf8_lossy(token).into_owned())
        }
        _ => Err(failed(&"it must print a token of up to 32 KiB, and nothing else")),
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            kill_process_group(Pid::from_child(&self.0), Signal::KILL).ok();
            self.0.wait().ok();
        }
    }
}
