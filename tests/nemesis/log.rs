//! One log of the faults and of what each program says, on a clock that does not jump.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::thread;
use std::time::Instant;

static LOG: OnceLock<(File, Instant)> = OnceLock::new();

pub fn open(seed: u64) -> PathBuf {
    let (file, path) = tempfile::Builder::new()
        .prefix(&format!("nemesis-{seed}-"))
        .suffix(".log")
        .append(true)
        .tempfile_in(env!("CARGO_TARGET_TMPDIR"))
        .unwrap()
        .keep()
        .unwrap();
    LOG.set((file, Instant::now())).unwrap();
    path
}

pub fn note(source: &str, text: impl Display) {
    let (file, began) = LOG.get().expect("the log is open");
    let line = format!("{:8.3} {source:8} {text}\n", began.elapsed().as_secs_f64());
    (&*file).write_all(line.as_bytes()).unwrap();
}

/// Notes each line of `output` as it comes.
pub fn follow(source: String, output: impl Read + Send + 'static) {
    thread::spawn(move || {
        BufReader::new(output).lines().map_while(Result::ok).for_each(|line| note(&source, line))
    });
}
