//! A whole node on the simulated disk, with its real threads.

use std::time::Duration;

use dormouse_base::{LeaderEpoch, Offset, ProducerId};
use dormouse_cluster::Command;
use dormouse_records::{BatchBuilder, Batches, Codec, Producer, ValidBatch};
use dormouse_storage::{Limits, SimDisk};
use smol::future::poll_once;
use smol::{LocalExecutor, Timer};

use crate::{Config, Error, Node, Partition, Topic, TopicSettings};

/// Runs a node until `test` ends, then abandons it as a killed process would. Nothing is flushed unless asked for.
pub(crate) fn with_node<T>(disk: &SimDisk, config: Config, test: impl AsyncFnOnce(&Node) -> T) -> T {
    let config = Config { commit_interval: Duration::from_secs(3600), ..config };
    let executor = LocalExecutor::new();
    smol::block_on(executor.run(async {
        let node = Node::open(disk.mount(), config, &executor).await.unwrap();
        let outcome = test(&node).await;
        node.close();
        outcome
    }))
}

fn batch(value: &[u8], producer: Option<(i64, i16, i32)>) -> ValidBatch {
    let mut builder = BatchBuilder::new();
    builder.push(0, Some(b"key"), Some(value), &[]);
    builder.finish(
        Codec::None,
        producer.map(|(id, epoch, base_sequence)| Producer { id: ProducerId(id), epoch, base_sequence }),
    )
}

fn noise(bytes: usize) -> ValidBatch {
    let mut value = vec![0; bytes];
    fastrand::Rng::with_seed(1).fill(&mut value);
    batch(&value, None)
}

async fn partition(node: &Node) -> Partition {
    node.topic_or_create("readings").await.unwrap().partitions()[0].clone()
}

async fn topic_with(node: &Node, name: &str, pairs: &[(&str, &str)]) -> Topic {
    let mut settings = TopicSettings::default();
    pairs.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    node.create_topic(name, 1, settings).await.unwrap()
}

async fn store(node: &Node, partition: &Partition, batch: ValidBatch) -> Result<i64, Error> {
    Ok(node.append(partition, batch).await?.committed().await?.0)
}

pub(crate) async fn until(condition: impl Fn() -> bool) {
    for _ in 0..3_000 {
        if condition() {
            return;
        }
        Timer::after(Duration::from_millis(10)).await;
    }
    panic!("it never happened");
}

#[test]
fn losing_leadership_in_the_middle_of_an_append_acknowledges_nothing() {
    with_node(&SimDisk::new(1), Config::default(), async |node| {
        let partition = partition(node).await;
        let pending = node.append(&partition, batch(b"in doubt", None)).await.unwrap();
        let mut acknowledgement = Box::pin(pending.committed_in_time());
        assert!(poll_once(&mut acknowledgement).await.is_none());

        node.apply(Command::SetUp(node.id(), false)).unwrap();
        assert!(matches!(acknowledgement.await, Err(Error::NotLeader)));
        // The record reaches this node's disk with the next flush, but that no longer commits it.
        node.new_producer_id().await.unwrap();
        assert_eq!(
            (node.store().span(partition.log()).flushed, partition.high_watermark()),
            (Offset(1), Offset(0))
        );
        assert!(matches!(store(node, &partition, batch(b"refused", None)).await, Err(Error::NotLeader)));
        assert!(node.read(&partition, Offset(0), 1).await.unwrap().is_empty());

        node.apply(Command::SetUp(node.id(), true)).unwrap();
        assert!(matches!(pending.committed().await, Err(Error::NotLeader)));
        assert_eq!(store(node, &partition, batch(b"later", None)).await.unwrap(), 1);
        assert_eq!(node.epoch_at(&partition, Offset(1)), LeaderEpoch(2));
        assert_eq!(node.end_of_epoch(&partition, LeaderEpoch(1)), (LeaderEpoch(0), Offset(1)));
    });
}

