//! Random faults between a gateway and real Kafka, whose memory of producers lasts a moment.
//!
//! `DORMOUSE_TEST_FAULTS` sets how many each test injects, and `DORMOUSE_TEST_SEED` which.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use dormouse_base::wall_clock_ms;
use dormouse_harness::{
    Client, Flaw, Gateway, KafkaCluster, Link, dormouse_command, once_in_order, run, wait_until,
};
use dormouse_records::Codec;
use fastrand::Rng;
use tempfile::NamedTempFile;

use crate::DORMOUSE;

const TOPIC: &str = "readings";
const KEYS: usize = 5;
/// In 2015, so that Kafka forgets the producer at its next sweep.
const LONG_AGO_MS: i64 = 1_423_000_000_000;
const SHORT_MEMORY: &str = "producer.id.expiration.check.interval.ms=100";
/// A link is not left in a fault for longer than this, if the uplink has nothing to put on it.
const LONGEST_FAULT: Duration = Duration::from_millis(400);
/// Each takes the uplink ten seconds to notice.
const HALF_OPEN_INTERVAL: u64 = 37;
/// More traffic than this is a request, and not a late acknowledgement.
const ACKNOWLEDGEMENTS_BYTES: u64 = 160;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Cut,
    LostRequest,
    LostResponse,
    Kill,
    KillInDoubt,
    /// The gateway dies with a request on its way, which arrives after the next start has begun to ask.
    LateRequest,
    /// A request is lost, and the connection stays open.
    HalfOpen,
    BrokerKill,
}

struct Scene {
    gateway: Gateway,
    kafka: KafkaCluster,
    brokers: usize,
    sent: Vec<String>,
    random: Rng,
    _config: NamedTempFile,
}

impl Scene {
    fn new(brokers: usize, partitions: usize) -> Self {
        let (kafka, config) = (KafkaCluster::start(brokers, &[SHORT_MEMORY]), NamedTempFile::new().unwrap());
        let upstream = kafka.link(0).address();
        fs::write(
            &config,
            format!("[[route]]\nupstream = '{upstream}'\ncodec = 'zstd'\ndelay = '5ms'\nclock-wait = '0s'"),
        )
        .unwrap();
        let gateway = Gateway::new(DORMOUSE).with("--config", config.path().display());
        let gateway = gateway.with("--default-partitions", partitions).started();
        Client::connect(gateway.address()).create_topic(TOPIC, partitions as i32);
        let random = Rng::with_seed(setting("DORMOUSE_TEST_SEED", 1));
        let mut scene = Self { gateway, kafka, brokers, sent: Vec::new(), random, _config: config };
        scene.write();
        scene.wait_until_delivered();
        scene
    }

    /// One source partition fans out to all of the centre's. A quarter of the writes are backdated.
    fn write(&mut self) {
        let mut client = Client::connect(self.gateway.address());
        let mut producer = client.new_producer();
        let timestamp_ms = if self.random.u8(..4) == 0 { LONG_AGO_MS } else { wall_clock_ms() };
        let values: Vec<_> = (0..KEYS).map(|key| format!("{key}:{}", self.sent.len())).collect();
        let mut batch = |value: &String| {
            producer.dated_batch(Codec::None, Some(&value[..1]), [(timestamp_ms, &**value)].into_iter())
        };
        values.iter().for_each(|value| client.send_batches(TOPIC, [(0, batch(value))]));
        values.iter().for_each(|_| _ = client.acknowledgement().unwrap());
        self.sent.extend(values);
    }

    fn links(&self) -> impl Iterator<Item = &Link> {
        (0..self.brokers).map(|id| self.kafka.link(id))
    }

    /// Returns whether the fault met traffic.
    fn inject(&mut self, fault: Fault) -> bool {
        match fault {
            Fault::LateRequest => return self.delay_a_request(),
            Fault::LostRequest | Fault::HalfOpen => self.links().for_each(Link::lose_requests),
            Fault::LostResponse | Fault::KillInDoubt => self.links().for_each(Link::lose_responses),
            _ => {}
        }
        self.write();
        let has_struck = |link: &Link| match fault {
            Fault::LostRequest | Fault::HalfOpen => link.has_lost_a_request(),
            Fault::LostResponse | Fault::KillInDoubt => link.has_lost_a_response(),
            _ => true,
        };
        let began = Instant::now();
        while !self.links().any(has_struck) && began.elapsed() < LONGEST_FAULT {
            sleep(Duration::from_millis(1));
        }
        let has_struck = self.links().any(has_struck);
        sleep(Duration::from_micros(self.random.u64(..12_000)));
        match fault {
            Fault::Kill | Fault::KillInDoubt => self.gateway.kill(),
            // The first of several brokers is their only controller.
            Fault::BrokerKill => self.kafka.kill(self.random.usize(1.min(self.brokers - 1)..self.brokers)),
            _ => {}
        }
        if fault == Fault::BrokerKill {
            self.write();
            if self.brokers > 1 {
                self.wait_until_delivered();
            }
            (0..self.brokers).for_each(|id| self.kafka.revive(id));
        } else if fault == Fault::HalfOpen {
            self.links().for_each(Link::restore);
            self.wait_until_delivered();
        } else {
            self.links().for_each(Link::cut);
            self.links().for_each(Link::restore);
        }
        if matches!(fault, Fault::Kill | Fault::KillInDoubt) {
            self.gateway.restart();
        }
        has_struck
    }

