//! Any damage to a data folder gives an error or batches as they were written, and what lies behind the checksums
//! can be parsed whatever it is.
//!
//! An input's first byte says what the rest is: edits to the folder's files, a pack, its columns, or a command.

#![no_main]
#![allow(dead_code)]

#[path = "../../../broker/storage/src/format/columns.rs"]
mod columns;
#[path = "../../../broker/storage/src/format/pack.rs"]
mod pack;

use std::sync::{Arc, LazyLock};

use dormouse_base::{LeaderEpoch, LogId, NodeId};
use dormouse_cluster::Command;
use dormouse_gateway_fuzz::batch;
use dormouse_records::{Batches, Codec};
use dormouse_storage::{Disk, Limits, Overlay, Query, SimDisk, check_files, open};

/// Segments, checkpoints, and commits after them.
static FOLDER: LazyLock<Arc<dyn Disk>> = LazyLock::new(|| {
    let disk = SimDisk::new(1).mount();
    let mut storage = open(disk.clone(), Limits::SMALL).unwrap();
    for number in 0..300 {
        let batch = batch(Codec::ALL[number % 7 % 5], [1, 1, 30][number % 3]);
        storage.store.append(LogId(1 + number as u64 % 2), LeaderEpoch(number as i32 / 100), batch);
        storage.settle().unwrap();
    }
    disk
});

fn seed() {
    let batches = Arc::new([1, 1, 1, 40].map(|count| batch(Codec::None, count).into_bytes()).concat());
    let (mut packer, (numbers, text)) = (pack::Packer::default(), columns::split(Batches::new(&batches), 0));
    let packs =
        [packer.pack_small(&[&batches]), packer.pack_large(&batches)].map(|it| it.unwrap().parts().concat());
    let edits = (0..16).map(|file| vec![0, file, file, 0, 0, 9, 1, 0xff]);
    dormouse_gateway_fuzz::seed(edits.chain(packs.map(|pack| [vec![1], pack].concat())).chain([
        [vec![2, numbers.len() as u8], numbers, text].concat(),
        [vec![3], dormouse_cluster::encode(&Command::SetUp(NodeId(1), true))].concat(),
    ]));
}

/// Each edit is a file, an action, a position, and bytes after their length.
fn damage(disk: &dyn Disk, mut edits: &[u8]) {
    while let Some((&[file, action, a, b, c, length], rest)) = edits.split_first_chunk() {
        let bytes;
        (bytes, edits) = rest.split_at(rest.len().min(length.into()));
        let files = disk.list().unwrap();
        let Some((name, size)) = files.get(usize::from(file) % files.len().max(1)) else { return };
        let (file, position) =
            (disk.open(name).unwrap(), u64::from_be_bytes([0, 0, 0, 0, 0, a, b, c]) % (size + 1));
        match action % 16 {
            0 => disk.remove(name).unwrap(),
            1 => file.truncate(position).unwrap(),
            2 => file.write_at(&[0; 4096], position / 4096 * 4096).unwrap(),
            3 => {
                let mut misplaced = [0; 4096];
                file.read_at(&mut misplaced, u64::from(length) * 512).unwrap();
                file.write_at(&misplaced, position / 4096 * 4096).unwrap();
            }
            _ => file.write_at(bytes, position).unwrap(),
        }
    }
}

fn recover(disk: Arc<dyn Disk>) {
    _ = check_files(&*disk);
    let Ok(mut storage) = open(disk, Limits::SMALL) else { return };
    for log in storage.store.logs().collect::<Vec<_>>() {
        let span = storage.store.span(log);
        let mut from = span.start;
        while from < span.flushed {
            let Ok(found) = storage.read(log, Query::new(from, span.flushed, 1 << 20)) else { break };
            assert!(found.next > from && Batches::new(&found.batches).all(|batch| batch.verify().is_ok()));
            from = found.next;
        }
    }
}

libfuzzer_sys::fuzz_target!(init: seed(), |input: &[u8]| match input {
    [0, edits @ ..] => {
        let disk = Arc::new(Overlay::new(FOLDER.clone()).unwrap());
        damage(&*disk, edits);
        recover(disk);
    }
    [1, stored @ ..] => _ = pack::Packer::default().unpack(stored, &mut Vec::new()),
    [2, length, rest @ ..] => {
        let (numbers, text) = rest.split_at(rest.len().min((*length).into()));
        columns::join(numbers, text, &mut Vec::new());
    }
    [3, command @ ..] => _ = dormouse_cluster::decode::<Command>(command),
    _ => {}
});
