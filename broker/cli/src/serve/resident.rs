//! Keeps the process's resident memory near what it is really using.

#![allow(unsafe_code, reason = "the system's interfaces for this have no safe wrappers")]

use std::convert::Infallible;
use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::time::Duration;

use dormouse_node::Node;
use rustix::mm::{Advice, madvise};
use smol::Timer;
use smol::future::FutureExt;

const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// The other parts start at the same time as this one, and bring back the code that they start with.
const STARTING: Duration = Duration::from_millis(500);
const PIECE_BYTES: usize = 32 << 10;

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

/// Gives back what the process is not using: as it starts, whenever it falls idle, and while it is short of memory.
pub async fn release_unused(node: Node, budget_bytes: usize) -> io::Result<Infallible> {
    let stays = |error: io::Error| log::debug!("unused code stays resident: {error}");
    let maps = std::fs::read("/proc/self/maps").map_err(stays).unwrap_or_default();
    let [code, constants] =
        [" r-xp ", " r--p 00000000 "].map(|kind| mapped(&String::from_utf8_lossy(&maps), kind));
    code.iter().chain(&constants).try_for_each(divide).unwrap_or_else(stays);
    let mut started = Timer::after(STARTING);
    loop {
        #[cfg(target_env = "gnu")]
        // SAFETY: it touches only free memory.
        unsafe {
            libc::malloc_trim(0);
        }
        code.iter().try_for_each(unmap).unwrap_or_else(stays);
        node.fell_idle().or(passes(budget_bytes / 2)).or(async { _ = (&mut started).await }).await;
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

/// The ranges at which files are mapped with the permissions, and optionally the offset, that `kind` gives.
fn mapped(maps: &str, kind: &str) -> Vec<Range<usize>> {
    let range = |line: &str| {
        let (range, _) = line.split_once(kind).filter(|(_, rest)| rest.contains('/'))?;
        let (start, end) = range.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    maps.lines().filter_map(range).collect()
}

/// A fault maps all that the kernel has cached around it, which can be megabytes, but stops at the end of its mapping.
/// A flag that differs from its neighbours' makes each piece a mapping of its own.
fn divide(range: &Range<usize>) -> io::Result<()> {
    let piece_bytes = PIECE_BYTES.max(rustix::param::page_size());
    for start in range.clone().step_by(2 * piece_bytes) {
        // SAFETY: it changes only what a core dump holds, and those leave out unchanged files anyway.
        unsafe { madvise(start as *mut c_void, piece_bytes.min(range.end - start), Advice::LinuxDontDump) }?;
    }
    Ok(())
}

/// Most code is used once, such as to parse settings or to recover. The rest comes back from the page cache.
fn unmap(code: &Range<usize>) -> io::Result<()> {
    // SAFETY: the range is a read-only mapping of a file, so each page reads the same when it is mapped again.
    Ok(unsafe { madvise(code.start as *mut c_void, code.len(), Advice::LinuxDontNeed) }?)
}
