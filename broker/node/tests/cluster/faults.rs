//! Clients under random faults, and then a look at every replica's disk.

use std::collections::BTreeMap;
use std::rc::Rc;

use dormouse_base::time::within;
use dormouse_base::{NodeId, Offset};
use dormouse_harness::Value;
use dormouse_node::{Config, Error, Node, TopicSettings};

use crate::clients::{Client, Notes, PARTITIONS, READINGS, STATE, log_of, partition, records};
use crate::world::{World, ms, sleep};

/// How often each kind of fault has struck.
pub type Counts = BTreeMap<&'static str, u64>;

/// Each partition's records, with [`STATE`]'s last.
type Contents = Vec<Option<Vec<(i64, u8, Value)>>>;

struct Nemesis {
    client: Client,
    counts: Counts,
    /// Latent damage and one more loss still leave a replica, but a third might not.
    losses_left: u8,
}

pub async fn story(world: Rc<World>) -> Result<Counts, String> {
    let client = Client { world: world.clone(), notes: Rc::new(Notes::default()) };
    let starts_alone = fastrand::u8(..5) == 0;
    world.found(if starts_alone { 1 } else { 3 }).await;
    client.insist(async |node| node.create_topic(READINGS, PARTITIONS, TopicSettings::default()).await).await;
    let mut compacted = TopicSettings::default();
    compacted.set("cleanup.policy", "compact").and(compacted.set("max.compaction.lag.ms", "2000")).unwrap();
    client.insist(async move |node| node.create_topic(STATE, 1, compacted).await).await;

    let mut tasks = vec![world.spawn(client.clone().keep_state(99)), world.spawn(client.clone().share())];
    for (index, writer) in (0..PARTITIONS).zip(0..) {
        tasks.push(world.spawn(client.clone().produce(writer, index)));
        tasks.push(world.spawn(client.clone().be_a_device(10 + writer, index)));
        tasks.push(world.spawn(client.clone().consume(index)));
    }
    tasks.extend((1..=5).map(|id| world.spawn(client.clone().coordinate(id))));

    let mut nemesis = Nemesis { client: client.clone(), counts: Counts::new(), losses_left: 2 };
    if starts_alone {
        sleep(fastrand::u64(..3_000)).await;
        nemesis.add_node(2).await;
        nemesis.add_node(3).await;
    }
    for _ in 0..fastrand::usize(4..10) {
        sleep(fastrand::u64(..2_500)).await;
        nemesis.strike().await;
    }
    nemesis.heal();
    world.until("the cluster healed", || world.is_whole()).await;
    let counts = || client.notes.histories.each_ref().map(|history| history.borrow().acknowledged_count());
    let before = counts();
    world.until("writes resumed", || counts().iter().zip(before).all(|(&now, before)| now > before)).await;
    client.notes.is_ending.set(true);
    within(ms(60_000), async {
        for task in tasks {
            task.await;
        }
    })
    .await
    .ok_or("a client never finished")?;
    verify(&client).await?;
    nemesis.counts.insert("records", counts().iter().sum::<usize>() as u64);
    Ok(nemesis.counts)
}

impl Nemesis {
    async fn strike(&mut self) {
        let world = self.client.world.clone();
        let all: Vec<_> = world.peers.borrow().iter().copied().collect();
        let (id, other) = (all[fastrand::usize(..all.len())], all[fastrand::usize(..all.len())]);
        let kind = fastrand::u8(..22);
        let loses_data = (16..20).contains(&kind) && self.losses_left > 0;
        if loses_data || kind >= 20 {
            self.losses_left -= u8::from(loses_data);
            self.heal();
            world.until("the cluster healed", || world.is_whole()).await;
        }
        let name = match kind {
            0 => {
                world.kill(id);
                "kill"
            }
            1 | 2 => {
                world.machine(id).disk.borrow().fail_after(fastrand::u64(..12));
                sleep(fastrand::u64(..200)).await;
                world.cut_power(id);
                "power cut"
            }
            3 => {
                all.iter().for_each(|&id| world.machine(id).disk.borrow().fail_after(fastrand::u64(..12)));
                sleep(fastrand::u64(..200)).await;
                all.iter().for_each(|&id| world.cut_power(id));
                all.iter().filter(|_| fastrand::u8(..4) > 0).for_each(|&id| world.start(id));
                "power cut of all"
            }
            4 => {
                world.stop(id).await;
                "clean stop"
            }
            5 => {
                world.machine(id).is_paused.set(true);
                "pause"
            }
            6 | 7 => {
                world.isolate(id);
                "isolation"
            }
            8 => {
                world.blocked.borrow_mut().extend([(id, other), (other, id)]);
                "broken link"
            }
            9 => {
                let way = |&other: &i32| if id < other { (id, other) } else { (other, id) };
                world.blocked.borrow_mut().extend(all.iter().map(way));
                "one-way partition"
            }
            10 => {
                world.machine(id).slowness.set(ms(fastrand::u64(50..3_000)));
                "slow card"
            }
            16 | 17 if loses_data => {
                world.wipe(id);
                world.start(id);
                "wipe"
            }
            18 if loses_data => {
                world.cut_power(id);
                (0..3).for_each(|_| world.damage(id, "journal"));
                world.start(id);
                "damaged journal"
            }
            19 if loses_data => {
                (0..3).for_each(|_| world.damage(id, ".segment"));
                "damaged segments"
            }
            20 if all.len() == 3 => {
                self.add_node((1..=5).find(|id| !all.contains(id)).unwrap()).await;
                self.client.insist(async |node| node.rebalance().await).await;
                "new node"
            }
            20 | 21 if all.len() == 4 => {
                self.remove_node(id).await;
                "removed node"
            }
            _ => {
                self.heal();
                "healing"
            }
        };
        log::info!("-- {name}: node {id}, and {other}");
        *self.counts.entry(name).or_default() += 1;
    }

