//! Each kind of file is flipped, cut short and deleted. Damage is never served and never hidden.

use std::collections::BTreeMap;

use dormouse_base::{LeaderEpoch, LogId, Offset};
use dormouse_storage::{Error, Limits, SimDisk, Storage, check_files, open};
use fastrand::Rng;

use crate::model::{Contents, read_all, records};
use crate::workload::random_batch;

const LOGS: [LogId; 2] = [LogId(1), LogId(2)];

type Records = BTreeMap<(LogId, Offset), Contents>;

/// A folder with segments, tails, producers on disk, and sealed commits after its last checkpoint unless it `is_stopped`.
fn folder(seed: u64, is_stopped: bool) -> (SimDisk, Records) {
    let (disk, mut random) = (SimDisk::new(seed), Rng::with_seed(seed));
    let mut storage = open(disk.mount(), Limits::SMALL).unwrap();
    for step in 0..206 {
        if step == 200 {
            storage.store.request_checkpoint();
            storage.settle().unwrap();
        }
        storage.store.append(LOGS[random.usize(..2)], LeaderEpoch(0), random_batch(&mut random));
        storage.settle().unwrap();
    }
    if is_stopped {
        storage.store.request_final_checkpoint()
    } else {
        storage.store.seal()
    }
    storage.settle().unwrap();
    let written = everything(&mut storage);
    disk.cut_power();
    (disk, written)
}

fn everything(storage: &mut Storage) -> Records {
    let read = |log| {
        records(&read_all(storage, log, Offset(0), 3_000).unwrap())
            .into_iter()
            .map(move |(offset, contents)| ((log, offset), contents))
    };
    LOGS.into_iter().flat_map(read).collect()
}

fn flip(disk: &SimDisk, name: &str, position: u64) {
    let (file, mut byte) = (disk.mount().open(name).unwrap(), [0]);
    file.read_at(&mut byte, position).unwrap();
    file.write_at(&[byte[0] ^ 0x10], position).unwrap();
    file.flush().unwrap();
}

fn truncate(disk: &SimDisk, name: &str, bytes: u64) {
    let file = disk.mount().open(name).unwrap();
    file.truncate(bytes).unwrap();
    file.flush().unwrap();
}

/// Opens the folder, checks that every record is intact or reported, and returns how many are lost.
fn count_lost(disk: &SimDisk, written: &Records) -> usize {
    let mut storage = open(disk.mount(), Limits::SMALL).unwrap();
    let read = everything(&mut storage);
    assert!(read.iter().all(|(place, contents)| written.get(place) == Some(contents)));
    for &(log, offset) in written.keys().filter(|place| !read.contains_key(place)) {
        assert!(
            storage.store.damage().iter().any(|damage| damage.log == log && damage.offsets.contains(&offset)),
            "{offset} of {log} is hidden"
        );
    }

    // No offset is used again, and it all stays so.
    let base = storage.store.append(LOGS[0], LeaderEpoch(1), random_batch(&mut Rng::with_seed(0))).start;
    assert!(!written.contains_key(&(LOGS[0], base)));
    storage.settle().unwrap();
    let before = everything(&mut storage);
    disk.cut_power();
    assert_eq!(everything(&mut open(disk.mount(), Limits::SMALL).unwrap()), before);
    written.len() - read.len()
}

fn files(disk: &SimDisk, part: &str) -> Vec<(String, u64)> {
    disk.mount().list().unwrap().into_iter().filter(|(name, _)| name.contains(part)).collect()
}

#[test]
fn a_flip_in_a_segment_costs_at_most_its_block() {
    let mut damaged = 0;
    for seed in 0..20 {
        let (disk, written) = folder(seed, true);
        let (name, bytes) = files(&disk, ".segment").swap_remove(seed as usize % 4);
        flip(&disk, &name, Rng::with_seed(seed).u64(..bytes));
        let lost = count_lost(&disk, &written);
        assert!(lost < 60);
        damaged += usize::from(lost > 0);
    }
    assert!(damaged >= 5);
}

#[test]
fn a_short_or_missing_segment_is_reported_at_the_start() {
    for seed in 0..6 {
        let (disk, written) = folder(seed, seed % 3 == 0);
        let (name, _) = files(&disk, ".segment").swap_remove(0);
        if seed % 2 == 0 {
            truncate(&disk, &name, 100)
        } else {
            disk.mount().remove(&name).unwrap()
        }
        assert!(!open(disk.mount(), Limits::SMALL).unwrap().store.damage().is_empty());
        assert!((1..written.len() / 2).contains(&count_lost(&disk, &written)));
    }
}

