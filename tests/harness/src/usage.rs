//! What a process and its folder take, by the kernel's own counts.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A line of the process's status, such as `VmRSS`.
pub fn memory_mib(process_id: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process_id}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// The space that the files under `folder` take. One that is deleted meanwhile counts for nothing.
pub fn folder_bytes(folder: &Path) -> u64 {
    let bytes = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => folder_bytes(&entry.path()),
        metadata => metadata.map_or(0, |metadata| metadata.blocks() * 512),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(bytes).sum()
}
