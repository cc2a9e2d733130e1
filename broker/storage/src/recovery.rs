//! Opening a folder: the newest checkpoint, then the journal from there.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use dormouse_base::{LogId, Offset, ProducerId};
use dormouse_records::Batches;

use crate::archive::is_full;
use crate::checkpoint::{self, Checkpoint, Snapshot};
use crate::disk::{PAGE_BYTES, if_present, open_as_flushed, write_zeros};
use crate::format::{Pack, Packer, Salt};
use crate::journal::{self, Change, Replayed};
use crate::producers::shard;
use crate::segment;
use crate::store::State;
use crate::{Archive, Damage, Disk, Error, Found, Journal, Limits, ProducerState, Query, Read, Store};

/// While this file exists, the folder has never held anything.
const CREATING: &str = "creating";
pub(crate) const SET_ASIDE_PREFIX: &str = "damaged-";
/// How far past a final checkpoint to look for commits. Each start begins with small ones.
const CLEAN_SEARCH_BYTES: u64 = 256 << 10;
/// How many offsets each log gives up when nothing says how many were lost. It is far more than a journal holds.
const UNKNOWN_LOSS: i64 = 1 << 30;

type Files = BTreeMap<String, u64>;

/// An open folder.
pub struct Storage {
    /// The state of its logs.
    pub store: Store,
    /// Writes the store's commits.
    pub journal: Journal,
    /// Runs the store's tasks.
    pub archive: Archive,
    /// How many offsets were given out in commits that turned out to be damaged. The logs that the store knows have
    /// skipped them. Any other log that could have had its first records then must [skip](Store::skip_to) them too.
    pub lost_offsets: i64,
}

/// Opens a folder, making it if it is empty and recovering it if it was not closed.
pub fn open(disk: Arc<dyn Disk>, limits: Limits) -> Result<Storage, Error> {
    disk.flush()?;
    let files: Files = disk.list()?.into_iter().filter(|(name, _)| is_ours(name)).collect();
    let copies = if files.contains_key(CREATING) { [None, None] } else { read_checkpoints(&*disk, &files)? };
    let newest = copies.into_iter().enumerate().filter_map(|(index, copy)| Some((index, copy?)));
    let Some((index, checkpoint)) = newest.max_by_key(|(_, copy)| copy.head.journal_position) else {
        create(&*disk, &files, &limits)?;
        return open(disk, limits);
    };
    let (head, mut state) = (checkpoint.head, checkpoint.state()?);
    let short_segments = match_segments(&*disk, &mut state, &files)?;
    let [journal_file, checkpoint_files @ ..] = fixed_files(state.journal_bytes, &limits);
    checkpoint_files.into_iter().try_for_each(|file| reserve_space(&*disk, &files, file))?;
    let has_lost_journal = !head.is_final && files.get(journal::NAME) < Some(&state.journal_bytes);
    disk.create(journal::NAME)?;

    let names = [checkpoint::NAMES[1 - index], checkpoint::NAMES[index]];
    let mut storage = Storage {
        journal: Journal::new(
            open_as_flushed(&*disk, journal::NAME)?,
            head.salt,
            state.journal_bytes,
            head.journal_position,
        ),
        archive: Archive::new(disk.clone(), head.salt, limits.block_bytes, names),
        store: Store::new(state, limits, head.journal_position),
        lost_offsets: 0,
    };
    let mut packer = Packer::default();
    for (log, pack) in checkpoint.tails() {
        Batches::new(&unpack(&mut packer, pack)?)
            .for_each(|batch| storage.store.restore_tail(log, batch.bytes().to_vec()));
    }
    drop(checkpoint);
    storage.replay(head.is_final, &mut packer)?;
    storage.inspect(&short_segments)?;
    if has_lost_journal {
        log::error!(
            "the journal is missing or cut short: an unknown number of acknowledged records are lost"
        );
        storage.lost_offsets += UNKNOWN_LOSS;
        storage.store.doubt_all();
        for log in storage.store.logs().collect::<Vec<_>>() {
            storage.store.skip_to(log, storage.store.span(log).end + UNKNOWN_LOSS);
        }
    }
    // A loss must be on record before its evidence is mended. And starts that keep failing could fill the journal.
    if has_lost_journal || storage.store.journal_free_bytes() < storage.store.state.journal_bytes / 4 {
        storage.store.checkpoint_without_commit();
        storage.settle()?;
    }
    reserve_space(&*disk, &files, journal_file)?;
    // It mends a damaged copy, and ends the claim that nothing has run since a clean stop.
    storage.store.request_checkpoint();
    Ok(storage)
}

impl Storage {
    /// Runs commits and tasks on this thread until none is due.
    pub fn settle(&mut self) -> Result<(), Error> {
        loop {
            if let Some(commit) = self.store.take_commit() {
                self.store.commit_done(self.journal.write(commit));
            } else if let Some(task) = self.store.take_task() {
                self.store.task_done(self.archive.run(task));
            } else {
                return self.failure();
            }
        }
    }

