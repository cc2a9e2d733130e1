//! Keeps the process's resident memory near what it is really using.

#![allow(unsafe_code, reason = "the system's interfaces for this have no safe wrappers")]

use std::convert::Infallible;
use std::ffi::c_void;
use std::io;

use dormouse_node::Node;
use rustix::mm::{Advice, madvise};

/// Makes all threads share one heap, so that what one frees another can use. musl does so anyway.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number, and no other thread has started.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        if let Ok(t) = std::env::var("T") {
            libc::mallopt(libc::M_MMAP_THRESHOLD, t.parse().unwrap());
            libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
        }
    }
}

/// Gives back what the process is not using, now and each time that it falls idle.
pub async fn release_when_idle(node: Node) -> io::Result<Infallible> {
    loop {
        #[cfg(target_env = "gnu")]
        // SAFETY: it touches only free memory.
        unsafe {
            libc::malloc_trim(0);
        }
        unmap_code().unwrap_or_else(|error| log::debug!("unused code stays resident: {error}"));
        node.fell_idle().await;
    }
}

/// Most code is used once, such as to parse settings or to recover. The rest comes back from the page cache.
fn unmap_code() -> io::Result<()> {
    let maps = std::fs::read("/proc/self/maps")?;
    for (start, end) in String::from_utf8_lossy(&maps).lines().filter_map(file_backed_code) {
        // SAFETY: the range is a read-only mapping of a file, so each page reads the same when it is mapped again.
        unsafe { madvise(start as *mut c_void, end - start, Advice::LinuxDontNeed) }?;
    }
    Ok(())
}

fn file_backed_code(line: &str) -> Option<(usize, usize)> {
    let (range, _) = line.split_once(" r-xp ").filter(|(_, rest)| rest.contains('/'))?;
    let (start, end) = range.split_once('-')?;
    Some((usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?))
}