#[test]
fn an_unflushed_record_is_not_read_and_its_duplicate_is_not_acknowledged() {
    with_node(&SimDisk::new(1), Config::default(), async |node| {
        let partition = partition(node).await;
        let original = node.append(&partition, batch(b"once", Some((1, 0, 0)))).await.unwrap();
        let duplicate = node.append(&partition, batch(b"once", Some((1, 0, 0)))).await.unwrap();
        assert!(poll_once(duplicate.committed_in_time()).await.is_none());
        assert!(node.read(&partition, Offset(0), 1).await.unwrap().is_empty());

        assert_eq!(
            (original.committed().await.unwrap(), duplicate.committed().await.unwrap()),
            (Offset(0), Offset(0))
        );
        assert_eq!(node.log_end(&partition), Offset(1));
    });
}

#[test]
fn one_flush_serves_every_partition_that_is_waiting() {
    let disk = SimDisk::new(1);
    with_node(&disk, Config { default_partitions: 20, ..Config::default() }, async |node| {
        let topic = node.topic_or_create("readings").await.unwrap();
        until(|| node.store().is_settled()).await;
        let (before_bytes, mut waiting) = (disk.written_bytes(), Vec::new());
        for partition in topic.partitions() {
            waiting.push(node.append(partition, batch(b"21.5", None)).await.unwrap());
        }
        waiting[0].committed().await.unwrap();
        assert!(topic.partitions().iter().all(|partition| partition.high_watermark() == Offset(1)));
        assert_eq!(disk.written_bytes() - before_bytes, 4096);
    });
}

#[test]
fn sequences_follow_kafkas_rules() {
    with_node(&SimDisk::new(1), Config::default(), async |node| {
        let partition = partition(node).await;
        let send =
            async |epoch, sequence| store(node, &partition, batch(b"", Some((1, epoch, sequence)))).await;
        assert_eq!(send(1, i32::MAX).await.unwrap(), 0);
        for sequence in 0..5 {
            assert_eq!(send(1, sequence).await.unwrap(), i64::from(sequence) + 1);
        }
        assert_eq!(send(1, 0).await.unwrap(), 1);
        assert!(matches!(send(1, i32::MAX).await, Err(Error::OutOfOrder)));
        assert!(matches!(send(1, 6).await, Err(Error::OutOfOrder)));
        assert!(matches!(send(0, 5).await, Err(Error::StaleProducerEpoch)));
        assert!(matches!(send(2, 5).await, Err(Error::OutOfOrder)));
        assert_eq!(send(2, 0).await.unwrap(), 6);
    });
}

#[test]
fn producers_that_do_not_fit_in_memory_are_still_deduplicated_after_a_cut() {
    const PRODUCERS: i64 = 30_000;
    let disk = SimDisk::new(1);
    with_node(&disk, Config::default(), async |node| {
        let partition = partition(node).await;
        for id in 0..PRODUCERS - 1 {
            drop(node.append(&partition, batch(b"", Some((id, 0, 0)))).await.unwrap());
        }
        store(node, &partition, batch(b"", Some((PRODUCERS - 1, 0, 0)))).await.unwrap();
        assert!(node.producers_in_memory() < PRODUCERS as usize / 2);
    });
    disk.cut_power();
    with_node(&disk, Config::default(), async |node| {
        let partition = partition(node).await;
        for id in (0..PRODUCERS).step_by(997) {
            assert_eq!(store(node, &partition, batch(b"", Some((id, 0, 0)))).await.unwrap(), id);
        }
        assert_eq!(node.last_written(&partition, ProducerId(1)).await.unwrap().unwrap().0, 0);
    });
}

#[test]
fn a_failed_flush_acknowledges_nothing_and_stops_the_node() {
    let disk = SimDisk::new(1);
    with_node(&disk, Config::default(), async |node| {
        let partition = partition(node).await;
        disk.fail_next_flush_of("journal");
        for _ in 0..2 {
            assert!(matches!(store(node, &partition, batch(b"lost", None)).await, Err(Error::Storage(_))));
        }
        assert!(matches!(node.failed().await, Error::Storage(_)));
    });
    // The write is still in the cache, but will never reach the medium.
    with_node(&disk, Config::default(), async |node| {
        assert_eq!(partition(node).await.high_watermark(), Offset(0))
    });
}

