//! Any payload gives an error, or flat JSON within the limit. Its dead letter is JSON too.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../src"]
mod src {
    pub mod flat;
}

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use src::flat::{FlatObject, MAX_BYTES};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut object = FlatObject::new();
    object.begin("d", "g", 0).unwrap();
    serde_json::from_slice::<serde_json::Value>(&object.finish_with_original(input)).unwrap();
    if object.put_message(input).is_ok() {
        let json = object.finish();
        // Raw, since a number keeps its digits even if no float could hold them.
        let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(json).unwrap();
        assert!(json.len() <= MAX_BYTES && fields.len() > 3 && fields["device"].get() == "\"d\"");
        assert!(fields.values().all(|value| !value.get().starts_with(['{', '['])));
    }
});
