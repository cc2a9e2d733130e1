//! The uplink against Apache Kafka, where its rules for producers, retention and rejections are the real ones.

use std::rc::Rc;
use std::time::Duration;

use dormouse_base::{Clock, Offset, SimTime, UNSET_CLOCK_HEADER, wall_clock_ms};
use dormouse_harness::{Client, Kafka, Link, PATIENCE, Record, once_in_order};
use dormouse_net::client::{Address, NewTopic};
use dormouse_node::{Config, DEAD_LETTERS, Node, Topic};
use dormouse_records::{Batch, BatchBuilder, Codec, partition_for_key};
use dormouse_storage::SimDisk;
use dormouse_uplink::{Monitor, Uplink};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::{CreateAclsRequest, DeleteRecordsRequest, TopicName};
use serde_json::{Value, json};
use smol::{LocalExecutor, Task, Timer};

/// In 2015, so that Kafka forgets the producer at its next sweep.
const LONG_AGO_MS: i64 = 1_423_000_000_000;

const KAFKA_SETTINGS: [&str; 4] = [
    "producer.id.expiration.ms=3000",
    "producer.id.expiration.check.interval.ms=100",
    "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found=true",
];

/// Kafka's numbers for two rights.
const READ: i8 = 3;
const WRITE: i8 = 4;

/// The dead letters' share of the disk.
const SHARE_BYTES: usize = 2 << 20;

struct Site<'a> {
    executor: &'a LocalExecutor<'static>,
    kafka: &'a Kafka,
    node: Node,
}

impl Site<'_> {
    /// Dropping the task stops the uplink as a kill would.
    async fn start_uplink(&self) -> Task<()> {
        self.start_route(json!({})).await.0
    }

    async fn start_route(&self, mut route: Value) -> (Task<()>, Monitor) {
        route["upstream"] = self.link().address().to_string().into();
        (route["clock-wait"], route["delay"]) = ("0s".into(), "1ms".into());
        let uplink =
            Uplink::open(self.node.clone(), vec![serde_json::from_value(route).unwrap()]).await.unwrap();
        let monitor = uplink.monitor();
        (self.executor.spawn(async { panic!("{:?}", uplink.run().await) }), monitor)
    }

    fn link(&self) -> &Link {
        self.kafka.link()
    }

    fn centre(&self) -> Client {
        Client::connect(self.kafka.address())
    }

    async fn write(&self, topic: &str, timestamp_ms: i64, records: &[(Option<&str>, &str)]) -> Topic {
        let mut batch = BatchBuilder::new();
        for (key, value) in records {
            batch.push(timestamp_ms, key.map(str::as_bytes), Some(value.as_bytes()), &[("unit", Some(b"C"))]);
        }
        let topic = self.node.topic_or_create(topic).await.unwrap();
        let pending =
            self.node.append(&topic.partitions()[0], batch.finish(Codec::Zstd, None)).await.unwrap();
        pending.committed().await.unwrap();
        topic
    }

    async fn mirror(&self, topic: &str, timestamp_ms: i64, records: &[(Option<&str>, &str)]) {
        let topic = self.write(topic, timestamp_ms, records).await;
        until("the topic is mirrored", || owed(&topic) == 0).await;
    }

    /// Has Kafka store a record while the uplink hears nothing, then cuts the link.
    async fn store_in_doubt(&self, topic: &str, timestamp_ms: i64) {
        self.mirror(topic, timestamp_ms, &[(None, "first")]).await;
        self.link().lose_responses();
        self.write(topic, timestamp_ms, &[(None, "in doubt")]).await;
        until("Kafka has it", || self.centre().end_offset(topic, 0) == Ok(2)).await;
        self.link().cut();
    }

    async fn wait_until_kafka_forgets(&self, topic: &str) {
        let admin = self.admin();
        let target = admin.topic(topic, false).await.unwrap().partitions.remove(0).target;
        let forgotten = || smol::block_on(admin.producers(&[&target])).remove(0).unwrap().is_empty();
        until("Kafka forgets the producer", forgotten).await;
    }

    fn admin(&self) -> dormouse_net::client::Client {
        let address: Address = self.kafka.address().to_string().parse().unwrap();
        dormouse_net::client::Client::new(address, PATIENCE, 1 << 20)
    }

    /// Once a topic has one right, it has no others.
    fn allow(&self, topic: &'static str, operation: i8) {
        let (topic_type, literal, allow) = (2, 3, 3);
        let right = AclCreation::default()
            .with_resource_type(topic_type)
            .with_resource_name(topic.into())
            .with_resource_pattern_type(literal)
            .with_principal("User:ANONYMOUS".into())
            .with_host("*".into())
            .with_operation(operation)
            .with_permission_type(allow);
        let answer = self.centre().call(&CreateAclsRequest::default().with_creations(vec![right]), 2);
        assert_eq!(answer.results[0].error_code, 0);
    }

    fn may_read(&self, topic: &str) -> bool {
        let admin = self.admin();
        let target = smol::block_on(admin.topic(topic, false)).unwrap().partitions.remove(0).target;
        smol::block_on(admin.fetch(&[(&target, Offset(0))], 1, Duration::ZERO))[0].is_ok()
    }

    async fn create_at_centre(&self, name: &str, partitions: i32, settings: &[(&'static str, &'static str)]) {
        self.admin()
            .create_topic(&NewTopic {
                name,
                partitions: Some(partitions),
                replication_factor: None,
                settings,
            })
            .await
            .unwrap();
    }
}

