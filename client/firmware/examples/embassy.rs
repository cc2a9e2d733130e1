//! Sends the temperature of a micro:bit v2 (an nRF52833) once a second, through its USB serial port.

#![no_std]
#![no_main]

use dormouse_client::{AsyncLink, Clock, Schema, Session};
use embassy_executor::Spawner;
use embassy_nrf::buffered_uarte::{self, BufferedUarte};
use embassy_nrf::{bind_interrupts, peripherals, temp, uarte};
use embassy_time::{Duration, Instant, Timer, with_deadline};

bind_interrupts!(struct Interrupts {
    UARTE0 => buffered_uarte::InterruptHandler<peripherals::UARTE0>;
    TEMP => temp::InterruptHandler;
});

#[derive(serde::Serialize, Schema)]
struct Climate {
    temperature: f32,
}

struct Uptime;

impl Clock for Uptime {
    fn now_ms(&mut self) -> u64 {
        Instant::now().as_millis()
    }

    async fn sleep_until(&mut self, deadline_ms: u64) {
        Timer::at(Instant::from_millis(deadline_ms)).await;
    }
}

#[embassy_executor::main]
async fn main(_spawner: Spawner) {
    let chip = embassy_nrf::init(Default::default());
    let mut thermometer = temp::Temp::new(chip.TEMP, Interrupts);
    let (mut received, mut to_send) = ([0; 128], [0; 256]);
    let uart = BufferedUarte::new(
        chip.UARTE0,
        chip.TIMER0,
        chip.PPI_CH0,
        chip.PPI_CH1,
        chip.PPI_GROUP0,
        chip.P1_08,
        chip.P0_06,
        Interrupts,
        uarte::Config::default(),
        &mut received,
        &mut to_send,
    );

    let mut session = Session::<Climate>::new("microbit-1", "climate", 0);
    let mut link = AsyncLink::new([uart], Uptime);
    loop {
        let next = Instant::now() + Duration::from_secs(1);
        let reading = Climate { temperature: thermometer.read().await.to_num() };
        // While the queue is full, new readings are dropped. Those in it wait for the next round.
        session.queue(&reading, Uptime.now_ms()).ok();
        with_deadline(next, link.flush(&mut session)).await.ok();
        Timer::at(next).await;
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    cortex_m::asm::udf()
}