#[test]
fn metadata_tables_and_producer_ids_survive_cuts_and_their_logs_stay_short() {
    let (disk, mut last_id, mut cluster_id) = (SimDisk::new(1), ProducerId(-1), None);
    for life in 0..3_u8 {
        with_node(&disk, Config::default(), async |node| {
            assert_eq!(*cluster_id.get_or_insert(node.cluster_id()), node.cluster_id());
            assert_eq!(partition(node).await.leader_epoch().unwrap(), LeaderEpoch(life.into()));
            assert_eq!(node.topics().len(), 1);
            let id = node.new_producer_id().await.unwrap();
            assert!(id > std::mem::replace(&mut last_id, id));

            let table = node.table("test").await.unwrap();
            assert_eq!(
                table.entries(),
                Vec::from_iter(life.checked_sub(1).map(|last| (vec![99], vec![last; 2_000])))
            );
            for step in 0..100_u8 {
                table
                    .write([
                        (vec![step], Some(vec![life; 2_000])),
                        (vec![step.checked_sub(1).unwrap_or(99)], None),
                    ])
                    .await
                    .unwrap();
                node.delete_topic(node.topic_or_create("passing").await.unwrap(), false).await.unwrap();
            }
            let lengths: Vec<_> = node
                .0
                .partitions
                .borrow()
                .values()
                .map(|each| each.high_watermark() - each.start())
                .collect();
            assert!(lengths.iter().all(|&records| records <= 130), "{lengths:?}");
        });
        disk.cut_power();
    }
}

#[test]
fn a_full_disk_refuses_producers_until_records_are_mirrored() {
    let disk = SimDisk::new(1);
    let config = Config { disk_bytes: Limits::MIN_DISK_BYTES, mirrored: true, ..Config::default() };
    with_node(&disk, config, async |node| {
        let (partition, table) = (partition(node).await, node.table("test").await.unwrap());
        let compacted =
            topic_with(node, "state", &[("cleanup.policy", "compact")]).await.partitions()[0].clone();
        store(node, &compacted, noise(500_000)).await.unwrap();
        compacted.set_mirrored(Offset(1));
        while store(node, &partition, noise(500_000)).await.is_ok() {}
        assert!((Limits::MIN_DISK_BYTES * 3 / 4..=Limits::MIN_DISK_BYTES).contains(&disk.used_bytes()));
        assert!(matches!(
            store(node, &partition, batch(b"first", Some((1, 0, 0)))).await,
            Err(Error::DiskFull)
        ));

        // What would empty it still works.
        assert_eq!(Batches::new(&node.read(&partition, Offset(0), 1).await.unwrap()).count(), 1);
        table.write([(b"position".to_vec(), Some(vec![1]))]).await.unwrap();
        assert!(matches!(node.delete_records(&partition, Offset(1), false), Err(Error::StillOwed(1))));
        assert!(matches!(
            node.delete_topic(node.topic("readings").unwrap(), false).await,
            Err(Error::StillOwed(_))
        ));

        partition.set_mirrored(Offset(20));
        until(|| partition.start() > Offset(0)).await;
        assert!(partition.start() <= Offset(20) && compacted.start() == Offset(0));
        assert!(matches!(
            store(node, &partition, batch(b"second", Some((1, 0, 1)))).await,
            Err(Error::OutOfOrder)
        ));
        store(node, &partition, batch(b"first", Some((1, 0, 0)))).await.unwrap();
    });
}

#[test]
fn a_topic_can_choose_to_drop_its_oldest_records() {
    for mirrored in [true, false] {
        let disk = SimDisk::new(1);
        with_node(
            &disk,
            Config { disk_bytes: Limits::MIN_DISK_BYTES, mirrored, ..Config::default() },
            async |node| {
                let partition =
                    topic_with(node, "lossy", &[("disk.full.policy", "drop-oldest")]).await.partitions()[0]
                        .clone();
                for _ in 0..150 {
                    store(node, &partition, noise(500_000)).await.unwrap();
                    assert!(disk.used_bytes() <= Limits::MIN_DISK_BYTES);
                }
                assert!(partition.start() > Offset(0));
                assert_eq!(node.store().dropped_records(partition.log()), partition.start().0 as u64);
            },
        );
    }
}

