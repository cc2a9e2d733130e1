//! Turns device traffic into records.
//!
//! Each reading becomes one record, keyed by its device's name, whose value is flat JSON. It is
//! acknowledged once it is flushed, and stored once however often it is sent. Devices that cannot use
//! `dormouse-client` send [`mqtt`] messages or [`lines`] of text, which take the same shape.
//!
//! ```
//! use dormouse_base::Offset;
//! use dormouse_bridge::{Admission, Network, serve};
//! use dormouse_client::TcpDevice;
//! use dormouse_node::{Config, Node};
//!
//! let executor = smol::LocalExecutor::new();
//! smol::block_on(executor.run(async {
//!     let node = Node::open(dormouse_storage::SimDisk::new(1).mount(), Config::default(), &executor).await?;
//!     let network = Network::bind("127.0.0.1:0".parse()?, Admission::Anyone)?;
//!     let address = network.local_addr();
//!
//!     let device = smol::unblock(move || TcpDevice::connect(address, "boiler", "heat").send(&61.5));
//!     let bridge = async { panic!("{}", serve(node.clone(), Some(network), Vec::new(), &executor).await) };
//!     smol::future::or(device, bridge).await?;
//!     assert_eq!(node.topic("heat").unwrap().partitions()[0].high_watermark(), Offset(1));
//!     Ok::<(), Box<dyn std::error::Error>>(())
//! }))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod device;
mod flat;
mod intake;
pub mod lines;
pub mod mqtt;
mod serial;

pub use device::{Admission, Network, admin, serve};
pub use flat::Unfit;
pub use serial::SerialPort;

/// The first `usual` seeds, unless `DORMOUSE_SEEDS` names others, as in `0..10000`.
#[cfg(test)]
fn seeds(usual: u64) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("DORMOUSE_SEEDS") else { return 0..usual };
    let (start, end) = range.split_once("..").unwrap_or(("0", &range));
    start.parse().unwrap()..end.parse().unwrap()
}
