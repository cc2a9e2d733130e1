//! Devices that run the real client, and keep moving from node to node.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use dormouse_client::{Device, Session, Transport};
use dormouse_harness::Value;

use crate::ledger::SharedLedger;
use crate::network::{DEVICE_PORT, NODES, address};

const PAUSE: Duration = Duration::from_millis(200);

/// Sends a few readings at a time, until it is told to stop and all are acknowledged.
pub fn send<L>(topic: &'static str, writer: u32, ledger: SharedLedger, is_stopping: Arc<AtomicBool>)
where
    L: Transport<Error = io::Error> + From<String>,
{
    let name = format!("device-{writer}");
    let session = Session::<[u8], 1024, 1024>::new(&name, topic, writer).raw();
    let mut device = Device::new(session, Roaming::<L> { began: Instant::now(), visit: None });
    device.set_patience_ms(u64::MAX);
    let mut values = (0..).map(|number| Value { writer, number });
    while !is_stopping.load(Ordering::Relaxed) {
        let values: Vec<_> = values.by_ref().take(fastrand::usize(1..=3)).collect();
        for &value in &values {
            ledger.lock().unwrap().sent((topic, 0), value);
            let padding: String = (0..100).map(|_| fastrand::alphanumeric()).collect();
            device.queue(format!("{value} {padding}").as_bytes()).unwrap();
        }
        match device.flush() {
            Ok(()) => values.iter().for_each(|&it| ledger.lock().unwrap().acknowledged((topic, 0), it, None)),
            // Not even doubt is allowed: every node must know every session.
            Err(error) => {
                return ledger.lock().unwrap().complain(format!("{name}, at {}: {error}", values[0]));
            }
        }
        sleep(PAUSE);
    }
}

/// Leaves its node after a few seconds at most, whatever is in flight.
struct Roaming<L> {
    began: Instant,
    /// The link, and when to drop it.
    visit: Option<(L, Instant)>,
}

impl<L: From<String>> Roaming<L> {
    fn link(&mut self) -> io::Result<&mut L> {
        if self.visit.take_if(|(_, until)| *until < Instant::now()).is_some() {
            return Err(io::Error::other("the device has moved"));
        }
        let arrive = || {
            let link = address(fastrand::choice(NODES).unwrap(), DEVICE_PORT).into();
            (link, Instant::now() + Duration::from_millis(fastrand::u64(..4_000)))
        };
        Ok(&mut self.visit.get_or_insert_with(arrive).0)
    }
}

impl<L: Transport<Error = io::Error> + From<String>> Transport for Roaming<L> {
    type Error = io::Error;

    fn now_ms(&mut self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.link()?.write(bytes)
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.link()?.read(buffer)
    }
}
