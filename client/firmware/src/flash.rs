//! The upper half of the chip's own flash.

use core::convert::Infallible;

use embedded_storage_async::nor_flash::{ErrorType, MultiwriteNorFlash, NorFlash, ReadNorFlash};

use crate::Register;

const READY: Register = Register(0x4001_e400);
const MODE: Register = Register(0x4001_e504);
const ERASE_PAGE: Register = Register(0x4001_e508);
const START: u32 = 128 << 10;
const BYTES: u32 = 128 << 10;

pub struct Flash;

/// No offset reaches the program, or leaves the flash.
fn word(offset: u32) -> Register {
    Register(START + ((offset % BYTES) & !3))
}

fn change(mode: u32, register: Register, value: u32) {
    MODE.write(mode);
    register.write(value);
    while READY.read() == 0 {}
    MODE.write(0);
}

impl ErrorType for Flash {
    type Error = Infallible;
}

impl ReadNorFlash for Flash {
    const READ_SIZE: usize = 1;

    async fn read(&mut self, offset: u32, bytes: &mut [u8]) -> Result<(), Infallible> {
        for (at, byte) in (offset..).zip(bytes) {
            *byte = (word(at).read() >> (at % 4 * 8)) as u8;
        }
        Ok(())
    }

    fn capacity(&self) -> usize {
        BYTES as usize
    }
}

impl NorFlash for Flash {
    const WRITE_SIZE: usize = 4;
    const ERASE_SIZE: usize = 1024;

    async fn erase(&mut self, from: u32, to: u32) -> Result<(), Infallible> {
        (from..to).step_by(Self::ERASE_SIZE).for_each(|page| change(2, ERASE_PAGE, word(page).0));
        Ok(())
    }

    async fn write(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Infallible> {
        for (at, value) in (offset..).step_by(4).zip(bytes.as_chunks().0) {
            change(1, word(at), u32::from_le_bytes(*value));
        }
        Ok(())
    }
}

impl MultiwriteNorFlash for Flash {}
