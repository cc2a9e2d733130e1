//! Answers that stock clients rely on but seldom provoke.

use std::collections::BTreeSet;
use std::time::Instant;

use dormouse_harness::{Client, Record};
use dormouse_records::Codec;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, FetchRequest, MetadataRequest, TopicName};

use crate::running_gateway;

fn fetch(offset: i64, max_bytes: i32) -> FetchRequest {
    let partition = FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(max_bytes);
    let topic = FetchTopic::default().with_topic(TopicName("topic".into())).with_partitions(vec![partition]);
    FetchRequest::default().with_max_wait_ms(300).with_min_bytes(1).with_topics(vec![topic])
}

#[test]
fn the_manual_lists_what_is_advertised() {
    let table =
        include_str!("../../docs/kafka.md").lines().skip_while(|line| !line.starts_with("| API |")).skip(2);
    let mut listed = BTreeSet::new();
    for row in table.take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let (min, max) = cells[2].split_once(" to ").unwrap_or((cells[2], cells[2]));
        listed.extend(cells[1].split(", ").map(|name| format!("{name} {min} to {max}")));
    }
    let gateway = running_gateway();
    let apis = Client::connect(gateway.address()).call(&ApiVersionsRequest::default(), 0).api_keys;
    let public = apis.iter().filter_map(|api| {
        Some(format!("{:?} {} to {}", ApiKey::try_from(api.api_key).ok()?, api.min_version, api.max_version))
    });
    let advertised: BTreeSet<_> = public.collect();
    let (missing, stale): (Vec<_>, Vec<_>) =
        (advertised.difference(&listed).collect(), listed.difference(&advertised).collect());
    assert!(
        missing.is_empty() && stale.is_empty(),
        "docs/kafka.md lacks {missing:?}, and wrongly has {stale:?}"
    );
}

#[test]
fn every_advertised_version_of_produce_fetch_and_metadata_works() {
    let gateway = running_gateway();
    let mut client = Client::connect(gateway.address());
    let apis = client.call(&ApiVersionsRequest::default(), 0).api_keys;
    let versions = |key: ApiKey| {
        apis.iter()
            .find(|api| api.api_key == key as i16)
            .map(|api| api.min_version..=api.max_version)
            .unwrap()
    };
    for version in versions(ApiKey::Metadata) {
        let wanted = MetadataRequestTopic::default().with_name(Some(TopicName("topic".into())));
        assert_eq!(
            client.call(&MetadataRequest::default().with_topics(Some(vec![wanted])), version).topics[0]
                .partitions
                .len(),
            1
        );
    }
    let mut producer = client.new_producer();
    for (offset, version) in (0..).zip(versions(ApiKey::Produce).skip(3)) {
        let batch = producer.batch(Codec::None, None, ["21.5"]);
        let response =
            client.call(&Client::produce_request("topic", [(0, batch.clone()), (1, batch)]), version);
        let answers: Vec<_> = response.responses[0]
            .partition_responses
            .iter()
            .map(|answer| (answer.error_code, answer.base_offset))
            .collect();
        assert_eq!(answers, [(0, offset), (ResponseError::UnknownTopicOrPartition.code(), -1)]);
    }
    for version in versions(ApiKey::Fetch) {
        // The first batch comes though it is past the limit, and no other does.
        let answer = &client.call(&fetch(2, 1), version).responses[0].partitions[0];
        let offsets: Vec<_> =
            Record::decode_all(answer.records.as_ref().unwrap()).iter().map(|record| record.offset).collect();
        assert_eq!((answer.high_watermark, answer.preferred_read_replica.0, offsets), (7, -1, vec![2]));
        assert_eq!(
            client.call(&fetch(8, 1), version).responses[0].partitions[0].error_code,
            ResponseError::OffsetOutOfRange.code()
        );
    }
}

#[test]
fn a_fetch_waits_for_its_time_or_for_records() {
    let gateway = running_gateway();
    let [mut consumer, mut writer] = [(); 2].map(|()| Client::connect(gateway.address()));
    writer.create_topic("topic", 1);
    let start = Instant::now();
    assert_eq!(
        consumer.call(&fetch(0, 1_000), 12).responses[0].partitions[0].records.as_deref(),
        Some(&[][..])
    );
    assert!(start.elapsed().as_millis() >= 300);

    std::thread::scope(|threads| {
        // It would wait for longer than the harness does.
        let waiting = threads
            .spawn(|| consumer.call(&fetch(0, 1_000).with_min_bytes(100).with_max_wait_ms(i32::MAX), 12));
        let mut producer = writer.new_producer();
        ["first", "second"].into_iter().for_each(|value| {
            _ = writer.produce("topic", 0, &producer.batch(Codec::None, None, [value])).unwrap()
        });
        assert_eq!(
            Record::decode_all(waiting.join().unwrap().responses[0].partitions[0].records.as_ref().unwrap())
                .len(),
            2
        );
    });
}

#[test]
fn a_request_larger_than_the_memory_budget_is_stored() {
    let gateway = running_gateway();
    let mut client = Client::connect(gateway.address());
    client.create_topic("topic", 40);
    let batch = client.new_producer().batch(Codec::None, None, [&*"x".repeat(1_000_000)]);
    client.send_batches("topic", (0..40).map(|partition| (partition, batch.clone())));
    assert_eq!(client.acknowledgement(), Ok(0));
    assert_eq!(client.read("topic", 39, 0)[0].value.len(), 1_000_000);
}
