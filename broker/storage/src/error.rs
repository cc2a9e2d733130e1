//! Why storage cannot go on.

use std::io;

/// A failure of storage. Damaged data is not one: it is reported as [`Damage`](crate::Damage) and passed over.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another process has the folder.
    #[error("it is in use by another process")]
    Locked,
    /// A later release wrote the folder.
    #[error("it has storage format {0}, which is newer than this release reads; upgrade Dormouse")]
    Newer(u32),
    /// Recovery cannot put back what the journal holds. Nothing is lost, and it can be tried again.
    #[error("another program has filled its filesystem; free a few megabytes there")]
    Full,
    /// The system refused or failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}
