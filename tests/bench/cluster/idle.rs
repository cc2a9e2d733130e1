//! What a cluster writes and uses once its work is done.

use std::thread::sleep;
use std::time::Duration;

use dormouse_harness::{Client, memory_mib};
use dormouse_records::Codec;

use crate::brokers::{Broker, Contender, NODES};
use crate::fleet::Shape;
use crate::meter::{cpu_time, device_bytes_written};
use crate::{Site, TOPIC, name_of};

/// Long enough for the last commit to be sealed.
const SETTLING: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Options {
    /// The clusters to watch
    #[arg(long, value_delimiter = ',', default_value = "dormouse,kafka")]
    brokers: Vec<Contender>,
    /// How long to watch each
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration)]
    time: Duration,
}

pub fn run(options: &Options, site: &Site) {
    println!(
        "| Broker | Node | Bytes written to its card | Resident MiB | CPU % of a core |\n|---|---|--:|--:|--:|"
    );
    for &contender in &options.brokers {
        let broker = Broker::start(contender, site);
        broker.create_topic(TOPIC, Shape::FLEET.partitions, 1);
        for (partition, line) in (0..Shape::FLEET.partitions).zip(&site.lines) {
            let mut client = Client::connect_to_leader(broker.address(), TOPIC, partition);
            let batch = client.new_producer().batch(Codec::None, None, [&**line]);
            client.produce(TOPIC, partition, &batch).unwrap();
        }
        let controller = broker.controller();
        sleep(SETTLING);

        let counters = |id| {
            let bytes = device_bytes_written(broker.folder_of(id)).expect("the card is a block device");
            (bytes, cpu_time(broker.process(id).id()))
        };
        let before = NODES.map(counters);
        sleep(options.time);
        for (id, (bytes_before, cpu_before)) in NODES.into_iter().zip(before) {
            let (bytes, cpu) = counters(id);
            println!(
                "| {} | {id}{} | {} | {:.2} | {:.2} |",
                name_of(contender),
                if id == controller { ", the controller" } else { "" },
                bytes - bytes_before,
                memory_mib(broker.process(id).id(), "VmRSS"),
                (cpu - cpu_before).div_duration_f64(options.time) * 100.0,
            );
        }
    }
}
