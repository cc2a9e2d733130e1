//! Keeps the process's resident memory near what it is really using.

use std::ffi::c_void;
use std::io;

use rustix::mm::{Advice, madvise};

/// Unmaps the program's code, so that what only starting needed (parsing settings, recovery) stops being resident.
/// The rest comes back from the page cache as it is used.
pub fn release_start_up_code() -> io::Result<()> {
    let maps = std::fs::read("/proc/self/maps")?;
    for (start, end) in String::from_utf8_lossy(&maps).lines().filter_map(file_backed_code) {
        // SAFETY: the range is a read-only mapping of a file, so each page reads the same when it is mapped again.
        #[allow(unsafe_code)]
        unsafe { madvise(start as *mut c_void, end - start, Advice::LinuxDontNeed) }?;
    }
    Ok(())
}

fn file_backed_code(line: &str) -> Option<(usize, usize)> {
    let (range, _) = line.split_once(" r-xp ").filter(|(_, rest)| rest.contains('/'))?;
    let (start, end) = range.split_once('-')?;
    Some((usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?))
}
