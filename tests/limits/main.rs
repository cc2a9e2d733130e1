//! Drives a gateway to its limits of memory, disk and power. `docs/performance.md` gives the method.

mod cuts;
mod idle;
mod large;
mod memory;
mod mqtt;
mod power;
mod tls;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

/// Drives a gateway to its limits, prints what it measures, and fails if a promise is broken.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench limits --")]
struct Options {
    #[command(subcommand)]
    limit: Option<Limit>,
    /// The Dormouse binary to measure
    #[arg(long, global = true, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_dormouse"))]
    binary: PathBuf,
    /// Where its data goes
    #[arg(long, global = true, value_name = "DIR", default_value = env!("CARGO_TARGET_TMPDIR"))]
    disk: PathBuf,
    /// Passed by `cargo bench`
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Limit {
    /// Peak resident memory under each kind of load (the default)
    Memory(memory::Options),
    /// Peak resident memory with many TLS connections, beside strangers
    Tls(tls::Options),
    /// Writes while there is nothing to do
    Idle(idle::Options),
    /// Start-up and lookups with much stored
    Large(large::Options),
    /// Power cuts of a real filesystem under load (needs root)
    Cuts(cuts::Options),
    /// The same while devices publish by MQTT, with real Kafka as the centre (needs root)
    Mqtt(mqtt::Options),
}

fn main() {
    let Options { limit, binary, disk, .. } = Options::parse();
    match limit.unwrap_or_else(|| Limit::Memory(memory::Options::parse_from([""]))) {
        Limit::Memory(options) => memory::run(&options, &binary, &disk),
        Limit::Tls(options) => tls::run(&options, &binary),
        Limit::Idle(options) => idle::run(&options, &binary, &disk),
        Limit::Large(options) => large::run(&options, &binary, &disk),
        Limit::Mqtt(options) => mqtt::run(&options, &binary, &disk),
        Limit::Cuts(options) => cuts::run(&options, &binary, &disk),
    }
}

/// Text that does not compress to much less than it is.
fn noise(seed: u64, bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..bytes).map(|_| char::from(random.u8(..128))).collect()
}
