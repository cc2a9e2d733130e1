//! The UART that the board's USB port shows, at 115,200 baud, polled.

use core::convert::Infallible;

use crate::Register;

const START_RX: Register = Register(0x4000_2000);
const START_TX: Register = Register(0x4000_2008);
const RECEIVED: Register = Register(0x4000_2108);
const SENT: Register = Register(0x4000_211c);
const ENABLE: Register = Register(0x4000_2500);
const TX_PIN: Register = Register(0x4000_250c);
const RX_PIN: Register = Register(0x4000_2514);
const RX_DATA: Register = Register(0x4000_2518);
const TX_DATA: Register = Register(0x4000_251c);
const BAUD_RATE: Register = Register(0x4000_2524);

pub struct Uart(());

impl Uart {
    pub fn start() -> Self {
        TX_PIN.write(24);
        RX_PIN.write(25);
        BAUD_RATE.write(0x01d7_e000);
        ENABLE.write(4);
        START_RX.write(1);
        START_TX.write(1);
        Self(())
    }
}

impl embedded_io::ErrorType for Uart {
    type Error = Infallible;
}

impl embedded_io::ReadReady for Uart {
    fn read_ready(&mut self) -> Result<bool, Infallible> {
        Ok(RECEIVED.read() != 0)
    }
}

impl embedded_io::Read for Uart {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Infallible> {
        let Some(byte) = buffer.first_mut() else { return Ok(0) };
        while RECEIVED.read() == 0 {}
        RECEIVED.write(0);
        *byte = RX_DATA.read() as u8;
        Ok(1)
    }
}

impl embedded_io::Write for Uart {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, Infallible> {
        for &byte in bytes {
            SENT.write(0);
            TX_DATA.write(byte.into());
            while SENT.read() == 0 {}
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

impl embedded_io_async::Read for Uart {
    async fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Infallible> {
        while RECEIVED.read() == 0 {
            embassy_futures::yield_now().await;
        }
        embedded_io::Read::read(self, buffer)
    }
}

impl embedded_io_async::Write for Uart {
    async fn write(&mut self, bytes: &[u8]) -> Result<usize, Infallible> {
        embedded_io::Write::write(self, bytes)
    }

    async fn flush(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}
