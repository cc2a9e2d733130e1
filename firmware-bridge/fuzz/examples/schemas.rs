//! Any description with any reading gives an error, or flat JSON within the limit.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../src/device/decode.rs"]
mod decode;
#[path = "../../src/device/shape.rs"]
mod shape;
#[path = "../../src"]
mod src {
    pub mod flat;
}

use src::flat;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok((description, payload)) = postcard::take_from_bytes::<&[u8]>(input) else { return };
    decode::raw(payload).ok();
    let Ok(shape) = shape::Shape::parse(description) else { return };
    let mut object = flat::FlatObject::new();
    object.begin("d", "g", 0).unwrap();
    if decode::decode(&shape, payload, &mut object).is_ok() {
        let json = object.finish();
        let fields: serde_json::Map<_, _> = serde_json::from_slice(json).unwrap();
        assert!(json.len() <= flat::MAX_BYTES && fields["device"] == "d");
        assert!(fields.values().all(|value| !value.is_object() && !value.is_array()));
    }
});
