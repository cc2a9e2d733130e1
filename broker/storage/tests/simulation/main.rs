//! Storage on the simulated disk, checked against a model.
//!
//! `POWER_CUTS=100000 cargo test --release -p dormouse-storage --test simulation` runs the long version.

mod damage;
mod model;
mod workload;

use dormouse_storage::SimDisk;

use self::workload::{Counts, Run};

const LIVES_PER_SEED: usize = 25;

#[test]
fn nothing_acknowledged_is_lost_and_no_offset_has_two_values() {
    let cuts = std::env::var("POWER_CUTS").map_or(300, |cuts| cuts.parse().expect("POWER_CUTS is a number"));
    let mut counts = Counts::default();
    for seed in 0.. {
        let mut run = Run::new(SimDisk::new(seed), seed);
        (0..LIVES_PER_SEED).for_each(|life| {
            run.live(&mut counts).unwrap_or_else(|fault| panic!("seed {seed}, life {life}: {fault}"))
        });
        if counts.cuts >= cuts {
            break;
        }
    }
    println!("{counts:#?}");
    for phase in ["recovery", "commit", "spill", "eviction", "compaction", "deletion", "checkpoint"] {
        assert!(counts.failures_during.contains_key(phase), "nothing was cut during {phase}");
    }
    assert!(counts.records_compacted > 0);
}

#[test]
fn the_check_fails_when_a_flush_is_taken_out() {
    for file in ["journal", "checkpoint", ".segment", ".producers"] {
        let is_caught = (0..40).any(|seed| {
            let disk = SimDisk::new(seed);
            let mut run = Run::new(disk.clone(), seed);
            run.live(&mut Counts::default()).unwrap();
            disk.ignore_flushes_of(file);
            (0..LIVES_PER_SEED).any(|_| run.live(&mut Counts::default()).is_err())
        });
        assert!(is_caught, "never flushing {file} went unnoticed");
    }
}
