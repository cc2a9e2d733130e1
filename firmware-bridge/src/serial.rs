//! Serial ports, which come and go with their cables.

use std::fs::File;
use std::io;
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use smol::{Async, Timer};

const REOPEN_INTERVAL: Duration = Duration::from_millis(500);
pub(crate) const DEFAULT_BAUD: NonZeroU32 = NonZeroU32::new(115_200).unwrap();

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

    /// Has `serve` read the port whenever it is there.
    pub(crate) async fn keep_open(&self, mut serve: impl AsyncFnMut(Async<File>) -> io::Result<()>) {
        let (path, mut last_trouble) = (&self.path, None);
        loop {
            let trouble = match self.open() {
                Ok(file) => {
                    log::info!("listening on the serial port {path:?}");
                    last_trouble = None;
                    serve(file).await.map_or_else(|error| error.to_string(), |()| "it hung up".into())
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
}
