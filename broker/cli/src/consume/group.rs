//! `dormouse consume --group`: reads this member's share of a topic, and commits what has been printed.

use std::cell::Cell;
use std::time::{Duration, Instant};

use async_signal::{Signal, Signals};
use dormouse_base::Offset;
use dormouse_net::client::{self, Group, Joined, TopicPartition};
use smol::Timer;
use smol::future::{FutureExt, pending};
use smol::stream::StreamExt;

use super::{Args, Cursor, Reader};
use crate::groups::{explain, persist};
use crate::remote::{self, MAX_OUTAGE, open_topic};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// Each commit that moves an offset costs the broker a flush.
const COMMIT_INTERVAL: Duration = Duration::from_secs(5);
/// A leader looks for new partitions after so many heartbeats.
const HEARTBEATS_PER_LOOK: u32 = 30;
/// How long a signal waits for lines that are being printed, so that they count as read.
const PRINT_GRACE: Duration = Duration::from_secs(1);
/// How long the last commit waits for a broker that is away.
const LAST_COMMIT_WAIT: Duration = Duration::from_secs(5);

struct Member<'a> {
    name: &'a str,
    group: Group<'a>,
    must_rejoin: Cell<bool>,
    must_stop: Cell<bool>,
}

pub(super) async fn consume(args: &Args, name: &str, reader: &mut Reader<'_>) -> anyhow::Result<()> {
    // A client of its own, or heartbeats would queue behind fetches.
    let client = args.broker.client()?;
    let member =
        Member { name, group: client.group(name), must_rejoin: false.into(), must_stop: false.into() };
    let mut signals = Signals::new([Signal::Term, Signal::Int, Signal::Hup])?;
    let stopped = async {
        signals.next().await;
        member.must_stop.set(true);
        Timer::after(PRINT_GRACE).await;
        Ok(())
    };
    let outcome = member.read(reader).or(stopped).await;
    let committed = member.commit(reader, LAST_COMMIT_WAIT).await;
    // If this fails, the session's end does the same a little later.
    member.group.leave().await.ok();
    committed.and(outcome)
}

impl Member<'_> {
    /// Reads through one generation after another.
    async fn read(&self, reader: &mut Reader<'_>) -> anyhow::Result<()> {
        let (topic, fail) = (&*reader.args.topic, |error| explain(error, self.name));
        loop {
            let joined = persist(MAX_OUTAGE, &|| Box::pin(self.group.join(topic))).await.map_err(fail)?;
            let committed = persist(MAX_OUTAGE, &|| Box::pin(self.group.offsets())).await.map_err(fail)?;
            let read = async {
                let start = |partition: usize| {
                    let key = (topic.to_owned(), partition as i32);
                    joined.partitions.contains(&key).then(|| committed.get(&key).copied())
                };
                if joined.partitions.iter().any(|&(_, index)| index as usize >= reader.topic.partitions.len())
                {
                    reader.topic = open_topic(&reader.client, topic, false).await?;
                }
                reader.place(&start).await?;
                self.read_generation(reader).await
            };
            self.must_rejoin.set(false);
            read.or(self.stay(&joined)).await?;
            if self.must_stop.get() || !self.must_rejoin.get() {
                return Ok(());
            }
            self.commit(reader, MAX_OUTAGE).await?;
            reader.cursors.clear();
        }
    }

    async fn read_generation(&self, reader: &mut Reader<'_>) -> anyhow::Result<()> {
        let mut last_commit = Instant::now();
        while !self.must_stop.get() && !self.must_rejoin.get() && reader.print_more().await? {
            if last_commit.elapsed() >= COMMIT_INTERVAL {
                self.commit(reader, MAX_OUTAGE).await?;
                last_commit = Instant::now();
            }
        }
        Ok(())
    }

    /// Sends heartbeats, however slowly the output is taken. It returns only an error.
    async fn stay(&self, joined: &Joined) -> anyhow::Result<()> {
        let shared: Vec<_> = joined.shared.keys().map(String::as_str).collect();
        for count in 1.. {
            Timer::after(HEARTBEAT_INTERVAL).await;
            self.note(persist(MAX_OUTAGE, &|| Box::pin(self.group.heartbeat())).await)?;
            if count % HEARTBEATS_PER_LOOK == 0
                && !shared.is_empty()
                && self.group.sizes(&shared).await.is_ok_and(|sizes| sizes != joined.shared)
            {
                self.must_rejoin.set(true);
            }
        }
        pending().await
    }

    async fn commit(&self, reader: &Reader<'_>, patience: Duration) -> anyhow::Result<()> {
        let topic = &reader.args.topic;
        let place = |cursor: &Cursor| -> Option<(TopicPartition, Offset)> {
            Some(((topic.clone(), cursor.partition as i32), cursor.printed_until()?))
        };
        let offsets: Vec<_> = reader.cursors.iter().filter_map(place).collect();
        if offsets.is_empty() {
            return Ok(());
        }
        // A commit goes by name, and would make the group skip the first records of a new topic of that name.
        let current = persist(patience, &|| Box::pin(reader.client.topic(topic, false))).await;
        if current.map_err(|error| remote::explain(error, topic))?.id != reader.topic.id {
            return Err(remote::made_again(topic));
        }
        let committed = persist(patience, &|| Box::pin(self.group.commit(&offsets))).await;
        if committed.as_ref().is_err_and(client::Error::calls_for_rejoin) {
            log::warn!(
                "group {:?} moved on before the last lines were committed, so they come again",
                self.name
            );
        }
        self.note(committed)
    }

    fn note(&self, outcome: client::Result<()>) -> anyhow::Result<()> {
        match outcome {
            Err(error) if error.calls_for_rejoin() => self.must_rejoin.set(true),
            outcome => outcome.map_err(|error| explain(error, self.name))?,
        }
        Ok(())
    }
}
