//! Checks what the clients were told against each replica's files, and against the centre.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command};

use dormouse_harness::{Client, Gateway, Log, Record, Value, dormouse_command, once_in_order, run};
use dormouse_records::Batches;

use crate::cluster::Cluster;
use crate::ledger::{KAFKA, Ledger, Place, SharedLedger, TOPICS};
use crate::log::note;
use crate::node::Node;

type Logs = BTreeMap<Place, Log>;

/// Leaves the nodes stopped. Returns how many records the scarred node lacks through damage that it has not met yet.
pub fn audit(cluster: &mut Cluster, centre: SocketAddr, ledger: &SharedLedger, mut group: Child) -> usize {
    // A failure of this is reported last, since the checks below may name its cause.
    let is_delivered = cluster.comes_true(|_| is_delivered(&ledger.lock().unwrap(), centre));
    group.kill().unwrap();
    group.wait().unwrap();
    cluster.wait_until_whole();
    note("nemesis", "stopping for an audit");
    cluster.nodes.iter_mut().for_each(Node::stop);

    let (scarred, sound): (Vec<_>, Vec<_>) = cluster.nodes.iter().partition(|node| {
        let check = run(dormouse_command(&cluster.binary).arg("check").arg(node.card.folder()), "");
        note("nemesis", format_args!("a check of node {} says: {}", node.id, check.stdout));
        let is_damaged = !check.status.success();
        assert!(!is_damaged || cluster.scarred == Some(node.id), "node {} is damaged: {check:?}", node.id);
        is_damaged
    });
    let read =
        |nodes: Vec<&Node>| nodes.iter().map(|it| read_replica(&cluster.binary, it)).collect::<Vec<_>>();
    let (scarred, sound, mirrored) = (read(scarred), read(sound), read_all(centre));

    let (ledger, mut unmended) = (&mut *ledger.lock().unwrap(), 0);
    ledger.assert_no_complaint();
    for (place, history) in &mut ledger.histories {
        if let Some(shown) = ledger.shown.get(&place.1).filter(|_| place.0 == KAFKA.0) {
            history.read(0..ledger.committed[&place.1], shown);
        }
        let mut replicas: Vec<Log> = sound.iter().map(|logs| logs[place].clone()).collect();
        for logs in &scarred {
            let mut mended = replicas[0].clone();
            mended.extend(&logs[place]);
            unmended += mended.len() - logs[place].len();
            replicas.push(mended);
        }
        if let Err(anomaly) = history.check(&replicas) {
            let sizes: Vec<_> = replicas.iter().map(Log::len).collect();
            panic!("in {place:?}, {anomaly}; the replicas have {sizes:?} records");
        }
        let values = |log: &Log| log.values().copied().collect::<Vec<Value>>();
        if let Err(flaw) = once_in_order(&values(&replicas[0]), &values(&mirrored[place])) {
            panic!("in {place:?} at the centre, {flaw}");
        }
    }
    assert!(is_delivered, "the group or the centre did not get all records in time");
    unmended
}

fn is_delivered(ledger: &Ledger, centre: SocketAddr) -> bool {
    let mut centre = Client::connect(centre);
    ledger.histories.iter().all(|(&(topic, partition), history)| {
        let count = history.acknowledged_count();
        let is_read = topic != KAFKA.0 || ledger.shown.get(&partition).is_some_and(|it| it.len() >= count);
        is_read && centre.end_offset(topic, partition).is_ok_and(|end| end >= count as i64)
    })
}

/// Serves a copy of a stopped node's folder alone, so that no other replica can answer for it.
fn read_replica(binary: &Path, node: &Node) -> Logs {
    let copy = Gateway::new(binary).with("--disk", "1GB");
    run(Command::new("cp").arg("-aT").arg(node.card.folder()).arg(copy.folder()), "").success();
    let mut salvage = dormouse_command(binary);
    run(salvage.args(["cluster", "salvage", "--others-are-gone"]).arg(copy.folder()), "").success();
    read_all(copy.started().address())
}

fn read_all(broker: SocketAddr) -> Logs {
    let mut client = Client::connect(broker);
    let places = TOPICS.iter().flat_map(|&(topic, count)| (0..count).map(move |index| (topic, index)));
    places.map(|place| (place, read_log(&mut client, place))).collect()
}

/// A salvaged log ends with a long run of offsets that hold nothing.
fn read_log(client: &mut Client, (topic, partition): Place) -> Log {
    let (mut log, mut next, end) = (Log::new(), 0, client.end_offset(topic, partition).unwrap());
    while next < end {
        let (_, fetched) = client.fetch(topic, [(partition, next)]).remove(0);
        log.extend(Record::decode_all(&fetched).iter().map(|it| (it.offset, it.value.parse().unwrap())));
        next = Batches::new(&fetched).last().expect("a fetch before the end gets a batch").end_offset().0;
    }
    log
}