fn owed(topic: &Topic) -> i64 {
    let partition = &topic.partitions()[0];
    partition.owed_before(partition.high_watermark())
}

async fn until(what: &str, mut happened: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !happened() {
        assert!(began.elapsed() < PATIENCE, "timed out until {what}");
        Timer::after(PATIENCE / 5000).await;
    }
}

fn is_marked(record: &Record) -> bool {
    record.headers.iter().any(|(name, _)| name == "dormouse.origin")
}

async fn a_batch_in_doubt_is_found(site: &Site<'_>, topic: &str, timestamp_ms: i64, restart: bool) {
    let mut uplink = site.start_uplink().await;
    site.store_in_doubt(topic, timestamp_ms).await;
    if topic.starts_with("forgotten") {
        site.wait_until_kafka_forgets(topic).await;
    }
    if restart {
        uplink.cancel().await;
        uplink = site.start_uplink().await;
    }
    site.link().restore();
    site.mirror(topic, timestamp_ms, &[(None, "last")]).await;
    assert_eq!(site.centre().values(topic), ["first", "in doubt", "last"]);
    assert!(!site.centre().read(topic, 0, 0).iter().any(is_marked));
    uplink.cancel().await;
}

async fn a_batch_whose_evidence_expired_is_resent_marked(site: &Site<'_>) {
    site.create_at_centre("expiring", 1, &[("retention.ms", "-1")]).await;
    let uplink = site.start_uplink().await;
    site.store_in_doubt("expiring", LONG_AGO_MS).await;
    site.wait_until_kafka_forgets("expiring").await;
    let request = DeleteRecordsRequest::default().with_timeout_ms(60_000).with_topics(vec![
        DeleteRecordsTopic::default()
            .with_name(TopicName("expiring".into()))
            .with_partitions(vec![DeleteRecordsPartition::default().with_offset(2)]),
    ]);
    assert_eq!(site.centre().call(&request, 2).topics[0].partitions[0].low_watermark, 2);
    site.link().restore();
    site.mirror("expiring", LONG_AGO_MS, &[(None, "last")]).await;
    let records = site.centre().read("expiring", 0, 2);
    let seen: Vec<_> = records.iter().map(|record| (&*record.value, is_marked(record))).collect();
    assert_eq!(seen, [("in doubt", true), ("last", false)]);
    uplink.cancel().await;
}

async fn without_the_right_to_read_a_batch_in_doubt_is_resent_marked(site: &Site<'_>) {
    site.create_at_centre("secret", 1, &[("retention.ms", "-1")]).await;
    until("the topic is there", || site.centre().end_offset("secret", 0).is_ok()).await;
    site.allow("secret", WRITE);
    until("reading is forbidden", || !site.may_read("secret")).await;
    let (uplink, monitor) = site.start_route(json!({"topics": ["secret"]})).await;
    site.store_in_doubt("secret", wall_clock_ms()).await;
    site.link().restore();
    site.mirror("secret", wall_clock_ms(), &[(None, "last")]).await;
    assert_eq!(monitor.routes().await[0].marked_batches, 1);
    site.allow("secret", READ);
    until("reading is allowed", || site.may_read("secret")).await;
    // Kafka drops the copy if it still knows the producer.
    let records = site.centre().read("secret", 0, 0);
    let unmarked = records.iter().filter(|record| !is_marked(record)).map(|record| &*record.value);
    assert_eq!(unmarked.collect::<Vec<_>>(), ["first", "in doubt", "last"]);
    uplink.cancel().await;
}

