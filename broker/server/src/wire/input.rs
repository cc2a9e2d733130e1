//! Reads requests from a socket, a field at a time.

use std::io;

use dormouse_base::Grant;
use dormouse_net::Socket;
use dormouse_records::varint;

use super::stall::Progress;
use crate::fault::Fault;

/// Enough for a request with one reading, so that it takes one system call.
const BUFFER_BYTES: usize = 512;
/// Kafka's own default.
const MAX_REQUEST_BYTES: usize = 100 << 20;
const CUT_SHORT: Fault = Fault::Malformed("it ends in the middle of a field");

/// The requests of one connection. [`want`](Self::want) brings bytes in, and the plain methods take them.
pub(crate) struct Input<'a> {
    socket: &'a Socket,
    buffer: [u8; BUFFER_BYTES],
    start: usize,
    end: usize,
    /// What is left of this request, buffered or not.
    left_bytes: usize,
    /// Whether it uses compact lengths and tagged fields.
    pub(crate) is_flexible: bool,
    /// Kept only of a request that joins a group.
    pub(crate) client_id: String,
    /// What the request holds, which it loses if it stalls while others wait.
    pub(crate) grant: Option<Grant>,
    progress: Progress,
}

impl<'a> Input<'a> {
    pub(crate) fn new(socket: &'a Socket) -> Self {
        Self {
            socket,
            buffer: [0; BUFFER_BYTES],
            start: 0,
            end: 0,
            left_bytes: 0,
            is_flexible: false,
            client_id: String::new(),
            grant: None,
            progress: Progress::default(),
        }
    }

    /// Waits for the next request, however long that takes. False if the peer has finished.
    pub(crate) async fn next_request(&mut self) -> Result<bool, Fault> {
        if self.start == self.end {
            (self.start, self.end) = (0, self.socket.read(&mut self.buffer).await?);
            if self.end == 0 {
                return Ok(false);
            }
        }
        (self.left_bytes, self.is_flexible, self.progress) = (4, false, Progress::default());
        self.want(4).await?;
        let size = self.i32()?;
        let too_large = || Fault::Size { size: size.into(), limit: MAX_REQUEST_BYTES };
        self.left_bytes =
            usize::try_from(size).ok().filter(|&size| size <= MAX_REQUEST_BYTES).ok_or_else(too_large)?;
        Ok(true)
    }

    pub(crate) fn left_bytes(&self) -> usize {
        self.left_bytes
    }

    /// Takes the request's grant back.
    pub(crate) fn finish(&mut self) -> Grant {
        self.grant.take().expect("a request is read with a grant")
    }

    /// Buffers the next `bytes` of the request, or as many as it has or the buffer holds.
    #[inline]
    pub(crate) async fn want(&mut self, bytes: usize) -> Result<(), Fault> {
        let bytes = bytes.min(self.left_bytes).min(BUFFER_BYTES);
        if self.end - self.start >= bytes { Ok(()) } else { Box::pin(self.fill(bytes)).await }
    }

    async fn fill(&mut self, bytes: usize) -> Result<(), Fault> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let wanted = bytes - self.end;
        self.end += read_at_least(
            self.socket,
            &self.progress,
            &mut self.buffer[self.end..],
            wanted,
            [self.grant.as_ref(), None],
        )
        .await?;
        Ok(())
    }

    pub(crate) fn take(&mut self, bytes: usize) -> Result<&[u8], Fault> {
        if bytes > self.buffered().len() {
            return Err(CUT_SHORT);
        }
        (self.start, self.left_bytes) = (self.start + bytes, self.left_bytes - bytes);
        Ok(&self.buffer[self.start - bytes..self.start])
    }

    pub(crate) fn i16(&mut self) -> Result<i16, Fault> {
        self.take(2).map(|bytes| i16::from_be_bytes([bytes[0], bytes[1]]))
    }

    pub(crate) fn i32(&mut self) -> Result<i32, Fault> {
        self.take(4).map(|bytes| i32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]))
    }

    /// The length of a string. Null is empty.
    pub(crate) fn string_length(&mut self) -> Result<usize, Fault> {
        let length = if self.is_flexible { self.varint()? - 1 } else { self.i16()?.into() };
        self.check_length(length)
    }

    /// The length of an array or of bytes. Null is empty.
    pub(crate) fn length(&mut self) -> Result<usize, Fault> {
        let length = if self.is_flexible { self.varint()? - 1 } else { self.i32()?.into() };
        self.check_length(length)
    }

    /// The next `bytes`, in a buffer that `grant` or the request's own pays for.
    pub(crate) async fn bytes(&mut self, bytes: usize, grant: Option<&Grant>) -> Result<Vec<u8>, Fault> {
        let buffered = self.buffered().len();
        if bytes <= buffered {
            return Ok(self.take(bytes)?.to_vec());
        }
        let mut whole = vec![0; bytes];
        whole[..buffered].copy_from_slice(self.take(buffered)?);
        self.left_bytes = self.left_bytes.checked_sub(bytes - buffered).ok_or(CUT_SHORT)?;
        Box::pin(read_at_least(
            self.socket,
            &self.progress,
            &mut whole[buffered..],
            bytes - buffered,
            [self.grant.as_ref(), grant],
        ))
        .await?;
        Ok(whole)
    }

    pub(crate) async fn skip(&mut self, mut bytes: usize) -> Result<(), Fault> {
        while bytes > 0 {
            self.want(bytes).await?;
            let step = self.buffered().len().clamp(1, bytes);
            bytes -= self.take(step)?.len();
            if bytes > 0 {
                smol::future::yield_now().await;
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) async fn skip_tagged_fields(&mut self) -> Result<(), Fault> {
        match self.buffered() {
            _ if !self.is_flexible => Ok(()),
            [0, ..] => self.take(1).map(drop),
            _ => Box::pin(self.skip_each_tagged_field()).await,
        }
    }

    async fn skip_each_tagged_field(&mut self) -> Result<(), Fault> {
        self.want(5).await?;
        let count = self.varint()?;
        if count > 64 {
            return Err(Fault::Malformed("it has too many tagged fields"));
        }
        for _ in 0..count {
            self.want(10).await?;
            let (_tag, length) = (self.varint()?, self.varint()?);
            self.skip(self.check_length(length)?).await?;
        }
        Ok(())
    }

    fn buffered(&self) -> &[u8] {
        &self.buffer[self.start..self.end.min(self.start + self.left_bytes)]
    }

    fn varint(&mut self) -> Result<i64, Fault> {
        let mut rest = self.buffered();
        let Some(value) = varint::take_unsigned(&mut rest).and_then(|value| u32::try_from(value).ok()) else {
            return Err(CUT_SHORT);
        };
        self.take(self.buffered().len() - rest.len())?;
        Ok(value.into())
    }

    fn check_length(&self, length: i64) -> Result<usize, Fault> {
        match usize::try_from(if length == -1 { 0 } else { length }) {
            Ok(length) if length <= self.left_bytes => Ok(length),
            _ => Err(Fault::Malformed("a length does not fit in it")),
        }
    }
}

async fn read_at_least(
    socket: &Socket,
    progress: &Progress,
    buffer: &mut [u8],
    bytes: usize,
    grants: [Option<&Grant>; 2],
) -> Result<usize, Fault> {
    let read = async {
        let mut filled = 0;
        while filled < bytes {
            let count = socket.read(&mut buffer[filled..]).await?;
            if count == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            progress.moved(count);
            filled += count;
        }
        Ok(filled)
    };
    progress.watch(read, grants).await
}
