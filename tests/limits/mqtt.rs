//! Devices publish at QoS 2 through real power cuts, and real Kafka must get each reading once.

use std::path::Path;
use std::thread;
use std::time::Duration;

use dormouse_harness::mqtt::ExactlyOnce;
use dormouse_harness::{Client, Kafka, Port, wait_until};

use crate::power::{self, Power};

const DEVICES: usize = 4;
const TOPIC: &str = "mqtt";

#[derive(clap::Args)]
pub struct Options {
    /// How many times to cut the power
    #[arg(long, default_value_t = 50)]
    count: u64,
    #[command(flatten)]
    power: power::Options,
}

pub fn run(options: &Options, binary: &Path, disk: &Path) {
    let (kafka, power, port) = (Kafka::start(), Power::new(&options.power, disk), Port::reserve());
    let gateway = power.gateway(binary).with("--upstream", kafka.address());
    let (mut gateway, broker) = (gateway.with("--mqtt-listen", port.address()).started(), port.address());
    let mut devices: Vec<_> =
        (0..DEVICES).map(|number| ExactlyOnce::new(&format!("meter-{number}"))).collect();

    for seed in 0..options.count {
        thread::scope(|threads| {
            for device in &mut devices {
                threads.spawn(move || device.publish_until(broker, u64::MAX).unwrap_err());
            }
            thread::sleep(Duration::from_millis(fastrand::Rng::with_seed(seed).u64(20..1_400)));
            power.cut();
            gateway.kill();
        });
        power.boot();
        gateway.restart();
    }
    devices.iter_mut().for_each(|device| device.publish_until(broker, device.count + 1).unwrap());

    let stored = Client::connect(gateway.address()).end_offset(TOPIC, 0).unwrap();
    let mut centre = Client::connect(kafka.address());
    wait_until("Kafka has them all", || centre.end_offset(TOPIC, 0).is_ok_and(|end| end >= stored));
    let arrived = centre.values(TOPIC);
    devices.iter().for_each(|device| device.assert_arrived(&arrived));
    println!("{} cuts: Kafka has {} readings, each once and in order.", options.count, arrived.len());
}