#[test]
fn a_backlog_leaves_the_reserve_to_priority_topics_and_dead_letters() {
    let disk = SimDisk::new(1);
    let config = Config { disk_bytes: Limits::MIN_DISK_BYTES, mirrored: true, ..Config::default() };
    with_node(&disk, config, async |node| {
        node.reserve_disk(12_000_000, |topic| topic == "alarms");
        let backlog = partition(node).await;
        let alarms =
            topic_with(node, "alarms", &[("disk.full.policy", "drop-oldest")]).await.partitions()[0].clone();
        while store(node, &backlog, noise(500_000)).await.is_ok() {}
        store(node, &node.room_for_dead_letter().await.unwrap().unwrap(), noise(500_000)).await.unwrap();
        for _ in 0..8 {
            store(node, &alarms, noise(500_000)).await.unwrap();
        }
        Timer::after(Duration::from_millis(50)).await;
        assert!(matches!(store(node, &backlog, noise(500_000)).await, Err(Error::DiskFull)));
        assert_eq!(node.disk_health().dropped_records, 0);
        for _ in 0..40 {
            store(node, &alarms, noise(500_000)).await.unwrap();
        }
        assert!(node.disk_health().dropped_records > 0 && disk.used_bytes() <= Limits::MIN_DISK_BYTES);
    });
}

#[test]
fn a_filesystem_that_another_program_fills_refuses_producers_and_recovers() {
    let disk = SimDisk::new(1);
    with_node(&disk, Config::default(), async |node| {
        let (partition, table) = (partition(node).await, node.table("test").await.unwrap());
        disk.set_capacity_bytes(disk.used_bytes());
        while store(node, &partition, noise(100_000)).await.is_ok() {}
        // Enough commits to go round the journal, which takes checkpoints.
        for step in 0..4_500_u32 {
            table.write([(b"position".to_vec(), Some(step.to_le_bytes().to_vec()))]).await.unwrap();
        }
        assert!(matches!(store(node, &partition, noise(100_000)).await, Err(Error::DiskFull)));
    });
    disk.cut_power();
    with_node(&disk, Config::default(), async |node| {
        let partition = partition(node).await;
        let stored = partition.high_watermark().0;
        disk.set_capacity_bytes(u64::MAX);
        Timer::after(Duration::from_millis(50)).await;
        assert_eq!(store(node, &partition, noise(100_000)).await.unwrap(), stored);
    });
}

#[test]
fn records_expire_by_running_time_unless_they_are_owed() {
    with_node(&SimDisk::new(1), Config { mirrored: true, ..Config::default() }, async |node| {
        let brief = topic_with(node, "brief", &[("retention.ms", "1")]).await.partitions()[0].clone();
        let usual = partition(node).await;
        // Their timestamps are from 1970.
        for partition in [&brief, &brief, &usual] {
            store(node, partition, batch(b"old", None)).await.unwrap();
            partition.set_mirrored(Offset(1));
        }
        until(|| brief.start() > Offset(0)).await;
        assert_eq!((brief.start(), usual.start()), (Offset(1), Offset(0)));
        assert!(matches!(node.read(&brief, Offset(0), 1).await, Err(Error::OffsetOutOfRange)));
    });
}

fn changes(pairs: &[(&str, Option<&str>)]) -> crate::SettingChanges {
    pairs.iter().map(|(name, value)| (name.to_string(), value.map(String::from))).collect()
}

