//! Kafka's record batches (magic 2): borrowed views, validation, building and the four codecs.
//!
//! ```
//! use dormouse_records::{BatchBuilder, Codec};
//!
//! let mut builder = BatchBuilder::new();
//! builder.push(1_700_000_000_000, Some(b"office-1"), Some(b"21.5"), &[("unit", Some(b"C"))]);
//! let built = builder.finish(Codec::Lz4, None);
//!
//! let mut records = built.batch().records()?;
//! assert_eq!(records.next_record()?.unwrap().value, Some(&b"21.5"[..]));
//! assert!(records.next_record()?.is_none());
//! # Ok::<(), dormouse_records::Error>(())
//! ```

mod batch;
mod builder;
mod checksum;
mod codec;
mod error;
mod excerpt;
mod header;
mod partitioner;
mod record;
mod valid;
pub mod varint;

pub use batch::{Batch, Batches};
pub use builder::BatchBuilder;
pub use checksum::{Crc32c, crc32c};
pub use codec::Codec;
pub use error::Error;
pub use excerpt::Excerpt;
pub use header::{Header, Producer, sequence_after};
pub use partitioner::partition_for_key;
pub use record::{Headers, Record, Records};
pub use valid::ValidBatch;

/// The largest batch that is stored, and the largest record inside a compressed one. It is Kafka's default.
pub const MAX_BATCH_BYTES: usize = 1_048_588;

/// The most that one compressed batch may inflate to.
pub const MAX_INFLATED_BYTES: usize = 32 << 20;