    /// Reads on this thread, and reports to the store any damage that it meets.
    pub fn read(&mut self, log: LogId, query: Query) -> io::Result<Found> {
        let found = match self.store.read(log, query) {
            Read::Found(found) => found,
            Read::Cold(read) => self.archive.read(&read)?,
        };
        found.damage.iter().for_each(|damage| self.store.report(damage));
        Ok(found)
    }

    /// A producer's last batches in a log, loaded on this thread if need be.
    pub fn producer(&mut self, log: LogId, id: ProducerId) -> io::Result<Option<ProducerState>> {
        loop {
            match self.store.producer(log, id) {
                Ok(state) => return Ok(state.copied()),
                Err(cold) => self.store.producer_loaded(self.archive.load_producer(cold)?),
            }
        }
    }

    fn failure(&self) -> Result<(), Error> {
        self.store.failure().map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.clone()).into()))
    }

    fn replay(&mut self, was_stopped: bool, packer: &mut Packer) -> Result<(), Error> {
        let (start, journal_bytes) = (self.journal.position(), self.store.state.journal_bytes);
        let mut limit =
            start + if was_stopped { CLEAN_SEARCH_BYTES.min(journal_bytes) } else { journal_bytes };
        // For each log that has not been written to since some damage, how many offsets it may have lost.
        let mut in_doubt = BTreeMap::<LogId, i64>::new();
        let mut known_at_damage = None::<BTreeSet<LogId>>;
        while let Some(commit) = self.journal.replay_next(limit)? {
            if commit.follows_damage {
                let lost = commit.offsets.start.saturating_sub(self.store.state.offsets_given) as i64;
                log::error!("the journal is damaged: up to {lost} acknowledged records are lost");
                self.store.logs().for_each(|log| *in_doubt.entry(log).or_default() += lost);
                self.lost_offsets += lost;
                self.store.doubt_all();
                known_at_damage.get_or_insert_with(|| self.store.logs().collect());
            }
            self.apply(&commit, packer, |log| _ = in_doubt.remove(&log))?;
            self.store.replayed(commit.offsets.end, commit.running_ms, self.journal.position());
            while let Some(task) = self.store.take_task_in_recovery() {
                self.store.task_done(self.archive.run(task));
                self.failure()?;
            }
            if self.store.has_outgrown_memory() {
                return Err(Error::Full);
            }
            limit = start + journal_bytes;
        }
        in_doubt.into_iter().for_each(|(log, lost)| self.store.skip_to(log, self.store.span(log).end + lost));
        for (id, log) in &mut self.store.state.logs {
            if known_at_damage.as_ref().is_some_and(|known| !known.contains(id)) {
                log.doubted_from = Some(Offset(0));
            }
        }
        Ok(())
    }

    fn apply(
        &mut self,
        commit: &Replayed,
        packer: &mut Packer,
        mut is_certain: impl FnMut(LogId),
    ) -> io::Result<()> {
        let (mut small, mut large) = (&commit.small[..], &commit.large[..]);
        for &change in &commit.changes {
            match change {
                Change::Append { log, bytes } => {
                    let batches = small.split_off(..bytes).ok_or(io::ErrorKind::InvalidData)?;
                    Batches::new(batches).for_each(|batch| self.store.replay(log, batch, None));
                    is_certain(log);
                }
                Change::AppendLarge { log, bytes } => {
                    let pack = large.split_off(..bytes).ok_or(io::ErrorKind::InvalidData)?;
                    Batches::new(&unpack(packer, pack)?)
                        .for_each(|batch| self.store.replay(log, batch, Some(Pack::stored(pack))));
                    is_certain(log);
                }
                Change::Cut { log, cut } => self.store.cut_now(log, cut),
                Change::Settle { log, end } => self.store.replay_settle(log, end),
                Change::Trim { log, start } => self.store.trim(log, start),
                Change::Remove { log } => {
                    self.store.remove(log);
                    is_certain(log);
                }
            }
        }
        Ok(())
    }

    /// Finds which offsets are gone from segments that were short or missing, unless they have been deleted since.
    fn inspect(&mut self, suspects: &[Damage]) -> io::Result<()> {
        for Damage { log, offsets } in suspects {
            let mut from = offsets.start.max(self.store.span(*log).start);
            while from < offsets.end.min(self.store.span(*log).end) {
                from = self.read(*log, Query::new(from, offsets.end, 1 << 20))?.next;
            }
        }
        Ok(())
    }
}

fn unpack(packer: &mut Packer, pack: &[u8]) -> io::Result<Vec<u8>> {
    let mut batches = Vec::new();
    packer.unpack(pack, &mut batches).ok_or(io::ErrorKind::InvalidData)?;
    Ok(batches)
}

