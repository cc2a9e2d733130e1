//! Mirrors partitions to one cluster, in rounds.
//!
//! A round serves every lane that has work, so that they share one write of intents and one request for
//! each leader. Between rounds with nothing to do, nothing is sent.

mod audit;
mod inquire;
mod obey;
mod send;

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::throttled;
use dormouse_net::client::{self, Target};
use dormouse_node::{DEAD_LETTERS, Topic};
use futures_util::FutureExt;
use futures_util::future::select_all;
use log::{info, warn};
use smol::channel::{Receiver, Sender};
use smol::{Timer, future};

use crate::allowance::Allowance;
use crate::centre::Centre;
use crate::lane::Lane;
use crate::orders::{Done, Order};
use crate::position::{self, Intent, Position};
use crate::settings::RouteSettings;
use crate::stream::Need;
use crate::{Error, Shared};

/// A link that was away for this long, or a machine that has been up for less than the next, may be about
/// to bring the time.
const LONG_ABSENCE: Duration = Duration::from_secs(20);
const JUST_BOOTED_MS: i64 = 300_000;
const CLOCK_POLL: Duration = Duration::from_millis(250);
/// A restart sets the quota's period back by no more than this interval. It grows with the time since the start,
/// so that short runs count too.
const MIN_USAGE_INTERVAL: Duration = Duration::from_secs(30);
const MAX_USAGE_INTERVAL: Duration = Duration::from_secs(600);
/// What a lane and its share of the metadata take.
const LANE_BYTES: usize = 768;
/// Progress waits this long for an intent to be saved with. Left unsaved, it would cost an inquiry at the
/// next start, whose evidence may be gone by then.
const SAVE_DELAY: Duration = Duration::from_secs(2);
/// One write to a table is limited in size, and no position depends on another.
const POSITIONS_AT_ONCE: usize = 256;
/// How long to wait when the gateway's own disk fails us.
const DISK_PAUSE: Duration = Duration::from_secs(2);

/// A leg, as the place of its lane in the route and its upstream partition.
#[derive(Clone, Copy)]
struct LegId {
    lane: usize,
    partition: i32,
}

/// An order, and where its outcome goes.
pub type Errand = (Order, Sender<Result<Done, String>>);

enum Wake {
    Topics,
    Errand(Errand),
    Work,
}

pub struct Route {
    shared: Rc<Shared>,
    /// Its place among the routes.
    index: usize,
    settings: Rc<RouteSettings>,
    errands: Receiver<Errand>,
    centre: Centre,
    /// Those with priority come first.
    lanes: Vec<Lane>,
    /// The keys of positions whose topics are gone.
    obsolete: Vec<Vec<u8>>,
    opened_at: Instant,
    next_span_at: Instant,
    /// Until when new spans wait for the clock to be set.
    clock_deadline: Option<Instant>,
    /// When to save what no intent has taken along.
    save_at: Option<Instant>,
    /// How many bytes of batches the link takes in a few seconds.
    window_bytes: usize,
    /// How long the last batches took to be answered.
    round_trip: Duration,
}

impl Route {
    pub fn open(shared: Rc<Shared>, index: usize, errands: Receiver<Errand>) -> Result<Self, Error> {
        let (front, own_id) = (&shared.routes[index], shared.node.cluster_id().to_string());
        let max_response_bytes =
            shared.node.memory().uplink.capacity_bytes() / shared.routes.len() / 2 + 4096;
        let mut route = Self {
            centre: Centre::new(&front.settings, front.news.clone(), own_id, max_response_bytes),
            settings: front.settings.clone(),
            lanes: Vec::new(),
            obsolete: Vec::new(),
            opened_at: Instant::now(),
            next_span_at: Instant::now(),
            clock_deadline: None,
            save_at: None,
            window_bytes: send::FIRST_WINDOW_BYTES,
            round_trip: Duration::ZERO,
            shared,
            index,
            errands,
        };
        route.follow_topics()?;
        if route.shared.table.is_damaged() {
            warn!("route {:?}: its positions are damaged, so the backlog goes marked", route.settings.name);
            route.lanes.iter_mut().for_each(|lane| lane.stream.doubt_position());
        }
        Ok(route)
    }

    pub async fn run(mut self) -> Result<Infallible, Error> {
        loop {
            let mut topics_changed = self.shared.node.topics_changed();
            self.follow_topics()?;
            loop {
                self.plan_save();
                let topics = (&mut topics_changed).map(|()| Wake::Topics);
                let errand =
                    self.errands.recv().map(|errand| Wake::Errand(errand.expect("the sender is shared")));
                match future::or(future::or(topics, errand), self.wait().map(|()| Wake::Work)).await {
                    Wake::Topics => break,
                    // One whose sender has given up would come as a surprise.
                    Wake::Errand((_, reply)) if reply.is_closed() => {}
                    Wake::Errand((order, reply)) => _ = reply.try_send(self.obey(order).await),
                    Wake::Work => self.work().await,
                }
            }
        }
    }

