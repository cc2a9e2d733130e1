//! As much of the micro:bit v1 (an nRF51822) as the examples need: its UART, a timer and its flash.

#![no_std]

mod flash;
mod timer;
mod uart;

pub use flash::Flash;
pub use timer::Timer;
pub use uart::Uart;

/// A word of a peripheral, or of flash.
#[derive(Clone, Copy)]
struct Register(u32);

impl Register {
    fn read(self) -> u32 {
        // SAFETY: this crate names only aligned addresses that the chip maps, where Rust keeps nothing.
        unsafe { (self.0 as *const u32).read_volatile() }
    }

    fn write(self, value: u32) {
        // SAFETY: as for `read`.
        unsafe { (self.0 as *mut u32).write_volatile(value) }
    }
}
