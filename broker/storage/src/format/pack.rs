//! A run of batches as it is stored: a byte for the packing, their size as a varint, then the data.

use std::io;
use std::sync::Arc;

use dormouse_records::{Batches, Codec, varint};
use zstd::bulk::{Compressor, Decompressor};

use super::columns;

const ZSTD_LEVEL: i32 = 1;
/// Above any pack that is written, so that nothing read from disk sizes an allocation freely.
const MAX_RAW_BYTES: usize = 16 << 20;

/// How batches become data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Packing {
    /// As they are.
    Plain = 0,
    /// One zstd frame.
    Whole = 1,
    /// The length of the first frame as a varint, then a zstd frame each for the numbers and the text of [`columns`].
    Columns = 2,
}

/// Packed batches. A plain pack shares its bytes with the batches themselves.
#[derive(Clone, Debug)]
pub(crate) struct Pack {
    head: Vec<u8>,
    data: Arc<Vec<u8>>,
}

impl Pack {
    fn new(packing: Packing, raw_bytes: usize, data: Arc<Vec<u8>>) -> Self {
        let mut head = vec![packing as u8];
        varint::put_unsigned(&mut head, raw_bytes as u64);
        Self { head, data }
    }

    pub(crate) fn plain(batches: Arc<Vec<u8>>) -> Self {
        Self::new(Packing::Plain, batches.len(), batches)
    }

    /// A pack that was read back, whose bytes are `stored`.
    pub(crate) fn stored(stored: &[u8]) -> Self {
        Self { head: Vec::new(), data: Arc::new(stored.to_vec()) }
    }

    /// The bytes to store, in order.
    pub(crate) fn parts(&self) -> [&[u8]; 2] {
        [&self.head, &self.data]
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        self.head.len() + self.data.len()
    }

    /// The memory that it takes beside the `batches` that it was made from.
    pub(crate) fn bytes_beside(&self, batches: &Arc<Vec<u8>>) -> usize {
        if Arc::ptr_eq(&self.data, batches) { 0 } else { self.data.capacity() }
    }

    /// The size of the batches in a stored pack.
    pub(crate) fn raw_bytes(stored: &[u8]) -> Option<usize> {
        usize::try_from(varint::take_unsigned(&mut stored.get(1..)?)?).ok()
    }
}

/// Packs and unpacks. It makes zstd's contexts when they are first needed, and keeps them.
#[derive(Default)]
pub(crate) struct Packer {
    compressor: Option<Compressor<'static>>,
    decompressor: Option<Decompressor<'static>>,
}

impl Packer {
    /// Packs one large batch. One that its producer compressed stays as it is.
    pub(crate) fn pack_large(&mut self, batch: &Arc<Vec<u8>>) -> io::Result<Pack> {
        let is_compressed = Batches::new(batch).any(|batch| batch.header().codec() != Ok(Codec::None));
        // Data that will not lose an eighth is not worth the memory or the time to inflate it.
        let mut data = Vec::with_capacity(if is_compressed { 0 } else { batch.len() - batch.len() / 8 });
        if is_compressed || self.compressor()?.compress_to_buffer(batch, &mut data).is_err() {
            return Ok(Pack::plain(batch.clone()));
        }
        data.shrink_to_fit();
        Ok(Pack::new(Packing::Whole, batch.len(), Arc::new(data)))
    }

    /// Packs runs of small batches together.
    pub(crate) fn pack_small(&mut self, runs: &[&[u8]]) -> io::Result<Pack> {
        let raw_bytes = runs.iter().map(|run| run.len()).sum();
        let (numbers, text) = columns::split(runs.iter().flat_map(|run| Batches::new(run)), raw_bytes);
        let compressor = self.compressor()?;
        let (numbers, text) = (compressor.compress(&numbers)?, compressor.compress(&text)?);
        let mut data = Vec::with_capacity(numbers.len() + text.len() + 5);
        varint::put_unsigned(&mut data, numbers.len() as u64);
        data.extend_from_slice(&numbers);
        data.extend_from_slice(&text);
        Ok(if data.len() < raw_bytes {
            Pack::new(Packing::Columns, raw_bytes, Arc::new(data))
        } else {
            Pack::plain(Arc::new(runs.concat()))
        })
    }

    /// Appends the batches of a stored pack to `out`, or leaves `out` as it was and returns `None`.
    pub(crate) fn unpack(&mut self, stored: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let start = out.len();
        let unpacked = self.try_unpack(stored, out);
        if unpacked.is_none() {
            out.truncate(start);
        }
        unpacked
    }