    /// Gives each partition of the route's topics a lane, and drops the lanes of deleted topics.
    fn follow_topics(&mut self) -> Result<(), Error> {
        let (shared, topics) = (self.shared.clone(), self.shared.node.topics());
        let live: HashSet<_> = topics.iter().map(Topic::id).collect();
        shared.board.retain_topics(|topic| live.contains(topic));
        for lane in self.lanes.extract_if(.., |lane| !live.contains(&lane.topic.id())) {
            let owed = lane.partition.high_watermark() - lane.stream.owed_from();
            if owed > 0 {
                warn!("{lane}: deleted with up to {owed} records not yet mirrored");
            }
        }
        self.obsolete = shared.table.keys(|key| {
            position::parse_key(key)
                .is_some_and(|(route, topic)| route == self.settings.name && !live.contains(&topic))
        });
        for lane in &mut self.lanes {
            // It may have gained partitions.
            lane.topic = shared.node.topic(lane.topic.name()).unwrap_or_else(|| lane.topic.clone());
        }
        let known: HashSet<_> =
            self.lanes.iter().map(|lane| (lane.topic.id(), lane.partition.index())).collect();
        // Dead letters stay pinned, so that only a person's `--force` deletes them.
        for topic in topics.iter().filter(|topic| topic.name() != DEAD_LETTERS) {
            for partition in topic.partitions().iter().filter(|it| !known.contains(&(topic.id(), it.index())))
            {
                if !self.settings.carries(topic.name()) {
                    shared.claims(topic, partition.index()).pin(partition);
                    continue;
                }
                let key = position::key(&self.settings.name, topic.id(), partition.index());
                let stored = shared.table.get(key.as_bytes());
                let position = stored
                    .map_or(Ok(Position::default()), |bytes| position::decode(&bytes))
                    .map_err(|cause| Error::Unreadable {
                        what: format!("position in topic {:?}", topic.name()),
                        cause,
                    })?;
                let mut cluster_id = shared.routes[self.index].news.cluster_id.borrow_mut();
                if let Some(destination) = position.destination.as_ref().filter(|_| cluster_id.is_empty()) {
                    cluster_id.clone_from(&destination.cluster_id);
                }
                self.lanes.push(Lane::new(&shared, self.index, topic.clone(), partition.clone(), position));
            }
        }
        // Positions that filled the pool could never be saved again, so receipts get a quarter of it.
        let share_bytes = shared.node.memory().uplink.capacity_bytes() / 4 / shared.routes.len();
        let receipt_bytes = share_bytes / self.lanes.len().max(1);
        self.lanes.iter_mut().for_each(|lane| lane.stream.limit_receipts(receipt_bytes));
        self.lanes.sort_by_key(|lane| !lane.has_priority);
        self.want_topics();
        Ok(())
    }

    fn want_topics(&mut self) {
        let wanted = self.lanes.iter().map(|lane| (&*lane.remote, lane.topic.partitions().len()));
        self.centre.want(wanted.collect::<BTreeMap<_, _>>());
    }

    fn allowance(&self) -> Allowance {
        self.shared.routes[self.index].allowance.get()
    }

    /// Each route has an equal share of what the positions leave, so that a dead link cannot hold up a live one.
    /// A round holds its batches twice while it sends them, and can overshoot by one span. Before that it has
    /// an encoder, two reads, and a buffer of records.
    fn round_bytes(&self) -> usize {
        let share_bytes = self.shared.node.memory().uplink.free_bytes() / self.shared.routes.len();
        (share_bytes.saturating_sub(self.lanes.len() * LANE_BYTES) / 4).max(64 << 10)
    }

    /// When the centre must next be contacted.
    fn due(&self, now: Instant) -> Option<Instant> {
        let (allowance, is_up) = (self.allowance(), self.centre.is_up());
        // While the centre is away, it is not known which topics it has.
        let lanes = self.lanes.iter().filter(|lane| !is_up || self.centre.upstream(&lane.remote).is_some());
        let lanes = lanes.filter_map(|lane| {
            let due = lane.due(now, self.next_span_at).filter(|_| is_up || lane.is_owed())?;
            Some(due.max(allowance.available_at(lane.has_priority, now)))
        });
        // The reserve also pays for finding the topic of a priority record.
        let is_urgent = self
            .lanes
            .iter()
            .any(|lane| lane.has_priority && lane.is_owed() && self.centre.upstream(&lane.remote).is_none());
        let centre = self.centre.due().map(|due| due.max(allowance.available_at(is_urgent, now)));
        lanes.chain(centre).min().map(|due| due.max(self.centre.available_at()))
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
        let began = Instant::now();
        if self.due(began).is_some_and(|due| due <= began) {
            if self.reach_centre().await {
                self.audit().await;
                self.inquire().await;
                self.wait_for_clock();
                self.send().await;
                self.lanes.iter_mut().for_each(Lane::report_progress);
                if self.lanes.iter_mut().map(Lane::take_new_name).filter(|has_moved| *has_moved).count() > 0 {
                    self.want_topics();
                }
            }
            self.charge(began);
        }
        if self.save_at.is_some_and(|at| at <= Instant::now()) {
            self.save(0).await;
        }
    }

