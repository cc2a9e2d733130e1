//! A transport over the standard library's TCP, which reconnects by itself.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use postcard_schema::Schema;
use serde::Serialize;

use crate::wire::MAX_FRAME_BYTES;
use crate::{Device, Session, Transport};

/// How long a read waits before the session gets to look at its deadline.
const READ_WAIT: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A gateway that loses power closes nothing, so a connection this long without an answer is dropped.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A [`Device`] with an operating system, which reaches its gateway over TCP.
///
/// ```
/// use dormouse_client::{Schema, TcpDevice};
///
/// #[derive(serde::Serialize, Schema)]
/// struct Climate {
///     temperature: f32,
///     occupied: bool,
/// }
///
/// # let gateway = include!("../tests/stand_in/gateway.rs");
/// let mut device = TcpDevice::connect(gateway, "office-1", "climate");
/// device.send(&Climate { temperature: 23.7, occupied: true })?; // Now it is on the gateway's disk.
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub type TcpDevice<'a, T> = Device<'a, T, Tcp, 16_384, MAX_FRAME_BYTES>;

impl<'a, T: Serialize + Schema + ?Sized> TcpDevice<'a, T> {
    /// Prepares to send to `topic` as `device`. It dials `gateway`, a `HOST:PORT`, when it first sends.
    pub fn connect(gateway: impl ToString, device: &'a str, topic: &'a str) -> Self {
        Self::new(Session::new(device, topic, 0), Tcp::new(gateway))
    }
}

/// A TCP connection that is dialled when it is needed, and again after it breaks.
#[derive(Debug)]
pub struct Tcp {
    gateway: String,
    stream: Option<TcpStream>,
    started: Instant,
    unanswered_since: Option<Instant>,
    /// How long to wait before dialling. It grows until a gateway answers.
    pause: Duration,
}

impl Tcp {
    /// Prepares to dial `gateway`, a `HOST:PORT` that is looked up at each attempt.
    pub fn new(gateway: impl ToString) -> Self {
        Self {
            gateway: gateway.to_string(),
            stream: None,
            started: Instant::now(),
            unanswered_since: None,
            pause: Duration::ZERO,
        }
    }

    fn dial(&mut self) -> io::Result<TcpStream> {
        // Jitter keeps a site's devices from returning all at once.
        let percent = 50 + (RandomState::new().hash_one(()) % 51) as u32;
        std::thread::sleep(self.pause * percent / 100);
        self.pause = (self.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.unanswered_since = None;

        let mut outcome = Err(io::Error::new(ErrorKind::NotFound, "the name has no address"));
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
                return Err(io::Error::new(ErrorKind::TimedOut, "it does not answer"));
            }
            Err(_) => 0,
        };
        self.stream = Some(stream);
        Ok(length)
    }
}

fn is_pause(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted)
}
