//! A data logger that loses nothing to a reset: each reading goes to flash first, and then to the gateway, sealed.

#![no_std]
#![no_main]

use core::ops::Range;

use dormouse_client::{AsyncLink, Clock, Schema, Session, Spool, SpoolError};
use dormouse_firmware::{Flash, Timer, Uart};
use embassy_futures::select::select;
use embedded_storage_async::nor_flash::{NorFlash, ReadNorFlash};

/// For the example only. Each real device has a key of its own, from `dormouse devices add`.
const KEY: [u8; 16] = *b"an example's key";
const EVERY_MS: u64 = 100;
const MARK: [u8; 4] = *b"logr";
/// After the mark, a word for each boot: enough for the example.
const BOOTS: Range<u32> = 4..4096;
const SPOOL: Range<u32> = 4096..36_864;

#[derive(serde::Serialize, Schema)]
struct Tally {
    boot: u32,
    count: u32,
}

#[cortex_m_rt::entry]
fn main() -> ! {
    embassy_futures::block_on(run());
    cortex_m::asm::udf()
}

async fn run() -> Option<()> {
    let boot = count_boot().await?;
    let session = Session::<Tally>::new("logger-1", "tallies", boot).with_key(&KEY, boot.into());
    let mut spool = Spool::open(session, Flash, SPOOL).await.ok()?;
    let mut timer = Timer::start();
    let mut link = AsyncLink::new([Uart::start()], timer);
    let mut count = 0;
    loop {
        let now_ms = timer.now_ms();
        match spool.queue(&Tally { boot, count }, now_ms).await {
            Ok(()) => count += 1,
            // The spool is full, and this reading is dropped.
            Err(SpoolError::NotQueued(_)) => {}
            Err(_) => return None,
        }
        // The next reading is taken on time, whatever the link is doing.
        select(link.flush(&mut spool), timer.sleep_until(now_ms + EVERY_MS)).await;
        timer.sleep_until(now_ms + EVERY_MS).await;
    }
}

/// A number that no earlier boot had. The first boot also erases the flash.
async fn count_boot() -> Option<u32> {
    let mut word = [0; 4];
    Flash.read(0, &mut word).await.ok()?;
    if word != MARK {
        Flash.erase(0, SPOOL.end).await.ok()?;
        Flash.write(0, &MARK).await.ok()?;
    }
    for (boot, offset) in (0..).zip(BOOTS.step_by(4)) {
        Flash.read(offset, &mut word).await.ok()?;
        if word == [0xff; 4] {
            return Flash.write(offset, &[0; 4]).await.ok().map(|()| boot);
        }
    }
    None
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    cortex_m::asm::udf()
}
