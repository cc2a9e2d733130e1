//! Seeded runs over links that lose, repeat, reorder and damage frames, through resets of both ends.

use std::collections::{BTreeSet, VecDeque};

use dormouse_client::{Keyed, NoKey};
use fastrand::Rng;

use super::*;

const STEPS: usize = 1500;
/// Steps with no faults and no new readings, in which every queue must empty.
const CALM_STEPS: usize = 100_000;

/// Frames on their way, each with the number of the link that carries it.
#[derive(Default)]
struct Air(VecDeque<(usize, Vec<u8>)>);

impl Air {
    fn take(&mut self, random: &mut Rng, calm: bool) -> Option<(usize, Vec<u8>)> {
        let (link, mut bytes) = self.0.pop_front()?;
        let anywhere = random.usize(..=self.0.len());
        match random.u8(..24) {
            _ if calm => {}
            0 | 1 => return None,
            2 | 3 => self.0.insert(anywhere, (link, bytes.clone())),
            4 => {
                self.0.insert(anywhere, (link, bytes));
                return None;
            }
            5 => *random.choice(bytes.iter_mut())? = random.u8(..),
            6 => bytes.truncate(random.usize(..=bytes.len())),
            _ => {}
        }
        Some((link, bytes))
    }
}

type Small<K> = Session<'static, Reading, 128, 136, K>;
/// Starts the device of this name for the time of this number.
type Boot<K> = fn(&'static str, u32) -> Small<K>;

const PLAIN: Boot<NoKey> = |name, boot| Session::new(name, TOPIC, boot);
const SEALED: Boot<Keyed> = |name, boot| PLAIN(name, 0).with_key(&KEY, boot.into());

struct Device<K> {
    name: &'static str,
    boot: Boot<K>,
    session: Small<K>,
    boots: u32,
    /// The gateway's ends of its last few connections, all still alive, and which one it uses.
    links: [Link; 3],
    link: usize,
    up: Air,
    down: Air,
    /// Everything that was ever sent either way, to be replayed long after.
    history: Vec<(bool, (usize, Vec<u8>))>,
    next_count: u32,
    acknowledged: BTreeSet<u32>,
}

impl<K: Protection> Device<K> {
    fn new(name: &'static str, boot: Boot<K>, gateway: &Gateway) -> Self {
        Self {
            name,
            boot,
            session: boot(name, 0),
            boots: 0,
            links: std::array::from_fn(|_| gateway.link()),
            link: 0,
            up: Air::default(),
            down: Air::default(),
            history: Vec::new(),
            next_count: 0,
            acknowledged: BTreeSet::new(),
        }
    }

    fn misbehave(&mut self, random: &mut Rng) {
        match random.u8(..200) {
            0 => {
                self.boots += 1;
                self.session = (self.boot)(self.name, self.boots);
            }
            1..4 => {
                self.link = random.usize(..self.links.len());
                self.session.link_lost();
            }
            4..10 => {
                if let Some((is_up, frames)) = random.choice(&self.history).cloned() {
                    if is_up { &mut self.up } else { &mut self.down }.0.push_back(frames);
                }
            }
            10..100 => {
                let reading = Reading { count: self.next_count, whole: random.u8(..8) > 0 };
                self.next_count += u32::from(self.session.queue_at(&reading, 0).is_ok());
            }
            _ => {}
        }
    }

    fn step(&mut self, gateway: &Gateway, random: &mut Rng, now_ms: u64, calm: bool) {
        if !calm {
            self.misbehave(random);
        }
        match random.u8(..7) {
            0 => {
                while let Some(bytes) = self.session.transmit(now_ms) {
                    self.up.0.push_back((self.link, bytes.to_vec()));
                    self.history.push((true, (self.link, bytes.to_vec())));
                }
            }
            1 | 2 => {
                if let Some((link, bytes)) = self.up.take(random, calm) {
                    gateway.receive(&mut self.links[link], &bytes);
                }
            }
            3 | 4 => {
                let link = if random.bool() { self.link } else { random.usize(..self.links.len()) };
                let reply = gateway.reply(&mut self.links[link]);
                if !reply.is_empty() {
                    self.down.0.push_back((link, reply.clone()));
                    self.history.push((false, (link, reply)));
                }
            }
            _ => {
                let oldest = self.next_count - self.session.unacknowledged();
                if let Some((_, bytes)) = self.down.take(random, calm) {
                    self.session.receive(&bytes, now_ms).unwrap();
                }
                assert_eq!(self.session.take_in_doubt(), 0, "this gateway always knows what it stored");
                self.acknowledged.extend(oldest..self.next_count - self.session.unacknowledged());
            }
        }
    }
}

/// Returns how many readings were acknowledged, or what broke the promise.
fn run(seed: u64) -> Result<usize, String> {
    let mut random = Rng::with_seed(seed);
    let mut gateway =
        Gateway::start(SimDisk::new(seed), Config { default_partitions: 2, ..Gateway::config() });
    gateway.set_key("b", Some(KEY));
    let (mut plain, mut sealed) = (Device::new("a", PLAIN, &gateway), Device::new("b", SEALED, &gateway));
    let mut now_ms = 0;
    for step in 0.. {
        let calm = step >= STEPS;
        if calm && plain.session.unacknowledged() + sealed.session.unacknowledged() == 0 {
            break;
        }
        assert!(step < STEPS + CALM_STEPS, "seed {seed}: a healed link makes no progress");
        now_ms += random.u64(..200);
        if !calm && random.usize(..STEPS / 2) == 0 {
            gateway.cut_power();
            plain.links.iter_mut().chain(&mut sealed.links).for_each(|link| *link = gateway.link());
        }
        plain.step(&gateway, &mut random, now_ms, calm);
        sealed.step(&gateway, &mut random, now_ms, calm);
    }
    gateway.cut_power();
    Ok(check(&plain, &gateway)? + check(&sealed, &gateway)?)
}

fn check<K>(device: &Device<K>, gateway: &Gateway) -> Result<usize, String> {
    let mut seen = BTreeSet::new();
    for topic in [TOPIC, DEAD_LETTERS] {
        let counts: Vec<u32> = gateway
            .stored(topic)
            .iter()
            .filter(|record| record.key == device.name)
            .map(Stored::count)
            .collect();
        if let Some(count) = counts.iter().find(|&&count| !seen.insert(count)) {
            return Err(format!("reading {count} is stored twice"));
        }
        if !counts.iter().filter(|count| device.acknowledged.contains(count)).is_sorted() {
            return Err(format!("{topic} is out of order: {counts:?}"));
        }
    }
    match device.acknowledged.difference(&seen).next() {
        Some(count) => Err(format!("reading {count} was acknowledged and is lost")),
        None => Ok(device.acknowledged.len()),
    }
}

#[test]
fn an_acknowledged_reading_is_stored_once_and_any_other_at_most_once() {
    let run = |seed| run(seed).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
    let (acknowledged, runs) = (seeds(20).map(run).sum::<usize>(), seeds(20).count());
    println!("{acknowledged} readings were acknowledged in {runs} runs");
    assert!(acknowledged > runs * 100, "only {acknowledged} readings got through");
}

#[test]
fn the_check_notices_a_loss_and_a_double() {
    let gateway = Gateway::new();
    let mut device = Device::new("a", PLAIN, &gateway);
    device.acknowledged.insert(0);
    let mut verdicts = vec![check(&device, &gateway)];
    for _ in 0..2 {
        device.session.queue(&whole(0), 0).unwrap();
        gateway.converse(&mut device.links[0], &mut device.session).unwrap();
        verdicts.push(check(&device, &gateway));
    }
    assert_eq!(
        verdicts,
        [
            Err("reading 0 was acknowledged and is lost".into()),
            Ok(1),
            Err("reading 0 is stored twice".into())
        ]
    );
}