    /// Pays for the traffic since `began`.
    fn charge(&mut self, began: Instant) {
        let (mut allowance, now) = (self.allowance(), Instant::now());
        let was_spent = allowance.is_spent(false, now);
        allowance.charge(self.centre.client.take_traffic_bytes(), began);
        if allowance.is_spent(false, now) && !was_spent {
            warn!("route {:?}: the quota is spent, and records wait on the gateway", self.settings.name);
        }
        self.shared.routes[self.index].allowance.set(allowance);
    }

    fn plan_save(&mut self) {
        let delay = if !self.obsolete.is_empty() || self.lanes.iter().any(|lane| lane.stream.is_unsaved()) {
            SAVE_DELAY
        } else if self.settings.quota.is_some() {
            self.opened_at.elapsed().clamp(MIN_USAGE_INTERVAL, MAX_USAGE_INTERVAL)
        } else {
            return;
        };
        let at = Instant::now() + delay;
        self.save_at = Some(self.save_at.map_or(at, |earlier| earlier.min(at)));
    }

    async fn reach_centre(&mut self) -> bool {
        // A broker that hung up may have restarted, and lost records.
        if self.centre.client.drop_dead_connections().await {
            self.centre.expire();
            self.lanes.iter_mut().for_each(|lane| lane.stream.doubt_receipts());
        }
        if !self.centre.is_stale() {
            return true;
        }
        let Some(absence) = self.centre.refresh().await else {
            self.centre.postpone(self.allowance().retry_pause(self.centre.client.traffic_bytes()));
            return false;
        };
        let clock = self.shared.node.clock();
        if clock.truth().is_none() {
            self.centre.read_time().await;
        }
        if absence.is_some_and(|time| time >= LONG_ABSENCE || clock.uptime_ms() < JUST_BOOTED_MS)
            && clock.truth().is_none()
            && !self.settings.clock_wait.is_zero()
        {
            info!(
                "route {:?}: waiting up to {:?} for the clock to be set",
                self.settings.name, self.settings.clock_wait
            );
            self.clock_deadline.get_or_insert(Instant::now() + self.settings.clock_wait);
        }
        for lane in &mut self.lanes {
            if absence.is_some() {
                lane.stream.doubt_receipts();
            }
            if let Some(upstream) = self.centre.upstream(&lane.remote) {
                lane.aim(upstream);
            }
        }
        true
    }

    fn wait_for_clock(&mut self) {
        let now = Instant::now();
        self.clock_deadline
            .take_if(|deadline| *deadline <= now || self.shared.node.clock().truth().is_some());
        if self.clock_deadline.is_some() {
            self.next_span_at = now + CLOCK_POLL;
        }
    }

    /// Makes every changed position durable, with the usage as it will be after another
    /// `sending_bytes`. Returns whether it could.
    async fn save(&mut self, sending_bytes: u64) -> bool {
        self.save_at = None;
        let (name, mut allowance, now) = (&self.settings.name, self.allowance(), Instant::now());
        allowance.charge(self.centre.client.traffic_bytes() + sending_bytes, now);
        let usage = allowance.usage(now).map(|usage| (position::usage_key(name), position::encode(&usage)));
        let changed = self.lanes.iter().filter(|lane| lane.stream.is_unsaved()).map(|lane| {
            (
                position::key(name, lane.topic.id(), lane.partition.index()),
                position::encode(&lane.stream.position()),
            )
        });
        let mut changes = (changed.chain(usage).map(|(key, value)| (key.into_bytes(), Some(value))))
            .chain(self.obsolete.iter().map(|key| (key.clone(), None)))
            .peekable();
        let mut written = Ok(());
        while written.is_ok() && changes.peek().is_some() {
            written = self.shared.table.write(changes.by_ref().take(POSITIONS_AT_ONCE)).await;
        }
        let failure = written.err().map(|error| {
            format!("the uplink cannot save its position, and sends nothing until it can: {error}")
        });
        self.shared.routes[self.index].save_failure.replace(failure.clone());
        if let Some(failure) = failure {
            throttled!(Warn, "{failure}");
            Timer::after(DISK_PAUSE).await;
            return false;
        }
        self.obsolete.clear();
        self.lanes.iter_mut().for_each(|lane| lane.stream.saved());
        true
    }

    /// Whether the centre has the lane's topic, and the quota has room for it.
    fn is_open(&self, lane: &Lane, now: Instant) -> bool {
        self.centre.upstream(&lane.remote).is_some() && !self.allowance().is_spent(lane.has_priority, now)
    }

    fn open_lanes(&self, now: Instant) -> impl Iterator<Item = (usize, &Lane)> {
        self.lanes.iter().enumerate().filter(move |(_, lane)| self.is_open(lane, now))
    }

    fn legs(&self) -> impl Iterator<Item = (LegId, &Intent, Need)> {
        let now = Instant::now();
        self.open_lanes(now).flat_map(move |(at, lane)| {
            let needs = lane.stream.needs(now);
            needs.map(move |(intent, need)| (LegId { lane: at, partition: intent.partition }, intent, need))
        })
    }

    fn target(&self, leg: LegId) -> &Target {
        self.centre.target(&self.lanes[leg.lane].remote, leg.partition)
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
