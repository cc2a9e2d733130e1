//! Consumer groups: reading, committing, starting, and being woken.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{process, thread};

use dormouse_harness::{Client, LoneMember, PATIENCE};
use dormouse_records::{Batches, Codec};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{Advice, fadvise};

use crate::TOPIC;
use crate::brokers::Broker;
use crate::bulk::{self, PARTITIONS, Plan};
use crate::meter::{Meter, Sample};

const COMMITTING_GROUPS: usize = 100;
/// As often as Kafka Streams commits at its most eager.
const COMMIT_INTERVAL: Duration = Duration::from_millis(100);
/// Enough for a fetch to have reached the broker, and to wait there.
const SETTLING_TIME: Duration = Duration::from_millis(2);

/// One round in which a group follows a producer, and another then reads the same from a cold disk.
pub fn read(broker: &Broker, lines: &[String], records: u32) -> Vec<(&'static str, Sample)> {
    let (plan, starts) = (Plan::new(lines, records), broker.end_offsets(PARTITIONS));
    let ends: Vec<_> =
        starts.iter().map(|start| start + plan.records() as i64 / i64::from(PARTITIONS)).collect();
    let follower = join(broker.address());
    let tail = thread::scope(|scope| {
        let following = scope.spawn(|| read_and_commit(follower, starts.clone(), &ends));
        bulk::write(broker, &plan, Codec::None, || drop(following.join().unwrap()))
    });
    forget_cached(broker.folder());
    let (member, meter) = (join(broker.address()), Meter::start(broker, process::id()));
    let latencies = read_and_commit(member, starts, &ends);
    vec![(" tail", tail), (" cold", meter.stop()(plan.records(), latencies))]
}

/// One round of each of the small things that a group does.
pub fn coordinate(broker: &Broker, lines: &[String], duration: Duration) -> Vec<(&'static str, Sample)> {
    let (commit, wake) = (commit(broker, duration), wake(broker, lines, duration / 2));
    vec![(" commit", commit), (" wake", wake), (" start", start(broker, duration / 2))]
}

/// The only member of a new group.
fn join(broker: SocketAddr) -> LoneMember {
    LoneMember::join(Client::connect(broker), &format!("group-{}", fastrand::u64(..)), TOPIC)
}

fn read_and_commit(mut member: LoneMember, mut positions: Vec<i64>, ends: &[i64]) -> Vec<Duration> {
    // Stock clients commit on a connection of their own, without waiting.
    let mut client = Client::connect(member.client.socket().peer_addr().unwrap());
    let (mut latencies, mut committed_at) = (Vec::new(), Instant::now());
    member.send_commit(&positions);
    while positions != ends {
        latencies.push(bulk::fetch_once(&mut client, &mut positions, ends));
        if committed_at.elapsed() >= COMMIT_INTERVAL || positions == ends {
            member.acknowledgement().unwrap();
            member.send_commit(&positions);
            committed_at = Instant::now();
        }
    }
    member.acknowledgement().unwrap();
    assert_eq!(member.offsets(PARTITIONS), ends);
    latencies
}

/// Drops the files under `folder` from the page cache.
fn forget_cached(folder: &Path) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            forget_cached(&path);
        } else if let Ok(file) = File::open(&path) {
            file.sync_data().unwrap();
            fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        }
    }
}

/// Each group commits new offsets for all partitions, waits for the answer, and commits again.
fn commit(broker: &Broker, duration: Duration) -> Sample {
    let poller = epoll::create(CreateFlags::CLOEXEC).unwrap();
    let join = |number| {
        let member = join(broker.address());
        epoll::add(&poller, member.client.socket(), EventData::new_u64(number as u64), EventFlags::IN)
            .unwrap();
        (member, 0, Instant::now())
    };
    let mut members: Vec<_> = (0..COMMITTING_GROUPS).map(join).collect();
    let send = |(member, offset, sent_at): &mut (LoneMember, i64, Instant)| {
        (*offset, *sent_at) = (*offset + 1, Instant::now());
        member.send_commit(&[*offset; PARTITIONS as usize]);
    };
    let (mut latencies, mut ready) = (Vec::new(), Vec::with_capacity(members.len()));

    let meter = Meter::start(broker, process::id());
    let (deadline, timeout, mut unfinished) =
        (Instant::now() + duration, PATIENCE.try_into().unwrap(), members.len());
    members.iter_mut().for_each(send);
    while unfinished > 0 {
        let count =
            rustix::io::retry_on_intr(|| epoll::wait(&poller, spare_capacity(&mut ready), Some(&timeout)));
        assert!(count.unwrap() > 0, "the broker stopped answering");
        for number in ready.drain(..).map(|event| event.data.u64() as usize) {
            members[number].0.acknowledgement().unwrap();
            latencies.push(members[number].2.elapsed());
            if Instant::now() < deadline { send(&mut members[number]) } else { unfinished -= 1 }
        }
    }
    let sample = meter.stop()(latencies.len(), latencies);
    for (member, offset, _) in &mut members {
        assert_eq!(member.offsets(PARTITIONS), [*offset; PARTITIONS as usize]);
    }
    sample
}

/// The time from a record's acknowledgement until a consumer that was waiting has it.
fn wake(broker: &Broker, lines: &[String], duration: Duration) -> Sample {
    let [mut sender, mut consumer] = [(); 2].map(|()| Client::connect(broker.address()));
    let (mut producer, first) = (sender.new_producer(), sender.end_offset(TOPIC, 0).unwrap());
    let (meter, began, mut latencies) = (Meter::start(broker, process::id()), Instant::now(), Vec::new());
    for (offset, line) in (first..).zip(lines).take_while(|_| began.elapsed() < duration) {
        consumer.send_fetch(TOPIC, [(0, offset)]);
        thread::sleep(SETTLING_TIME);
        sender.produce(TOPIC, 0, &producer.batch(Codec::None, None, [&**line])).unwrap();
        let acknowledged = Instant::now();
        while consumer.fetched()[0].1.is_empty() {
            consumer.send_fetch(TOPIC, [(0, offset)]);
        }
        latencies.push(acknowledged.elapsed());
    }
    meter.stop()(latencies.len(), latencies)
}

/// The time from connecting until the first record, for the first member of a new group.
fn start(broker: &Broker, duration: Duration) -> Sample {
    const MAX_STARTS: usize = 50;
    let (meter, began, mut latencies) = (Meter::start(broker, process::id()), Instant::now(), Vec::new());
    while latencies.len() < MAX_STARTS && began.elapsed() < duration {
        let connected = Instant::now();
        let mut member = join(broker.address());
        member.client.partition_count(TOPIC);
        assert_eq!(member.offsets(1), [-1]);
        let first = member.client.offset_at(TOPIC, 0, -2).unwrap();
        assert!(Batches::new(&member.client.fetch(TOPIC, [(0, first)])[0].1).next().is_some());
        latencies.push(connected.elapsed());
    }
    meter.stop()(latencies.len(), latencies)
}
