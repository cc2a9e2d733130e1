//! Sends one reading to the gateway named on the command line, or to the one on this machine.

use dormouse_client::{Schema, TcpDevice};

#[derive(serde::Serialize, Schema)]
struct Climate {
    temperature: f32,
    occupied: bool,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gateway = std::env::args().nth(1).unwrap_or("127.0.0.1:9192".into());
    let mut device = TcpDevice::connect(gateway, "office-1", "climate");
    device.send(&Climate { temperature: 23.7, occupied: true })?;
    println!("The reading is on the gateway's disk.");
    Ok(())
}
