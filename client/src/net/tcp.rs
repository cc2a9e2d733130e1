//! A transport over the standard library's TCP, which reconnects by itself.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::{READ_WAIT, is_pause, no_address, random};
use crate::{Silent, Transport};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A gateway that loses power closes nothing, so a connection this long without an answer is dropped.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A TCP connection to a `HOST:PORT`, which is looked up and dialled when it is needed, and again after it breaks.
#[derive(Debug)]
pub struct Tcp {
    gateway: String,
    stream: Option<TcpStream>,
    started: Instant,
    unanswered_since: Option<Instant>,
    /// How long to wait before dialling. It grows until a gateway answers.
    pause: Duration,
}

impl From<String> for Tcp {
    fn from(gateway: String) -> Self {
        Self { gateway, stream: None, started: Instant::now(), unanswered_since: None, pause: Duration::ZERO }
    }
}

impl Tcp {
    fn dial(&mut self) -> io::Result<TcpStream> {
        // Jitter keeps a site's devices from returning all at once.
        let percent = 50 + (random() % 51) as u32;
        std::thread::sleep(self.pause * percent / 100);
        self.pause = (self.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.unanswered_since = None;

        let mut outcome = Err(no_address());
        for address in self.gateway.to_socket_addrs()? {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let stream = outcome?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(READ_WAIT))?;
        stream.set_write_timeout(Some(SILENCE_TIMEOUT))?;
        Ok(stream)
    }
}

// Each call takes the stream and puts it back only on success, so an error drops the connection.
impl Transport for Tcp {
    type Error = io::Error;

    fn now_ms(&mut self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut stream = self.stream.take().map_or_else(|| self.dial(), Ok)?;
        stream.write_all(bytes)?;
        self.unanswered_since.get_or_insert_with(Instant::now);
        self.stream = Some(stream);
        Ok(())
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(mut stream) = self.stream.take() else {
            std::thread::sleep(READ_WAIT);
            return Ok(0);
        };
        let length = match stream.read(buffer) {
            Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
            Ok(length) => {
                (self.unanswered_since, self.pause) = (None, Duration::ZERO);
                length
            }
            Err(error) if !is_pause(&error) => return Err(error),
            Err(_) if self.unanswered_since.is_some_and(|since| since.elapsed() > SILENCE_TIMEOUT) => {
                return Err(Silent.into());
            }
            Err(_) => 0,
        };
        self.stream = Some(stream);
        Ok(length)
    }
}
