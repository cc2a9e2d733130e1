//! Batches built here, damaged here, and read by another implementation.

use dormouse_base::ProducerId;
use dormouse_records::{Batch, BatchBuilder, Codec, Error, Header, Producer, ValidBatch};
use kafka_protocol::records::RecordBatchDecoder;

fn sample(codec: Codec, count: i64) -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    for index in 0..count {
        let value = format!("reading {index}");
        builder.push(
            1000 - index,
            (index % 2 == 0).then_some(b"key"),
            Some(value.as_bytes()),
            &[("unit", None)],
        );
    }
    builder.finish(codec, Some(Producer { id: ProducerId(7), epoch: 1, base_sequence: 40 })).into_bytes()
}

fn with_header(mut bytes: Vec<u8>, change: impl FnOnce(&mut Header)) -> Vec<u8> {
    let mut header = Batch::first(&bytes).unwrap().header();
    change(&mut header);
    header.seal(&mut bytes);
    bytes
}

#[test]
fn another_decoder_reads_what_we_build() {
    let decoded =
        RecordBatchDecoder::decode(&mut bytes::Bytes::from(sample(Codec::None, 3))).unwrap().records;
    assert_eq!(decoded.len(), 3);
    let last = &decoded[2];
    assert_eq!((last.offset, last.timestamp, last.producer_id, last.sequence), (2, 998, 7, 42));
    assert_eq!((last.key.as_deref(), last.value.as_deref()), (Some(&b"key"[..]), Some(&b"reading 2"[..])));
    assert_eq!(last.headers.len(), 1);
}

#[test]
fn every_codec_round_trips_past_its_window() {
    for codec in Codec::ALL {
        let valid = ValidBatch::new(sample(codec, 20_000)).unwrap();
        assert_eq!(valid.batch().header().codec(), Ok(codec));
        let (mut records, mut count) = (valid.batch().records().unwrap(), 0);
        while let Some(record) = records.next_record().unwrap() {
            assert_eq!(record.value, Some(format!("reading {count}").as_bytes()));
            assert_eq!(record.headers.collect::<Vec<_>>(), [(&b"unit"[..], None)]);
            count += 1;
        }
        assert_eq!(count, 20_000);
    }
}

#[test]
fn an_unset_maximum_timestamp_is_repaired() {
    let valid =
        ValidBatch::new(with_header(sample(Codec::Gzip, 3), |header| header.max_timestamp_ms = -1)).unwrap();
    assert_eq!(valid.batch().header().max_timestamp_ms, 1000);
    assert_eq!(valid.batch().verify(), Ok(()));
}

#[test]
fn a_header_that_lies_is_refused() {
    let lies: [fn(&mut Header); 6] = [
        |header| (header.record_count, header.last_offset_delta) = (2, 1),
        |header| (header.record_count, header.last_offset_delta) = (i32::MAX, i32::MAX - 1),
        |header| header.last_offset_delta = 9,
        |header| header.attributes = 7,
        |header| header.attributes = 1 << 5,
        |header| header.base_sequence = -1,
    ];
    for lie in lies {
        assert!(matches!(ValidBatch::new(with_header(sample(Codec::None, 3), lie)), Err(Error::Invalid(_))));
    }
}

#[test]
fn lz4_that_kafkas_own_decoder_cannot_read_is_refused() {
    use std::io::Write;
    let (plain, whole) = (sample(Codec::None, 3), sample(Codec::Lz4, 3));
    let mut linked = lz4::EncoderBuilder::new().build(whole[..Header::BYTES].to_vec()).unwrap();
    linked.write_all(&plain[Header::BYTES..]).unwrap();
    for mut bytes in [linked.finish().0, whole[..whole.len() - 4].to_vec()] {
        Batch::first(&whole).unwrap().header().seal(&mut bytes);
        assert_eq!(ValidBatch::new(bytes), Err(Error::Compression));
    }
}

#[test]
fn inflation_is_limited_by_batch_and_by_record() {
    for (count, value_bytes, fits) in [(30, 1 << 20, true), (33, 1 << 20, false), (1, 2 << 20, false)] {
        let mut builder = BatchBuilder::new();
        (0..count).for_each(|_| builder.push(0, None, Some(&vec![0; value_bytes]), &[]));
        match ValidBatch::new(builder.finish(Codec::Zstd, None).into_bytes()) {
            Ok(_) => assert!(fits),
            Err(error) => assert!(!fits && matches!(error, Error::TooLarge(_)), "{error}"),
        }
    }
}

#[test]
fn damage_is_an_error_or_leaves_a_readable_batch() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..5_000 {
        let mut bytes = sample(Codec::ALL[round % 5], 5);
        let at = random.usize(21..bytes.len());
        bytes[at] ^= random.u8(1..);
        assert_eq!(ValidBatch::new(bytes.clone()), Err(Error::Checksum));
        if let Ok(valid) = ValidBatch::new(with_header(bytes, |_| ())) {
            let mut records = valid.batch().records().unwrap();
            (0..5).for_each(|_| assert!(records.next_record().unwrap().is_some()));
        }
    }
}
