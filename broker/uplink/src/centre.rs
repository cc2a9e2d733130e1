//! What the uplink knows of the centre: whether it answers, and its topics.

mod policy;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::{LeaderEpoch, Offset};
use dormouse_net::client::{Client, Error, Metadata, NewTopic, ResponseError, Target, TopicInfo};
use log::{info, warn};
pub use policy::{LOOP_SUBJECT, LoopQuestion};
use uuid::Uuid;

use crate::backoff::Backoff;
use crate::position::Destination;
use crate::settings::RouteSettings;
use crate::trouble::Trouble;

/// How long the centre may stay silent. A slow link takes long to drain a large request, so the limit
/// doubles each time that it is hit.
const MIN_PATIENCE: Duration = Duration::from_secs(10);
const MAX_PATIENCE: Duration = Duration::from_secs(320);
/// Traffic after this long first looks for new partitions and fresh floors.
const MAX_METADATA_AGE: Duration = Duration::from_secs(300);
const MAX_IDLE_PAUSE: Duration = Duration::from_secs(3600);
/// Kafka expires records by their timestamps, so any limit could delete a backlog as it arrives.
const TOPIC_SETTINGS: [(&str, &str); 1] = [("retention.ms", "-1")];

/// What others may know of the centre while the route is busy.
pub struct News {
    /// Why it cannot be used.
    pub why_not: RefCell<Option<String>>,
    /// Why some topics cannot.
    pub topics: RefCell<Vec<String>>,
    /// Its id when it was last reached, or empty.
    pub cluster_id: RefCell<String>,
}

impl Default for News {
    fn default() -> Self {
        let why_not = RefCell::new(Some("it has not been tried yet".to_owned()));
        Self { why_not, topics: RefCell::default(), cluster_id: RefCell::default() }
    }
}

/// A topic at the centre.
pub struct Upstream {
    pub destination: Destination,
    pub reigns: Rc<[LeaderEpoch]>,
    floors: Vec<Option<Offset>>,
    targets: Vec<Target>,
}

impl Upstream {
    fn new(cluster_id: &str, name: &str, info: TopicInfo) -> Self {
        let targets: Vec<_> = info.partitions.into_iter().map(|partition| partition.target).collect();
        Self {
            destination: Destination {
                cluster_id: cluster_id.to_owned(),
                topic: name.to_owned(),
                topic_id: info.id,
            },
            reigns: targets.iter().map(Target::leader_epoch).collect(),
            floors: vec![None; targets.len()],
            targets,
        }
    }
}

struct Wanted {
    /// How many partitions to give it if it is missing.
    partitions: usize,
    upstream: Option<Upstream>,
    retry_at: Instant,
    backoff: Backoff,
    trouble: Trouble,
    complaint: Option<String>,
    /// How old a record the topic keeps, and when that was asked of which topic.
    retention_ms: Option<i64>,
    retention_asked: Option<(Instant, Uuid)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Untried,
    Up,
    Down,
    Looped,
}

pub struct Centre {
    pub client: Client,
    route: String,
    news: Rc<News>,
    own_cluster_id: String,
    /// Since when it has not been reached.
    away_since: Option<Instant>,
    topics: BTreeMap<String, Wanted>,
    fresh_until: Instant,
    /// A time that its records show to have come already.
    newest_ms: i64,
    link: Link,
    retry_at: Instant,
    backoff: Backoff,
    patience: Duration,
    jitter: fastrand::Rng,
}

impl Centre {
    pub fn new(
        settings: &RouteSettings,
        news: Rc<News>,
        own_cluster_id: String,
        max_response_bytes: usize,
    ) -> Self {
        Self {
            client: Client::new(settings.upstream.clone(), MIN_PATIENCE, max_response_bytes)
                .with_security(settings.security.clone()),
            route: settings.name.clone(),
            news,
            away_since: Some(Instant::now()),
            own_cluster_id,
            topics: BTreeMap::new(),
            fresh_until: Instant::now(),
            newest_ms: 0,
            link: Link::Untried,
            retry_at: Instant::now(),
            backoff: Backoff::default(),
            patience: MIN_PATIENCE,
            jitter: fastrand::Rng::new(),
        }
    }

