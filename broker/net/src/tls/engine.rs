//! The server's end of TLS, without I/O. Its buffers exist only while they hold something.

use std::io;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus};

use super::explain;

/// A record's type, version and length.
pub(super) const HEADER_BYTES: usize = 5;
/// What sealing adds to a record, with a change of keys before it.
pub(super) const SEALING_BYTES: usize = 96;

pub(super) struct Engine {
    pub(super) connection: UnbufferedServerConnection,
    /// From the peer. The first `whole_bytes` are whole records, which rustls keeps until their message is complete.
    pub(super) incoming: Vec<u8>,
    whole_bytes: usize,
    /// What has been decrypted.
    pub(super) plain: Vec<u8>,
    /// For the peer.
    pub(super) outgoing: Vec<u8>,
    pub(super) is_finished: bool,
}

/// What to send once all that has arrived is dealt with.
#[derive(Clone, Copy)]
pub(super) enum Then<'a> {
    Nothing,
    Send(&'a [u8]),
    Close,
}

impl Engine {
    pub(super) fn new(config: Arc<ServerConfig>) -> io::Result<Self> {
        let connection = UnbufferedServerConnection::new(config).map_err(io::Error::other)?;
        let [incoming, plain, outgoing] = Default::default();
        Ok(Self { connection, incoming, whole_bytes: 0, plain, outgoing, is_finished: false })
    }

    /// Where in `incoming` the record that has begun to arrive will end, once its header has come.
    pub(super) fn record_end(&self) -> Option<usize> {
        let &[_, _, _, high, low] = self.incoming[self.whole_bytes..].first_chunk()?;
        Some(self.whole_bytes + HEADER_BYTES + usize::from(u16::from_be_bytes([high, low])))
    }

    /// Notes the records that have become whole, and returns whether there were any.
    pub(super) fn find_records(&mut self) -> bool {
        let before = self.whole_bytes;
        while let Some(end) = self.record_end().filter(|&end| end <= self.incoming.len()) {
            self.whole_bytes = end;
        }
        self.whole_bytes > before
    }

    /// Turns `incoming` into `plain` and `outgoing`. After an error, `outgoing` tells the peer why.
    pub(super) fn run(&mut self, then: Then<'_>) -> io::Result<()> {
        loop {
            let UnbufferedStatus { discard, state } = self.connection.process_tls_records(&mut self.incoming);
            let mut is_done = false;
            match state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    while let Some(record) = traffic.next_record() {
                        let payload = record.map_err(io::Error::other)?.payload;
                        self.plain.reserve_exact(payload.len());
                        self.plain.extend(payload);
                    }
                }
                Ok(ConnectionState::EncodeTlsData(data)) => encode(data, &mut self.outgoing),
                Ok(ConnectionState::TransmitTlsData(data)) => data.done(),
                Ok(ConnectionState::PeerClosed) => self.is_finished = true,
                Ok(ConnectionState::WriteTraffic(mut traffic)) => {
                    let sealed = match then {
                        Then::Nothing => Ok(()),
                        Then::Send(bytes) => append(&mut self.outgoing, bytes.len() + SEALING_BYTES, |out| {
                            traffic.encrypt(bytes, out)
                        }),
                        Then::Close => {
                            append(&mut self.outgoing, SEALING_BYTES, |out| traffic.queue_close_notify(out))
                        }
                    };
                    sealed.map_err(io::Error::other)?;
                    is_done = true;
                }
                Ok(_) if matches!(then, Then::Nothing) => is_done = true,
                Ok(_) => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(error) => return Err(self.fail(&error)),
            }
            if discard > 0 {
                self.incoming = self.incoming[discard..].to_vec();
                self.whole_bytes -= discard;
            }
            if is_done {
                return Ok(());
            }
        }
    }

    fn fail(&mut self, error: &rustls::Error) -> io::Error {
        while self.connection.wants_write()
            && let Ok(ConnectionState::EncodeTlsData(alert)) =
                self.connection.process_tls_records(&mut []).state
        {
            encode(alert, &mut self.outgoing);
        }
        io::Error::other(explain(error))
    }
}

fn encode<T>(mut data: EncodeTlsData<'_, T>, outgoing: &mut Vec<u8>) {
    if let Err(EncodeError::InsufficientSize(size)) = data.encode(&mut []) {
        append(outgoing, size.required_size, |out| data.encode(out))
            .expect("it has the room that it asked for");
    }
}

/// Lets `write` add up to `most_bytes` to `buffer`.
pub(super) fn append<E>(
    buffer: &mut Vec<u8>,
    most_bytes: usize,
    write: impl FnOnce(&mut [u8]) -> Result<usize, E>,
) -> Result<(), E> {
    let start = buffer.len();
    buffer.reserve_exact(most_bytes);
    buffer.resize(start + most_bytes, 0);
    let written = write(&mut buffer[start..]);
    buffer.truncate(start + *written.as_ref().unwrap_or(&0));
    written.map(drop)
}
