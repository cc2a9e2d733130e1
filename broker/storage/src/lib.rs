//! Logs of record batches that survive power cuts. `docs/storage.md` gives the design and the formats.
//!
//! Nothing here starts a thread or reads a clock. The [`Store`] holds the state and does no I/O. It hands out
//! [`Commit`]s for the [`Journal`] and [`Task`]s for the [`Archive`], and takes their results, so a gateway can
//! run the three on three threads and a test can run them in any order on one.
//!
//! ```
//! use dormouse_base::{LeaderEpoch, LogId, Offset};
//! use dormouse_records::{BatchBuilder, Codec};
//! use dormouse_storage::{Limits, SimDisk, open};
//!
//! let disk = SimDisk::new(1);
//! let mut storage = open(disk.mount(), Limits::SMALL)?;
//! let mut batch = BatchBuilder::new();
//! batch.push(0, None, Some(b"21.5"), &[]);
//! storage.store.append(LogId(1), LeaderEpoch(0), batch.finish(Codec::None, None));
//! storage.settle()?;
//!
//! disk.cut_power();
//! let storage = open(disk.mount(), Limits::SMALL)?;
//! assert_eq!(storage.store.span(LogId(1)).flushed, Offset(1));
//! # Ok::<(), dormouse_storage::Error>(())
//! ```

mod ages;
mod archive;
mod check;
mod checkpoint;
mod compaction;
mod damage;
mod disk;
mod error;
mod format;
mod journal;
mod limits;
mod log;
mod producers;
mod read;
mod recovery;
mod segment;
mod store;
mod tail;

pub use archive::{Archive, Done, Task};
pub use check::check_files;
pub use damage::Damage;
pub use disk::{Disk, File, Folder, Overlay, SimDisk};
pub use error::Error;
pub use journal::{Commit, Journal, Written};
pub use limits::Limits;
pub use log::{Cut, Span};
pub use producers::{ProducerState, WrittenBatch};
pub use read::{ColdRead, Found, Query, Read};
pub use recovery::{Storage, is_ours, open};
pub use store::{
    ColdProducer, ColdShard, CompactionPolicy, LoadedProducer, ProducerPage, Rank, Retention, Room, Store,
};
