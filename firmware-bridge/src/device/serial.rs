//! Devices on serial ports.

use std::fs::File;
use std::io::{self, Read};
use std::rc::Rc;

use smol::Async;
use smol::io::AsyncWriteExt;

use super::stream::{Conversation, Stream};
use super::{Admission, Bridge, Link};
use crate::SerialPort;

/// Serves the port whenever it is there. Whoever can plug into the gateway is let in.
pub(super) async fn serve(bridge: Rc<Bridge>, port: SerialPort) {
    let link = || Link::new(bridge.clone(), Admission::Anyone);
    port.keep_open(async |file| Conversation::new(link(), file).run().await).await;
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
