//! A view of a disk that keeps all changes in memory.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Disk, File, PAGE_BYTES};

const PAGE: usize = PAGE_BYTES as usize;

/// Lets a folder be recovered and read without touching it. It holds what recovery writes, which the journal bounds.
pub struct Overlay {
    below: Arc<dyn Disk>,
    files: Mutex<BTreeMap<String, Arc<Mutex<Changes>>>>,
}

#[derive(Default)]
struct Changes {
    /// The file on the disk below, unless this one is new.
    original: Option<String>,
    length: u64,
    pages: BTreeMap<u64, Vec<u8>>,
}

struct Handle {
    original: Option<Box<dyn File>>,
    changes: Arc<Mutex<Changes>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Overlay {
    /// A view of `below` as it is now.
    pub fn new(below: Arc<dyn Disk>) -> io::Result<Self> {
        let unchanged = |(name, length): (String, u64)| {
            (
                name.clone(),
                Arc::new(Mutex::new(Changes { original: Some(name), length, pages: BTreeMap::new() })),
            )
        };
        Ok(Self { files: Mutex::new(below.list()?.into_iter().map(unchanged).collect()), below })
    }
}

impl Disk for Overlay {
    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        let changes = lock(&self.files).get(name).cloned().ok_or(ErrorKind::NotFound)?;
        let original = lock(&changes).original.as_ref().map(|name| self.below.open(name)).transpose()?;
        Ok(Box::new(Handle { original, changes }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        lock(&self.files).entry(name.to_owned()).or_default();
        self.open(name)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        lock(&self.files).remove(name).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut files = lock(&self.files);
        let changes = files.remove(from).ok_or(ErrorKind::NotFound)?;
        files.insert(to.to_owned(), changes);
        Ok(())
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        Ok(lock(&self.files).iter().map(|(name, changes)| (name.clone(), lock(changes).length)).collect())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn available_bytes(&self) -> io::Result<u64> {
        Ok(u64::MAX)
    }
}

impl Handle {
    fn read_original(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let read = self.original.as_ref().map_or(Ok(0), |file| file.read_at(buffer, position))?;
        buffer[read..].fill(0);
        Ok(())
    }
}

/// Cuts `count` bytes at `position` at page boundaries: each page, where in it they start, and which bytes they are.
fn pages(position: u64, count: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    let end = position + count as u64;
    (position / PAGE_BYTES..end.div_ceil(PAGE_BYTES)).map(move |page| {
        let (from, to) = (position.max(page * PAGE_BYTES), end.min((page + 1) * PAGE_BYTES));
        (page, (from % PAGE_BYTES) as usize, (from - position) as usize..(to - position) as usize)
    })
}

impl File for Handle {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let changes = lock(&self.changes);
        let count = changes.length.saturating_sub(position).min(buffer.len() as u64) as usize;
        self.read_original(&mut buffer[..count], position)?;
        for (page, start, range) in pages(position, count) {
            changes
                .pages
                .get(&page)
                .inspect(|page| buffer[range.clone()].copy_from_slice(&page[start..][..range.len()]));
        }
        Ok(count)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let mut changes = lock(&self.changes);
        for (page, start, range) in pages(position, bytes.len()) {
            let mut contents = changes.pages.remove(&page).unwrap_or_default();
            if contents.is_empty() {
                contents.resize(PAGE, 0);
                self.read_original(&mut contents, page * PAGE_BYTES)?;
            }
            contents[start..][..range.len()].copy_from_slice(&bytes[range]);
            changes.pages.insert(page, contents);
        }
        changes.length = changes.length.max(position + bytes.len() as u64);
        Ok(())
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        lock(&self.changes).length = length;
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn evict(&self, _position: u64) -> io::Result<()> {
        Ok(())
    }
}