#[test]
fn records_follow_changed_settings_and_new_partitions_last_through_a_restart() {
    let disk = SimDisk::new(1);
    let first_offset = async |node: &Node, partition: &Partition| {
        let batches = node.read(partition, partition.start(), 1 << 20).await.unwrap();
        Batches::new(&batches).find(|batch| batch.header().record_count > 0).unwrap().base_offset().0
    };
    with_node(&disk, Config::default(), async |node| {
        let topic = topic_with(node, "readings", &[("retention.ms", "-1"), ("segment.ms", "1")]).await;
        let held = &topic.partitions()[0];
        for value in [b"old", b"new"] {
            store(node, held, batch(value, None)).await.unwrap();
        }
        node.add_partitions(&topic, 3).await.unwrap();
        assert!(node.add_partitions(&topic, 3).await.is_err());
        store(node, &node.topic("readings").unwrap().partitions()[2], batch(b"third", None)).await.unwrap();

        assert!(node.alter_topic(&topic, changes(&[("cleanup.policy", Some("never"))])).await.is_err());
        node.alter_topic(&topic, changes(&[("cleanup.policy", Some("compact"))])).await.unwrap();
        for _ in 0..3_000 {
            if first_offset(node, held).await == 0 {
                Timer::after(Duration::from_millis(10)).await;
            }
        }
        assert_eq!(first_offset(node, held).await, 1);
        // Pinned, so that nothing expires before the restart.
        node.topic("readings").unwrap().partitions().iter().for_each(|it| it.set_mirrored(Offset(0)));
        let expiring = changes(&[("cleanup.policy", None), ("retention.ms", Some("1"))]);
        node.alter_topic(&topic, expiring).await.unwrap();
    });
    with_node(&disk, Config::default(), async |node| {
        let topic = node.topic("readings").unwrap();
        let ends: Vec<_> = topic.partitions().iter().map(|partition| partition.high_watermark().0).collect();
        assert_eq!(ends, [2, 0, 1]);
        until(|| topic.partitions().iter().all(|it| it.start() == it.high_watermark())).await;
    });
}

#[test]
fn the_latest_timestamp_is_that_of_a_record_that_can_be_read() {
    with_node(&SimDisk::new(1), Config::default(), async |node| {
        let partition = partition(node).await;
        let latest = async || node.find_latest(&partition).await.unwrap().map(|found| (found.0.0, found.1));
        assert_eq!(latest().await, None);
        let mut batch = BatchBuilder::new();
        [i64::MAX, 0, 70, 70, 69].into_iter().for_each(|time| batch.push(time, None, None, &[]));
        store(node, &partition, batch.finish(Codec::None, None)).await.unwrap();
        assert_eq!(latest().await, Some((0, i64::MAX)));
        node.delete_records(&partition, Offset(1), false).unwrap();
        assert_eq!(latest().await, Some((2, 70)));
    });
}

#[test]
fn an_idle_node_writes_nothing() {
    let disk = SimDisk::new(1);
    with_node(&disk, Config::default(), async |node| {
        store(node, &partition(node).await, batch(b"21.5", None)).await.unwrap();
        until(|| node.store().is_settled()).await;
        let before_bytes = disk.written_bytes();
        Timer::after(Duration::from_millis(2_100)).await;
        assert_eq!(disk.written_bytes(), before_bytes);
    });
}

/// Garbles the first place in `file` that holds `text`.
pub(crate) fn damage(disk: &SimDisk, file: &str, text: &[u8]) {
    let (file, mut bytes) = (disk.mount().open(file).unwrap(), vec![0; 1 << 20]);
    file.read_at(&mut bytes, 0).unwrap();
    file.write_at(b"?", bytes.windows(text.len()).position(|window| window == text).unwrap() as u64).unwrap();
    file.flush().unwrap();
}

#[test]
fn a_damaged_revocation_does_not_give_access_back() {
    let disk = SimDisk::new(1);
    with_node(&disk, Config::default(), async |node| {
        let table = node.access_table("keys").await.unwrap();
        table.write([(b"thief".to_vec(), Some(b"secret".to_vec()))]).await.unwrap();
        until(|| node.store().is_settled()).await;
        table.write([(b"thief".to_vec(), None), (b"marker".to_vec(), None)]).await.unwrap();
        table.write([(b"later".to_vec(), Some(b"secret".to_vec()))]).await.unwrap();
    });
    damage(&disk, "journal", b"marker");
    with_node(&disk, Config::default(), async |node| {
        assert_eq!(node.access_table("keys").await.unwrap().keys(|_| true), [b"later"]);
    });
}

#[test]
fn a_topic_outlives_damage_to_the_commit_that_made_it() {
    let disk = SimDisk::new(1);
    with_node(&disk, Config::default(), async |node| {
        store(node, &partition(node).await, batch(b"21.5", None)).await.unwrap();
        until(|| node.store().is_settled()).await;
    });
    damage(&disk, "journal", b"readings");
    with_node(&disk, Config::default(), async |node| {
        assert_eq!(node.topic("readings").unwrap().partitions()[0].high_watermark(), Offset(1));
    });
}
