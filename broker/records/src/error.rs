//! Why a batch cannot be used.

/// A fault in a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The bytes end before the batch does.
    #[error("the batch is cut short")]
    Truncated,
    /// It is in one of the formats from before Kafka 0.11.
    #[error("the batch has format {0}, and only format 2 (Kafka 0.11 and later) is supported")]
    Format(i8),
    /// Its checksum does not match.
    #[error("the batch fails its checksum")]
    Checksum,
    /// It, or what it inflates to, is past a limit.
    #[error("{0}")]
    TooLarge(&'static str),
    /// Its records cannot be decompressed.
    #[error("the batch cannot be decompressed")]
    Compression,
    /// It breaks a rule of the format.
    #[error("the batch is invalid: {0}")]
    Invalid(&'static str),
}

impl Error {
    /// The batch is past [`MAX_BATCH_BYTES`](crate::MAX_BATCH_BYTES).
    pub const OVERSIZED: Error = Error::TooLarge("the batch is larger than 1,048,588 bytes");
}
