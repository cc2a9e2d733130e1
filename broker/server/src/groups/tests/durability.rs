use std::rc::Rc;

use dormouse_base::Memory;
use dormouse_node::{Config, Node, Topic, TopicSettings};
use dormouse_records::{BatchBuilder, Codec};
use dormouse_storage::SimDisk;
use kafka_protocol::ResponseError as Code;
use smol::LocalExecutor;
use smol::future::{yield_now, zip};

use super::Host;
use super::classic::join_request;
use crate::groups::{Client, Committed, Committer, Coordinator, Groups, ledger};

const OUTSIDER: Committer = Committer { member: "", instance: None, epoch: -1, version: 8 };
const PARTITIONS: [i32; 2] = [0, 19];
const DAY_MS: u64 = 86_400_000;

/// Runs a node with a topic of two pages of partitions.
fn with_groups<T>(disk: &SimDisk, test: impl AsyncFnOnce(&Node, Rc<Coordinator>, Topic) -> T) -> T {
    let executor = LocalExecutor::new();
    smol::block_on(executor.run(async {
        let config = Config { memory: Memory::new(Memory::MIN_BYTES), ..Config::default() };
        let node = Node::open(disk.mount(), config, &executor).await.unwrap();
        node.create_topic("readings", 20, TopicSettings::default()).await.ok();
        let groups = Groups::new(&node);
        let _running = executor.spawn(groups.clone().run());
        let outcome = test(&node, groups.coordinator().await.unwrap(), node.topic("readings").unwrap()).await;
        node.stop().await.ok();
        outcome
    }))
}

/// Commits one offset for a partition in each page.
async fn commit(
    coordinator: &Coordinator,
    group: &str,
    topic: &Topic,
    offset: i64,
    note: usize,
) -> Result<(), Code> {
    let committed = Committed { offset, leader_epoch: -1, metadata: "x".repeat(note) };
    let offsets = PARTITIONS.map(|index| ((topic.id(), index), committed.clone()));
    coordinator.commit(group, OUTSIDER, &offsets.into(), None)?;
    coordinator.settled().await
}

#[test]
fn a_power_cut_keeps_each_acknowledged_commit_whole_and_none_is_ahead_of_the_log() {
    for seed in 0..12 {
        let (disk, mut random) = (SimDisk::new(seed), fastrand::Rng::with_seed(seed));
        let mut acknowledged = [None; 2];
        for _ in 0..6 {
            with_groups(&disk, async |node, coordinator, topic| {
                let partition = &topic.partitions()[0];
                for (group, acknowledged) in ["a", "b"].iter().zip(acknowledged) {
                    let [first, second] =
                        PARTITIONS.map(|at| coordinator.offset(group, (topic.id(), at)).map(|it| it.offset));
                    assert_eq!(first, second, "seed {seed}: a commit was torn");
                    assert!(
                        (acknowledged..=Some(partition.high_watermark().0)).contains(&first),
                        "seed {seed}"
                    );
                }
                disk.fail_after(random.u64(..120));
                loop {
                    let mut batch = BatchBuilder::new();
                    batch.push(0, None, Some(b"21.5"), &[]);
                    // Even a commit of records that have not been flushed cannot outlast them.
                    let Ok(_unflushed) = node.append(partition, batch.finish(Codec::None, None)).await else {
                        break;
                    };
                    let end = node.log_end(partition).0;
                    // Long notes make the table rewrite itself.
                    let both = zip(
                        commit(&coordinator, "a", &topic, end, 0),
                        commit(&coordinator, "b", &topic, end, 2000),
                    );
                    let outcomes = <[_; 2]>::from(both.await);
                    for (acknowledged, outcome) in acknowledged.iter_mut().zip(outcomes) {
                        *acknowledged = outcome.map_or(*acknowledged, |()| Some(end));
                    }
                    if outcomes != [Ok(()); 2] {
                        break;
                    }
                }
            });
            disk.cut_power();
        }
        assert!(acknowledged[0].is_some(), "seed {seed} committed nothing");
    }
}

#[test]
fn looking_makes_no_table_and_an_unchanged_commit_writes_nothing() {
    let disk = SimDisk::new(1);
    with_groups(&disk, async |node, coordinator, topic| {
        assert!(coordinator.offsets("a").is_empty() && coordinator.settled().await.is_ok());
        assert!(!node.has_table(ledger::TABLE));
        commit(&coordinator, "a", &topic, 1, 0).await.unwrap();
    });
    with_groups(&disk, async |_, coordinator, topic| {
        let is_written = async |offset| {
            let mut committed = Box::pin(commit(&coordinator, "a", &topic, offset, 0));
            smol::future::poll_once(&mut committed).await.is_none()
        };
        assert_eq!((is_written(1).await, is_written(2).await), (false, true));
        // The same again must wait for that flush, though it adds nothing to it.
        assert!(is_written(2).await);
    });
}

