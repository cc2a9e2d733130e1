//! Repairs the times that the gateway stamped before its clock was set.
//!
//! Such a record says when the clock took the machine to have booted. Once the clock is set, the true time
//! of that boot is stored, once and for good, under `clock` in the `uplink` table. In a cluster, the
//! coordinator asks each node for its own.

use std::cell::RefCell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{Clock, Guess, Offset, UNSET_CLOCK_HEADER, throttled};
use dormouse_node::{Answering, Node, StateTable};
use dormouse_records::{Batch, Record};
use serde::{Deserialize, Serialize};
use smol::Timer;
use smol::lock::Mutex;

use crate::position::{Unreadable, decode, encode};

const KEY: &[u8] = b"clock";
const SUBJECT: &str = "clock-1";
const MAX_BOOTS: usize = 512;
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The latest boots whose clock was set, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Corrections {
    /// How many there have ever been. An intent records this, so that its batch is always repaired alike.
    pub count: u32,
    /// Each boot, and when it really was.
    boots: Vec<(u32, i64)>,
}

impl Corrections {
    /// What to add to the timestamp of `record`, according to the first `count` corrections.
    pub fn shift_ms(&self, record: &Record<'_>, count: u32) -> Option<i64> {
        let mut headers = record.headers;
        let guess = Guess::parse(headers.find(|(name, _)| *name == UNSET_CLOCK_HEADER.as_bytes())?.1?)?;
        let mut known = self.boots.iter().rev().skip(self.count.saturating_sub(count) as usize);
        known.find(|(boot, _)| *boot == guess.boot)?.1.checked_sub(guess.booted_ms)
    }

    fn has(&self, boot: u32) -> bool {
        self.boots.iter().any(|&(known, _)| known == boot)
    }

    fn with(&self, truth: Guess) -> Self {
        let kept = &self.boots[self.boots.len().saturating_sub(MAX_BOOTS - 1)..];
        Self { count: self.count + 1, boots: [kept, &[(truth.boot, truth.booted_ms)]].concat() }
    }
}

/// `record` with its timestamp and its JSON's `ts` moved by `shift_ms`, and with no headers.
pub fn shifted<'a>(record: &Record<'a>, shift_ms: i64, buffer: &'a mut Vec<u8>) -> Record<'a> {
    let timestamp_ms = record.timestamp_ms.saturating_add(shift_ms).max(0);
    // A quote inside a string is escaped, so this cannot match part of a device's name.
    let field = format!(",\"ts\":{}", record.timestamp_ms);
    let value = record.value.map(|value| match memchr::memmem::find(value, field.as_bytes()) {
        Some(at) => {
            *buffer =
                [&value[..at], format!(",\"ts\":{timestamp_ms}").as_bytes(), &value[at + field.len()..]]
                    .concat();
            &buffer[..]
        }
        None => value,
    });
    Record { offset: Offset(0), timestamp_ms, key: record.key, value, headers: Default::default() }
}

/// Keeps the stored corrections up to date.
pub struct Timekeeper {
    clock: Clock,
    durable: RefCell<Arc<Corrections>>,
    turn: Mutex<()>,
}

impl Timekeeper {
    pub fn open(clock: Clock, table: &StateTable) -> Result<Self, Unreadable> {
        let stored = table.get(KEY).map_or(Ok(Corrections::default()), |bytes| decode(&bytes))?;
        Ok(Self { clock, durable: RefCell::new(Arc::new(stored)), turn: Mutex::new(()) })
    }

    /// The durable corrections, with this boot's if the clock has been set.
    pub async fn corrections(&self, table: &StateTable) -> Arc<Corrections> {
        self.store(self.clock.truth(), table).await
    }

    async fn store(&self, truth: Option<Guess>, table: &StateTable) -> Arc<Corrections> {
        let _turn = self.turn.lock().await;
        let known = self.durable.borrow().clone();
        if let Some(truth) = truth.filter(|truth| !known.has(truth.boot)) {
            let corrections = known.with(truth);
            match table.write([(KEY.to_vec(), Some(encode(&corrections)))]).await {
                Ok(()) => _ = self.durable.replace(Arc::new(corrections)),
                Err(error) => throttled!(Warn, "the uplink cannot save the clock's correction: {error}"),
            }
        }
        self.durable.borrow().clone()
    }

    /// What the durable corrections add to the timestamp of the first record of `batch`.
    pub fn shift_ms(&self, batch: &Batch<'_>) -> Option<i64> {
        let (corrections, mut records) = (self.durable.borrow(), batch.records().ok()?);
        corrections.shift_ms(&records.next_record().ok()??, corrections.count)
    }

    /// Stores this boot's correction as soon as there is one, even if no link is up by the next power cut.
    pub async fn watch(&self, node: &Node, table: &StateTable) -> Infallible {
        loop {
            let (corrections, nodes) = (self.corrections(table).await, node.brokers());
            if nodes.len() == 1 && self.clock.truth().is_some_and(|truth| corrections.has(truth.boot)) {
                node.topics_changed().await;
                continue;
            }
            for (other, _) in nodes.into_iter().filter(|&(id, _)| id != node.id()) {
                let answer = node.ask_node(other, SUBJECT, Vec::new()).await;
                self.store(answer.ok().and_then(|truth| Guess::parse(&truth)), table).await;
            }
            Timer::after(POLL_INTERVAL).await;
        }
    }
}

/// Tells the coordinator when this node really booted, once it knows.
pub fn answer(node: &Node) -> Answering {
    let clock = node.clock().clone();
    node.answer(SUBJECT, async move |_| {
        Ok(clock.truth().map(|truth| truth.to_string()).unwrap_or_default().into())
    })
}
