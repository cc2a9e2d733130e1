//! Takes a list of partitions to their leaders, and the answers back to the list.

use std::collections::HashMap;
use std::rc::Rc;

use dormouse_base::LeaderEpoch;
use futures_util::future::join_all;
use kafka_protocol::messages::TopicName;

use super::connection::Api;
use super::{Address, Client, Error, Result};

/// A partition and its leader, as of some metadata. Reads are refused once the leader's epoch has moved
/// on, so two answers for one `Target` come from one unbroken reign.
#[derive(Clone, Debug)]
pub struct Target {
    pub(super) topic: TopicName,
    pub(super) partition: i32,
    pub(super) leader: Option<Rc<Address>>,
    pub(super) leader_epoch: LeaderEpoch,
}

impl Target {
    /// The epoch of the leader.
    pub fn leader_epoch(&self) -> LeaderEpoch {
        self.leader_epoch
    }
}

/// The entries of one request, as indexes into the caller's list, by topic.
pub(super) type Grouped<'a> = Vec<(&'a TopicName, Vec<usize>)>;

/// What a response says about one partition.
pub(super) type Answer<T> = (TopicName, i32, Result<T>);

/// The entries of one request. It can name a partition only once.
type Wave<'a> = HashMap<(&'a TopicName, i32), usize>;

impl Client {
    /// Sends each leader a request for its share of `targets`; more than one, if a partition is repeated.
    pub(super) async fn scatter<R: Api, T>(
        &self,
        targets: &[&Target],
        request: impl Fn(Grouped<'_>) -> R,
        answers: impl Fn(R::Response) -> Result<Vec<Answer<T>>>,
    ) -> Vec<Result<T>> {
        let ask = async |(leader, waves): (&Address, Vec<Wave<'_>>)| {
            let mut results = Vec::new();
            let mut failure = None;
            for mut wave in waves {
                let answered = match failure.take() {
                    // Never sent, which the caller may need to know.
                    Some(cause) => Err(Error::Unreachable { broker: leader.clone(), cause }),
                    None => match self.connect(leader).await {
                        Ok(connection) => self.call(connection, &request(by_topic(&wave))).await,
                        Err(error) => Err(error),
                    },
                };
                match answered.and_then(&answers) {
                    Ok(answers) => {
                        let mut places: HashMap<_, _> = wave
                            .drain()
                            .map(|((topic, partition), at)| ((topic.clone(), partition), at))
                            .collect();
                        for (topic, partition, result) in answers {
                            results.extend(places.remove(&(topic, partition)).map(|at| (at, result)));
                        }
                    }
                    Err(error) => {
                        results.extend(wave.into_values().map(|at| (at, Err(error.clone()))));
                        failure = Some("the request before failed".to_owned());
                    }
                }
            }
            results
        };
        let unanswered =
            |target: &&Target| if target.leader.is_some() { Error::Unanswered } else { Error::NoLeader };
        let mut results: Vec<_> = targets.iter().map(unanswered).map(Err).collect();
        for (at, result) in join_all(by_leader(targets).into_iter().map(ask)).await.into_iter().flatten() {
            results[at] = result;
        }
        results
    }
}

fn by_leader<'a>(targets: &[&'a Target]) -> HashMap<&'a Address, Vec<Wave<'a>>> {
    let mut leaders = HashMap::<_, Vec<Wave<'_>>>::new();
    for (at, target) in targets.iter().enumerate() {
        let Some(leader) = &target.leader else { continue };
        let waves = leaders.entry(&**leader).or_default();
        let partition = (&target.topic, target.partition);
        match waves.iter_mut().find(|wave| !wave.contains_key(&partition)) {
            Some(wave) => _ = wave.insert(partition, at),
            None => waves.push(Wave::from([(partition, at)])),
        }
    }
    leaders
}

/// Keeps the caller's order, in which a broker spends a fetch's byte limit.
fn by_topic<'a>(wave: &Wave<'a>) -> Grouped<'a> {
    let mut entries: Vec<_> = wave.iter().map(|(&(topic, _), &at)| (at, topic)).collect();
    entries.sort_unstable_by_key(|(at, _)| *at);
    let mut topics = Grouped::new();
    for (at, topic) in entries {
        match topics.iter_mut().rfind(|(name, _)| *name == topic) {
            Some((_, indexes)) => indexes.push(at),
            None => topics.push((topic, vec![at])),
        }
    }
    topics
}