#[test]
fn offsets_go_with_their_topic_and_their_memory_comes_back() {
    with_groups(&SimDisk::new(1), async |node, coordinator, topic| {
        let pool = &node.memory().sessions;
        let (free_bytes, mut count) = (pool.free_bytes(), 0);
        while commit(&coordinator, &format!("group-{count}"), &topic, 1, 4096).await.is_ok() {
            count += 1;
        }
        assert!(count > 100 && (free_bytes / 2..free_bytes * 6 / 10).contains(&pool.free_bytes()), "{count}");
        commit(&coordinator, "group-0", &topic, 2, 4096).await.unwrap();

        node.delete_topic(topic, false).await.unwrap();
        while !coordinator.offsets("group-0").is_empty() {
            yield_now().await;
        }
        let names: Vec<_> = coordinator.groups().keys().cloned().collect();
        names.iter().for_each(|name| coordinator.delete(name).unwrap());
        coordinator.settled().await.unwrap();
        assert_eq!(pool.free_bytes(), free_bytes);
    });
}

#[test]
fn a_member_can_grow_when_groups_or_connections_have_taken_all_else() {
    for are_groups_many in [false, true] {
        with_groups(&SimDisk::new(1), async |node, coordinator, topic| {
            let join = |id: &str, bytes: usize| {
                let mut request = join_request(&id.to_owned().into(), &["range"]);
                request.protocols[0].metadata = vec![0; bytes].into();
                let joined = coordinator
                    .update("a", |it, context| it.classic()?.join(context, &request, 3, Client::default()));
                joined.unwrap().map(|answer| answer.try_recv().unwrap().member_id)
            };
            coordinator.create("a").unwrap();
            let (id, pool, mut count) = (join("", 0).unwrap(), &node.memory().sessions, 0);
            while are_groups_many && commit(&coordinator, &count.to_string(), &topic, 1, 4096).await.is_ok() {
                count += 1;
            }
            let _connections = pool.try_take(pool.free_bytes()).unwrap();
            assert_eq!(join("", 20_000), Err(Code::CoordinatorNotAvailable));
            assert_eq!(join(&id, 20_000), Ok(id));
        });
    }
}

#[test]
fn small_commits_to_large_pages_do_not_pile_up() {
    with_groups(&SimDisk::new(1), async |_, coordinator, topic| {
        commit(&coordinator, "a", &topic, 0, 4096).await.unwrap();
        let before = coordinator.ledger.bytes();
        for offset in 1..200 {
            coordinator.ledger.room().await.unwrap();
            let committed = Committed { offset, leader_epoch: -1, metadata: "x".repeat(4096) };
            coordinator.commit("a", OUTSIDER, &[((topic.id(), 0), committed)].into(), None).unwrap();
            assert!(coordinator.ledger.bytes() < before + (400 << 10));
        }
    });
}

#[test]
fn committing_or_deleting_an_offset_leaves_its_neighbours_alone() {
    with_groups(&SimDisk::new(1), async |_, coordinator, topic| {
        let (mut random, mut model) = (fastrand::Rng::with_seed(1), std::collections::BTreeMap::new());
        for offset in 0..300 {
            let partitions = [(); 3].map(|()| (topic.id(), random.i32(0..20)));
            if random.bool() {
                let committed = Committed { offset, leader_epoch: 1, metadata: offset.to_string() };
                let offsets = partitions.map(|partition| (partition, committed.clone())).into();
                coordinator.commit("a", OUTSIDER, &offsets, None).unwrap();
                model.extend(offsets);
            } else {
                coordinator.delete_offsets("a", partitions.into());
                model.retain(|partition, _| !partitions.contains(partition));
            }
            // Some changes are in the table, some are being written, and some wait.
            yield_now().await;
            assert_eq!(coordinator.offsets("a"), model);
            assert_eq!(coordinator.offset("a", partitions[0]).as_ref(), model.get(&partitions[0]));
        }
    });
}

#[test]
fn an_unused_group_expires_by_running_time_and_never_early() {
    let commit = |host: &mut Host| {
        host.update(|group, context| {
            group.has_offsets = true;
            group.check_commit(context.now, OUTSIDER, &[]).unwrap();
        })
    };
    let mut host = Host::new();
    for _ in 0..10 * 24 {
        commit(&mut host);
        host.pass(DAY_MS / 24);
    }
    assert_eq!(host.stores, 10);
    let last_commit = host.now - DAY_MS / 24;
    assert_eq!(host.group.deadline(), last_commit + 7 * DAY_MS);
    for _ in 0..6 {
        host.pass(DAY_MS);
        host.restart();
        host.group.has_offsets = true;
    }
    assert!((7 * DAY_MS..=8 * DAY_MS).contains(&(host.group.deadline() - last_commit)));
    assert!(!host.group.expire(host.now) && host.group.expire(last_commit + 8 * DAY_MS));
    // Another node's running time says nothing about this one's.
    host.group.resume(2, 100 * DAY_MS);
    assert_eq!(host.group.deadline(), 107 * DAY_MS);
}
