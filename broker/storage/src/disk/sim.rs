//! A disk in memory that is as unkind as a medium may be.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;

use super::{Disk, File, PAGE_BYTES};

const PAGE: usize = PAGE_BYTES as usize;
const SECTOR: usize = 512;

/// A simulated disk. When its power is cut, each unflushed page is kept, dropped, torn or garbled, and each
/// unflushed length and name is old or new. One seed replays a whole run.
#[derive(Clone, Debug)]
pub struct SimDisk(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    random: Rng,
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    flushed_names: BTreeMap<String, usize>,
    /// Handles from an earlier mount fail, as their process is gone.
    mount: u64,
    operations_left: Option<u64>,
    fail_next_flush: Option<&'static str>,
    unflushable: Option<&'static str>,
    capacity_bytes: u64,
    written_bytes: u64,
}

#[derive(Debug, Default)]
struct Inode {
    cached: Vec<u8>,
    medium: Vec<u8>,
    dirty_pages: BTreeSet<usize>,
}

impl SimDisk {
    /// An empty disk of unlimited size.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            random: Rng::with_seed(seed),
            inodes: Vec::new(),
            names: BTreeMap::new(),
            flushed_names: BTreeMap::new(),
            mount: 0,
            operations_left: None,
            fail_next_flush: None,
            unflushable: None,
            capacity_bytes: u64::MAX,
            written_bytes: 0,
        })))
    }

    /// The disk as a new process sees it. Earlier handles stop working, and what they left in the cache stays.
    pub fn mount(&self) -> Arc<dyn Disk> {
        let mut state = self.state();
        state.mount += 1;
        Arc::new(Mount { disk: self.clone(), mount: state.mount })
    }

    /// Makes everything fail after this many more operations.
    pub fn fail_after(&self, operations: u64) {
        self.state().operations_left = Some(operations);
    }

    /// Whether those operations have run out.
    pub fn has_failed(&self) -> bool {
        self.state().operations_left == Some(0)
    }

    /// Calls off any failure, and keeps the cache: it was the process that died, not the power.
    pub fn repair(&self) {
        let mut state = self.state();
        (state.operations_left, state.fail_next_flush) = (None, None);
    }

    /// Fails the next flush of a file whose name holds `part`, as Linux does: its writes stay in the cache but will
    /// never reach the medium.
    pub fn fail_next_flush_of(&self, part: &'static str) {
        self.state().fail_next_flush = Some(part);
    }

    /// Makes flushing do nothing for files whose names hold `part`, to show that a test would notice.
    pub fn ignore_flushes_of(&self, part: &'static str) {
        self.state().unflushable = Some(part);
    }

    /// Sets the size of the filesystem.
    pub fn set_capacity_bytes(&self, bytes: u64) {
        self.state().capacity_bytes = bytes;
    }

    /// How much has been written to it.
    pub fn written_bytes(&self) -> u64 {
        self.state().written_bytes
    }

    /// The total length of its files.
    pub fn used_bytes(&self) -> u64 {
        self.state().used_bytes()
    }

    /// Cuts the power and restores it.
    pub fn cut_power(&self) {
        let state = &mut *self.state();
        let all_names: BTreeSet<_> = state.names.keys().chain(state.flushed_names.keys()).cloned().collect();
        let survivor = |name: String| {
            let names = if state.random.bool() { &state.names } else { &state.flushed_names };
            names.get(&name).map(|&inode| (name, inode))
        };
        state.names = all_names.into_iter().filter_map(survivor).collect();
        state.flushed_names = state.names.clone();
        for (index, inode) in state.inodes.iter_mut().enumerate() {
            if state.names.values().any(|&named| named == index) {
                inode.lose_power(&mut state.random);
            } else {
                *inode = Inode::default();
            }
        }
        (state.mount, state.operations_left, state.fail_next_flush) = (state.mount + 1, None, None);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no operation panics")
    }
}

impl State {
    fn used_bytes(&self) -> u64 {
        self.names
            .values()
            .map(|&inode| (self.inodes[inode].cached.len() as u64).next_multiple_of(PAGE_BYTES))
            .sum()
    }
}

impl Inode {
    fn write_back(&mut self, length: usize, mut write: impl FnMut(&mut [u8], &[u8])) {
        self.medium.resize(length, 0);
        let length = length.min(self.cached.len());
        for page in std::mem::take(&mut self.dirty_pages) {
            let range = (page * PAGE).min(length)..((page + 1) * PAGE).min(length);
            write(&mut self.medium[range.clone()], &self.cached[range]);
        }
    }

