//! All that storage asks of a filesystem.

mod folder;
mod overlay;
mod sim;

use std::io;

pub use folder::Folder;
pub use overlay::Overlay;
pub use sim::SimDisk;

/// The unit in which a medium may tear. A page that holds flushed data is never written again while it is needed.
pub(crate) const PAGE_BYTES: u64 = 4096;

/// One folder of files.
pub trait Disk: Send + Sync {
    /// Opens a file that exists.
    fn open(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// Opens a file, making it if need be.
    fn create(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// Deletes a file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Renames a file.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// The name and length of each file.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;
    /// Makes the creations, deletions and renamings so far survive a power cut.
    fn flush(&self) -> io::Result<()>;
    /// The space left on the filesystem.
    fn available_bytes(&self) -> io::Result<u64>;
}

/// An open file.
pub trait File: Send {
    /// Fills `buffer`, short only at the end of the file, and says how much it read.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize>;
    /// Writes all of `bytes`.
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()>;
    /// Cuts the file to `length`.
    fn truncate(&self, length: u64) -> io::Result<()>;
    /// Makes the writes so far survive a power cut. After a failure, nothing is known of them.
    fn flush(&self) -> io::Result<()>;
    /// From `position` on, starts writing what is unwritten and forgets the cached copy of the rest.
    fn evict(&self, position: u64) -> io::Result<()>;
}

/// Opens a file so that reading it shows what would survive a power cut, and nothing else.
///
/// After a killed process the cache can hold writes that were never flushed. After a failed flush it can
/// hold writes that never will be.
pub(crate) fn open_as_flushed(disk: &dyn Disk, name: &str) -> io::Result<Box<dyn File>> {
    let file = disk.open(name)?;
    file.flush()?;
    file.evict(0)?;
    Ok(file)
}

/// Fills a file with zeros from `from` to `to`. Overwriting them later needs no space and no metadata.
pub(crate) fn write_zeros(file: &dyn File, from: u64, to: u64) -> io::Result<()> {
    let zeros = vec![0; to.saturating_sub(from).min(64 << 10) as usize];
    (from..to)
        .step_by(64 << 10)
        .try_for_each(|at| file.write_at(&zeros[..(to - at).min(64 << 10) as usize], at))
}

/// Treats a missing file as `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
