//! Gives the run its own processes, mounts and network. However it ends, the kernel then clears them all away,
//! and several runs cannot meet.

use std::env;
use std::path::Path;
use std::process::{self, Command, ExitCode};

use dormouse_harness::{peer_path, run};

/// Gets a tmpfs of the run's own. libfaketime keeps files there too.
const SCRATCH: &str = "/dev/shm";

pub fn is_inside() -> bool {
    process::id() == 1 && env::var_os("TMPDIR").is_some_and(|folder| folder == SCRATCH)
}

pub fn run_again_inside() -> ExitCode {
    let status = Command::new("setpriv")
        .args(["--pdeathsig=KILL", "unshare", "--pid", "--kill-child", "--net"])
        .args(["--mount-proc", "--propagation=private"])
        .arg(env::current_exe().unwrap())
        .args(env::args_os().skip(1))
        .env("TMPDIR", SCRATCH)
        .env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin")
        .status()
        .expect("util-linux is installed");
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub fn furnish(binary: &Path) {
    // Our copies of other tests' cards would keep those from being unmounted.
    let needed = [binary.canonicalize().unwrap(), env!("CARGO_TARGET_TMPDIR").into(), peer_path("franz")];
    for line in shell("findmnt --raw --noheadings --output TARGET,SOURCE,FSTYPE").lines().rev() {
        let [target, source, kind] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let is_card = source.starts_with("/dev/loop") || kind == "fuse";
        if is_card && !needed.iter().any(|path| path.starts_with(target)) {
            run(Command::new("umount").args(["--lazy", "--no-canonicalize", target]), "");
        }
    }
    shell(&format!("mount -t tmpfs scratch {SCRATCH}"));
}

/// Runs a script that must succeed, and returns what it prints.
#[track_caller]
pub fn shell(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]), "").success()
}