    fn lose_power(&mut self, random: &mut Rng) {
        let length = if random.bool() { self.cached.len() } else { self.medium.len() };
        self.write_back(length, |medium, cached| match random.u8(..6) {
            0 => {}
            1 => random.fill(medium),
            2 => {
                let sectors = medium.chunks_mut(SECTOR).zip(cached.chunks(SECTOR));
                sectors.filter(|_| random.bool()).for_each(|(old, new)| old.copy_from_slice(new));
            }
            _ => medium.copy_from_slice(cached),
        });
        self.cached = self.medium.clone();
    }
}

#[derive(Clone)]
struct Mount {
    disk: SimDisk,
    mount: u64,
}

struct Handle {
    mount: Mount,
    inode: usize,
    name: String,
}

impl Mount {
    fn operate(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.disk.state();
        if state.mount != self.mount || state.operations_left == Some(0) {
            return Err(io::Error::other("the simulated disk has failed"));
        }
        state.operations_left = state.operations_left.map(|left| left - 1);
        Ok(state)
    }

    fn handle(&self, name: &str, inode: usize) -> Box<dyn File> {
        Box::new(Handle { mount: self.clone(), inode, name: name.to_owned() })
    }
}

impl Disk for Mount {
    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(self.handle(name, *self.operate()?.names.get(name).ok_or(ErrorKind::NotFound)?))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        let State { names, inodes, .. } = &mut *self.operate()?;
        let inode = names.entry(name.to_owned()).or_insert_with(|| {
            inodes.push(Inode::default());
            inodes.len() - 1
        });
        Ok(self.handle(name, *inode))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.operate()?.names.remove(name).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.operate()?;
        let inode = state.names.remove(from).ok_or(ErrorKind::NotFound)?;
        state.names.insert(to.to_owned(), inode);
        Ok(())
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let state = self.operate()?;
        Ok(state
            .names
            .iter()
            .map(|(name, &inode)| (name.clone(), state.inodes[inode].cached.len() as u64))
            .collect())
    }

    fn flush(&self) -> io::Result<()> {
        let mut state = self.operate()?;
        state.flushed_names = state.names.clone();
        Ok(())
    }

    fn available_bytes(&self) -> io::Result<u64> {
        let state = self.operate()?;
        Ok(state.capacity_bytes.saturating_sub(state.used_bytes()))
    }
}

impl File for Handle {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let state = self.mount.operate()?;
        io::Read::read(
            &mut state.inodes[self.inode].cached.get(position as usize..).unwrap_or_default(),
            buffer,
        )
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let mut state = self.mount.operate()?;
        let (start, end) = (position as usize, position as usize + bytes.len());
        let growth = end.saturating_sub(state.inodes[self.inode].cached.len().next_multiple_of(PAGE)) as u64;
        if growth > 0 && state.used_bytes() + growth > state.capacity_bytes {
            return Err(ErrorKind::StorageFull.into());
        }
        state.written_bytes += bytes.len() as u64;
        let inode = &mut state.inodes[self.inode];
        inode.cached.resize(end.max(inode.cached.len()), 0);
        inode.cached[start..end].copy_from_slice(bytes);
        inode.dirty_pages.extend(start / PAGE..end.div_ceil(PAGE));
        Ok(())
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        self.mount.operate()?.inodes[self.inode].cached.truncate(length as usize);
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        let state = &mut *self.mount.operate()?;
        let inode = &mut state.inodes[self.inode];
        if state.fail_next_flush.take_if(|part| self.name.contains(*part)).is_some() {
            inode.dirty_pages.clear();
            return Err(io::Error::other("the simulated flush has failed"));
        }
        if !state.unflushable.is_some_and(|part| self.name.contains(part)) {
            inode.write_back(inode.cached.len(), <[u8]>::copy_from_slice);
        }
        Ok(())
    }

    fn evict(&self, position: u64) -> io::Result<()> {
        let Inode { cached, medium, dirty_pages } = &mut self.mount.operate()?.inodes[self.inode];
        let pages = cached
            .chunks_mut(PAGE)
            .zip(medium.chunks(PAGE))
            .enumerate()
            .skip(position.div_ceil(PAGE_BYTES) as usize);
        for (_, (cached, medium)) in pages.filter(|(page, _)| !dirty_pages.contains(page)) {
            let length = cached.len().min(medium.len());
            cached[..length].copy_from_slice(&medium[..length]);
        }
        Ok(())
    }
}
