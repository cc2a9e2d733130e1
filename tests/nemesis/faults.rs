//! Chooses the faults, and causes them.

use std::collections::BTreeMap;
use std::fmt;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use crate::card::Card;
use crate::cluster::Cluster;
use crate::log::note;
use crate::network::{self, NODES};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    /// A node loses its peers, and keeps its clients and the centre.
    Isolate,
    /// A node loses everybody.
    Unplug,
    /// Two nodes lose each other, and both keep the third.
    Split,
    /// A node's packets, or only its calls, do not reach one or both peers, or theirs do not reach it.
    OneWay,
    Pause,
    ClockJump,
    Kill,
    Stop,
    PowerCut,
    /// A power cut of all nodes at once.
    Blackout,
    Wipe,
    Damage,
}

use Fault::*;

const FAULTS: [Fault; 12] =
    [Isolate, Unplug, Split, OneWay, Pause, ClockJump, Kill, Stop, PowerCut, Blackout, Wipe, Damage];
const CLOCK_ERRORS_S: [i64; 5] = [0, 5, 3_600, 30 * 86_400, 10 * 365 * 86_400];

pub struct Nemesis {
    random: Rng,
    /// Faults are dealt like cards, so that even a short run has each kind.
    deck: Vec<Fault>,
    caused: BTreeMap<Fault, usize>,
    healings: usize,
}

impl Nemesis {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), deck: Vec::new(), caused: BTreeMap::new(), healings: 0 }
    }

    pub fn has_caused_each_kind(&self) -> bool {
        self.caused.len() == FAULTS.len()
    }

    /// Causes up to four faults, each on top of those before, and then heals them.
    pub fn strike(&mut self, cluster: &mut Cluster) {
        for place in 0..self.random.usize(1..=4) {
            if self.deck.is_empty() {
                self.deck.extend(FAULTS);
                self.random.shuffle(&mut self.deck);
            }
            // Only a whole cluster promises to survive the loss of a node's data.
            let Some(fault) = self.deck.pop_if(|fault| place == 0 || !matches!(fault, Wipe | Damage)) else {
                break;
            };
            self.cause(fault, cluster);
            *self.caused.entry(fault).or_default() += 1;
            // Half end before or during the failover that they start.
            let longest_ms = if self.random.bool() { 1_500 } else { 7_000 };
            sleep(Duration::from_millis(self.random.u64(..longest_ms)));
            cluster.assert_none_has_crashed();
        }
        cluster.heal();
        self.healings += 1;
    }

    fn cause(&mut self, fault: Fault, cluster: &mut Cluster) {
        // A fork, so that what the files happen to be does not change the later faults.
        let (mut random, mut nodes) = (self.random.fork(), NODES);
        random.shuffle(&mut nodes);
        let [mut victim, second, third] = nodes;
        if matches!(fault, Wipe | Damage) {
            cluster.wait_until_whole();
            victim = cluster.scarred.filter(|_| fault == Damage).unwrap_or(victim);
        }
        note("nemesis", format_args!("{fault:?}, at node {victim}"));
        match fault {
            Isolate => [second, third].into_iter().for_each(|peer| split(victim, peer)),
            Unplug => network::unplug(victim),
            Split => split(victim, second),
            OneWay => {
                let (is_outward, is_calls) = (random.bool(), random.bool());
                for &peer in &nodes[1..random.usize(2..=3)] {
                    let (from, to) = if is_outward { (victim, peer) } else { (peer, victim) };
                    let (what, block): (_, fn(_, _)) = if is_calls {
                        ("calls", network::drop_calls)
                    } else {
                        ("packets", network::drop_packets)
                    };
                    note("nemesis", format_args!("dropping {what} from node {from} to node {to}"));
                    block(from, to);
                }
            }
            Pause => cluster.node(victim).pause(),
            ClockJump => {
                let seconds = random.choice(CLOCK_ERRORS_S).unwrap() * if random.bool() { 1 } else { -1 };
                note("nemesis", format_args!("its clock is off by {seconds} s"));
                cluster.node(victim).set_clock_error(seconds);
            }
            Kill => cluster.node(victim).kill(),
            Stop => cluster.node(victim).stop(),
            PowerCut => cut_power(cluster, &[victim]),
            Blackout => cut_power(cluster, &NODES),
            Wipe => {
                cluster.scarred.take_if(|scarred| *scarred == victim);
                cluster.node(victim).kill();
                cluster.node(victim).card.wipe();
            }
            Damage => {
                cluster.scarred = Some(victim);
                let node = cluster.node(victim);
                if random.bool() {
                    node.kill()
                } else {
                    node.stop()
                }
                note("nemesis", node.card.damage(&mut random));
            }
        }
        // So that the next fault can also meet a node that is recovering.
        if matches!(fault, Kill | Stop | Wipe | Damage) && random.bool() {
            note("nemesis", format_args!("starting node {victim}"));
            cluster.node(victim).run();
        }
    }
}

fn split(one: usize, other: usize) {
    note("nemesis", format_args!("nodes {one} and {other} lose each other"));
    network::drop_packets(one, other);
    network::drop_packets(other, one);
}

/// The nodes are unplugged before they are killed, since a machine that loses power closes no connection.
fn cut_power(cluster: &mut Cluster, victims: &[usize]) {
    Card::cut_power(cluster.nodes.iter().filter(|node| victims.contains(&node.id)).map(|node| &node.card));
    for &victim in victims {
        network::unplug(victim);
        cluster.node(victim).kill();
    }
    victims.iter().for_each(|&victim| cluster.node(victim).card.restore_power());
}

impl fmt::Display for Nemesis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: usize = self.caused.values().sum();
        write!(f, "{} healings of {total} faults: {:?}", self.healings, self.caused)
    }
}
