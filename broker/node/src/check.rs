//! Verifies a data folder by recovering it and reading it all, as a gateway would, with every write kept in memory.

use std::sync::Arc;

use dormouse_records::Batches;
use dormouse_storage::{Disk, Overlay};
use smol::LocalExecutor;

use crate::{Config, Error, Node, Partition};

const READ_BYTES: usize = 1 << 20;

/// What [`check`] found.
#[derive(Debug, Default)]
pub struct Report {
    /// How many partitions users have.
    pub partitions: usize,
    /// How many records in them can be read.
    pub records: u64,
    /// A line for each thing that is wrong.
    pub damage: Vec<String>,
}

/// Reads all that `disk` holds, telling `progress` what share is done. Nothing on it changes.
pub fn check(disk: Arc<dyn Disk>, mut progress: impl FnMut(f64)) -> Result<Report, Error> {
    let mut report = Report { damage: dormouse_storage::check_files(&*disk)?, ..Report::default() };
    let executor = LocalExecutor::new();
    smol::block_on(executor.run(async {
        // With nothing mirrored, nothing expires or is compacted meanwhile.
        let node = Node::open(
            Arc::new(Overlay::new(disk)?),
            Config { mirrored: true, salvage: true, is_trial: true, ..Config::default() },
            &executor,
        )
        .await?;
        let partitions: Vec<Partition> = node.0.partitions.borrow().values().cloned().collect();
        let total: i64 =
            partitions.iter().map(|partition| partition.high_watermark() - partition.start()).sum();
        let mut done = 0;
        for partition in &partitions {
            let (mut from, mut records) = (partition.start(), 0);
            while from < partition.high_watermark() {
                for batch in Batches::new(&node.read(partition, from, READ_BYTES).await?) {
                    batch.verify()?;
                    (records, done) =
                        (records + batch.header().record_count as u64, done + (batch.end_offset() - from));
                    from = batch.end_offset();
                }
                progress(done as f64 / total as f64);
            }
            if !partition.is_internal() {
                (report.partitions, report.records) = (report.partitions + 1, report.records + records);
            }
        }
        report.damage.extend(node.store().damage().iter().map(|damage| node.describe(damage)));
        report.damage.extend(node.orphans());
        node.close();
        Ok(report)
    }))
}
