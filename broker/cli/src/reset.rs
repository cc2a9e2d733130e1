//! `dormouse reset`: empties a stopped gateway's data folder, so that its card can be copied.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dormouse_node::{Config, Node};
use dormouse_storage::{Disk, Folder, Overlay, is_ours};
use smol::LocalExecutor;

/// The arguments of `dormouse reset`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The gateway's data folder
    #[arg(long, env = "DORMOUSE_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// Erase it even if it has records that no centre has
    #[arg(long)]
    force: bool,
}

/// Runs `dormouse reset`.
pub fn run(Args { data_dir, force }: Args) -> Result<()> {
    let in_folder = || format!("cannot reset the data folder {data_dir:?}");
    let folder = Arc::new(Folder::open(&data_dir).with_context(in_folder)?);
    let files = || {
        Ok::<Vec<_>, std::io::Error>(
            folder.list()?.into_iter().map(|(name, _)| name).filter(|name| is_ours(name)).collect(),
        )
    };
    if !force && !files().with_context(in_folder)?.is_empty() {
        let records = undelivered_records(folder.clone())
            .with_context(|| format!("{}; --force erases it unread", in_folder()))?;
        ensure!(
            records == 0,
            "{data_dir:?} holds {records} records that no centre has; --force erases them too"
        );
    }
    files()
        .and_then(|files| files.iter().try_for_each(|name| folder.remove(name)))
        .and_then(|()| folder.flush())
        .with_context(in_folder)?;
    println!("Erased the records, topics and identity in {data_dir:?}. The next start makes a new gateway.");
    Ok(())
}

fn undelivered_records(folder: Arc<Folder>) -> Result<i64> {
    let executor = LocalExecutor::new();
    smol::block_on(executor.run(async {
        let node = Node::open(
            Arc::new(Overlay::new(folder)?),
            Config { mirrored: true, salvage: true, is_trial: true, ..Config::default() },
            &executor,
        )
        .await?;
        let records = dormouse_uplink::undelivered_records(&node).await;
        node.stop().await?;
        Ok(records?)
    }))
}
