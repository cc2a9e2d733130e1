//! What each node uses while one that was wiped copies everything.

use std::fs;
use std::path::PathBuf;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use dormouse_base::wall_clock_ms;
use dormouse_harness::{Client, Gateway, Gateways, Producer, Record, folder_bytes, memory_mib, wait_until};
use dormouse_records::Codec;

use crate::brokers::{Broker, NODES};
use crate::meter::cpu_time;
use crate::writer::Writer;
use crate::{Site, TOPIC};

const PARTITIONS: i32 = 6;
const BATCH_RECORDS: usize = 900;
const BATCHES_IN_FLIGHT: usize = 4;
const LIVE_TOPIC: &str = "live";
const WIPED: i32 = 3;
const SAMPLING_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    /// How much there is to copy, in uncompressed batches as they were produced
    #[arg(long, default_value = "10GB")]
    size: ByteSize,
    /// Each node's memory budget [default: Dormouse's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Each node's disk budget
    #[arg(long, value_name = "SIZE", default_value = "1500MB")]
    disk: ByteSize,
}

pub fn run(options: &Options, site: &Site) {
    let node = |card: &PathBuf| {
        let node = Gateway::new_in(&site.binary, card).with("--disk", options.disk.0);
        options.memory.iter().fold(node, |node, memory| node.with("--memory", memory.0))
    };
    let mut broker = Broker::Dormouse(Gateways::new(site.cards.iter().map(node)).started());
    broker.create_topic(TOPIC, PARTITIONS, 1);
    broker.create_topic(LIVE_TOPIC, 1, 1);
    let batch =
        |lines: &[String]| Producer::new(0).batch(Codec::None, None, lines.iter().map(String::as_str));
    let batches: Vec<_> = site.lines.chunks_exact(BATCH_RECORDS).map(batch).collect();
    let batches_each = options.size.0 as usize * batches.len() / batches.concat().len() / PARTITIONS as usize;
    let began = Instant::now();
    fill(&broker, &batches, batches_each);
    let records_each = (batches_each * BATCH_RECORDS) as i64;
    println!("Stored {} records in {:.0?}.", records_each * i64::from(PARTITIONS), began.elapsed());

    let writer = Writer::start(&broker, LIVE_TOPIC);
    let Broker::Dormouse(nodes) = &mut broker else { unreachable!() };
    nodes[WIPED].wipe();
    nodes[1].wait_for_cluster("the loss is noticed", |report, _| {
        report["nodes"][WIPED as usize - 1]["state"] == "down"
    });
    nodes[WIPED].restart();
    let (began_ms, usage) = (wall_clock_ms(), watch(nodes));
    let seconds = (wall_clock_ms() - began_ms) as f64 / 1e3;
    let live = writer.deliveries().into_iter().filter(|it| it.sent_ms >= began_ms);
    let mut latencies_ms: Vec<_> = live.map(|it| it.acknowledged_ms - it.sent_ms).collect();
    latencies_ms.sort_unstable();
    let [median, p99, slowest] =
        [50, 99, 100].map(|rank| latencies_ms[(latencies_ms.len() - 1) * rank / 100]);
    println!("Node {WIPED} caught up in {seconds:.1} s.");
    println!("The live writer's median, p99 and slowest were {median}, {p99} and {slowest} ms.\n");
    println!("| Node | Peak MiB | Peak disk MB | CPU s |\n|---|--:|--:|--:|\n{usage}");
    check_copy(&broker, &batches, batches_each);
}

fn fill(broker: &Broker, batches: &[Bytes], batches_each: usize) {
    let fill_one = |partition: i32| {
        let mut client = Client::connect_to_leader(broker.address(), TOPIC, partition);
        let mut producer = client.new_producer();
        for number in 0..batches_each + BATCHES_IN_FLIGHT {
            if number >= BATCHES_IN_FLIGHT {
                client.acknowledgement().unwrap();
            }
            if number < batches_each {
                client.send_batches(
                    TOPIC,
                    [(partition, producer.renumbered(&batches[number % batches.len()]))],
                );
            }
        }
    };
    assert!(batches_each >= BATCHES_IN_FLIGHT, "--size is too small");
    thread::scope(|scope| (0..PARTITIONS).for_each(|partition| _ = scope.spawn(move || fill_one(partition))));
}

/// Returns a row for each node once the cluster is whole, however long that takes while the copy grows.
fn watch(nodes: &Gateways) -> String {
    let process_ids = NODES.map(|id| nodes[id].process().id());
    // Resets the peak, which filling has raised.
    process_ids.iter().for_each(|id| fs::write(format!("/proc/{id}/clear_refs"), "5").unwrap());
    let (cpu_before, mut peak_bytes, mut is_whole) = (process_ids.map(cpu_time), [0; 3], false);
    while !is_whole {
        let copied_bytes = folder_bytes(nodes[WIPED].folder());
        wait_until("the copy grows", || {
            sleep(SAMPLING_INTERVAL);
            is_whole = dormouse_harness::run(&mut nodes[1].command("cluster status"), "").status.success();
            for (id, peak) in NODES.into_iter().zip(&mut peak_bytes) {
                *peak = folder_bytes(nodes[id].folder()).max(*peak);
            }
            is_whole || folder_bytes(nodes[WIPED].folder()) > copied_bytes
        });
    }
    let row = |at: usize| {
        let (mib, cpu) = (memory_mib(process_ids[at], "VmHWM"), cpu_time(process_ids[at]) - cpu_before[at]);
        format!(
            "| {} | {mib:.1} | {:.0} | {:.1} |\n",
            NODES[at],
            peak_bytes[at] as f64 / 1e6,
            cpu.as_secs_f64()
        )
    };
    (0..NODES.len()).map(row).collect()
}

/// Once the wiped node leads a partition again, it must serve all of it, with the right records here and there.
fn check_copy(broker: &Broker, batches: &[Bytes], batches_each: usize) {
    let (mut client, partition) = (Client::connect(broker.addresses(WIPED)[0]), WIPED - 1);
    wait_until("the wiped node leads again", || client.end_offset(TOPIC, partition).is_ok());
    assert_eq!(client.end_offset(TOPIC, partition), Ok((batches_each * BATCH_RECORDS) as i64));
    let values = |bytes: &[u8]| -> Vec<_> {
        Record::decode_all(bytes).into_iter().take(BATCH_RECORDS).map(|it| it.value).collect()
    };
    for number in (0..batches_each).step_by(batches_each.div_ceil(100)) {
        let fetched = client.fetch(TOPIC, [(partition, (number * BATCH_RECORDS) as i64)]);
        assert!(values(&fetched[0].1) == values(&batches[number % batches.len()]), "batch {number} differs");
    }
}
