//! What the uplink knows of the centre: whether it answers, and its topics.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dormouse_base::{LeaderEpoch, Offset};
use dormouse_net::client::{Address, Client, Error, NewTopic, ResponseError, Target, TopicInfo};
use log::{info, warn};

use crate::backoff::Backoff;
use crate::position::Destination;
use crate::trouble::Trouble;

/// How long the centre may stay silent. A slow link takes long to drain a large request, so the limit
/// doubles each time that it is hit.
const MIN_PATIENCE: Duration = Duration::from_secs(10);
const MAX_PATIENCE: Duration = Duration::from_secs(320);
/// Traffic after this long first looks for new partitions and fresh floors.
const MAX_METADATA_AGE: Duration = Duration::from_secs(300);
/// Kafka expires records by their timestamps, so any limit could delete a backlog as it arrives.
const TOPIC_SETTINGS: [(&str, &str); 1] = [("retention.ms", "-1")];

/// A topic at the centre.
pub struct Upstream {
    pub destination: Destination,
    pub reigns: Vec<LeaderEpoch>,
    floors: Vec<Option<Offset>>,
    targets: Vec<Target>,
}

impl Upstream {
    fn new(cluster_id: &str, info: TopicInfo) -> Self {
        let targets: Vec<_> = info.partitions.into_iter().map(|partition| partition.target).collect();
        Self {
            destination: Destination { cluster_id: cluster_id.to_owned(), topic_id: info.id },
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
    complained: bool,
}

#[derive(PartialEq)]
enum Link {
    Untried,
    Up,
    Down,
    Looped,
}

pub struct Centre {
    pub client: Client,
    own_cluster_id: String,
    topics: BTreeMap<String, Wanted>,
    fresh_until: Instant,
    link: Link,
    retry_at: Instant,
    backoff: Backoff,
    patience: Duration,
    jitter: fastrand::Rng,
}

impl Centre {
    pub fn new(address: Address, own_cluster_id: String, max_response_bytes: usize) -> Self {
        Self {
            client: Client::new(address, MIN_PATIENCE, max_response_bytes),
            own_cluster_id,
            topics: BTreeMap::new(),
            fresh_until: Instant::now(),
            link: Link::Untried,
            retry_at: Instant::now(),
            backoff: Backoff::default(),
            patience: MIN_PATIENCE,
            jitter: fastrand::Rng::new(),
        }
    }

    /// Has the next refresh find or create a topic.
    pub fn want(&mut self, name: &str, partitions: usize) {
        let wanted = Wanted {
            partitions,
            upstream: None,
            retry_at: Instant::now(),
            backoff: Backoff::default(),
            trouble: Trouble::default(),
            complained: false,
        };
        self.topics.insert(name.to_owned(), wanted);
    }

    pub fn forget(&mut self, name: &str) {
        self.topics.remove(name);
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

    /// When the centre may next be contacted.
    pub fn available_at(&self) -> Instant {
        self.retry_at
    }

    /// When to contact the centre even if no records wait: to say whether it can be reached, or to make a topic.
    pub fn due(&self) -> Option<Instant> {
        if self.link != Link::Up {
            return Some(self.retry_at);
        }
        self.topics.values().filter(|wanted| wanted.upstream.is_none()).map(|wanted| wanted.retry_at).min()
    }

    /// Notes that a request failed, so that what is known may be out of date.
    pub fn suspect(&mut self, error: &Error) {
        self.fresh_until = Instant::now();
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
    pub fn is_stale(&self, now: Instant) -> bool {
        self.fresh_until <= now || self.due().is_some_and(|due| due <= now)
    }

    /// Reads the metadata and creates missing topics. Returns whether the centre can be used.
    pub async fn refresh(&mut self) -> bool {
        let address = self.client.bootstrap().clone();
        let names: Vec<_> = self.topics.keys().map(String::as_str).collect();
        let metadata = match self.client.metadata(Some(&names)).await {
            Ok(metadata) if metadata.cluster_id == self.own_cluster_id => {
                if std::mem::replace(&mut self.link, Link::Looped) != Link::Looped {
                    log::error!(
                        "refusing to mirror to {address}: it is this gateway itself; correct --upstream"
                    );
                }
                self.client.disconnect();
                self.retry_at = Instant::now() + self.backoff.after_refusal(&mut self.jitter);
                return false;
            }
            Ok(metadata) => metadata,
            Err(error) => {
                if std::mem::replace(&mut self.link, Link::Down) != Link::Down {
                    warn!("the uplink is down, and records wait on the gateway: {error}");
                }
                self.suspect(&error);
                self.client.disconnect();
                self.retry_at = Instant::now() + self.backoff.after_fault(&mut self.jitter);
                return false;
            }
        };
        if std::mem::replace(&mut self.link, Link::Up) != Link::Up {
            info!("the uplink is connected to {address} (cluster {:?})", metadata.cluster_id);
        }
        self.backoff = Backoff::default();
        self.fresh_until = Instant::now() + MAX_METADATA_AGE;
        let mut described: BTreeMap<_, _> = metadata.topics.into_iter().collect();
        for (name, wanted) in &mut self.topics {
            match described.remove(name).unwrap_or(Err(Error::Unanswered)) {
                Ok(info) => wanted.found(name, Upstream::new(&metadata.cluster_id, info)),
                Err(error) => wanted.missing(name, error, &self.client, &mut self.jitter).await,
            }
        }
        true
    }
}

impl Wanted {
    fn found(&mut self, name: &str, upstream: Upstream) {
        if std::mem::take(&mut self.complained) {
            info!("topic {name:?} is available at the centre");
        }
        self.upstream = Some(upstream);
        self.trouble = Trouble::default();
        self.backoff = Backoff::default();
    }

    async fn missing(&mut self, name: &str, mut error: Error, client: &Client, jitter: &mut fastrand::Rng) {
        self.upstream = None;
        if Instant::now() < self.retry_at {
            return;
        }
        if error.code() == Some(ResponseError::UnknownTopicOrPartition) {
            let topic =
                NewTopic { name, partitions: Some(self.partitions as i32), settings: &TOPIC_SETTINGS };
            match client.create_topic(&topic).await {
                Ok(()) => info!("created topic {name:?} at the centre"),
                // Another gateway was first, or the metadata lags.
                Err(failure) if failure.code() == Some(ResponseError::TopicAlreadyExists) => {}
                Err(failure) => error = failure,
            }
        }
        self.retry_at = Instant::now() + self.backoff.after_fault(jitter);
        if self.trouble.is_serious(&error) && !std::mem::replace(&mut self.complained, true) {
            warn!(
                "topic {name:?} waits on the gateway, since the centre neither has nor creates it: {error}"
            );
        }
    }
}
