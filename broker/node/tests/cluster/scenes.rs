//! One story each. Times are virtual, so they are exact whatever the machine is doing.

use std::rc::Rc;

use dormouse_base::time::now;
use dormouse_base::{NodeId, Offset};
use dormouse_harness::Value;
use dormouse_node::{Config, Error, Node, Replicas, TopicSettings};

use crate::clients::{Client, READINGS, batch, partition, records};
use crate::world::{World, ms, run, sleep};

/// Three nodes with a topic that each leads a partition of.
async fn three_nodes(world: &Rc<World>) -> Client {
    let client = Client { world: world.clone(), notes: Rc::default() };
    world.found(3).await;
    client.insist(async |node| node.create_topic(READINGS, 3, TopicSettings::default()).await).await;
    (0..3).for_each(|index| world.spawn(client.clone().insist_on(index, 0)).detach());
    sleep(1_000).await;
    client
}

impl Client {
    async fn insist_on(self, index: usize, number: u32) -> Offset {
        self.insist(async move |node| write(node, READINGS, index, number).await).await
    }
}

async fn write(node: Node, topic: &str, index: usize, number: u32) -> Result<Offset, Error> {
    node.append(&partition(&node, topic, index)?, batch(0, [Value { writer: 0, number }], None))
        .await?
        .committed()
        .await
}

async fn numbers(node: Node, topic: &str, index: usize) -> Result<Vec<u32>, Error> {
    let (partition, mut from, mut all) = (partition(&node, topic, index)?, Offset(0), Vec::new());
    while from < partition.high_watermark() {
        let (found, next) = records(&node.read(&partition, from, 1 << 20).await?, from);
        all.extend(found.iter().map(|(.., value)| value.number));
        from = next;
    }
    Ok(all)
}

/// Each partition's leader and epoch, as a node has them.
fn leaders(world: &World, id: i32) -> Vec<(Option<i32>, i32)> {
    let topic = world.node(id).unwrap().topic(READINGS).unwrap();
    topic
        .partitions()
        .iter()
        .map(|it| (it.leadership().leader.map(|node| node.0), it.leadership().epoch.0))
        .collect()
}

fn controller(world: &World) -> i32 {
    world.node(1).unwrap().cluster_report().controller.unwrap().0
}

#[test]
fn a_silent_leader_is_replaced_within_three_seconds_even_if_it_was_the_controller_and_leads_again_when_back()
{
    for seed in 0..6 {
        run(seed, async |world| {
            three_nodes(&world).await;
            sleep(fastrand::u64(..500)).await;
            let gone = controller(&world);
            let other = gone % 3 + 1;
            let index = leaders(&world, other).iter().position(|&(leader, _)| leader == Some(gone)).unwrap();
            let start = now();
            world.isolate(gone);
            let at_old = world.spawn({
                let world = world.clone();
                async move { world.on(gone, async move |node| write(node, READINGS, index, 1).await).await }
            });
            while world.on(other, async move |node| write(node, READINGS, index, 2).await).await.is_err() {}
            assert!(now() - start < ms(2_500), "{:?}", now() - start);
            assert!(at_old.await.is_err() && !world.node(gone).unwrap().is_serving());

            world.blocked.take();
            world.until("it led again", || leaders(&world, other)[index].0 == Some(gone)).await;
            sleep(100).await;
            assert_eq!(
                world.on(gone, async move |node| numbers(node, READINGS, index).await).await.unwrap(),
                [0, 2]
            );
        });
    }
}

#[test]
fn a_pause_of_a_second_and_a_slow_card_cause_no_election() {
    run(1, async |world| {
        let client = three_nodes(&world).await;
        (0..3).for_each(|index| world.spawn(client.clone().produce(1, index)).detach());
        let before = (leaders(&world, 1), controller(&world));
        for id in (1..=3).cycle().take(9) {
            world.machine(id).is_paused.set(true);
            sleep(1_000).await;
            world.machine(id).is_paused.set(false);
            sleep(fastrand::u64(500..1_000)).await;
        }
        for id in 1..=3 {
            world.machine(id).slowness.set(ms(4_000));
            sleep(20_000).await;
            world.machine(id).slowness.set(ms(6));
        }
        assert_eq!((leaders(&world, 1), controller(&world)), before);
        client.notes.is_ending.set(true);
    });
}

#[test]
fn a_clean_stop_hands_over_first() {
    run(1, async |world| {
        three_nodes(&world).await;
        let (stopped, start) = (controller(&world), now());
        let other = stopped % 3 + 1;
        world.stop(stopped).await;
        world.on(other, async |node| node.topic_or_create("another").await.map(drop)).await.unwrap();
        for index in 0..3 {
            world.on(other, async move |node| write(node, READINGS, index, 1).await).await.unwrap();
        }
        assert!(now() - start < ms(700), "{:?}", now() - start);
    });
}

#[test]
fn an_idle_cluster_writes_nothing() {
    run(1, async |world| {
        three_nodes(&world).await;
        sleep(15_000).await;
        let written = || [1, 2, 3].map(|id| world.machine(id).disk.borrow().written_bytes());
        let before = written();
        sleep(120_000).await;
        assert_eq!(written(), before);
    });
}