    /// Has the next refresh find these topics, or create them with so many partitions.
    pub fn want(&mut self, topics: BTreeMap<&str, usize>) {
        self.topics.retain(|name, _| topics.contains_key(&**name));
        for (name, partitions) in topics {
            let wanted = self.topics.entry(name.to_owned()).or_insert_with(|| Wanted {
                partitions,
                upstream: None,
                retry_at: Instant::now(),
                backoff: Backoff::default(),
                trouble: Trouble::default(),
                complaint: None,
                retention_ms: None,
                retention_asked: None,
            });
            wanted.partitions = partitions;
        }
        self.publish();
        // New lanes must be aimed.
        self.expire();
    }

    /// Has the metadata read again before anything else is asked.
    pub fn expire(&mut self) {
        self.fresh_until = Instant::now();
    }

    fn publish(&self) {
        self.news
            .topics
            .replace(self.topics.values().filter_map(|wanted| wanted.complaint.clone()).collect());
    }

    pub fn upstream(&self, topic: &str) -> Option<&Upstream> {
        self.topics.get(topic)?.upstream.as_ref()
    }

    /// # Panics
    /// If the partition is not one of [`Centre::upstream`].
    pub fn target(&self, topic: &str, partition: i32) -> &Target {
        &self.upstream(topic).expect("only lanes with an upstream topic have work").targets
            [partition as usize]
    }

    /// An offset that the partition's high watermark is known to have reached.
    pub fn floor(&self, topic: &str, partition: i32) -> Option<Offset> {
        self.upstream(topic)?.floors[partition as usize]
    }

    pub fn set_floor(&mut self, topic: &str, partition: i32, floor: Offset) {
        if let Some(upstream) = self.topics.get_mut(topic).and_then(|wanted| wanted.upstream.as_mut()) {
            upstream.floors[partition as usize] = Some(floor);
        }
    }

    pub fn is_up(&self) -> bool {
        self.link == Link::Up
    }

    /// When the centre may next be contacted.
    pub fn available_at(&self) -> Instant {
        self.retry_at
    }

    /// Puts the next attempt off by up to `pause`, but little while the outage is still short.
    pub fn postpone(&mut self, pause: Duration) {
        self.retry_at += self.away_since.map_or(Duration::ZERO, |since| pause.min(since.elapsed() / 4));
    }

    /// When to contact the centre even if no records wait: to say whether it can be reached, or to make a topic.
    pub fn due(&self) -> Option<Instant> {
        // Where nothing waits, a centre that stays away is tried ever more seldom, since each try is paid for.
        if let Some(since) = self.away_since {
            return Some(self.retry_at + (self.retry_at - since).min(MAX_IDLE_PAUSE));
        }
        self.topics.values().filter(|wanted| wanted.upstream.is_none()).map(|wanted| wanted.retry_at).min()
    }

    /// Notes that a request failed, so that what is known may be out of date.
    pub fn suspect(&mut self, error: &Error) {
        self.expire();
        if let Error::TimedOut { patience, .. } = error {
            self.set_patience(*patience * 2);
        }
    }

    /// Notes that a request with batches was answered in this time.
    pub fn answered_in(&mut self, time: Duration) {
        if time < self.patience / 4 {
            self.set_patience(self.patience / 2);
        }
    }

    fn set_patience(&mut self, patience: Duration) {
        self.patience = patience.clamp(MIN_PATIENCE, MAX_PATIENCE);
        self.client.set_patience(self.patience);
    }

    /// Whether [`Centre::refresh`] must succeed before anything else is asked.
    pub fn is_stale(&self) -> bool {
        let now = Instant::now();
        self.link != Link::Up || self.fresh_until <= now || self.due().is_some_and(|due| due <= now)
    }

