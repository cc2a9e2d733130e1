//! The sizes that bound storage.

use dormouse_records::MAX_BATCH_BYTES;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// How much memory and disk storage may use, and in what units.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most that the folder may hold.
    pub disk_bytes: u64,
    /// The size of a new journal. One that exists keeps its size.
    pub journal_bytes: u64,
    /// A checkpoint is due once this many bytes of batches would have to be replayed.
    pub replay_bytes: u64,
    /// The most batch bytes in one commit. No batch may be larger.
    pub commit_bytes: usize,
    /// Memory for the newest records of all logs. At least twice the largest batch.
    pub tail_bytes: usize,
    /// Small batches are gathered until they fill a block of this size, before compression.
    pub block_bytes: usize,
    /// The size at which a short log starts another segment. Longer logs have larger ones.
    pub segment_bytes: u64,
    /// How many producers, counted once for each log that they write to, are kept in memory.
    pub producers: usize,
    /// How many keys one pass of a compaction notes, at 16 bytes each.
    pub compaction_keys: usize,
}

impl Limits {
    /// The smallest disk budget that leaves room for records.
    pub const MIN_DISK_BYTES: u64 = 64 << 20;

    /// Limits under which a test meets every boundary within a few hundred batches of up to 8 KiB.
    pub const SMALL: Limits = Limits {
        disk_bytes: u64::MAX,
        journal_bytes: 128 << 10,
        replay_bytes: 96 << 10,
        commit_bytes: 8 * KIB,
        tail_bytes: 24 * KIB,
        block_bytes: 4 * KIB,
        segment_bytes: 10 << 10,
        producers: 32,
        compaction_keys: 16,
    };

    /// The limits for a share of the memory budget and a disk budget.
    pub fn new(memory_bytes: usize, disk_bytes: u64) -> Self {
        let tail_bytes = (memory_bytes / 2).clamp(2 * MAX_BATCH_BYTES + 64 * KIB, 8 * MIB);
        Self {
            disk_bytes,
            journal_bytes: if disk_bytes < 4 * Self::MIN_DISK_BYTES { 8 << 20 } else { 16 << 20 },
            replay_bytes: 128 << 20,
            commit_bytes: MAX_BATCH_BYTES + 128 * KIB,
            tail_bytes,
            block_bytes: 128 * KIB,
            segment_bytes: 1 << 20,
            // By default, enough for a site of 10,000 devices to stay in memory.
            producers: ((memory_bytes - tail_bytes) / 5 * 4 / crate::producers::ENTRY_BYTES).min(1 << 16),
            compaction_keys: (memory_bytes / 8 / 16).next_power_of_two().min(1 << 20),
        }
    }

    /// A batch this large compresses well alone, so it is compressed once for both journal and segment.
    pub(crate) fn large_batch_bytes(&self) -> usize {
        self.block_bytes / 16
    }

    /// The largest segment of a compacted log, and so about the most that a compaction needs of the disk.
    pub(crate) fn compacted_segment_bytes(&self) -> u64 {
        4 * self.segment_bytes
    }

    /// A file of producers splits when it has more than this.
    pub(crate) fn shard_entries(&self) -> usize {
        (self.producers / 4).min(1024)
    }

    /// Tail memory beyond [`tail_bytes`](Self::tail_bytes) that only the gateway's own records may use.
    pub(crate) fn reserve_bytes(&self) -> usize {
        self.tail_bytes / 8
    }

    /// The space kept for each copy of the checkpoint, so that a full filesystem cannot stop one.
    pub(crate) fn checkpoint_bytes(&self) -> u64 {
        (self.tail_bytes + self.reserve_bytes() + self.producers * 64) as u64
    }
}
