//! Keeps the process's resident memory near what it is really using.

#![allow(unsafe_code, reason = "the system's interfaces for this have no safe wrappers")]

use std::convert::Infallible;
use std::ffi::c_void;
use std::io;
use std::time::Duration;

use dormouse_node::Node;
use rustix::mm::{Advice, madvise};
use smol::Timer;
use smol::future::FutureExt;

const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// The other parts start at the same time as this one, and would bring back the code that they start with.
const STARTING: Duration = Duration::from_millis(500);

/// Keeps glibc's heap close to what is in use. musl's is anyway.
#[cfg_attr(not(target_env = "gnu"), expect(unused_variables))]
pub fn tune_heap(budget_bytes: usize) {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets numbers, and no other thread has started.
    unsafe {
        // What one thread frees, another can use.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // A buffer in a mapping of its own leaves no hole when it is freed, but costs more to make.
        let mapped_bytes = ((budget_bytes - dormouse_base::Memory::MIN_BYTES) / 8).clamp(96 << 10, 8 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, mapped_bytes as i32);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * mapped_bytes as i32);
    }
}

/// Gives back what the process is not using: once it has started, whenever it falls idle, and while it is short of memory.
pub async fn release_unused(node: Node, budget_bytes: usize) -> io::Result<Infallible> {
    Timer::after(STARTING).await;
    loop {
        #[cfg(target_env = "gnu")]
        // SAFETY: it touches only free memory.
        unsafe {
            libc::malloc_trim(0);
        }
        unmap_code().unwrap_or_else(|error| log::debug!("unused code stays resident: {error}"));
        node.fell_idle().or(passes(budget_bytes / 2)).await;
    }
}

/// Completes once more than `bytes` are resident.
async fn passes(bytes: usize) {
    let resident_pages =
        || std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse::<usize>().ok();
    loop {
        Timer::after(WATCH_INTERVAL).await;
        if resident_pages() > Some(bytes / rustix::param::page_size()) {
            return;
        }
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
