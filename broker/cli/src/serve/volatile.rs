//! Whether a folder would be gone after a power cut.

use std::io;
use std::path::Path;

use rustix::fs::{StatFs, statfs};

const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;
const OVERLAYFS: u32 = 0x794c_7630;

/// Whether `folder`, or the place where it would be made, lives in RAM.
pub fn is_in_ram(folder: &Path) -> io::Result<bool> {
    let folder = std::path::absolute(folder)?;
    let filesystem = statfs(folder.ancestors().find(|path| path.exists()).unwrap_or(&folder))?;
    Ok(match filesystem.f_type as u32 {
        OVERLAYFS => has_upper_layer_in_ram(&filesystem)?,
        kind => kind == TMPFS || kind == RAMFS,
    })
}

/// An overlay reports its own type, but the sizes of the layer that takes its writes.
fn has_upper_layer_in_ram(overlay: &StatFs) -> io::Result<bool> {
    let mounts = std::fs::read("/proc/self/mountinfo")?;
    let mounts = String::from_utf8_lossy(&mounts);
    let upper_layers = mounts.split([',', '\n']).filter_map(|option| option.strip_prefix("upperdir="));
    let mut visible = upper_layers.filter_map(|path| statfs(path.replace("\\040", " ")).ok());
    if let Some(layer) =
        visible.find(|layer| (layer.f_blocks, layer.f_files) == (overlay.f_blocks, overlay.f_files))
    {
        return Ok(layer.f_type as u32 == TMPFS);
    }
    // A container cannot see its layers, nor can a Pi whose overlay was mounted before its root. But a tmpfs is no
    // larger than RAM, reserves nothing for root, and has an inode for every second page of RAM.
    let system = rustix::system::sysinfo();
    let ram_pages = system.totalram as u64 * u64::from(system.mem_unit) / rustix::param::page_size() as u64;
    let has_tmpfs_inodes =
        overlay.f_files == overlay.f_blocks || overlay.f_files.abs_diff(ram_pages / 2) < ram_pages / 16;
    Ok(has_tmpfs_inodes && overlay.f_blocks <= ram_pages && overlay.f_bfree == overlay.f_bavail)
}
