//! Measures one round from outside the broker, with the kernel's own counters.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use dormouse_harness::{folder_bytes, memory_mib};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use rustix::fs::{major, minor, syncfs};

use crate::brokers::Broker;

/// What one round cost.
pub struct Sample {
    pub records_per_second: f64,
    pub cpu_us_per_record: f64,
    pub median_ms: f64,
    pub p99_ms: f64,
    pub slowest_ms: f64,
    pub peak_mib: f64,
    pub stored_bytes_per_record: f64,
    /// `None` where the folder is not directly on a block device.
    pub device_bytes_per_record: Option<f64>,
    /// Of one core. Near 100, the load generator was the limit.
    pub generator_cpu_percent: f64,
}

/// The counters at the start of a round.
pub struct Meter<'a> {
    broker: &'a Broker,
    generator_id: u32,
    device_bytes: Option<u64>,
    stored_bytes: u64,
    broker_cpu: Duration,
    generator_cpu: Duration,
    started: Instant,
}

impl<'a> Meter<'a> {
    /// Starts to measure `broker` under the load from process `generator_id`.
    pub fn start(broker: &'a Broker, generator_id: u32) -> Self {
        // Resets the peak, which reading the last round back may have raised.
        fs::write(format!("/proc/{}/clear_refs", broker.process_id()), "5").unwrap();
        Self {
            broker,
            generator_id,
            device_bytes: device_bytes_written(broker.folder()),
            stored_bytes: folder_bytes(broker.folder()),
            broker_cpu: cpu_time(broker.process_id()),
            generator_cpu: cpu_time(generator_id),
            started: Instant::now(),
        }
    }

    /// Stops the clocks, and returns what makes the sample from the count of records and each request's latency.
    pub fn stop(self) -> impl FnOnce(usize, Vec<Duration>) -> Sample {
        let seconds = self.started.elapsed().as_secs_f64();
        let broker_cpu = cpu_time(self.broker.process_id()) - self.broker_cpu;
        let generator_cpu = cpu_time(self.generator_id) - self.generator_cpu;
        let peak_mib = memory_mib(self.broker.process_id(), "VmHWM");
        let device_bytes = device_bytes_written(self.broker.folder()).zip(self.device_bytes);
        let stored_bytes = folder_bytes(self.broker.folder()).saturating_sub(self.stored_bytes);
        move |records, mut latencies| {
            let records = records as f64;
            latencies.sort_unstable();
            Sample {
                records_per_second: records / seconds,
                cpu_us_per_record: broker_cpu.as_secs_f64() * 1e6 / records,
                median_ms: latencies[latencies.len() / 2].as_secs_f64() * 1e3,
                p99_ms: latencies[latencies.len() * 99 / 100].as_secs_f64() * 1e3,
                slowest_ms: latencies[latencies.len() - 1].as_secs_f64() * 1e3,
                peak_mib,
                stored_bytes_per_record: stored_bytes as f64 / records,
                device_bytes_per_record: device_bytes
                    .map(|(after, before)| (after - before) as f64 / records),
                generator_cpu_percent: generator_cpu.as_secs_f64() * 100.0 / seconds,
            }
        }
    }
}

/// User and system time of all threads.
pub fn cpu_time(process_id: u32) -> Duration {
    clock_getcpuclockid(Pid::from_raw(process_id as i32)).and_then(|clock| clock.now()).unwrap().into()
}

/// All bytes ever written to the device under `folder`. Flushes first, so that lazy writers are charged too.
pub fn device_bytes_written(folder: &Path) -> Option<u64> {
    const SECTORS_WRITTEN_COLUMN: usize = 6;
    const SECTOR_BYTES: u64 = 512;
    let folder = File::open(folder).unwrap();
    syncfs(&folder).unwrap();
    let device = folder.metadata().unwrap().dev();
    let counters =
        fs::read_to_string(format!("/sys/dev/block/{}:{}/stat", major(device), minor(device))).ok()?;
    Some(counters.split_whitespace().nth(SECTORS_WRITTEN_COLUMN)?.parse::<u64>().ok()? * SECTOR_BYTES)
}
