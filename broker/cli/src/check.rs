//! `dormouse check`: reads everything in a stopped data folder, and changes nothing.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dormouse_storage::Folder;
use indicatif::ProgressBar;

const PROGRESS_STEPS: u64 = 1_000;

#[derive(clap::Args)]
pub struct Args {
    /// The data folder of a gateway that is not running
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(Args { folder }: Args) -> Result<()> {
    // What recovery would log is in the report.
    log::set_max_level(log::LevelFilter::Off);
    let context = || format!("cannot check {folder:?}");
    let disk = Arc::new(Folder::open(&folder).with_context(context)?.read_only());
    let style = indicatif::ProgressStyle::with_template("{wide_bar} {percent}%")?;
    let bar = ProgressBar::new(PROGRESS_STEPS).with_style(style);
    let report = dormouse_node::check(disk, |done| bar.set_position((done * PROGRESS_STEPS as f64) as u64));
    bar.finish_and_clear();

    let report = report.with_context(context)?;
    report.damage.iter().for_each(|damage| println!("{damage}"));
    ensure!(
        report.damage.is_empty(),
        "{folder:?} is damaged; {} other records can be read, and the gateway will serve them",
        report.records
    );
    println!("{} records in {} partitions are intact.", report.records, report.partitions);
    Ok(())
}
