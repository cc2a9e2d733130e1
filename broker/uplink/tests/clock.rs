//! A gateway with no clock battery mirrors to another Dormouse, on a simulated disk and clock.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_base::{Clock, Offset, SimTime, UNSET_CLOCK_HEADER};
use dormouse_harness::{Link, PATIENCE};
use dormouse_net::Listener;
use dormouse_node::{Config, Node};
use dormouse_records::{BatchBuilder, Batches, Codec};
use dormouse_storage::{Disk, SimDisk};
use dormouse_uplink::{Monitor, Uplink};
use smol::{LocalExecutor, Task, Timer};

const STALE_MS: i64 = 1_600_000_000_000;
const HOUR_MS: i64 = 3_600_000;

type Executor = Rc<LocalExecutor<'static>>;

/// One boot of the gateway's machine.
struct Boot {
    time: Rc<SimTime>,
    files: Arc<dyn Disk>,
    node: Node,
    monitor: Monitor,
    uplink: Task<()>,
}

impl Boot {
    async fn new(number: u32, disk: &SimDisk, link: &Link, clock_wait: &str, executor: &Executor) -> Self {
        let time = Rc::new(SimTime { boot: number, booted_ms: Cell::new(STALE_MS), ..SimTime::default() });
        let config = Config { mirrored: true, clock: Clock::new(time.clone()), ..Config::default() };
        let files = disk.mount();
        let node = Node::open(files.clone(), config, executor).await.unwrap();
        let route = format!(r#"{{"upstream": "{}", "clock-wait": "{clock_wait}"}}"#, link.address());
        let uplink = Uplink::open(node.clone(), vec![serde_json::from_str(&route).unwrap()]).await.unwrap();
        let monitor = uplink.monitor();
        Self {
            time,
            files,
            node,
            monitor,
            uplink: executor.spawn(async { panic!("{:?}", uplink.run().await) }),
        }
    }

    /// Writes a reading as the bridge does, with the gateway's time unless the device has its own.
    async fn take_reading(&self, uptime_ms: i64, own_time_ms: Option<i64>) {
        self.time.uptime_ms.set(uptime_ms);
        let now = self.node.clock().now();
        let guess = now.unset.filter(|_| own_time_ms.is_none()).map(|guess| guess.to_string());
        let header = guess.as_ref().map(|guess| (UNSET_CLOCK_HEADER, Some(guess.as_bytes())));
        let (mut batch, ts_ms) = (BatchBuilder::new(), own_time_ms.unwrap_or(now.unix_ms));
        batch.push(ts_ms, None, Some(json(ts_ms).as_bytes()), header.as_slice());
        let topic = self.node.topic_or_create("readings").await.unwrap();
        let pending = self.node.append(&topic.partitions()[0], batch.finish(Codec::None, None)).await;
        pending.unwrap().committed().await.unwrap();
    }

    fn set_clock(&self, booted_ms: i64) {
        self.time.booted_ms.set(booted_ms);
        self.time.is_synchronised.set(true);
    }

    /// Looks for its key, behind that key's length. Not any write will do, since a start makes a checkpoint.
    fn has_journalled_a_correction(&self) -> bool {
        let mut journal = vec![0; 256 << 10];
        self.files.open("journal").unwrap().read_at(&mut journal, 0).unwrap();
        memchr::memmem::find(&journal, b"\x0aclock").is_some()
    }

    async fn lose_power(self, disk: &SimDisk) {
        self.uplink.cancel().await;
        disk.cut_power();
    }

    async fn until_delivered(&self) {
        until(async || self.monitor.routes().await[0].backlog_records == 0).await;
    }
}

fn json(ts_ms: i64) -> String {
    format!(r#"{{"device":"d","gateway":"g","ts":{ts_ms},"level":1}}"#)
}

async fn until(happened: impl AsyncFn() -> bool) {
    let began = Instant::now();
    while !happened().await {
        assert!(began.elapsed() < PATIENCE);
        Timer::after(Duration::from_millis(5)).await;
    }
}

/// Each record's timestamp, which must be its `ts` too, and whether it is marked.
async fn arrived(centre: &Node) -> Vec<(i64, bool)> {
    let batches =
        centre.read(&centre.topic("readings").unwrap().partitions()[0], Offset(0), 1 << 20).await.unwrap();
    let mut times = Vec::new();
    for batch in Batches::new(&batches) {
        let mut records = batch.records().unwrap();
        while let Some(record) = records.next_record().unwrap() {
            assert_eq!(record.value, Some(json(record.timestamp_ms).as_bytes()));
            times.push((record.timestamp_ms, record.headers.count() > 0));
        }
    }
    times
}

#[test]
fn readings_reach_the_centre_with_the_right_time_or_a_mark() {
    let executor = Executor::default();
    smol::block_on(executor.run(async {
        let centre = Node::open(SimDisk::new(1).mount(), Config::default(), &executor).await.unwrap();
        let listener = Listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let (link, disk) = (Link::to(listener.local_addr()), SimDisk::new(2));
        let (served, spawner, advertised) =
            (centre.clone(), executor.clone(), link.address().to_string().parse().ok());
        let listeners = vec![(listener, dormouse_server::Options { advertised, ..Default::default() })];
        let _server =
            executor.spawn(async move { dormouse_server::serve(served, listeners, &spawner).await });
        let [second_ms, third_ms] = [STALE_MS + 100 * HOUR_MS, STALE_MS + 200 * HOUR_MS];
        link.cut();

        // A whole boot with no clock.
        let boot = Boot::new(1, &disk, &link, "1h", &executor).await;
        boot.take_reading(HOUR_MS, None).await;
        boot.lose_power(&disk).await;

        // The clock is set, but the link does not come back before the power goes.
        let boot = Boot::new(2, &disk, &link, "1h", &executor).await;
        boot.take_reading(HOUR_MS, None).await;
        boot.set_clock(second_ms);
        until(async || boot.has_journalled_a_correction()).await;
        boot.take_reading(2 * HOUR_MS, None).await;
        boot.lose_power(&disk).await;

        // The link comes back, and the time a moment later.
        let boot = Boot::new(3, &disk, &link, "1h", &executor).await;
        boot.take_reading(1_000, None).await;
        boot.take_reading(2_000, Some(STALE_MS)).await;
        link.restore();
        until(async || centre.topic("readings").is_some() && boot.monitor.routes().await[0].connected).await;
        Timer::after(Duration::from_millis(500)).await;
        boot.set_clock(third_ms);
        boot.until_delivered().await;
        boot.lose_power(&disk).await;

        // A clock that is never set delays the mirror, and does not stop it.
        let boot = Boot::new(4, &disk, &link, "300ms", &executor).await;
        boot.take_reading(5_000, None).await;
        boot.until_delivered().await;

        let expected = [
            (STALE_MS + HOUR_MS, true),
            (second_ms + HOUR_MS, false),
            (second_ms + 2 * HOUR_MS, false),
            (third_ms + 1_000, false),
            (STALE_MS, false),
            (STALE_MS + 5_000, true),
        ];
        assert_eq!(arrived(&centre).await, expected);
    }));
}
