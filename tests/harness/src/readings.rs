//! Readings from an office room: made up, or from a file.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::once_in_order;

/// One line of a data file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// The name of the sensor.
    pub device: String,
    /// When it was taken, in milliseconds since 1970.
    pub ts: i64,
    /// Degrees Celsius.
    pub temperature: f32,
    /// Relative humidity, in percent.
    pub humidity: f32,
    /// Lux.
    pub light: f32,
    /// Parts per million.
    pub co2: f32,
    /// Whether someone is in the room.
    pub occupied: bool,
}

impl Reading {
    /// Makes `count` readings a minute apart that drift as a room's do. The same arguments give the same ones.
    pub fn generate(device: &str, count: usize) -> Vec<Self> {
        let mut random = fastrand::Rng::with_seed(device.bytes().map(u64::from).sum());
        let mut hundredths = [2100, 2700, 30_000, 60_000];
        let mut occupied = false;
        let next = |minute| {
            for (level, step) in hundredths.iter_mut().zip([3, 8, 500, 700]) {
                *level = i32::abs(*level + random.i32(-step..=step));
            }
            occupied ^= random.u8(..100) == 0;
            let [temperature, humidity, light, co2] = hundredths.map(|level| level as f32 / 100.0);
            let ts = 1_700_000_000_000 + minute as i64 * 60_000;
            Self { device: device.to_owned(), ts, temperature, humidity, light, co2, occupied }
        };
        (0..count).map(next).collect()
    }

    /// The reading as one line of JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap()
    }

    /// Reads one JSON object, ignoring fields that a reading does not have.
    pub fn from_json(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_else(|error| panic!("{json:?} is not a reading: {error}"))
    }

    /// Asserts that the JSON `values` hold each of the readings `sent` once, with each device's in order.
    #[track_caller]
    pub fn assert_arrived(sent: &[Self], values: &[impl AsRef<str>]) {
        let arrived: Vec<_> = values.iter().map(|value| Self::from_json(value.as_ref())).collect();
        let [sent, arrived] =
            [sent, &arrived].map(|all| Self::by_device(all).into_values().flatten().collect::<Vec<_>>());
        once_in_order(&sent, &arrived).unwrap();
    }

    pub(crate) fn by_device(readings: &[Self]) -> BTreeMap<String, Vec<Self>> {
        let mut devices = BTreeMap::<_, Vec<_>>::new();
        for reading in readings {
            devices.entry(reading.device.clone()).or_default().push(reading.clone());
        }
        devices
    }

    /// The `lines`, `passes` times over. Each pass has its own device, times and levels, so no compressor finds a copy.
    pub fn shifted(lines: &[String], passes: u16) -> Vec<String> {
        let readings: Vec<_> = lines.iter().map(|line| Self::from_json(line)).collect();
        let shift = |reading: &Self, pass: u16| {
            let level = |value: f32, step: f32| ((value + step * f32::from(pass)) * 100.0).round() / 100.0;
            Self {
                device: format!("office-{}", pass + 1),
                ts: reading.ts + i64::from(pass) * 1_400_017_000,
                temperature: level(reading.temperature, 0.13),
                humidity: level(reading.humidity, 0.37),
                light: level(reading.light, 1.1),
                co2: level(reading.co2, 7.3),
                occupied: reading.occupied,
            }
        };
        (0..passes)
            .flat_map(|pass| readings.iter().map(move |reading| shift(reading, pass).to_json()))
            .collect()
    }

    /// The lines of the JSON Lines `file`, or `count` generated ones if there is none.
    pub fn lines(file: Option<&Path>, count: usize) -> Vec<String> {
        let Some(file) = file else {
            return Self::generate("office-1", count).iter().map(Self::to_json).collect();
        };
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("cannot read {file:?}: {error}"));
        let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
        let lines: Vec<_> = lines.map(str::to_owned).collect();
        assert!(!lines.is_empty(), "{file:?} holds no readings");
        lines
    }
}
