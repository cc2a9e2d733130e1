//! A real folder.

use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{Disk, File};
use crate::Error;

/// A folder on a filesystem, locked against other processes for as long as this lives.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    handle: fs::File,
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
            Ok(()) => Ok(Self { path: path.to_owned(), handle }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    /// The size of the filesystem that holds the folder.
    pub fn filesystem_bytes(&self) -> io::Result<u64> {
        let filesystem = rustix::fs::fstatvfs(&self.handle)?;
        Ok(filesystem.f_blocks * filesystem.f_frsize)
    }

    fn open_file(&self, name: &str, create: bool) -> io::Result<Box<dyn File>> {
        Ok(Box::new(
            OpenOptions::new()
                .read(true)
                .write(true)
                .create(create)
                .mode(0o600)
                .open(self.path.join(name))?,
        ))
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

impl File for fs::File {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match FileExt::read_at(self, &mut buffer[filled..], position + filled as u64)? {
                0 => break,
                count => filled += count,
            }
        }
        Ok(filled)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.write_all_at(bytes, position)
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        self.set_len(length)
    }

    fn flush(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn evict(&self, position: u64) -> io::Result<()> {
        Ok(rustix::fs::fadvise(self, position, None, rustix::fs::Advice::DontNeed)?)
    }
}
