//! Sensors that print lines of text, on a serial port or a TCP connection.
//!
//! ```
//! use dormouse_bridge::lines::{Converter, Format};
//!
//! let mut csv = Converter::new(Format::Csv, "shed".into(), "pi".into());
//! assert!(csv.convert(b"temperature,door", 0)?.is_none());
//! let json = csv.convert(b"21.50,open", 7)?.unwrap();
//! assert_eq!(json, br#"{"device":"shed","gateway":"pi","ts":7,"temperature":21.50,"door":"open"}"#);
//! # Ok::<(), dormouse_bridge::Unfit>(())
//! ```

mod csv;
mod format;
mod settings;
mod split;

use std::io::{self, Read};
use std::rc::Rc;
use std::time::Duration;

use dormouse_base::{Grant, throttled};
use dormouse_net::{Listener, Socket};
use dormouse_node::{Error, Node};
use dormouse_records::Codec;
use smol::future::{FutureExt, yield_now};
use smol::{LocalExecutor, Timer};

use self::format::Parser;
pub use self::format::{Converter, Format};
pub use self::settings::Settings;
pub use self::split::{Line, Splitter};
use crate::device::{room_bytes, take_room};
use crate::intake::{Origin, Parcel, Parcels, Shaper, WORKSPACE_BYTES};
use crate::{SerialPort, Unfit};

/// The longest line from a sensor.
const MAX_LINE_BYTES: usize = 4096;
const READ_BYTES: usize = 4096;
/// A port that says nothing for this long after it is opened is between two lines.
const BETWEEN_LINES: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_millis(500);

/// Stores the lines of a serial port, whenever it is there.
pub async fn serve_port(node: Node, settings: Settings, port: SerialPort) {
    let device = settings.device.clone().unwrap_or_else(|| settings.topic.clone());
    // It outlasts the cable, so that a header which changed the order of the columns is remembered.
    let mut source = Source::new(node, &settings, device);
    let read = async |file: smol::Async<std::fs::File>| {
        let silence = async {
            Timer::after(BETWEEN_LINES).await;
            false
        };
        source.may_lack_start = async { file.readable().await.is_ok() }.or(silence).await;
        let mut buffer = vec![0; READ_BYTES];
        let outcome = loop {
            match file.read_with(|mut file| file.read(&mut buffer)).await {
                Ok(count @ 1..) => source.store(&buffer[..count], false).await,
                ended => break ended.map(drop),
            }
        };
        source.store(&[], true).await;
        outcome
    };
    port.keep_open(read).await;
}

/// Stores the lines of each connection to `listener`. It returns only if the system fails.
pub async fn serve_listener(
    node: Node,
    settings: Settings,
    listener: Listener,
    executor: &LocalExecutor<'_>,
) -> io::Error {
    let pool = &node.memory().sessions;
    let handle = |socket: Socket| {
        let peer = socket.peer_addr();
        let device = settings.device.clone().unwrap_or_else(|| peer.ip().to_canonical().to_string());
        let memory = take_room(pool, MAX_LINE_BYTES + READ_BYTES + settings.size_bytes());
        // Idle connections must leave one of them room to work.
        let memory = memory.filter(|_| room_bytes(pool) >= WORKSPACE_BYTES);
        let source = Source::new(node.clone(), &settings, device);
        async move {
            match memory {
                Some(memory) => source.read_connection(socket, memory).await,
                None => throttled!(Warn, "refused lines from {peer}: the memory budget has no room for it"),
            }
        }
    };
    listener.serve(executor, pool, handle).await
}

/// One port or connection.
struct Source {
    node: Node,
    device: String,
    topic: Rc<str>,
    splitter: Splitter,
    parser: Parser,
    /// The next line may have begun before anyone listened, and the end of `21.5` is a number too.
    may_lack_start: bool,
}

impl Source {
    fn new(node: Node, settings: &Settings, device: String) -> Self {
        Self {
            node,
            device,
            topic: settings.topic.as_str().into(),
            splitter: Splitter::new(MAX_LINE_BYTES, true),
            parser: Parser::for_sensor(settings.format, settings.columns.clone()),
            may_lack_start: false,
        }
    }

    async fn read_connection(mut self, socket: Socket, _memory: Grant) {
        let mut buffer = vec![0; READ_BYTES];
        loop {
            let count = socket.read(&mut buffer).await.unwrap_or(0);
            // Not from the pool of payloads, since records are held for as long as the disk is full.
            let _workspace = loop {
                match take_room(&self.node.memory().sessions, WORKSPACE_BYTES) {
                    Some(workspace) => break workspace,
                    None => _ = Timer::after(RETRY).await,
                }
            };
            Box::pin(self.store(&buffer[..count], count == 0)).await;
            if count == 0 {
                return;
            }
        }
    }

    /// Stores the lines that `bytes` complete. At the end, what is left over counts too.
    async fn store(&mut self, mut bytes: &[u8], is_end: bool) {
        // A node that is joining does not know the gateway's name yet.
        self.node.serving().await;
        loop {
            for parcel in self.convert(&mut bytes, is_end).list {
                self.write(parcel).await;
            }
            yield_now().await;
            if bytes.is_empty() {
                return;
            }
        }
    }

    fn convert(&mut self, bytes: &mut &[u8], is_end: bool) -> Parcels {
        let Self { node, device, topic, splitter, parser, may_lack_start } = self;
        let (mut parcels, mut shaper) = (Parcels::default(), Shaper::new(node.gateway_name()));
        let origin = Origin { device, topic, detail: None, now: node.clock().now() };
        while !parcels.are_ample()
            && let Some(line) = if is_end { splitter.finish() } else { splitter.next(bytes) }
        {
            let is_first = *may_lack_start && line.number == 1;
            if parser.take_header(line.text) {
                continue;
            }
            shaper.shape(&mut parcels, origin, line.text, &mut |object| match parser.shows_its_ends() {
                _ if line.is_cut => {
                    Err(Unfit::Other("it is longer than 4096 bytes, and only those are kept"))
                }
                false if is_first => Err(Unfit::Other("it may have begun before the port was opened")),
                false if is_end => Err(Unfit::Other("it has no line ending, so it may be cut short")),
                _ => parser.fill(line.text, object),
            });
        }
        parcels
    }

    /// Nobody will send it again, so this waits for room on the disk, or for a leader.
    async fn write(&self, mut parcel: Parcel) {
        let batch = std::mem::take(&mut parcel.batch).finish(Codec::None, None);
        loop {
            let append =
                async { self.node.append(&parcel.partition(&self.node).await?, batch.clone()).await };
            match append.await {
                Ok(_unflushed) => return,
                // Noise must not hold up the readings behind it.
                Err(error @ Error::DiskFull) if parcel.is_dead_letter() => {
                    return throttled!(Warn, "dropped a dead letter from {:?}: {error}", self.device);
                }
                Err(error) => throttled!(Warn, "lines from {:?} wait: {error}", self.device),
            }
            Timer::after(RETRY).await;
        }
    }
}
