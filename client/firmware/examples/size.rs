//! Sends an office reading ten times a second, in whichever way the features say. `../check` weighs each.

#![no_std]
#![no_main]
#![allow(unused)]

use core::hint::black_box;

use dormouse_client::*;
use dormouse_firmware::{Flash, Timer, Uart};
use embedded_io::{Read, ReadReady, Write};

#[derive(serde::Serialize, Schema)]
struct Office {
    temperature: f32,
    humidity: f32,
    light: f32,
    co2: f32,
    occupied: bool,
}

/// The most RAM that the client takes, beside its two buffers.
const _: () = assert!(size_of::<Device<Office, ()>>() - 2 * 256 <= 256);

#[cortex_m_rt::entry]
fn main() -> ! {
    let (mut uart, mut timer) = (Uart::start(), Timer::start());
    let mut clock = timer;
    let mut session = Session::<Office>::new("office-1", "office", 0);
    #[cfg(feature = "keys")]
    let mut session = session.with_key(black_box(&[0; 16]), black_box(0));
    #[cfg(all(feature = "blocking", not(feature = "failover")))]
    let mut device = Device::new(session, Port(uart, move || clock.now_ms()));
    #[cfg(feature = "failover")]
    let mut device =
        Device::new(session, Failover::new([(); 2].map(|()| Port(Uart::start(), move || clock.now_ms()))));
    #[cfg(feature = "async")]
    let mut link = AsyncLink::new([uart], clock);
    #[cfg(feature = "spool")]
    let Ok(mut session) = embassy_futures::block_on(Spool::open(session, Flash, 0..8192)) else { loop {} };

    loop {
        let due_ms = timer.now_ms() + 100;
        while timer.now_ms() < due_ms {}
        let reading = Office { temperature: 23.7, humidity: 26.25, light: 585.0, co2: 749.0, occupied: true };
        let reading = black_box(&reading);

        #[cfg(feature = "session")]
        {
            black_box(session.queue(reading, due_ms).is_ok());
            while let Some(bytes) = session.transmit(due_ms) {
                uart.write(bytes);
            }
            let mut byte = [0];
            while uart.read_ready() == Ok(true) && uart.read(&mut byte).is_ok() {
                black_box(session.receive(&byte, due_ms).is_ok());
            }
        }
        #[cfg(feature = "bookmark")]
        device.session().resume(black_box(&mut Bookmark([0; 32])));
        #[cfg(feature = "blocking")]
        black_box(device.send(reading).is_ok());
        #[cfg(feature = "bookmark")]
        device.session().suspend(black_box(&mut Bookmark([0; 32])));
        #[cfg(all(feature = "async", not(feature = "spool")))]
        black_box(session.queue(reading, due_ms).is_ok());
        #[cfg(feature = "spool")]
        black_box(embassy_futures::block_on(session.queue(reading, due_ms)).is_ok());
        #[cfg(feature = "async")]
        black_box(embassy_futures::block_on(link.flush(&mut session)).is_ok());
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    cortex_m::asm::udf()
}
