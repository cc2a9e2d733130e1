//! Kafka's four codecs, in the framings that its clients use.

use std::borrow::Cow;
use std::io::{self, Cursor, Read, Write};

use crate::{Error, MAX_BATCH_BYTES};

/// The most that a decoder may hold: 4 MiB, which is also LZ4's largest block.
const WINDOW_LOG: u32 = 22;
const WINDOW_BYTES: usize = 1 << WINDOW_LOG;
/// Kafka's own decoder reads only frames with this flag.
const LZ4_INDEPENDENT_BLOCKS: u8 = 0x20;

/// Java's snappy stream starts with this and two version numbers. Other clients send one bare block.
const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_MAGIC_BYTES: usize = 8;
const XERIAL_BLOCK_BYTES: usize = 32 << 10;

/// How a batch's records are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// Not at all.
    None = 0,
    /// gzip.
    Gzip = 1,
    /// Snappy.
    Snappy = 2,
    /// LZ4 frames.
    Lz4 = 3,
    /// Zstandard. Clients from before Kafka 2.1 cannot read it.
    Zstd = 4,
}

impl Codec {
    /// Every codec, in the order of their numbers.
    pub const ALL: [Codec; 5] = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];
}

pub(crate) enum Inflated<'a> {
    Whole(Cow<'a, [u8]>),
    Stream(Box<dyn Read + 'a>),
}

#[inline]
pub(crate) fn inflate(codec: Codec, payload: &[u8]) -> Result<Inflated<'_>, Error> {
    match codec {
        Codec::None => Ok(Inflated::Whole(payload.into())),
        _ => decoder(codec, payload).map_err(|_| Error::Compression),
    }
}

fn decoder(codec: Codec, payload: &[u8]) -> io::Result<Inflated<'_>> {
    Ok(match codec {
        Codec::None => Inflated::Whole(payload.into()),
        Codec::Gzip => Inflated::Stream(Box::new(flate2::bufread::MultiGzDecoder::new(payload))),
        Codec::Lz4 if payload.get(4).is_some_and(|flags| flags & LZ4_INDEPENDENT_BLOCKS == 0) => {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Codec::Lz4 => Inflated::Stream(Box::new(WholeLz4(Some(lz4::Decoder::new(payload)?)))),
        Codec::Snappy if payload.starts_with(&XERIAL_HEADER[..XERIAL_MAGIC_BYTES]) => {
            let blocks = payload.get(XERIAL_HEADER.len()..).unwrap_or_default();
            Inflated::Stream(Box::new(Xerial { blocks, block: Cursor::default() }))
        }
        Codec::Snappy => Inflated::Whole(snappy_block(payload)?.into()),
        // One call is fastest, and needs no window. So it also reads a batch that declares too large a one.
        Codec::Zstd => {
            let is_streamable = zstd_window_bytes(payload).is_some_and(|bytes| bytes <= WINDOW_BYTES as u64);
            match zstd::bulk::decompress(payload, if is_streamable { MAX_BATCH_BYTES } else { WINDOW_BYTES })
            {
                Ok(whole) => Inflated::Whole(whole.into()),
                Err(_) => {
                    let mut stream = zstd::Decoder::with_buffer(payload)?;
                    stream.window_log_max(WINDOW_LOG)?;
                    Inflated::Stream(Box::new(stream))
                }
            }
        }
    })
}

/// The window that a frame declares (RFC 8878, 3.1.1.1), unless it is all one segment.
fn zstd_window_bytes(frame: &[u8]) -> Option<u64> {
    let &[_, _, _, _, descriptor, window] = frame.first_chunk()?;
    (descriptor & 0x20 == 0).then(|| (8 + u64::from(window & 7)) << (7 + (window >> 3)))
}

/// A frame that must reach its end mark, as Kafka's own decoder demands.
struct WholeLz4<'a>(Option<lz4::Decoder<&'a [u8]>>);

impl Read for WholeLz4<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.0.as_mut().map_or(Ok(0), |decoder| decoder.read(out))?;
        if let Some(decoder) = self.0.take_if(|_| count == 0 && !out.is_empty()) {
            decoder.finish().1.map_err(|_| io::ErrorKind::UnexpectedEof)?;
        }
        Ok(count)
    }
}

fn snappy_block(block: &[u8]) -> io::Result<Vec<u8>> {
    if snap::raw::decompress_len(block)? > WINDOW_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(snap::raw::Decoder::new().decompress_vec(block)?)
}

/// Snappy blocks, each behind its big-endian length.
struct Xerial<'a> {
    blocks: &'a [u8],
    block: Cursor<Vec<u8>>,
}

impl Read for Xerial<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.block.position() == self.block.get_ref().len() as u64 && !self.blocks.is_empty() {
            let mut length = [0; 4];
            self.blocks.read_exact(&mut length)?;
            let block = self.blocks.split_off(..u32::from_be_bytes(length) as usize);
            self.block = Cursor::default();
            self.block = Cursor::new(snappy_block(block.ok_or(io::ErrorKind::UnexpectedEof)?)?);
        }
        self.block.read(out)
    }
}

/// Appends `records` to `out`, compressed.
pub(crate) fn deflate(codec: Codec, records: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    match codec {
        Codec::None => out.extend_from_slice(records),
        Codec::Gzip => {
            let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
            encoder.write_all(records)?;
            encoder.finish()?;
        }
        Codec::Snappy => {
            out.extend_from_slice(XERIAL_HEADER);
            let mut encoder = snap::raw::Encoder::new();
            for block in records.chunks(XERIAL_BLOCK_BYTES) {
                let block = encoder.compress_vec(block)?;
                out.extend_from_slice(&(block.len() as u32).to_be_bytes());
                out.extend_from_slice(&block);
            }
        }
        Codec::Lz4 => {
            let mut encoder = lz4::EncoderBuilder::new()
                .block_mode(lz4::BlockMode::Independent)
                .block_checksum(lz4::liblz4::BlockChecksum::NoBlockChecksum)
                .checksum(lz4::ContentChecksum::NoChecksum)
                .build(out)?;
            encoder.write_all(records)?;
            encoder.finish().1?;
        }
        Codec::Zstd => {
            // The default level's tables take over a megabyte for a large input.
            let level = if records.len() > 256 << 10 { 1 } else { zstd::DEFAULT_COMPRESSION_LEVEL };
            out.extend_from_slice(&zstd::bulk::compress(records, level)?)
        }
    }
    Ok(())
}