    fn delay_a_request(&mut self) -> bool {
        self.wait_until_delivered();
        let traffic = |scene: &Self| scene.links().map(Link::ip_bytes).sum::<u64>();
        let (before, delay) = (traffic(self), Duration::from_millis(self.random.u64(60..600)));
        self.links().for_each(|link| link.set_round_trip(2 * delay));
        self.write();
        sleep(Duration::from_millis(30));
        let has_struck = traffic(self) > before + ACKNOWLEDGEMENTS_BYTES;
        self.gateway.kill();
        self.links().for_each(|link| link.set_round_trip(Duration::ZERO));
        self.gateway.restart();
        self.write();
        sleep(delay);
        has_struck
    }

    /// Each line is `KEY/VALUE`.
    fn write_at_centre(&self, lines: &str) {
        dormouse(&format!("produce {TOPIC} --key-separator /"), self.kafka.address(0), lines);
    }

    fn wait_until_delivered(&self) {
        let status = || dormouse("status --json", self.gateway.address(), "");
        wait_until("the backlog is gone", || status().contains(r#""backlog_records":0"#));
    }

    /// What kcat reads: each key's values in order, with their headers.
    fn arrived(&self) -> Vec<String> {
        let mut kcat = std::process::Command::new("kcat");
        kcat.args(["-Ceq", "-t", TOPIC, "-f", "%s%h\\n", "-b"]).arg(self.kafka.address(0).to_string());
        by_key(run(&mut kcat, "").success().lines().map(str::to_owned).collect())
    }

    fn suffer(mut self, faults: u64, broker_kill_interval: u64) {
        let mut counts = BTreeMap::<_, u64>::new();
        let kinds = [
            Fault::Cut,
            Fault::LostRequest,
            Fault::LostResponse,
            Fault::Kill,
            Fault::KillInDoubt,
            Fault::LateRequest,
        ];
        for number in 1..=faults {
            let fault = if number % broker_kill_interval == 0 {
                Fault::BrokerKill
            } else if number % HALF_OPEN_INTERVAL == 0 {
                Fault::HalfOpen
            } else {
                self.random.choice(kinds).unwrap()
            };
            while !self.inject(fault) {
                self.wait_until_delivered();
            }
            *counts.entry(fault).or_default() += 1;
            // Otherwise the next fault strikes during the recovery from this one.
            if self.random.bool() {
                self.wait_until_delivered();
            }
        }
        self.write();
        self.wait_until_delivered();
        once_in_order(&by_key(self.sent.clone()), &self.arrived()).unwrap();
        println!("{} records came once and in order through {counts:?}", self.sent.len());
        self.plant_flaws();
    }

    /// Shows that the check would have noticed.
    fn plant_flaws(mut self) {
        let last = self.sent.last().unwrap().clone();
        self.sent.push(format!("{last} never written"));
        let outcome = once_in_order(&by_key(self.sent.clone()), &self.arrived()).unwrap_err().to_string();
        assert_eq!(outcome, format!("lost: {:?}", self.sent.pop().unwrap()));

        self.write_at_centre(&format!("{}/{last}", &last[..1]));
        assert!(
            once_in_order(&by_key(self.sent.clone()), &self.arrived())
                .is_err_and(|flaw| matches!(flaw, Flaw::Repeated(_)))
        );
    }
}

fn dormouse(arguments: &str, broker: SocketAddr, input: &str) -> String {
    run(dormouse_command(DORMOUSE).args(arguments.split(' ')).arg(format!("--broker={broker}")), input)
        .success()
}

fn by_key(mut values: Vec<String>) -> Vec<String> {
    values.sort_by_key(|value| value.as_bytes()[0]);
    values
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn one_broker() {
    Scene::new(1, 2).suffer(setting("DORMOUSE_TEST_FAULTS", 12), 40);
}

#[test]
fn three_brokers() {
    Scene::new(3, 3).suffer(setting("DORMOUSE_TEST_FAULTS", 10), 10);
}

/// Kafka acknowledges before it flushes, so a power cut takes the end of its log.
#[test]
fn what_kafka_loses_in_a_power_cut_is_sent_again() {
    let mut scene = Scene::new(1, 1);
    let segment = scene.kafka.folder(0).join(format!("{TOPIC}-0/{:020}.log", 0));
    // Deep enough to fall between two of the gateway's receipts.
    let mut deliver = || {
        for _ in 0..5 {
            scene.write();
            scene.wait_until_delivered();
        }
    };
    deliver();
    let flushed_bytes = fs::metadata(&segment).unwrap().len();
    deliver();
    scene.kafka.kill(0);
    OpenOptions::new().write(true).open(segment).unwrap().set_len(flushed_bytes).unwrap();
    scene.kafka.revive(0);
    // Another writer refills the offsets, so that the log's end gives nothing away.
    scene.write_at_centre(&"x/x\n".repeat(4 * KEYS));
    scene.write();
    scene.wait_until_delivered();

    let mut arrived = scene.arrived();
    arrived.retain(|value| value != "x");
    assert!(arrived.iter().any(|value| value.contains("dormouse.origin")), "{arrived:?}");
    let values: Vec<_> =
        arrived.iter().map(|value| value.split("dormouse.origin").next().unwrap().to_owned()).collect();
    once_in_order(&by_key(scene.sent.clone()), &values).unwrap();
}
