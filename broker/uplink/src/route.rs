//! Mirrors all partitions to one cluster, in rounds.
//!
//! A round serves every lane that has work, so that they share one write of intents and one request for
//! each leader. Between rounds with nothing to do, nothing is sent.

mod inquire;
mod send;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use dormouse_base::throttled;
use dormouse_net::client::{self, Address, Target};
use dormouse_node::{Node, StateTable, Topic};
use futures_util::FutureExt;
use futures_util::future::select_all;
use log::warn;
use smol::{Timer, future};

use crate::Error;
use crate::centre::Centre;
use crate::lane::Lane;
use crate::position::{Intent, Position};
use crate::stream::Need;

/// The route that `--upstream` makes.
const NAME: &str = "default";
/// Once the mirror has caught up, rounds are this far apart, so that a trickle shares flushes and headers.
const LINGER: Duration = Duration::from_millis(500);
/// Progress waits this long for an intent to be saved with. Left unsaved, it would cost an inquiry at the
/// next start, whose evidence may be gone by then.
const SAVE_DELAY: Duration = Duration::from_secs(2);
/// How long to wait when the gateway's own disk fails us.
const DISK_PAUSE: Duration = Duration::from_secs(2);

/// A leg, as the place of its lane in the route and its upstream partition.
#[derive(Clone, Copy)]
struct LegId {
    lane: usize,
    partition: i32,
}

pub struct Route {
    node: Node,
    table: StateTable,
    centre: Centre,
    lanes: Vec<Lane>,
    /// The keys of positions whose topics are gone.
    obsolete: Vec<String>,
    next_span_at: Instant,
    /// When to save positions that no intent has taken along.
    save_at: Option<Instant>,
    /// How many bytes of batches a round collects before it sends.
    round_bytes: usize,
}

impl Route {
    pub async fn open(node: Node, upstream: Address) -> Result<Self, Error> {
        let table = node.table("uplink").await?;
        // A round holds its batches twice while it sends them; before that, one source batch, and one span
        // both plain and compressed. Each of these can overshoot to the size of the largest record.
        let allowance_bytes = node.memory().uplink.capacity_bytes();
        let stored = table.entries().into_iter().filter_map(|(key, _)| String::from_utf8(key).ok());
        Ok(Self {
            centre: Centre::new(upstream, node.cluster_id().to_string(), allowance_bytes / 2),
            lanes: Vec::new(),
            obsolete: stored.filter(|key| key.split('/').next() == Some(NAME)).collect(),
            next_span_at: Instant::now(),
            save_at: None,
            round_bytes: allowance_bytes / 8,
            node,
            table,
        })
    }

    pub async fn run(mut self) -> Result<Infallible, Error> {
        let pool = self.node.memory().uplink.clone();
        let _allowance = pool.take(pool.capacity_bytes()).await;
        loop {
            let mut topics_changed = self.node.topics_changed();
            self.follow_topics()?;
            while future::or((&mut topics_changed).map(|()| false), self.wait().map(|()| true)).await {
                self.work().await;
            }
        }
    }

    /// Gives each partition of each user topic a lane, and drops the lanes of deleted topics.
    fn follow_topics(&mut self) -> Result<(), Error> {
        let topics: Vec<_> = self.node.topics().into_iter().filter(is_mirrored).collect();
        let live: HashSet<_> = topics.iter().map(Topic::id).collect();
        for lane in self.lanes.extract_if(.., |lane| !live.contains(&lane.topic.id())) {
            let owed = lane.partition.high_watermark() - lane.stream.owed_from();
            if owed > 0 {
                warn!("{lane}: deleted with up to {owed} records not yet mirrored");
            }
            self.centre.forget(lane.topic.name());
            self.obsolete.push(lane.key);
        }
        let mut lanes_of = HashMap::new();
        self.lanes.iter().for_each(|lane| *lanes_of.entry(lane.topic.id()).or_insert(0) += 1);
        for topic in topics {
            let count = topic.partitions().len();
            let known = lanes_of.get(&topic.id()).copied().unwrap_or(0);
            if known < count {
                self.centre.want(topic.name(), count);
            }
            for index in known..count {
                let key = format!("{NAME}/{}/{index}", topic.id().simple());
                let position = match self.table.get(key.as_bytes()) {
                    Some(stored) => Position::decode(&stored)
                        .map_err(|cause| Error::Position { topic: topic.name().to_owned(), cause })?,
                    None => Position::default(),
                };
                self.lanes.push(Lane::new(topic.clone(), index, key, position));
            }
        }
        let in_use: HashSet<_> = self.lanes.iter().map(|lane| &lane.key).collect();
        self.obsolete.retain(|key| !in_use.contains(key));
        Ok(())
    }

