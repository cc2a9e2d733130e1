//! Builds a response and writes it.

use dormouse_base::Grant;
use dormouse_net::Socket;
use dormouse_records::varint;
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use smol::future::poll_once;

use super::stall::Progress;
use crate::fault::Fault;

/// Records of this size are written from their own buffer. Fewer are cheaper to copy.
const UNCOPIED_BYTES: usize = 16 << 10;

/// One response, in parts.
pub(crate) struct Output {
    earlier: Vec<Vec<u8>>,
    last: Vec<u8>,
    is_flexible: bool,
}

impl Output {
    pub(crate) fn new(correlation_id: i32, is_flexible: bool) -> Self {
        let mut output = Self { earlier: Vec::new(), last: Vec::with_capacity(128), is_flexible };
        output.i32(0).i32(correlation_id).no_tagged_fields();
        output
    }

    pub(crate) fn of<M: Encodable + HeaderVersion>(
        correlation_id: i32,
        message: &M,
        version: i16,
    ) -> Result<Self, Fault> {
        let mut output = Self::new(correlation_id, M::header_version(version) > 0);
        message.encode(&mut output.last, version).map_err(|error| Fault::Unencodable(error.to_string()))?;
        output.last.shrink_to_fit();
        Ok(output)
    }

    pub(crate) fn i8(&mut self, value: i8) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub(crate) fn i16(&mut self, value: i16) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub(crate) fn i32(&mut self, value: i32) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub(crate) fn i64(&mut self, value: i64) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    /// The length of an array or of bytes, or null.
    pub(crate) fn length(&mut self, length: Option<usize>) -> &mut Self {
        if self.is_flexible {
            varint::put_unsigned(&mut self.last, length.map_or(0, |length| length as u64 + 1));
            self
        } else {
            self.i32(length.map_or(-1, |length| length as i32))
        }
    }

    pub(crate) fn string(&mut self, text: Option<&str>) -> &mut Self {
        if self.is_flexible {
            self.length(text.map(str::len))
        } else {
            self.i16(text.map_or(-1, |text| text.len() as i16))
        };
        self.raw(text.unwrap_or_default().as_bytes())
    }

    pub(crate) fn records(&mut self, mut batches: Vec<u8>) -> &mut Self {
        self.length(Some(batches.len()));
        if batches.len() < UNCOPIED_BYTES {
            return self.raw(&batches);
        }
        batches.shrink_to_fit();
        self.earlier.extend([std::mem::take(&mut self.last), batches]);
        self
    }

    pub(crate) fn no_tagged_fields(&mut self) -> &mut Self {
        if self.is_flexible { self.raw(&[0]) } else { self }
    }

    /// Ends one item of a list that may be long, so that no large buffer has to double.
    pub(crate) fn end_item(&mut self) {
        self.no_tagged_fields();
        if self.last.len() >= UNCOPIED_BYTES {
            self.last.shrink_to_fit();
            self.earlier.push(std::mem::take(&mut self.last));
        }
    }

    /// Writes the response. If the peer stops reading, it loses the connection before others lose `grant`'s memory.
    pub(crate) async fn send(&mut self, socket: &Socket, grant: &mut Grant) -> Result<(), Fault> {
        let bytes = self.earlier.iter().chain([&self.last]).map(Vec::len).sum::<usize>();
        self.earlier.first_mut().unwrap_or(&mut self.last)[..4]
            .copy_from_slice(&(bytes as u32 - 4).to_be_bytes());
        if self.earlier.is_empty() {
            let written = poll_once(socket.write(&self.last)).await.unwrap_or(Ok(0))?;
            if written == bytes {
                return Ok(());
            }
            self.last.drain(..written);
        }
        grant.shrink_to(self.earlier.iter().chain([&self.last]).map(Vec::capacity).sum());
        Box::pin(self.send_slowly(socket, grant)).await
    }

    async fn send_slowly(&mut self, socket: &Socket, grant: &Grant) -> Result<(), Fault> {
        let progress = Progress::default();
        let write = async {
            for part in self.earlier.drain(..).chain([std::mem::take(&mut self.last)]) {
                let mut rest = &part[..];
                while !rest.is_empty() {
                    let written = socket.write(rest).await?;
                    progress.moved(written);
                    rest = &rest[written..];
                }
            }
            Ok(())
        };
        progress.watch(write, [Some(grant), None]).await
    }

    pub(crate) fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.last.extend_from_slice(bytes);
        self
    }
}
