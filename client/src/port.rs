//! A transport over `embedded-io`.

use embedded_io::{Error, ErrorKind, Read, ReadReady, Write};

use crate::Transport;

/// A UART or socket, with a function that gives milliseconds on a clock that never goes back.
pub struct Port<P, C>(pub P, pub C);

impl<P: Read + ReadReady + Write, C: FnMut() -> u64> Transport for Port<P, C> {
    type Error = ErrorKind;

    fn now_ms(&mut self) -> u64 {
        self.1()
    }

    // Not `write_all`, which can panic.
    fn write(&mut self, mut bytes: &[u8]) -> Result<(), ErrorKind> {
        while !bytes.is_empty() {
            match self.0.write(bytes).map_err(|error| error.kind())? {
                0 => return Err(ErrorKind::WriteZero),
                count => bytes = bytes.get(count..).unwrap_or_default(),
            }
        }
        self.0.flush().map_err(|error| error.kind())
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ErrorKind> {
        let read = self.0.read_ready().and_then(|ready| if ready { self.0.read(buffer) } else { Ok(0) });
        read.map_err(|error| error.kind())
    }
}