    /// When the centre must next be contacted.
    fn due(&self, now: Instant) -> Option<Instant> {
        let lanes = self.aimed_lanes().filter_map(|(_, lane)| lane.due(now, self.next_span_at));
        lanes.chain(self.centre.due()).min().map(|due| due.max(self.centre.available_at()))
    }

    /// Waits until there may be work.
    async fn wait(&self) {
        future::yield_now().await;
        let now = Instant::now();
        let wake_at = self.due(now).into_iter().chain(self.save_at).min();
        let timer = wake_at.map_or_else(Timer::never, Timer::at).map(drop);
        // New records matter only if they could be sent before the timer fires anyway.
        let soonest = now.max(self.next_span_at).max(self.centre.available_at());
        if wake_at.is_some_and(|at| at <= soonest) {
            return timer.await;
        }
        let idle = self.lanes.iter().filter(|lane| lane.stream.is_between_spans() && lane.span().is_none());
        let changes: Vec<_> = idle.map(|lane| lane.partition.changed()).collect();
        if changes.is_empty() { timer.await } else { future::or(timer, select_all(changes).map(drop)).await }
    }

    async fn work(&mut self) {
        let now = Instant::now();
        if self.due(now).is_some_and(|due| due <= now) && self.reach_centre(now).await {
            self.inquire().await;
            self.send().await;
            self.lanes.iter_mut().for_each(Lane::report_progress);
        }
        if self.save_at.is_some_and(|at| at <= Instant::now()) {
            self.save().await;
        }
        if !self.obsolete.is_empty() || self.lanes.iter().any(|lane| lane.stream.is_unsaved()) {
            self.save_at.get_or_insert(Instant::now() + SAVE_DELAY);
        }
    }

    async fn reach_centre(&mut self, now: Instant) -> bool {
        if !self.centre.is_stale(now) {
            return true;
        } else if !self.centre.refresh().await {
            return false;
        }
        for lane in &mut self.lanes {
            if let Some(upstream) = self.centre.upstream(lane.topic.name()) {
                lane.aim(upstream);
            }
        }
        true
    }

    /// Makes every changed position durable, in one write. Returns whether it could.
    async fn save(&mut self) -> bool {
        self.save_at = None;
        let changed = self.lanes.iter().filter(|lane| lane.stream.is_unsaved());
        let changes = (changed
            .map(|lane| (lane.key.clone().into_bytes(), Some(lane.stream.position().encode()))))
        .chain(self.obsolete.iter().map(|key| (key.clone().into_bytes(), None)));
        if let Err(error) = self.table.write(changes).await {
            throttled!(Warn, "the uplink cannot save its position, and sends nothing until it can: {error}");
            Timer::after(DISK_PAUSE).await;
            return false;
        }
        self.obsolete.clear();
        self.lanes.iter_mut().for_each(|lane| lane.stream.saved());
        true
    }

    /// The lanes whose topic the centre has, with their places.
    fn aimed_lanes(&self) -> impl Iterator<Item = (usize, &Lane)> {
        self.lanes.iter().enumerate().filter(|(_, lane)| self.centre.upstream(lane.topic.name()).is_some())
    }

    fn legs(&self) -> impl Iterator<Item = (LegId, &Intent, Need)> {
        let now = Instant::now();
        self.aimed_lanes().flat_map(move |(at, lane)| {
            let needs = lane.stream.needs(now);
            needs.map(move |(intent, need)| (LegId { lane: at, partition: intent.partition }, intent, need))
        })
    }

    fn target(&self, leg: LegId) -> &Target {
        self.centre.target(self.lanes[leg.lane].topic.name(), leg.partition)
    }

    fn targets(&self, legs: &[LegId]) -> Vec<&Target> {
        legs.iter().map(|leg| self.target(*leg)).collect()
    }

    /// A step for `leg` failed before any batch was sent.
    fn fail(&mut self, leg: LegId, error: &client::Error) {
        self.centre.suspect(error);
        self.lanes[leg.lane].stream.failed(leg.partition, Instant::now());
        self.lanes[leg.lane].report_failure(error);
    }
}

/// Dead letters are for a person on the site, and names like Kafka's internal ones are not users' topics.
fn is_mirrored(topic: &Topic) -> bool {
    topic.name() != "dead-letters" && !topic.name().starts_with("__")
}