async fn a_search_through_others_records_is_bounded_by_the_quota(site: &Site<'_>) {
    let (uplink, _) = site.start_route(json!({"topics": ["shared"], "quota": "1MB/day"})).await;
    site.mirror("shared", LONG_AGO_MS, &[(None, "first")]).await;
    site.wait_until_kafka_forgets("shared").await;
    site.link().lose_requests();
    site.write("shared", wall_clock_ms(), &[(None, "in doubt")]).await;
    until("the request is lost", || site.link().has_lost_a_request()).await;
    site.link().cut();
    let (mut other, value) = (site.centre(), "x".repeat(10_000));
    let mut producer = other.new_producer();
    for _ in 0..200 {
        other.produce("shared", 0, &producer.batch(Codec::None, None, [&*value])).unwrap();
    }
    let before_bytes = site.link().ip_bytes();
    site.link().restore();
    site.mirror("shared", wall_clock_ms(), &[(None, "last")]).await;
    let records = site.centre().read("shared", 0, 201);
    let seen: Vec<_> = records.iter().map(|record| (&*record.value, is_marked(record))).collect();
    assert_eq!(seen, [("in doubt", true), ("last", false)]);
    assert!(site.link().ip_bytes() - before_bytes < 200_000);
    uplink.cancel().await;
}

/// Unlike a kill, a cut loses or tears whatever was not flushed, intents included.
async fn power_cuts_lose_and_repeat_nothing(executor: &LocalExecutor<'static>, kafka: &Kafka) {
    let cuts = std::env::var("DORMOUSE_TEST_FAULTS").map_or(10, |count| count.parse().unwrap());
    let (disk, mut random, mut sent) = (SimDisk::new(2), fastrand::Rng::with_seed(2), Vec::new());
    for cut in 0..=cuts {
        let config = Config { mirrored: true, ..Config::default() };
        let site = Site { executor, kafka, node: Node::open(disk.mount(), config, executor).await.unwrap() };
        let uplink = site.start_uplink().await;
        for _ in 0..random.usize(1..5) {
            sent.push(sent.len().to_string());
            let timestamp_ms = if random.u8(..20) == 0 { LONG_AGO_MS } else { wall_clock_ms() };
            let topic = site.write("cut", timestamp_ms, &[(None, sent.last().unwrap())]).await;
            if cut == cuts || random.u8(..3) == 0 {
                until("the topic is mirrored", || owed(&topic) == 0).await;
            }
        }
        // The disk stops within a write or a flush, and the uplink gets a moment to act on that.
        disk.fail_after(random.u64(..4));
        Timer::after(Duration::from_micros(random.u64(..4_000))).await;
        uplink.cancel().await;
        disk.cut_power();
    }
    let mut centre = Client::connect(kafka.address());
    once_in_order(&sent, &centre.values("cut")).unwrap();
    assert!(!centre.read("cut", 0, 0).iter().any(is_marked));
}