    /// Reads the metadata and creates missing topics. If the centre can be used, returns for how long it
    /// could not.
    pub async fn refresh(&mut self) -> Option<Option<Duration>> {
        let (address, route) = (self.client.bootstrap().clone(), self.route.clone());
        let names: Vec<_> = self.topics.keys().map(String::as_str).collect();
        let described = match self.client.metadata(Some(&names)).await {
            Ok(metadata) if metadata.cluster_id == self.own_cluster_id => {
                let reason = format!("{address} is this gateway itself; correct the upstream");
                if self.go_down(Link::Looped, &reason) {
                    log::error!("route {route:?}: refusing to mirror: {reason}");
                }
                self.retry_at = Instant::now() + self.backoff.after_refusal(&mut self.jitter);
                return None;
            }
            Ok(metadata) => {
                // First, so that of two sites that connect to each other at once, one sees the loop.
                self.news.cluster_id.replace(metadata.cluster_id.clone());
                self.topics_sent_back(&names).await.map(|looped| (metadata, looped))
            }
            Err(error) => Err(error),
        };
        let refreshed = match described {
            Ok((metadata, looped)) => self.take_in(metadata, looped).await,
            Err(error) => Err(error),
        };
        if let Err(error) = refreshed {
            if self.go_down(Link::Down, &error.to_string()) {
                warn!("route {route:?}: the uplink is down, and records wait on the gateway: {error}");
            }
            self.suspect(&error);
            self.retry_at = Instant::now() + self.backoff.after_fault(&mut self.jitter);
            return None;
        }
        if std::mem::replace(&mut self.link, Link::Up) != Link::Up {
            info!(
                "route {route:?}: the uplink is connected to {address} (cluster {:?})",
                self.news.cluster_id.borrow()
            );
        }
        self.news.why_not.take();
        self.backoff = Backoff::default();
        self.fresh_until = Instant::now() + MAX_METADATA_AGE;
        Some(self.away_since.take().map(|since| since.elapsed()))
    }

    /// Returns whether that is news.
    fn go_down(&mut self, link: Link, reason: &str) -> bool {
        self.client.disconnect();
        self.away_since.get_or_insert_with(Instant::now);
        self.news.why_not.replace(Some(reason.to_owned()));
        std::mem::replace(&mut self.link, link) != link
    }

    async fn take_in(&mut self, metadata: Metadata, looped: Vec<String>) -> Result<(), Error> {
        let mut described: BTreeMap<_, _> = metadata.topics.into_iter().collect();
        for (name, wanted) in &mut self.topics {
            let complaint = match described.remove(name).unwrap_or(Err(Error::Unanswered)) {
                _ if looped.contains(name) => {
                    wanted.upstream = None;
                    wanted.retry_at = Instant::now() + wanted.backoff.after_refusal(&mut self.jitter);
                    Some("the centre mirrors it back here; exclude it from one of the two routes".to_owned())
                }
                Ok(info) => {
                    wanted.upstream = Some(Upstream::new(&metadata.cluster_id, name, info));
                    (wanted.trouble, wanted.backoff) = Default::default();
                    if wanted.complaint.take().is_some() {
                        info!("route {:?}: topic {name:?} is available at the centre", self.route);
                    }
                    None
                }
                Err(error) => wanted.missing(name, error, &self.client, &mut self.jitter).await,
            };
            if let Some(cause) = complaint {
                let complaint = format!("topic {name:?} waits on the gateway, since {cause}");
                if wanted.complaint.replace(complaint.clone()).is_none() {
                    warn!("route {:?}: {complaint}", self.route);
                }
            }
        }
        self.publish();
        self.read_retention().await
    }
}

impl Wanted {
    /// Tries to create the topic, and returns what to complain of.
    async fn missing(
        &mut self,
        name: &str,
        mut error: Error,
        client: &Client,
        jitter: &mut fastrand::Rng,
    ) -> Option<String> {
        self.upstream = None;
        if Instant::now() < self.retry_at {
            return None;
        }
        if error.code() == Some(ResponseError::UnknownTopicOrPartition) {
            let topic = NewTopic {
                name,
                partitions: Some(self.partitions as i32),
                replication_factor: None,
                settings: &TOPIC_SETTINGS,
            };
            match client.create_topic(&topic).await {
                Ok(()) => info!("created topic {name:?} at the centre"),
                // Another gateway was first, or the metadata lags.
                Err(failure) if failure.code() == Some(ResponseError::TopicAlreadyExists) => {}
                Err(failure) => error = failure,
            }
        }
        let pause = if error.is_transient() { Backoff::after_fault } else { Backoff::after_refusal };
        self.retry_at = Instant::now() + pause(&mut self.backoff, jitter);
        self.trouble.is_serious(&error).then(|| format!("the centre neither has nor creates it: {error}"))
    }
}