/// Whether storage made a file. The folder may hold others, such as the configuration.
pub fn is_ours(name: &str) -> bool {
    name == CREATING || name == journal::NAME || checkpoint::NAMES.contains(&name) || is_numbered(name)
}

/// Whether it is a file that checkpoints list.
fn is_numbered(name: &str) -> bool {
    let stem = name.strip_suffix(segment::SUFFIX).or_else(|| name.strip_suffix(shard::SUFFIX));
    stem.is_some_and(|stem| stem.split('-').all(|number| number.parse::<u64>().is_ok()))
}

pub(crate) fn read_checkpoints(disk: &dyn Disk, files: &Files) -> Result<[Option<Checkpoint>; 2], Error> {
    let read = |name: &str| match files.get(name) {
        Some(&bytes) => Checkpoint::read(&*open_as_flushed(disk, name)?, bytes),
        None => Ok(None),
    };
    Ok([read(checkpoint::NAMES[0])?, read(checkpoint::NAMES[1])?])
}

/// Makes an empty store. Files that have lost both checkpoints are set aside, since nothing says what they hold.
fn create(disk: &dyn Disk, files: &Files, limits: &Limits) -> io::Result<()> {
    if !files.is_empty() && !files.contains_key(CREATING) {
        let prefix = format!("{SET_ASIDE_PREFIX}{:08x}-", fastrand::u32(..));
        log::error!("both checkpoints are damaged: starting empty, with the old files kept as {prefix}*");
        files.keys().try_for_each(|name| disk.rename(name, &format!("{prefix}{name}")))?;
        disk.flush()?;
    }
    disk.create(CREATING)?;
    disk.flush()?;
    for (name, bytes) in fixed_files(limits.journal_bytes, limits) {
        extend(disk, name, 0, bytes)?;
    }
    let state = postcard::to_stdvec(&State { journal_bytes: limits.journal_bytes, ..State::default() })
        .map_err(io::Error::other)?;
    let (snapshot, file) =
        (Snapshot { state, tails: Vec::new(), is_final: true }, disk.open(checkpoint::NAMES[0])?);
    let head = checkpoint::write_body(
        &*file,
        snapshot,
        Salt::random(),
        0,
        limits.block_bytes,
        &mut Packer::default(),
    )?;
    checkpoint::publish(disk, checkpoint::NAMES, &head)?;
    disk.flush()?;
    disk.remove(CREATING)
}

fn fixed_files(journal_bytes: u64, limits: &Limits) -> [(&'static str, u64); 3] {
    let checkpoint_bytes = limits.checkpoint_bytes().next_multiple_of(PAGE_BYTES);
    [
        (journal::NAME, journal_bytes),
        (checkpoint::NAMES[0], checkpoint_bytes),
        (checkpoint::NAMES[1], checkpoint_bytes),
    ]
}

/// Brings back to size a file that was cut short or lost, or that a larger memory budget needs more of.
fn reserve_space(disk: &dyn Disk, files: &Files, (name, bytes): (&str, u64)) -> io::Result<()> {
    let present_bytes = files.get(name).copied().unwrap_or(0);
    if present_bytes >= bytes {
        return Ok(());
    }
    match extend(disk, name, present_bytes.next_multiple_of(PAGE_BYTES), bytes).and_then(|()| disk.flush()) {
        Err(error) if is_full(&error) => log::warn!("there is no space to bring {name} to its full size"),
        other => other?,
    }
    Ok(())
}

fn extend(disk: &dyn Disk, name: &str, from: u64, to: u64) -> io::Result<()> {
    let file = disk.create(name)?;
    write_zeros(&*file, from, to)?;
    file.flush()
}

/// Takes the segments back to what the checkpoint flushed; the journal has the rest.
/// Returns the offsets of those that have less than that.
fn match_segments(disk: &dyn Disk, state: &mut State, files: &Files) -> io::Result<Vec<Damage>> {
    let mut unknown: BTreeSet<&String> = files.keys().filter(|name| is_numbered(name)).collect();
    state.producers.shards.iter().for_each(|shard| _ = unknown.remove(&shard.name()));
    let mut short = Vec::new();
    for (&log, segments) in state.logs.iter_mut().map(|(id, log)| (id, &mut log.segments)) {
        for segment in segments.iter_mut().filter(|segment| !segment.is_borrowed) {
            let name = segment.name(log);
            unknown.remove(&name);
            let bytes = files.get(&name).copied().unwrap_or(0);
            if bytes > segment.bytes {
                disk.open(&name)?.truncate(segment.bytes)?;
            } else if bytes < segment.bytes {
                segment.is_sealed = true;
                short.push(Damage { log, offsets: segment.offsets.clone() });
            }
        }
    }
    unknown.into_iter().try_for_each(|name| if_present(disk.remove(name)).map(drop))?;
    Ok(short)
}
