//! Runs the uplink whenever this node is the coordinator, with what reports on it.

use std::convert::Infallible;
use std::fs;
use std::time::Duration;

use anyhow::Result;
use dormouse_base::throttled;
use dormouse_node::Node;
use dormouse_uplink::{Error, RouteSettings, Uplink};
use smol::future::FutureExt;
use smol::{Timer, channel};

use super::parts::Parts;

/// Where a board keeps its serial number: a Raspberry Pi, then a PC.
const SERIAL_FILES: [&str; 2] =
    ["/sys/firmware/devicetree/base/serial-number", "/sys/class/dmi/id/product_uuid"];
const RETRY: Duration = Duration::from_millis(500);

/// On a lone gateway, it returns once commands can reach the uplink.
pub async fn start(
    node: &Node,
    routes: Vec<RouteSettings>,
    status_interval: Option<Duration>,
    parts: &mut Parts<'_>,
) {
    if routes.is_empty() {
        return;
    }
    let (own, (opened, has_opened)) = (node.clone(), channel::bounded::<()>(1));
    parts.start("the uplink cannot go on", async move {
        let _prepared = dormouse_uplink::prepare(&own, &routes);
        let run = async || -> Result<Infallible, Error> {
            let uplink = loop {
                match Box::pin(Uplink::open(own.clone(), routes.clone())).await {
                    Err(Error::Table(error)) if error.is_retriable() => {
                        throttled!(Warn, "the uplink waits: {error}")
                    }
                    uplink => break uplink?,
                }
                Timer::after(RETRY).await;
            };
            let monitor = uplink.monitor();
            let _answering = dormouse_status::answer_for_uplink(&own, monitor.clone());
            opened.close();
            match status_interval.filter(|_| monitor.carries_status()) {
                Some(every) => {
                    uplink
                        .run()
                        .or(async { Ok(dormouse_status::send_regularly(own.clone(), every).await) })
                        .await
                }
                None => uplink.run().await,
            }
        };
        own.while_coordinator(run).await
    });
    if node.is_serving() {
        has_opened.recv().await.ok();
    }
}

/// What tells this board from others that have a copy of its card.
pub fn board_serial() -> Option<String> {
    let serial = SERIAL_FILES.iter().find_map(|path| fs::read_to_string(path).ok())?;
    Some(serial.trim_matches(['\0', '\n']).to_owned())
}