    fn try_unpack(&mut self, stored: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let (&packing, mut data) = stored.split_first()?;
        let raw_bytes = usize::try_from(varint::take_unsigned(&mut data)?)
            .ok()
            .filter(|&bytes| bytes <= MAX_RAW_BYTES)?;
        let start = out.len();
        out.reserve_exact(raw_bytes);
        match *[Packing::Plain, Packing::Whole, Packing::Columns].get(usize::from(packing))? {
            Packing::Plain => out.extend_from_slice(data),
            Packing::Whole => {
                let mut rest = io::Cursor::new(&mut *out);
                rest.set_position(start as u64);
                self.decompressor().ok()?.decompress_to_buffer(data, &mut rest).ok()?;
            }
            Packing::Columns => {
                let numbers_bytes = usize::try_from(varint::take_unsigned(&mut data)?).ok()?;
                let (numbers, text) = data.split_at_checked(numbers_bytes)?;
                let mut inflate = |frame| {
                    let bytes = zstd::zstd_safe::get_frame_content_size(frame).ok()??;
                    self.decompressor().ok()?.decompress(frame, (bytes as usize).min(MAX_RAW_BYTES)).ok()
                };
                columns::join(&inflate(numbers)?, &inflate(text)?, out)?;
            }
        }
        (out.len() == start + raw_bytes).then_some(())
    }

    fn compressor(&mut self) -> io::Result<&mut Compressor<'static>> {
        let compressor = self.compressor.take().map_or_else(|| Compressor::new(ZSTD_LEVEL), Ok)?;
        Ok(self.compressor.insert(compressor))
    }

    fn decompressor(&mut self) -> io::Result<&mut Decompressor<'static>> {
        let decompressor = self.decompressor.take().map_or_else(Decompressor::new, Ok)?;
        Ok(self.decompressor.insert(decompressor))
    }
}

#[cfg(test)]
mod tests {
    use dormouse_base::{LeaderEpoch, Offset, ProducerId};
    use dormouse_records::{BatchBuilder, Producer};

    use super::*;

    fn odd_batch(random: &mut fastrand::Rng) -> Vec<u8> {
        let mut builder = BatchBuilder::new();
        for _ in 0..if random.bool() { 1 } else { random.usize(1..4) } {
            let time = if random.bool() { random.i64(..) } else { 1_000 };
            let value = vec![b'v'; random.usize(..300)];
            let headers = [("name", None)];
            builder.push(
                time,
                random.bool().then_some(b""),
                random.bool().then_some(&value),
                &headers[..random.usize(..4) / 3],
            );
        }
        let id = ProducerId(if random.bool() { random.i64(0..) } else { 3 });
        let producer = Producer { id, epoch: random.i16(0..), base_sequence: i32::MAX - random.i32(0..3) };
        let codec = if random.bool() { Codec::None } else { Codec::ALL[random.usize(..5)] };
        let mut batch = builder.finish(codec, random.bool().then_some(producer));
        batch.place(Offset(random.i64(0..1 << 62)), LeaderEpoch(random.i32(..)));
        batch.into_bytes()
    }

    #[test]
    fn any_batches_come_back_byte_for_byte() {
        let (mut random, mut packer) = (fastrand::Rng::with_seed(1), Packer::default());
        for _ in 0..300 {
            let raw =
                Arc::new((0..random.usize(1..30)).flat_map(|_| odd_batch(&mut random)).collect::<Vec<_>>());
            for pack in [packer.pack_small(&[&raw]).unwrap(), packer.pack_large(&raw).unwrap()] {
                let mut out = b"before".to_vec();
                packer.unpack(&pack.parts().concat(), &mut out).unwrap();
                assert_eq!(out[6..], raw[..]);
            }
        }
    }

    #[test]
    fn a_garbled_pack_is_refused_whole_or_read_at_its_stated_size() {
        let (mut random, mut packer) = (fastrand::Rng::with_seed(2), Packer::default());
        let raw: Vec<u8> = (0..40).flat_map(|_| odd_batch(&mut random)).collect();
        let stored = packer.pack_small(&[&raw]).unwrap().parts().concat();
        for _ in 0..3_000 {
            let (mut garbled, mut out) = (stored.clone(), Vec::new());
            garbled[random.usize(..stored.len())] = random.u8(..);
            let expected = packer.unpack(&garbled, &mut out).and_then(|()| Pack::raw_bytes(&garbled));
            assert_eq!(out.len(), expected.unwrap_or(0));
        }
    }
}
