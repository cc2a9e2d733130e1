//! The stream against a model of Kafka.

mod centre;
mod world;

use std::time::Duration;

use uuid::Uuid;
use world::{Faults, World};

use super::inquiry::STRAY_LIFE;
use super::{Offset, Outcome};

fn seeds() -> u64 {
    std::env::var("DORMOUSE_TEST_SEEDS").map_or(1_000, |count| count.parse().unwrap())
}

#[test]
fn every_record_arrives_once_in_order_through_faults() {
    for seed in 0..seeds() {
        let mut world = World::new(seed, 60, (seed % 3) as f64 / 2.0, Faults::Survivable);
        world.finish();
        assert_eq!(world.verdict(false), Ok(()), "seed {seed}");
        let mut batches = world.centre.iter().flat_map(|partition| &partition.log);
        assert!(batches.all(|(_, batch)| !batch.marked), "seed {seed}");
    }
}

#[test]
fn without_evidence_nothing_is_lost_and_every_repeat_is_marked() {
    let mut runs_with_repeats = 0;
    for seed in 0..seeds() {
        let mut world = World::new(seed, 60, (seed % 3) as f64 / 2.0, Faults::EvidenceLost);
        world.finish();
        assert_eq!(world.verdict(true), Ok(()), "seed {seed}");
        runs_with_repeats += u32::from(world.verdict(false).is_err());
    }
    assert!(runs_with_repeats > 0, "the faults never destroyed evidence that mattered");
}

#[test]
fn what_the_centre_loses_is_sent_again() {
    let mut runs_with_resends = 0;
    for seed in 0..seeds() {
        let mut world = World::new(seed, 60, (seed % 3) as f64 / 2.0, Faults::Truncation);
        world.finish();
        assert_eq!(world.verdict(true), Ok(()), "seed {seed}");
        runs_with_resends += u32::from(world.stream.marked_batches() > 0);
    }
    assert!(runs_with_resends > 0, "the faults never lost a record");
}

#[test]
fn the_checker_catches_a_blind_resend_and_a_loss() {
    let mut world = World::new(0, 1, 1.0, Faults::None);
    let intent = world.until_send();
    let batch = world.batch(&intent);
    assert!(world.verdict(false).unwrap_err().contains("lost"));
    let partition = &mut world.centre[intent.partition as usize];
    partition.append(batch.clone());
    partition.sweep(0);
    partition.append(batch);
    assert!(world.verdict(false).unwrap_err().contains("repeated"));
}

/// How long it takes to finish after a reboot with one batch in doubt.
fn recovery_time(backdated: f64, stored: bool) -> Duration {
    let mut world = World::new(0, 1, backdated, Faults::None);
    let intent = world.until_send();
    if stored {
        let batch = world.batch(&intent);
        world.centre[intent.partition as usize].append(batch);
    }
    world.reboot();
    while world.step() {}
    assert_eq!(world.verdict(false), Ok(()));
    world.elapsed
}

#[test]
fn only_a_backdated_batch_that_is_absent_waits_for_strays() {
    assert!(recovery_time(0.0, true) < STRAY_LIFE / 4);
    assert!(recovery_time(0.0, false) < STRAY_LIFE / 4);
    assert!(recovery_time(1.0, true) < STRAY_LIFE / 4);
    assert!(recovery_time(1.0, false) > STRAY_LIFE);
}

#[test]
fn a_rejected_record_holds_its_stream_until_the_centre_takes_it() {
    let mut world = World::new(0, 40, 0.0, Faults::None);
    world.centre.iter_mut().for_each(|partition| partition.rejected_record = Some(17));
    assert!((0..1000).all(|_| world.step()));
    assert_eq!(world.stream.held_at(), Some(Offset(17)));
    assert_eq!(world.stream.owed_from(), Offset(17));
    world.centre.iter_mut().for_each(|partition| partition.rejected_record = None);
    world.finish();
    assert_eq!(world.verdict(false), Ok(()));
}

#[test]
fn a_batch_that_the_link_never_lasts_for_is_split() {
    for seed in 0..seeds() / 10 {
        let mut world = World::new(seed, 60, (seed % 3) as f64 / 2.0, Faults::Survivable);
        world.max_upload_records = 2;
        world.finish();
        assert_eq!(world.verdict(false), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_backup_that_was_overtaken_marks_its_backlog() {
    let mut world = World::new(0, 60, 0.0, Faults::None);
    world.until_send();
    let backup = world.disk.clone();
    world.finish();
    world.disk = backup;
    world.reboot();
    world.finish();
    assert!(world.verdict(false).unwrap_err().contains("repeated"));
    assert_eq!(world.verdict(true), Ok(()));
}

#[test]
fn a_batch_in_doubt_goes_marked_to_a_replaced_topic() {
    let mut world = World::new(0, 1, 0.0, Faults::None);
    let intent = world.until_send();
    world.stream.sent(intent.partition, Outcome::Unanswered, world.now());
    world.topic_id = Uuid::max();
    world.refresh();
    world.finish();
    let (_, batch) = &world.centre[intent.partition as usize].log[0];
    assert!(batch.marked);
    assert_ne!(batch.producer_id, intent.ticket.unwrap().producer_id);
}

#[test]
fn a_producer_is_replaced_before_its_epochs_run_out() {
    let mut world = World::new(0, 40, 0.0, Faults::None);
    world.stream.producer = Some((super::ProducerId(-7), i16::MAX - 2));
    world.finish();
    assert_eq!(world.verdict(false), Ok(()));
    assert!(world.stream.producer.is_some_and(|(id, _)| id.0 != -7));
}