#[test]
fn a_flip_in_the_journal_costs_at_most_its_commit() {
    let mut damaged = 0;
    for page in 0..Limits::SMALL.journal_bytes / 4096 {
        let (disk, written) = folder(1, false);
        flip(&disk, "journal", page * 4096 + 20 + page % 2 * 30);
        let lost = count_lost(&disk, &written);
        assert!(lost <= 12);
        damaged += usize::from(lost > 0);
    }
    assert!(damaged >= 6, "only {damaged} commits were hit");
}

#[test]
fn after_a_clean_stop_the_journal_holds_nothing_that_is_needed() {
    let (disk, written) = folder(1, true);
    truncate(&disk, "journal", 5_000);
    assert_eq!(check_files(&*disk.mount()).unwrap().len(), 1);
    assert_eq!(count_lost(&disk, &written), 0);
}

#[test]
fn a_journal_that_is_lost_after_a_cut_is_reported_and_its_offsets_are_not_used_again() {
    for seed in 0..4 {
        let (disk, written) = folder(seed, false);
        if seed % 2 == 0 {
            truncate(&disk, "journal", 100)
        } else {
            disk.mount().remove("journal").unwrap()
        }
        assert!(count_lost(&disk, &written) > 0);
    }
}

#[test]
fn starts_that_never_finish_a_checkpoint_do_not_use_up_the_journal() {
    let (disk, written) = folder(1, false);
    for _ in 0..2 * Limits::SMALL.journal_bytes / 4096 {
        let Storage { mut store, mut journal, .. } = open(disk.mount(), Limits::SMALL).unwrap();
        store.append(LogId(9), LeaderEpoch(0), random_batch(&mut Rng::with_seed(0)));
        journal.write(store.take_commit().expect("there is room for a commit"));
        disk.cut_power();
    }
    assert_eq!(count_lost(&disk, &written), 0);
}

#[test]
fn recovery_on_a_full_filesystem_waits_for_space_and_loses_nothing() {
    let (disk, mut random) = (SimDisk::new(1), Rng::with_seed(1));
    let mut storage = open(disk.mount(), Limits::SMALL).unwrap();
    let empty_bytes = disk.used_bytes();
    for _ in 0..12 {
        let mut batch = dormouse_records::BatchBuilder::new();
        batch.push(0, Some(b"key"), Some(&vec![random.u8(..); 4_000]), &[]);
        storage.store.append(LOGS[0], LeaderEpoch(0), batch.finish(dormouse_records::Codec::None, None));
        storage.settle().unwrap();
    }
    let written = everything(&mut storage);
    disk.cut_power();
    disk.set_capacity_bytes(empty_bytes);
    assert!(matches!(open(disk.mount(), Limits::SMALL), Err(Error::Full)));
    disk.set_capacity_bytes(u64::MAX);
    assert_eq!(count_lost(&disk, &written), 0);
}

#[test]
fn either_checkpoint_mends_the_other() {
    for (seed, name) in (0..12).zip(["checkpoint-a", "checkpoint-b"].into_iter().cycle()) {
        let (disk, written) = folder(seed, true);
        match seed % 3 {
            0 => flip(&disk, name, [9, 4_200][seed as usize / 6]),
            1 => truncate(&disk, name, 4_200),
            _ => disk.mount().remove(name).unwrap(),
        }
        assert!(check_files(&*disk.mount()).unwrap()[0].contains(name));
        assert_eq!(count_lost(&disk, &written), 0);
        flip(&disk, if name == "checkpoint-a" { "checkpoint-b" } else { "checkpoint-a" }, 9);
        assert!(everything(&mut open(disk.mount(), Limits::SMALL).unwrap()).len() > written.len());
    }
}

#[test]
fn without_either_checkpoint_it_starts_empty_and_keeps_the_files() {
    let (disk, _) = folder(1, true);
    let count = files(&disk, "").len();
    ["checkpoint-a", "checkpoint-b"].into_iter().for_each(|name| flip(&disk, name, 20));
    assert!(everything(&mut open(disk.mount(), Limits::SMALL).unwrap()).is_empty());
    assert_eq!((files(&disk, "damaged-").len(), check_files(&*disk.mount()).unwrap().len()), (count, count));
}

#[test]
fn damaged_producers_are_known_to_be_forgotten() {
    let (disk, written) = folder(1, true);
    let shards = files(&disk, ".producers");
    shards.iter().for_each(|(name, _)| flip(&disk, name, 50));
    assert_eq!(check_files(&*disk.mount()).unwrap().len(), shards.len());
    let mut storage = open(disk.mount(), Limits::SMALL).unwrap();
    let id = (0..40)
        .map(dormouse_base::ProducerId)
        .find(|&id| storage.store.producer(LOGS[0], id).is_err())
        .unwrap();
    assert!(storage.producer(LOGS[0], id).unwrap().is_none() && storage.store.may_have_forgotten(id));
    assert_eq!(count_lost(&disk, &written), 0);
}
