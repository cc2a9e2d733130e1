//! What the targets share.

use dormouse_records::{BatchBuilder, Codec, ValidBatch};

/// Puts these inputs in the corpus.
pub fn seed(inputs: impl IntoIterator<Item = Vec<u8>>) {
    for (number, input) in inputs.into_iter().enumerate() {
        std::fs::write(format!("corpus/seed-{number}"), input).unwrap();
    }
}

/// A batch of `count` readings, some with keys and headers.
pub fn batch(codec: Codec, count: usize) -> ValidBatch {
    let mut builder = BatchBuilder::new();
    for number in 0..count {
        let (value, headers) = (format!("{{\"level\":{}}}", number * 7919), [("unit", Some(&b"C"[..]))]);
        builder.push(
            number as i64,
            (number % 2 == 0).then_some(b"key"),
            Some(value.as_bytes()),
            &headers[..number % 2],
        );
    }
    builder.finish(codec, None)
}