async fn keys_fan_out_in_batches_that_the_centre_takes(site: &Site<'_>) {
    site.create_at_centre("fanned", 3, &[("max.message.bytes", "400")]).await;
    let uplink = site.start_uplink().await;
    let sent: Vec<_> = (0..600).map(|number| (format!("key-{}", number % 20), number.to_string())).collect();
    let records: Vec<_> = sent.iter().map(|(key, value)| (Some(&**key), &**value)).collect();
    let timestamp_ms = wall_clock_ms();
    site.mirror("fanned", timestamp_ms, &records).await;
    for partition in 0..3 {
        let expected =
            sent.iter().filter(|(key, _)| partition_for_key(key.as_bytes(), 3) == partition).cloned();
        let arrived = site.centre().read("fanned", partition as i32, 0).into_iter().map(|record| {
            assert_eq!(
                (record.timestamp_ms, record.headers),
                (timestamp_ms, vec![("unit".into(), "C".into())])
            );
            (record.key.unwrap(), record.value)
        });
        assert_eq!(arrived.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    }
    uplink.cancel().await;
}

async fn a_rejected_record_becomes_a_dead_letter(site: &Site<'_>) {
    site.write("dated", LONG_AGO_MS, &[(None, "one"), (None, "two")]).await;
    site.write("dated", wall_clock_ms() + 86_400_000, &[(Some("key"), "tomorrow")]).await;
    let (uplink, monitor) = site.start_route(json!({})).await;
    site.mirror("dated", LONG_AGO_MS, &[(None, "behind it")]).await;
    assert_eq!(site.centre().values("dated"), ["one", "two", "behind it"]);

    let letters = site.node.topic(DEAD_LETTERS).unwrap().partitions()[0].clone();
    assert_eq!((letters.high_watermark(), monitor.routes().await[0].dead_letters), (Offset(1), 1));
    let batches = site.node.read(&letters, Offset(0), 1).await.unwrap();
    let mut records = Batch::first(&batches).unwrap().records().unwrap();
    let letter = records.next_record().unwrap().unwrap();
    assert_eq!((letter.key, letter.value), (Some(&b"key"[..]), Some(&b"tomorrow"[..])));
    let (_, reason) = letter.headers.into_iter().find(|(name, _)| name == b"dormouse.reason").unwrap();
    assert!(
        str::from_utf8(reason.unwrap()).unwrap().contains("offset 2: the broker answered InvalidTimestamp")
    );
    uplink.cancel().await;
}

async fn full_dead_letters_hold_only_the_partition_at_fault(site: &Site<'_>) {
    site.create_at_centre("bulky", 1, &[("max.message.bytes", "400"), ("retention.ms", "-1")]).await;
    let large = "x".repeat(SHARE_BYTES * 3 / 8);
    for _ in 0..4 {
        site.write("bulky", LONG_AGO_MS, &[(None, &large)]).await;
    }
    let bulky = site.write("bulky", LONG_AGO_MS, &[(None, "small")]).await;
    let (uplink, monitor) = site.start_route(json!({})).await;
    until("three are dead letters", || owed(&bulky) == 2).await;
    assert_eq!(monitor.routes().await[0].dead_letters, 4);
    site.mirror("free", LONG_AGO_MS, &[(None, "flows")]).await;
    assert_eq!(owed(&bulky), 2);

    site.node.delete_topic(site.node.topic(DEAD_LETTERS).unwrap(), true).await.unwrap();
    until("the rest has gone", || owed(&bulky) == 0).await;
    assert_eq!(site.centre().values("bulky"), ["small"]);
    assert_eq!(site.node.dead_letters().await.unwrap().records, 1);
    assert_eq!(monitor.routes().await[0].dead_letters, 1);
    uplink.cancel().await;
}

async fn records_too_old_for_their_topic_are_kept(site: &Site<'_>) {
    site.create_at_centre("weekly", 1, &[]).await;
    let uplink = site.start_uplink().await;
    site.mirror("weekly", wall_clock_ms(), &[(None, "fresh")]).await;
    site.write("weekly", LONG_AGO_MS, &[(None, "late")]).await;
    let weekly = site.write("weekly", wall_clock_ms(), &[(None, "fresh again")]).await;
    until("all are sent", || site.centre().end_offset("weekly", 0) == Ok(3)).await;
    site.mirror("free", LONG_AGO_MS, &[(None, "a later round")]).await;
    assert_eq!(owed(&weekly), 2);
    uplink.cancel().await;
}

/// A gateway of its own, whose clock starts at `now_ms`.
async fn with_clock<'a>(other: &Site<'a>, now_ms: i64, is_set: bool) -> (Site<'a>, Rc<SimTime>) {
    let time =
        Rc::new(SimTime { booted_ms: now_ms.into(), is_synchronised: is_set.into(), ..SimTime::default() });
    let config = Config { mirrored: true, clock: Clock::new(time.clone()), ..Config::default() };
    let node = Node::open(SimDisk::new(3).mount(), config, other.executor).await.unwrap();
    (Site { node, ..*other }, time)
}

