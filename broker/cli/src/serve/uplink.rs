//! Starts the uplink, and what reports on it.

use std::convert::Infallible;
use std::fs;
use std::time::Duration;

use anyhow::Result;
use dormouse_node::{Answering, Node};
use dormouse_uplink::{RouteSettings, Uplink};

use super::parts::Parts;

/// Where a board keeps its serial number: a Raspberry Pi, then a PC.
const SERIAL_FILES: [&str; 2] =
    ["/sys/firmware/devicetree/base/serial-number", "/sys/class/dmi/id/product_uuid"];

/// `dormouse status` is answered for as long as the result lives.
pub async fn start(
    node: &Node,
    routes: Vec<RouteSettings>,
    status_interval: Option<Duration>,
    parts: &mut Parts<'_>,
) -> Result<Answering> {
    if routes.is_empty() {
        return Ok(dormouse_status::answer(node, None));
    }
    let uplink = Box::pin(Uplink::open(node.clone(), routes)).await?;
    let monitor = uplink.monitor();
    parts.start("the uplink cannot go on", uplink.run());
    if let Some(interval) = status_interval.filter(|_| monitor.carries_status()) {
        let beacon = dormouse_status::send_regularly(node.clone(), monitor.clone(), interval);
        parts.start("status records have stopped", async { Ok::<_, Infallible>(beacon.await) });
    }
    Ok(dormouse_status::answer(node, Some(monitor)))
}

/// What tells this board from others that have a copy of its card.
pub fn board_serial() -> Option<String> {
    let serial = SERIAL_FILES.iter().find_map(|path| fs::read_to_string(path).ok())?;
    Some(serial.trim_matches(['\0', '\n']).to_owned())
}