#[test]
fn a_lone_gateway_grows_into_a_cluster_and_can_then_be_destroyed() {
    run(1, async |world| {
        world.start(1);
        sleep(500).await;
        let lone = async |node: Node| {
            node.create_topic(READINGS, 3, TopicSettings::default()).await?;
            node.table("own").await?.write([(b"key".to_vec(), Some(b"value".to_vec()))]).await?;
            write(node.clone(), READINGS, 0, 7).await.map(|_| node.cluster_id())
        };
        let cluster_id = world.on(1, lone).await.unwrap();
        world.stop(1).await;
        world.found(3).await;
        world.wipe(1);

        let client = Client { world: world.clone(), notes: Rc::default() };
        client.clone().insist_on(0, 8).await;
        sleep(100).await;
        assert_eq!(client.insist(async |node| numbers(node, READINGS, 0).await).await, [7, 8]);
        let kept =
            client.insist(async |node| Ok((node.table("own").await?.get(b"key"), node.cluster_id()))).await;
        assert_eq!(kept, (Some(b"value".to_vec()), cluster_id));
    });
}

#[test]
fn a_wiped_node_cannot_make_a_majority() {
    run(1, async |world| {
        let client = three_nodes(&world).await;
        world.kill(3);
        client.clone().insist_on(0, 1).await;
        // Only node 1 has that record now, and the other two must not go on without it.
        world.kill(1);
        world.wipe(2);
        world.start(2);
        world.start(3);
        sleep(20_000).await;
        assert!([2, 3].iter().all(|&id| !world.node(id).unwrap().is_serving()));
        world.start(1);
        world.until("the cluster healed", || world.is_whole()).await;
        assert_eq!(world.on(2, async |node| numbers(node, READINGS, 0).await).await.unwrap(), [0, 1]);
    });
}

#[test]
fn a_node_with_the_data_of_another_cluster_is_refused() {
    run(1, async |world| {
        three_nodes(&world).await;
        world.wipe(3);
        world.start_with(3, |config| Config { peers: Default::default(), ..config });
        sleep(500).await;
        world.on(3, async |node| node.topic_or_create("its-own").await.map(drop)).await.unwrap();
        world.stop(3).await;
        world.start(3);
        sleep(10_000).await;
        let report = world.node(1).unwrap().cluster_report();
        assert_eq!(report.nodes[2].state, "down");
        assert!(report.nodes[2].trouble.as_ref().unwrap().contains("another cluster"));
        assert!(
            world.node(1).unwrap().topic("its-own").is_none()
                && world.node(3).unwrap().topic(READINGS).is_none()
        );
    });
}

#[test]
fn too_few_replicas_refuse_records_and_only_a_person_elects_one_that_is_behind() {
    run(1, async |world| {
        let client = three_nodes(&world).await;
        let on = |nodes: [i32; 2]| Replicas::Assigned(vec![nodes.map(NodeId).into()]);
        let mut bold = TopicSettings::default();
        bold.set("min.insync.replicas", "1").unwrap();
        client
            .insist(async move |node| {
                node.create_topic_on("wary", 1, on([1, 2]), TopicSettings::default()).await
            })
            .await;
        client.insist(async move |node| node.create_topic_on("bold", 1, on([1, 2]), bold).await).await;
        client.insist(async |node| write(node, "bold", 0, 1).await).await;
        world.kill(2);
        client.insist(async |node| write(node, "bold", 0, 2).await).await;
        let refused = world.on(1, async |node| write(node, "wary", 0, 1).await).await;
        assert!(matches!(refused, Err(Error::TooFewReplicas { is_stored: false })), "{refused:?}");

        world.kill(1);
        world.start(2);
        sleep(10_000).await;
        assert!(world.on(2, async |node| write(node, "bold", 0, 3).await).await.is_err());
        world.on(3, async |node| node.elect_unclean(&[partition(&node, "bold", 0)?]).await).await.unwrap();
        let offset = client.insist(async |node| write(node, "bold", 0, 4).await).await;
        assert!(offset > Offset(1), "offset 1 was promised to another record");
        assert_eq!(world.on(2, async |node| numbers(node, "bold", 0).await).await.unwrap(), [1, 4]);
        world.start(1);
        world.until("the cluster healed", || world.is_whole()).await;
        assert_eq!(world.on(1, async |node| numbers(node, "bold", 0).await).await.unwrap(), [1, 4]);
    });
}

#[test]
fn what_is_left_of_a_cluster_can_be_salvaged_and_grown_again() {
    run(1, async |world| {
        three_nodes(&world).await;
        (1..=3).for_each(|id| if id == 2 { world.cut_power(id) } else { world.wipe(id) });
        world.start_with(2, |config| Config { salvage: true, ..config });
        sleep(500).await;
        world.stop(2).await;
        world.found(3).await;
        for index in 0..3 {
            assert_eq!(
                world.on(1, async move |node| numbers(node, READINGS, index).await).await.unwrap(),
                [0]
            );
        }
    });
}

#[test]
fn damage_that_nobody_reads_is_found_and_mended() {
    run(1, async |world| {
        let client = three_nodes(&world).await;
        for number in 1..200 {
            client.clone().insist_on(0, number).await;
        }
        sleep(15_000).await;
        (0..20).for_each(|_| world.damage(2, ".segment"));
        sleep(620_000).await;
        world.stop(2).await;
        world.start_with(2, |config| Config { salvage: true, ..config });
        sleep(500).await;
        let held = world.on(2, async |node| numbers(node, READINGS, 0).await).await.unwrap();
        assert_eq!(held, Vec::from_iter(0..200));
    });
}
