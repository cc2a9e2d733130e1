//! A real filesystem whose power can be cut.

use std::path::{Path, PathBuf};
use std::process::Command;

use dormouse_harness::{Gateway, run};
use tempfile::TempDir;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A filesystem to use, in place of an ext4 that is made in a file and cut with xfs_io
    #[arg(long, value_name = "DIR", requires_all = ["cut", "boot"])]
    mount: Option<PathBuf>,
    /// The shell command that cuts its power
    #[arg(long, value_name = "COMMAND", requires = "mount")]
    cut: Option<String>,
    /// The shell command that mounts it again
    #[arg(long, value_name = "COMMAND", requires = "mount")]
    boot: Option<String>,
}

/// It must outlive the gateway on it.
pub struct Power<'a> {
    options: &'a Options,
    /// Holds an ext4 in a file.
    image: Option<TempDir>,
}

impl<'a> Power<'a> {
    pub fn new(options: &'a Options, disk: &Path) -> Self {
        let power = Self { options, image: options.mount.is_none().then(|| TempDir::new_in(disk).unwrap()) };
        if power.image.is_some() {
            power.shell(
                "truncate -s 1G image && mkfs.ext4 -q image && mkdir mount && mount -o loop image mount",
            );
        }
        power
    }

    /// A gateway with its data there, which has not been started.
    pub fn gateway(&self, binary: &Path) -> Gateway {
        let gateway = Gateway::new_in(
            binary,
            &self.options.mount.clone().unwrap_or_else(|| self.place().join("mount")),
        );
        // The harness made the data folder, and has to make it last.
        self.shell("sync");
        gateway
    }

    pub fn cut(&self) {
        self.shell(self.options.cut.as_deref().unwrap_or("xfs_io -x -c shutdown mount"));
    }

    pub fn boot(&self) {
        self.shell(self.options.boot.as_deref().unwrap_or("umount mount && mount -o loop image mount"));
    }

    fn place(&self) -> &Path {
        self.image.as_ref().map_or(Path::new("."), TempDir::path)
    }

    fn shell(&self, command: &str) {
        run(Command::new("sh").args(["-c", command]).current_dir(self.place()), "").success();
    }
}

impl Drop for Power<'_> {
    fn drop(&mut self) {
        if self.image.is_some() {
            self.shell("umount mount");
        }
    }
}
