//! Any bytes are MQTT packets or are refused, in either version, and a message can be kept as it came.

#![no_main]
#![allow(dead_code)]

#[path = "../../src/mqtt/filter.rs"]
mod filter;
#[path = "../../src/mqtt/message.rs"]
mod message;
#[path = "../../src/mqtt/packet.rs"]
mod packet;
/// The real one needs a node.
mod saved {
    pub fn encode(value: &impl serde::Serialize) -> Vec<u8> {
        postcard::to_extend(value, Vec::new()).unwrap()
    }
}

use std::time::Instant;

use packet::{Frame, Packet};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rest = input;
    while let Ok(Some(frame)) = Frame::take(&mut rest) {
        for is_v5 in [false, true] {
            _ = frame.protocol().and_then(|_| frame.connect(is_v5));
            if let Ok(Packet::Publish(_, message)) = frame.decode(is_v5) {
                assert_eq!(message.keep(Instant::now()).message(), message);
            }
        }
    }
});
