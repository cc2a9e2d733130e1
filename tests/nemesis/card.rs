//! A node's own ext4, which can lose its power, its files, or parts of them.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::{env, process};

use fastrand::Rng;

use crate::sandbox::shell;

pub struct Card {
    /// On a real disk, so that flushes take time. It has no name, so it cannot be left behind.
    image: File,
    mount: String,
}

impl Card {
    pub fn new(node: usize) -> Self {
        let image = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        image.set_len(1 << 30).unwrap();
        let card = Self { image, mount: format!("{}/card-{node}", env::temp_dir().display()) };
        shell(&format!("mkdir {}; mkfs.ext4 -q {}", card.mount, card.image_path()));
        card.mount();
        card
    }

    pub fn folder(&self) -> PathBuf {
        [&self.mount, "data"].iter().collect()
    }

    /// Has the cards drop all that is not flushed, at the same moment.
    pub fn cut_power<'a>(cards: impl Iterator<Item = &'a Self>) {
        let cuts: String =
            cards.map(|card| format!("xfs_io -x -c shutdown {} & cuts=\"$cuts $!\"\n", card.mount)).collect();
        shell(&(cuts + "for cut in $cuts; do wait $cut; done"));
    }

    pub fn restore_power(&self) {
        shell(&format!("umount {}", self.mount));
        self.mount();
    }

    pub fn wipe(&self) {
        fs::remove_dir_all(self.folder()).unwrap();
        self.sync();
    }

    /// Harms one file, and says how.
    pub fn damage(&self, random: &mut Rng) -> String {
        let mut files: Vec<_> = fs::read_dir(self.folder()).unwrap().map(|it| it.unwrap().path()).collect();
        files.retain(|path| path.metadata().unwrap().len() > 0);
        files.sort();
        let path = &files[random.usize(..files.len())];
        let file = File::options().write(true).open(path).unwrap();
        let size_bytes = file.metadata().unwrap().len();
        // Most of a journal or a checkpoint is not in use, so the start is favoured.
        let at = random.u64(..size_bytes) >> random.u32(..8);
        let harm = match random.u8(..5) {
            0 => fs::remove_file(path).map(|()| "deleted".to_owned()),
            1 => file.set_len(at).map(|()| format!("cut short at {at}")),
            _ => {
                let mut noise = vec![0; (size_bytes - at).min(1 << random.u32(..24)) as usize];
                random.fill(&mut noise);
                file.write_all_at(&noise, at).map(|()| format!("{} bytes garbled at {at}", noise.len()))
            }
        };
        self.sync();
        format!("{}, of {size_bytes} bytes: {}", path.display(), harm.unwrap())
    }

    fn mount(&self) {
        shell(&format!("mount --no-canonicalize -o loop {} {}", self.image_path(), self.mount));
    }

    fn sync(&self) {
        shell(&format!("sync --file-system {}", self.mount));
    }

    fn image_path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.image.as_raw_fd())
    }
}
