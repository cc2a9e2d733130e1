//! Any batch is refused, or can be read to its end with the records that its header counts.

#![no_main]

use dormouse_gateway_fuzz::{batch, seed};
use dormouse_records::{Batch, Batches, Codec, ValidBatch};

libfuzzer_sys::fuzz_target!(
    init: seed(Codec::ALL.into_iter().flat_map(|codec| [1, 9].map(|count| batch(codec, count).into_bytes()))),
    |input: &[u8]| {
        Batches::new(input).for_each(|batch| _ = (batch.verify(), batch.lone_record()));
        // The length and the checksum are made right, as any producer could.
        let Ok(header) = Batch::first(input).map(|batch| batch.header()) else { return };
        let mut bytes = input.to_vec();
        header.seal(&mut bytes);
        let Ok(valid) = ValidBatch::new(bytes) else { return };
        let (mut records, mut count) = (valid.batch().records().unwrap(), 0);
        while let Some(record) = records.next_record().unwrap() {
            record.headers.for_each(drop);
            count += 1;
        }
        assert_eq!(count, valid.batch().header().record_count);
    }
);
