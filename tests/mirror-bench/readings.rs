//! An endless supply of office readings, in which a compressor finds no copies.

use dormouse_harness::Reading;

pub const DEVICES: usize = 50;

pub struct Office(pub Vec<Reading>);

impl Office {
    /// Each device starts at another place, and each pass shifts the times and the values.
    pub fn json(&self, device: usize, number: usize) -> String {
        let (all, at) = (&self.0, number + device * self.0.len() / DEVICES);
        let (reading, pass) = (&all[at % all.len()], at / all.len());
        let shift = |value: f32, step: f32| ((value + step * (pass + device) as f32) * 100.0).round() / 100.0;
        let elapsed_ms = reading.ts - all[device * all.len() / DEVICES].ts;
        let shifted = Reading {
            device: format!("office-{}", device + 1),
            ts: all[0].ts + elapsed_ms + pass as i64 * (all[all.len() - 1].ts - all[0].ts + 60_000),
            temperature: shift(reading.temperature, 0.01),
            humidity: shift(reading.humidity, 0.03),
            co2: shift(reading.co2, 1.0),
            ..*reading
        };
        shifted.to_json()
    }
}