async fn a_batch_that_grew_too_old_in_an_outage_is_kept(other: &Site<'_>) {
    let (site, time) = with_clock(other, wall_clock_ms(), true).await;
    site.create_at_centre("outage", 1, &[]).await;
    let (uplink, monitor) = site.start_route(json!({})).await;
    site.mirror("outage", wall_clock_ms(), &[(None, "first")]).await;
    site.link().lose_requests();
    site.write("outage", wall_clock_ms(), &[(None, "in flight")]).await;
    until("the request is lost", || site.link().has_lost_a_request()).await;
    site.link().cut();
    time.uptime_ms.set(8 * 86_400_000);
    site.link().restore();
    until("it is sent", || site.centre().end_offset("outage", 0) == Ok(2)).await;
    site.mirror("free", LONG_AGO_MS, &[(None, "a later round")]).await;
    assert_eq!(monitor.routes().await[0].kept_records, 1);
    uplink.cancel().await;
}

/// The topic `weekly` has recent records by now.
async fn an_unset_clock_does_not_make_old_records_look_fresh(other: &Site<'_>) {
    let (site, _) = with_clock(other, LONG_AGO_MS, false).await;
    site.create_at_centre("stamped", 1, &[]).await;
    site.write("weekly", LONG_AGO_MS, &[(None, "dated by its producer")]).await;
    let (mut batch, guess) = (BatchBuilder::new(), site.node.clock().now().unset.unwrap().to_string());
    batch.push(LONG_AGO_MS, None, Some(b"stamped"), &[(UNSET_CLOCK_HEADER, Some(guess.as_bytes()))]);
    let topic = site.node.topic_or_create("stamped").await.unwrap();
    let pending = site.node.append(&topic.partitions()[0], batch.finish(Codec::None, None)).await;
    pending.unwrap().committed().await.unwrap();
    let (uplink, monitor) = site.start_route(json!({})).await;
    let ends = || ["weekly", "stamped"].map(|topic| site.centre().end_offset(topic, 0));
    until("both are sent", || ends() == [Ok(4), Ok(1)]).await;
    site.mirror("free", LONG_AGO_MS, &[(None, "a later round")]).await;
    let report = monitor.routes().await.remove(0);
    assert_eq!(report.kept_records, 2);
    assert!(report.problems.concat().contains("clock is unset"), "{report:?}");
    uplink.cancel().await;
}

/// One test, since Kafka is slow to start and has one link.
#[test]
fn records_arrive_once_whatever_kafka_forgets_or_rejects() {
    let kafka = Kafka::start_in(&std::env::temp_dir(), &KAFKA_SETTINGS);
    let executor = LocalExecutor::new();
    smol::block_on(executor.run(async {
        let config = Config { mirrored: true, disk_bytes: 32 * SHARE_BYTES as u64, ..Config::default() };
        let node = Node::open(SimDisk::new(1).mount(), config, &executor).await.unwrap();
        let site = Site { executor: &executor, kafka: &kafka, node };
        a_batch_in_doubt_is_found(&site, "listed", wall_clock_ms(), false).await;
        a_batch_in_doubt_is_found(&site, "listed-after-a-restart", wall_clock_ms(), true).await;
        a_batch_in_doubt_is_found(&site, "forgotten", LONG_AGO_MS, false).await;
        a_batch_in_doubt_is_found(&site, "forgotten-after-a-restart", LONG_AGO_MS, true).await;
        a_batch_in_doubt_is_found(&site, "forgotten-though-recent", wall_clock_ms(), true).await;
        a_batch_whose_evidence_expired_is_resent_marked(&site).await;
        without_the_right_to_read_a_batch_in_doubt_is_resent_marked(&site).await;
        a_search_through_others_records_is_bounded_by_the_quota(&site).await;
        keys_fan_out_in_batches_that_the_centre_takes(&site).await;
        a_rejected_record_becomes_a_dead_letter(&site).await;
        full_dead_letters_hold_only_the_partition_at_fault(&site).await;
        records_too_old_for_their_topic_are_kept(&site).await;
        a_batch_that_grew_too_old_in_an_outage_is_kept(&site).await;
        an_unset_clock_does_not_make_old_records_look_fresh(&site).await;
        site.node.stop().await.unwrap();
        power_cuts_lose_and_repeat_nothing(&executor, &kafka).await;
    }));
}
