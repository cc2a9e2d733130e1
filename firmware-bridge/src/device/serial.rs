//! Devices on serial ports, which come and go with their cables.

use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use smol::io::AsyncWriteExt;
use smol::{Async, Timer};

use super::stream::{Conversation, Stream};
use super::{Admission, Bridge, Link};

const REOPEN_INTERVAL: Duration = Duration::from_millis(500);
const DEFAULT_BAUD: NonZeroU32 = NonZeroU32::new(115_200).unwrap();

/// A serial port with one device on it: 8 data bits, no parity, 1 stop bit and no flow control.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SerialPort {
    /// Followed anew each time that the port is opened, so a link in `/dev/serial/by-id` finds its adapter again.
    pub path: PathBuf,
    /// Its speed.
    #[serde(default = "default_baud")]
    pub baud: NonZeroU32,
}

fn default_baud() -> NonZeroU32 {
    DEFAULT_BAUD
}

impl SerialPort {
    fn open(&self) -> io::Result<Async<File>> {
        let port = serial2::SerialPort::open(&self.path, self.baud.get())?;
        let file = File::from(OwnedFd::from(port));
        // Two readers would each get half of the bytes.
        file.try_lock().map_err(|_| io::Error::other("another program or another setting has it"))?;
        Async::new(file)
    }
}

/// Serves the port whenever it is there.
pub(super) async fn serve(bridge: Rc<Bridge>, port: SerialPort) {
    let (path, mut last_trouble) = (&port.path, None);
    loop {
        let trouble = match port.open() {
            Ok(file) => {
                log::info!("listening on the serial port {path:?}");
                last_trouble = None;
                // Whoever can plug into the gateway is let in.
                let link = Link::new(bridge.clone(), Admission::Anyone);
                Conversation::new(link, file)
                    .run()
                    .await
                    .map_or_else(|error| error.to_string(), |()| "it hung up".into())
            }
            Err(error) => error.to_string(),
        };
        if last_trouble.as_ref() != Some(&trouble) {
            log::warn!("waiting for the serial port {path:?}: {trouble}");
        }
        last_trouble = Some(trouble);
        Timer::after(REOPEN_INTERVAL).await;
    }
}

impl Stream for Async<File> {
    const IS_WIRE: bool = true;

    fn readable(&self) -> impl Future<Output = io::Result<()>> {
        self.readable()
    }

    async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(|mut file| file.read(buffer)).await
    }

    async fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        AsyncWriteExt::write_all(&mut { self }, bytes).await
    }
}
