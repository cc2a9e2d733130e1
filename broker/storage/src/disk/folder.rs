//! A real folder.

use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use super::{Disk, File, PAGE_BYTES};
use crate::Error;

const READ_ATTEMPTS: u32 = 3;

/// A folder on a filesystem, locked against other processes for as long as this lives.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    handle: Arc<fs::File>,
    is_writable: bool,
}

struct OpenFile {
    file: fs::File,
    folder: Arc<fs::File>,
}

impl Folder {
    /// Makes the folder if need be, durably and for this user alone, and locks it.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let path = std::path::absolute(path)?;
        let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        for parent in path.ancestors().skip(1).take(missing) {
            fs::File::open(parent)?.sync_all()?;
        }
        Self::open(&path)
    }

    /// Locks a folder that exists.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let handle = fs::File::open(path)?;
        match handle.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), handle: Arc::new(handle), is_writable: true }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    /// Opens its files for reading alone, as a damaged card that is mounted read-only needs.
    pub fn read_only(self) -> Self {
        Self { is_writable: false, ..self }
    }

    /// The size of the filesystem that holds the folder.
    pub fn filesystem_bytes(&self) -> io::Result<u64> {
        let filesystem = rustix::fs::fstatvfs(&self.handle)?;
        Ok(filesystem.f_blocks * filesystem.f_frsize)
    }

    fn open_file(&self, name: &str, create: bool) -> io::Result<Box<dyn File>> {
        let mut options = OpenOptions::new();
        let file = options
            .read(true)
            .write(self.is_writable)
            .create(create)
            .mode(0o600)
            .open(self.path.join(name))?;
        Ok(Box::new(OpenFile { file, folder: self.handle.clone() }))
    }
}

impl Disk for Folder {
    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.open_file(name, false)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.open_file(name, true)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: fs::DirEntry| {
            Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len()))
        };
        fs::read_dir(&self.path)?.map(|entry| describe(entry?)).collect()
    }

    fn flush(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    fn available_bytes(&self) -> io::Result<u64> {
        let filesystem = rustix::fs::fstatvfs(&self.handle)?;
        Ok(filesystem.f_bavail * filesystem.f_frsize)
    }
}

impl File for OpenFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        read_past_bad_pages(
            buffer,
            position,
            |buffer, at| self.file.read_at(buffer, at),
            || self.folder.sync_all(),
        )
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, position)
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        self.file.set_len(length)
    }

    fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn evict(&self, position: u64) -> io::Result<()> {
        Ok(rustix::fs::fadvise(&self.file, position, None, rustix::fs::Advice::DontNeed)?)
    }
}

/// A page that the medium cannot read comes back as zeros, so that checksums find it like any other damage.
///
/// That gives up records, so the page must fail again after the device has shown, by `probe`, that it still answers.
fn read_past_bad_pages(
    buffer: &mut [u8],
    position: u64,
    mut read: impl FnMut(&mut [u8], u64) -> io::Result<usize>,
    probe: impl Fn() -> io::Result<()>,
) -> io::Result<usize> {
    let (mut filled, mut failures) = (0, 0);
    while filled < buffer.len() {
        let (rest, at) = (&mut buffer[filled..], position + filled as u64);
        let in_page = rest.len().min((PAGE_BYTES - at % PAGE_BYTES) as usize);
        let wanted = if failures == 0 { rest } else { &mut rest[..in_page] };
        match read(wanted, at) {
            Ok(0) => break,
            Ok(count) => (filled, failures) = (filled + count, 0),
            Err(error) if Errno::from_io_error(&error) != Some(Errno::IO) => return Err(error),
            Err(_) => {
                probe()?;
                failures += 1;
                if failures == READ_ATTEMPTS {
                    wanted.fill(0);
                    (filled, failures) = (filled + in_page, 0);
                }
            }
        }
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_that_keeps_failing_on_a_live_device_is_given_up() {
        let read_with = |mut failures: u32, is_alive: bool| {
            let read = |buffer: &mut [u8], at: u64| {
                if failures > 0 && at < 8192 && at + buffer.len() as u64 > 4096 {
                    failures -= 1;
                    return Err(Errno::IO.into());
                }
                buffer.fill(1);
                Ok(buffer.len())
            };
            let (mut buffer, probe) = ([9; 10_000], || if is_alive { Ok(()) } else { Err(Errno::IO.into()) });
            read_past_bad_pages(&mut buffer, 96, read, probe).map(|_| buffer)
        };
        assert_eq!(
            read_with(u32::MAX, true).unwrap()[..],
            [&[1; 4_000][..], &[0; 4_096], &[1; 1_904]].concat()
        );
        assert_eq!(read_with(2, true).unwrap(), [1; 10_000]);
        assert!(read_with(u32::MAX, false).is_err());
    }
}
