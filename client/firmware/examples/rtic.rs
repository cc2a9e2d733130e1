//! Sends a count ten times a second from an RTIC task.

#![no_std]
#![no_main]

use cortex_m_rt as _;

/// All that this application needs to know of the chip. A real one names its peripheral access crate.
mod chip {
    pub const NVIC_PRIO_BITS: u8 = 2;
}

#[rtic::app(device = crate::chip, peripherals = false)]
mod app {
    use dormouse_client::{AsyncLink, Clock, Session};
    use dormouse_firmware::{Timer, Uart};

    #[shared]
    struct Shared {}

    #[local]
    struct Local {}

    #[init]
    fn init(_: init::Context) -> (Shared, Local) {
        report::spawn().ok();
        (Shared {}, Local {})
    }

    #[task(local = [session: Session<'static, u32> = Session::new("counter-1", "counts", 0)])]
    async fn report(context: report::Context) {
        let (session, mut timer) = (context.local.session, Timer::start());
        let mut link = AsyncLink::new([Uart::start()], timer);
        let mut count = 0;
        loop {
            let now_ms = timer.now_ms();
            count += u32::from(session.queue(&count, now_ms).is_ok());
            link.flush(session).await.ok();
            timer.sleep_until(now_ms + 100).await;
        }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    cortex_m::asm::udf()
}
