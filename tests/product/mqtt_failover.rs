//! MQTT in a cluster of three real processes.

use std::thread;

use dormouse_harness::mqtt::{Connection, ExactlyOnce};
use dormouse_harness::{Gateway, Port, run, wait_until};
use serde_json::Value;

use crate::{DORMOUSE, dormouse};

/// The index of the coordinator, once all nodes are up and in sync.
fn settled_coordinator(nodes: &[Gateway]) -> usize {
    let mut report = Value::Null;
    wait_until("the cluster is whole", || {
        let status =
            run(&mut dormouse(&format!("cluster status --json --broker {}", nodes[0].address())), "");
        report = serde_json::from_str(&status.stdout).unwrap_or_default();
        status.status.success() && report["coordinator"].is_u64()
    });
    report["coordinator"].as_u64().unwrap() as usize - 1
}

#[test]
fn qos_2_is_stored_once_and_sessions_last_whichever_node_is_lost() {
    let ports = [(); 3].map(|()| Port::reserve());
    let brokers = ports.each_ref().map(Port::address);
    // Each node leads a partition, so most records are written by another node than their receipts.
    let nodes = brokers
        .map(|broker| Gateway::new(DORMOUSE).with("--mqtt-listen", broker).with("--default-partitions", 3));
    let peers: Vec<_> = nodes.iter().zip(1..).map(|(node, id)| format!("{id}@{}", node.address())).collect();
    let join =
        |(node, id): (Gateway, u8)| node.with("--node-id", id).with("--peers", peers.join(",")).started();
    let mut nodes: Vec<_> = nodes.into_iter().zip(1..).map(join).collect();

    let coordinator = settled_coordinator(&nodes);
    Connection::open(brokers[(coordinator + 1) % 3], "lamp", false).unwrap().subscribe("cmnd/lamp", 1);
    let mut controller = Connection::open(brokers[(coordinator + 2) % 3], "controller", true).unwrap();
    controller.publish("cmnd/lamp", 1, 1, b"ON").unwrap();
    controller.receive().unwrap();

    let mut devices: Vec<_> = (0..6).map(|number| ExactlyOnce::new(&format!("meter-{number}"))).collect();
    let rounds = std::env::var("DORMOUSE_FAILOVERS").map_or(2, |count| count.parse().unwrap());
    for round in 0..rounds {
        let victim = (settled_coordinator(&nodes) + round % 2 * (1 + round / 2 % 2)) % 3;
        thread::scope(|threads| {
            let (progress, under_way) = std::sync::mpsc::channel();
            for (mut dialled, device) in devices.iter_mut().enumerate() {
                let progress = progress.clone();
                threads.spawn(move || {
                    for limit in [device.count + 10, device.count + 80] {
                        wait_until("a node takes the readings", || {
                            let outcome = device.publish_until(brokers[dialled % 3], limit);
                            outcome.inspect_err(|_| dialled += 1).is_ok()
                        });
                        progress.send(()).ok();
                    }
                });
            }
            under_way.iter().take(4).for_each(drop);
            nodes[victim].kill();
        });
        nodes[victim].restart();
    }

    settled_coordinator(&nodes);
    let consume = format!("consume mqtt --exit-at-end --broker {}", nodes[0].address());
    let records: Vec<_> = run(&mut dormouse(&consume), "").success().lines().map(String::from).collect();
    devices.iter().for_each(|device| device.assert_arrived(&records));
    let (_, command) = Connection::open(brokers[coordinator], "lamp", false).unwrap().receive().unwrap();
    assert!(command.ends_with(b"ON"));
    println!("{rounds} failovers, {} records", records.len());
}