    async fn add_node(&self, id: i32) {
        let world = &self.client.world;
        self.client.insist(async move |node| node.add_node(NodeId(id), id.to_string()).await).await;
        world.peers.borrow_mut().insert(id);
        world.start(id);
    }

    async fn remove_node(&self, id: i32) {
        let world = &self.client.world;
        self.client.insist(async move |node| node.remove_node(NodeId(id)).await).await;
        if fastrand::bool() {
            world.kill(id);
        }
        world.peers.borrow_mut().remove(&id);
        world.until("the node was gone", || world.is_whole()).await;
        world.wipe(id);
    }

    fn heal(&self) {
        let world = &self.client.world;
        world.blocked.take();
        for id in world.peers.borrow().clone() {
            world.machine(id).is_paused.set(false);
            world.machine(id).slowness.set(ms(6));
            world.start(id);
        }
    }
}

async fn verify(client: &Client) -> Result<(), String> {
    let Client { world, notes } = client;
    let all: Vec<_> = world.peers.borrow().iter().copied().collect();
    // A write that a slow card began may not have ended.
    sleep(3_000).await;
    world.until("the cluster was whole", || world.is_whole()).await;
    for &id in &all {
        let table =
            world.on(id, async |node| node.access_table("shared").await.map(|table| table.entries())).await;
        let table: BTreeMap<_, _> = table.map_err(|error| error.to_string())?.into_iter().collect();
        if notes
            .shared
            .borrow()
            .iter()
            .any(|(&key, value)| table.get(&[key][..]) != Some(&value.to_le_bytes().into()))
        {
            return Err(format!("node {id} has lost part of the shared table"));
        }
    }
    // Reading is what finds damage, and mending follows.
    for &id in &all {
        world.until("the cluster was whole", || world.is_whole()).await;
        world.on(id, read_own_copies).await.map_err(|error| error.to_string())?;
    }
    sleep(5_000).await;
    let holds = |id, topic, index| {
        world.node(id).is_some_and(|node| {
            partition(&node, topic, index).unwrap().leadership().replicas.contains(&NodeId(id))
        })
    };
    let held: Vec<Vec<_>> =
        all.iter().map(|&id| places().map(|(topic, index)| holds(id, topic, index)).collect()).collect();
    all.iter().for_each(|&id| world.kill(id));

    let mut copies = Vec::new();
    for (&id, held) in all.iter().zip(held) {
        world.start_with(id, |config| Config { salvage: true, ..config });
        world.until("a node was salvaged", || world.node(id).is_some()).await;
        let contents = world.on(id, read_own_copies).await.map_err(|error| error.to_string())?;
        let contents: Contents =
            contents.into_iter().zip(held).map(|(it, is_held)| it.filter(|_| is_held)).collect();
        if let Some(records) = &contents[PARTITIONS] {
            let latest: BTreeMap<_, _> = records.iter().map(|&(_, key, value)| (key, value.number)).collect();
            if notes.state.borrow().iter().any(|(key, number)| latest.get(key) != Some(number)) {
                return Err(format!("node {id} has {latest:?}, not {:?}", notes.state));
            }
            let sleepers = notes.sleepers.borrow().clone();
            for (batch, offset) in sleepers {
                let resend = async |node: Node| {
                    node.append(&partition(&node, STATE, 0)?, batch).await?.committed().await
                };
                if world.on(id, resend).await.ok() != Some(offset) {
                    return Err(format!("node {id} does not know who wrote offset {offset}"));
                }
            }
        }
        copies.push(contents);
        world.kill(id);
    }
    for (index, history) in notes.histories.iter().enumerate() {
        let replicas: Vec<_> =
            copies.iter().filter_map(|contents| contents[index].as_deref().map(log_of)).collect();
        assert_eq!(replicas.len(), 3);
        history.borrow().check(&replicas).map_err(|anomaly| format!("partition {index}: {anomaly}"))?;
    }
    Ok(())
}

fn places() -> impl Iterator<Item = (&'static str, usize)> {
    (0..PARTITIONS).map(|index| (READINGS, index)).chain([(STATE, 0)])
}

async fn read_own_copies(node: Node) -> Result<Contents, Error> {
    let mut contents = Vec::new();
    for (topic, index) in places() {
        let partition = partition(&node, topic, index)?;
        let (mut all, mut from): (_, Offset) = (Vec::new(), partition.start());
        while from < partition.high_watermark() {
            let (found, next) = records(&node.read(&partition, from, 64 << 10).await?, from);
            all.extend(found);
            from = next;
        }
        contents.push(Some(all));
    }
    Ok(contents)
}
