//! Devices that run the real client, and send only as many readings as they are told to.

use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use dormouse_client::{Schema, TcpDevice};
use serde::Serialize;

use crate::{PATIENCE, Reading};

/// A reading as firmware would declare it. The gateway adds the device's name and the time.
#[derive(Serialize, Schema)]
struct Climate {
    temperature: f32,
    humidity: f32,
    light: f32,
    co2: f32,
    occupied: bool,
}

/// A thread for each device, which sends one reading at a time and waits for its acknowledgement.
pub(crate) struct Sensors {
    permits: Sender<()>,
    acknowledgements: Receiver<()>,
    permitted: usize,
    acknowledged: usize,
}

impl Sensors {
    pub fn new(gateway: SocketAddr, topic: &'static str, readings: &[Reading]) -> Self {
        let (permits, shared_permits) = mpsc::channel();
        let shared_permits = Arc::new(Mutex::new(shared_permits));
        let (acknowledge, acknowledgements) = mpsc::channel();
        for (name, readings) in Reading::by_device(readings) {
            let (permits, acknowledge) = (shared_permits.clone(), acknowledge.clone());
            thread::spawn(move || {
                let mut device = TcpDevice::connect(gateway, &name, topic);
                device.set_patience_ms(PATIENCE.as_millis() as u64);
                for Reading { ts, temperature, humidity, light, co2, occupied, .. } in readings {
                    let Ok(()) = permits.lock().unwrap().recv() else { return };
                    device
                        .send_at(&Climate { temperature, humidity, light, co2, occupied }, ts as u64)
                        .unwrap();
                    let _ = acknowledge.send(());
                }
            });
        }
        Self { permits, acknowledgements, permitted: 0, acknowledged: 0 }
    }

    /// Lets `count` more readings go, and returns in the thick of it: when half of them are acknowledged.
    pub fn start_sending(&mut self, count: usize) {
        (0..count).for_each(|_| self.permits.send(()).expect("a device has readings left"));
        self.permitted += count;
        self.wait_for(self.permitted - count / 2);
    }

    /// Waits until every reading that was let go is acknowledged, and returns how many that is.
    pub fn finish_sending(&mut self) -> usize {
        self.wait_for(self.permitted);
        self.acknowledged
    }

    fn wait_for(&mut self, acknowledged: usize) {
        while self.acknowledged < acknowledged {
            self.acknowledgements.recv_timeout(PATIENCE).expect("the gateway acknowledges a reading");
            self.acknowledged += 1;
        }
    }
}
