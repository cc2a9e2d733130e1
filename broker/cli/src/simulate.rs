//! `dormouse simulate`: devices that send made-up readings through the real client.

use std::io::{self, Write};
use std::num::NonZeroU32;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use dormouse_client::{Device, Error, Schema, TcpDevice, Transport, UdpDevice};

/// A device is a thread, and needs little more stack than its queue.
const STACK_BYTES: usize = 256 << 10;
/// How long a gateway has to take a device's first reading, unless the user's patience is shorter.
const FIRST_CONTACT: Duration = Duration::from_secs(10);
/// How often a sleeping device looks whether another has failed.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);

/// Run simulated devices that send readings to a gateway
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The gateway's address for devices
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9192")]
    gateway: dormouse_net::client::Address,
    /// Send over UDP, not TCP
    #[arg(long)]
    udp: bool,
    /// The topic to send to
    #[arg(long, default_value = "readings")]
    topic: String,
    /// How many devices to run; they are named sim-0, sim-1 and so on
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    devices: u32,
    /// How many readings each device sends
    #[arg(long, value_name = "N", default_value = "10")]
    count: NonZeroU32,
    /// The time between one device's readings, such as 500ms [default: as soon as the last is acknowledged]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    every: Option<Duration>,
    /// How long to keep trying when the gateway goes away
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    patience: Duration,
}

#[derive(serde::Serialize, Schema)]
struct Reading {
    /// Counts one device's readings from 0, so that a consumer can prove that each came once, in order.
    count: u32,
    temperature: f32,
    humidity: f32,
    occupied: bool,
}

impl Reading {
    fn made_up(device: u32, count: u32) -> Self {
        let angle = f64::from(device) + f64::from(count) / 100.0;
        let hundredths = |value: f64| ((value * 100.0).round() / 100.0) as f32;
        Self {
            count,
            temperature: hundredths(21.0 + 3.0 * angle.sin()),
            humidity: hundredths(40.0 + 10.0 * angle.cos()),
            occupied: angle.sin() > 0.0,
        }
    }
}

/// Runs the devices until each has had all its readings acknowledged, or one fails.
pub fn run(args: Args) -> anyhow::Result<()> {
    let fleet = &Fleet { args, started: Instant::now(), reached: OnceLock::new(), failure: OnceLock::new() };
    let acknowledged: u64 = thread::scope(|scope| {
        let start = |index| {
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            let device = builder.spawn_scoped(scope, move || fleet.run_device(index));
            device.context("cannot start that many devices").map_err(|error| fleet.failure.set(error)).ok()
        };
        let devices: Vec<_> = (0..fleet.args.devices).map_while(start).collect();
        devices.into_iter().map(|device| u64::from(device.join().expect("a device does not panic"))).sum()
    });
    if let Some(failure) = fleet.failure.get() {
        anyhow::bail!("{failure:#} ({acknowledged} readings were acknowledged)");
    }
    let (devices, seconds) = (fleet.args.devices, fleet.started.elapsed().as_secs_f64());
    let rate = acknowledged as f64 / seconds;
    Ok(writeln!(
        io::stdout(),
        "{acknowledged} readings from {devices} device(s) acknowledged in {seconds:.2} s ({rate:.0} a second)"
    )?)
}

struct Fleet {
    args: Args,
    started: Instant,
    /// Set once the gateway has acknowledged anything.
    reached: OnceLock<()>,
    /// The first failure, which stops every device.
    failure: OnceLock<anyhow::Error>,
}

impl Fleet {
    /// Returns how many readings were acknowledged.
    fn run_device(&self, index: u32) -> u32 {
        let (Args { gateway, topic, udp, .. }, name) = (&self.args, &format!("sim-{index}"));
        match udp {
            true => self.send_all(index, name, UdpDevice::connect(gateway, name, topic)),
            false => self.send_all(index, name, TcpDevice::connect(gateway, name, topic)),
        }
    }

    fn send_all<const QUEUE: usize, const FRAME: usize>(
        &self,
        index: u32,
        name: &str,
        mut device: Device<Reading, impl Transport<Error = io::Error>, QUEUE, FRAME>,
    ) -> u32 {
        let Args { gateway, topic, devices, count, every, .. } = &self.args;
        // Short, so that `deliver` often gets to decide whether to go on.
        device.set_patience_ms(1000);
        for sent in 0..count.get() {
            // Paced devices are spread over the interval, as real ones would be.
            let due = every.map(|every| every.saturating_mul(sent).saturating_add(every / *devices * index));
            while let Some(left) = due.and_then(|due| due.checked_sub(self.started.elapsed()))
                && self.failure.get().is_none()
            {
                thread::sleep(left.min(LONGEST_SLEEP));
            }
            if self.failure.get().is_some() {
                return sent;
            }
            if let Err(error) = self.deliver(&mut device, &Reading::made_up(index, sent)) {
                let advice = match error {
                    Error::TimedOut(Some(_)) => {
                        "; is `dormouse serve` running, with this as its --device-listen?"
                    }
                    Error::Refused(_) => "; the gateway's log says more",
                    _ => "",
                };
                let _ =
                    self.failure.set(anyhow!("{name}, sending to {topic:?} at {gateway}: {error}{advice}"));
                return sent;
            }
            self.reached.get_or_init(|| ());
        }
        count.get()
    }

    fn deliver<const QUEUE: usize, const FRAME: usize>(
        &self,
        device: &mut Device<Reading, impl Transport<Error = io::Error>, QUEUE, FRAME>,
        reading: &Reading,
    ) -> Result<(), Error<io::Error>> {
        let (started, mut link_error) = (Instant::now(), None);
        let mut outcome = device.send(reading);
        while let Err(Error::TimedOut(error)) = outcome {
            link_error = error.or(link_error);
            let patience = self.args.patience;
            let patience = if self.reached.get().is_some() { patience } else { patience.min(FIRST_CONTACT) };
            if started.elapsed() > patience || self.failure.get().is_some() {
                return Err(Error::TimedOut(link_error));
            }
            outcome = device.flush();
        }
        outcome
    }
}
