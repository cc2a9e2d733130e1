//! Milliseconds since the start.

use crate::Register;

const START: Register = Register(0x4000_8000);
const CAPTURE: Register = Register(0x4000_8040);
const WIDTH: Register = Register(0x4000_8508);
const PRESCALER: Register = Register(0x4000_8510);
const CAPTURED: Register = Register(0x4000_8540);

/// A counter at 1 MHz, which has to be read at least once an hour.
#[derive(Clone, Copy)]
pub struct Timer {
    counted_us: u32,
    now_ms: u64,
}

impl Timer {
    pub fn start() -> Self {
        WIDTH.write(3);
        PRESCALER.write(4);
        START.write(1);
        Self { counted_us: 0, now_ms: 0 }
    }

    #[inline(never)]
    pub fn now_ms(&mut self) -> u64 {
        CAPTURE.write(1);
        // A Cortex-M0 cannot divide.
        while CAPTURED.read().wrapping_sub(self.counted_us) >= 1000 {
            self.counted_us = self.counted_us.wrapping_add(1000);
            self.now_ms += 1;
        }
        self.now_ms
    }
}

#[cfg(feature = "async")]
impl dormouse_client::Clock for Timer {
    fn now_ms(&mut self) -> u64 {
        self.now_ms()
    }

    async fn sleep_until(&mut self, deadline_ms: u64) {
        while self.now_ms() < deadline_ms {
            embassy_futures::yield_now().await;
        }
    }
}
