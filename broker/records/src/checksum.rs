//! CRC-32C. `crc-fast` uses the processor's instructions where it can. Elsewhere it would only add 660 kB of tables
//! for other checksums, so one table stands in for it.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod engine {
    pub(super) use crc_fast::{Digest, crc32_iscsi as checksum};

    pub(super) fn digest() -> Digest {
        Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi)
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod engine {
    use crc::{CRC_32_ISCSI, Crc, Table};

    pub(super) type Digest = crc::Digest<'static, u32, Table<16>>;

    static TABLE: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISCSI);

    pub(super) fn checksum(bytes: &[u8]) -> u32 {
        TABLE.checksum(bytes)
    }

    pub(super) fn digest() -> Digest {
        TABLE.digest()
    }
}

/// The checksum of `bytes`.
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    engine::checksum(bytes)
}

/// The checksum of bytes that come in parts.
pub struct Crc32c {
    digest: engine::Digest,
    size_bytes: u64,
}

impl Default for Crc32c {
    fn default() -> Self {
        Self { digest: engine::digest(), size_bytes: 0 }
    }
}

impl Crc32c {
    /// Takes the next part.
    pub fn update(&mut self, part: &[u8]) {
        self.digest.update(part);
        self.size_bytes += part.len() as u64;
    }

    /// The size of the parts so far.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// The checksum of them all.
    #[allow(clippy::unnecessary_cast, reason = "the two engines differ")]
    pub fn finalize(self) -> u32 {
        self.digest.finalize() as u32
    }
}
