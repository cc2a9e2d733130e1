//! `dormouse consume`: prints each record of a topic as a line.

mod group;

use std::io::{self, BufWriter, Write};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use dormouse_base::Offset;
use dormouse_net::client::{self, Client, OffsetQuery, ResponseError, TopicInfo};
use dormouse_records::{Batch, Batches};
use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::remote::{Broker, Outage, ignore_closed_pipe, open_topic, parse_separator};

const FETCH_BYTES: i32 = 1 << 20;
const FETCH_WAIT: Duration = Duration::from_millis(500);

/// The arguments of `dormouse consume`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The topic
    topic: String,
    /// Print each record's key and this text before its value (\t is a tab)
    #[arg(long, value_name = "TEXT", value_parser = parse_separator)]
    key_separator: Option<String>,
    /// Share the topic with this consumer group's other members, and carry on from where the group is
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Where to start in each partition, unless the group has an offset: earliest, latest, an offset, or a time such as 2026-03-01T12:00:00Z
    #[arg(long, value_name = "WHERE", default_value = "earliest", allow_negative_numbers = true)]
    from: Start,
    /// Stop at what was the end when the command began, instead of waiting for more
    #[arg(long)]
    exit_at_end: bool,
    #[command(flatten)]
    broker: Broker,
}

/// A place in each partition of a topic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Latest,
    Offset(Offset),
    TimeMs(i64),
}

impl FromStr for Start {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let in_utc = |_| text.parse::<civil::DateTime>().and_then(|time| TimeZone::UTC.to_timestamp(time));
        if text.eq_ignore_ascii_case("earliest") {
            Ok(Self::Offset(Offset(0)))
        } else if text.eq_ignore_ascii_case("latest") {
            Ok(Self::Latest)
        } else if let Ok(offset @ 0..) = text.parse() {
            Ok(Self::Offset(Offset(offset)))
        } else if let Ok(time) = text.parse::<Timestamp>().or_else(in_utc) {
            Ok(Self::TimeMs(time.as_millisecond()))
        } else {
            Err("expected earliest, latest, an offset from 0 up, or a time such as 2026-03-01T12:00:00Z")
        }
    }
}

/// What one partition holds.
pub struct Bounds {
    start: Offset,
    pub end: Offset,
    /// The first record of the time that was asked about, or later.
    of_time: Option<Offset>,
}

/// Prints some of a topic's partitions.
struct Reader<'a> {
    args: &'a Args,
    client: Client,
    topic: TopicInfo,
    outage: Outage,
    /// Where the partitions ended when the command began.
    first_ends: Vec<Offset>,
    cursors: Vec<Cursor>,
    wait: Duration,
}

/// How far one partition has been read.
#[derive(Clone)]
struct Cursor {
    partition: usize,
    next: Offset,
    /// The offsets to print. The first may not exist yet.
    wanted: std::ops::Range<Offset>,
}

/// Runs `dormouse consume`.
pub fn run(args: Args) -> anyhow::Result<()> {
    ignore_closed_pipe(smol::block_on(consume(&args)))
}

async fn consume(args: &Args) -> anyhow::Result<()> {
    let client = args.broker.client()?;
    let topic = open_topic(&client, &args.topic, false).await?;
    let (first_ends, cursors) = (Vec::new(), Vec::new());
    let mut reader =
        Reader { args, client, topic, outage: Outage::default(), first_ends, cursors, wait: Duration::ZERO };
    if let Some(name) = &args.group {
        return Box::pin(group::consume(args, name, &mut reader)).await;
    }
    reader.place(&|_| Some(None)).await?;
    while reader.print_more().await? {}
    Ok(())
}

impl Bounds {
    /// Those of each partition, with what it takes to locate `start`.
    pub async fn of(client: &Client, topic: &TopicInfo, start: Start) -> client::Result<Vec<Self>> {
        let targets: Vec<_> = topic.partitions.iter().map(|partition| &partition.target).collect();
        let offsets = async |query| {
            client.offsets(&targets, query).await.into_iter().collect::<client::Result<Vec<_>>>()
        };
        let (starts, ends) = (offsets(OffsetQuery::Start).await?, offsets(OffsetQuery::HighWatermark).await?);
        let of_time = match start {
            Start::TimeMs(time_ms) => offsets(OffsetQuery::Time(time_ms)).await?,
            _ => Vec::new(),
        };
        let bounds = starts.into_iter().zip(ends).enumerate().map(|(at, (start, end))| Self {
            start,
            end,
            of_time: of_time.get(at).copied().filter(|found| found.0 >= 0),
        });
        Ok(bounds.collect())
    }

    /// The first offset that `start` asks for. It may not exist yet.
    pub fn locate(&self, start: Start) -> Offset {
        match start {
            Start::Latest => self.end,
            Start::Offset(offset) => offset.max(self.start),
            Start::TimeMs(_) => self.of_time.unwrap_or(self.end),
        }
    }
}

impl Reader<'_> {
    /// Sets a cursor in each partition that is `wanted`: at the offset given for it, or else as `--from` says.
    async fn place(&mut self, wanted: &dyn Fn(usize) -> Option<Option<Offset>>) -> anyhow::Result<()> {
        let Self { args, client, topic, outage, .. } = self;
        let bounds = loop {
            match Bounds::of(client, topic, args.from).await {
                Ok(bounds) => break bounds,
                Err(error) => outage.wait(client, &args.topic, topic, error).await?,
            }
        };
        self.first_ends.extend(bounds.iter().skip(self.first_ends.len()).map(|bounds| bounds.end));
        for (partition, bounds) in bounds.iter().enumerate() {
            let first = match wanted(partition) {
                None => continue,
                Some(None) => bounds.locate(args.from),
                Some(Some(offset)) if (bounds.start..=bounds.end).contains(&offset) => offset,
                Some(Some(offset)) => {
                    let first = offset.min(bounds.end).max(bounds.start);
                    log::warn!(
                        "partition {partition} does not hold the group's offset {offset}; going on from {first}"
                    );
                    first
                }
            };
            let last = if args.exit_at_end { self.first_ends[partition] } else { Offset(i64::MAX) };
            self.cursors.push(Cursor { partition, next: first.min(bounds.end), wanted: first..last });
        }
        Ok(())
    }

    /// Fetches once, and prints what comes. False once there is nothing more to print, or nobody to see it.
    async fn print_more(&mut self) -> anyhow::Result<bool> {
        let Self { args, client, topic, outage, cursors, wait, .. } = self;
        if is_output_closed() || args.exit_at_end && !cursors.iter().any(Cursor::is_open) {
            return Ok(false);
        } else if cursors.is_empty() {
            smol::Timer::after(FETCH_WAIT).await;
            return Ok(true);
        }
        // The broker fills its response in our order, so each partition takes a turn at the front.
        cursors.rotate_left(1);
        let open = cursors.iter().filter(|cursor| cursor.is_open());
        let from: Vec<_> = open.map(|it| (&topic.partitions[it.partition].target, it.next)).collect();
        let results = client.fetch(&from, FETCH_BYTES, *wait).await;
        // While any leader has a backlog, waiting on the idle ones would slow it down.
        let is_idle = results.iter().flatten().all(|batches| batches.is_empty());
        *wait = if is_idle { FETCH_WAIT } else { Duration::ZERO };
        // On another thread, so that a full pipe does not stop a group's heartbeats.
        let (mut moved, separator) = (cursors.clone(), args.key_separator.clone());
        let print = move || print(&mut moved, results, separator.as_deref()).map(|failure| (moved, failure));
        let failure;
        (*cursors, failure) = smol::unblock(print).await?;
        match failure {
            Some(error) => outage.wait(client, &args.topic, topic, error).await?,
            None => outage.end(),
        }
        Ok(true)
    }
}

/// Prints what was fetched for the open cursors. Returns the error of a partition that should be tried again.
fn print(
    cursors: &mut [Cursor],
    results: Vec<client::Result<Bytes>>,
    separator: Option<&str>,
) -> anyhow::Result<Option<client::Error>> {
    let (mut out, mut failure) = (BufWriter::with_capacity(64 << 10, io::stdout().lock()), None);
    for (cursor, result) in cursors.iter_mut().filter(|cursor| cursor.is_open()).zip(results) {
        match result {
            Ok(batches) => cursor.print(&batches, separator, &mut out)?,
            Err(error) if error.code() == Some(ResponseError::OffsetOutOfRange) => bail!(
                "partition {} no longer holds offset {}; `dormouse topics describe` shows what it holds",
                cursor.partition,
                cursor.next
            ),
            Err(error) => failure = Some(error),
        }
    }
    out.flush().context("cannot write to standard output")?;
    Ok(failure)
}

impl Cursor {
    fn is_open(&self) -> bool {
        self.next < self.wanted.end
    }

    /// `None` until it has come to what is wanted. The last batch can reach past that.
    fn printed_until(&self) -> Option<Offset> {
        (self.next >= self.wanted.start).then(|| self.next.min(self.wanted.end.max(self.wanted.start)))
    }

    fn print(&mut self, fetched: &[u8], separator: Option<&str>, out: &mut impl Write) -> anyhow::Result<()> {
        let (partition, mut batches) = (self.partition, Batches::new(fetched));
        let place = |offset| move || format!("cannot print partition {partition} from offset {offset}");
        for batch in &mut batches {
            self.print_batch(batch, separator, out).with_context(place(self.next))?;
            self.next = self.next.max(batch.end_offset());
        }
        match Batch::first(batches.rest()) {
            Err(error @ dormouse_records::Error::Format(_)) => Err(error).with_context(place(self.next)),
            _ => Ok(()),
        }
    }

    fn print_batch(
        &self,
        batch: Batch<'_>,
        separator: Option<&str>,
        out: &mut impl Write,
    ) -> anyhow::Result<()> {
        batch.verify()?;
        // Compaction can leave a batch with no records, and nothing to decompress.
        if batch.header().is_control() || batch.header().record_count == 0 {
            return Ok(());
        }
        let wanted = self.wanted.start.max(self.next)..self.wanted.end;
        let mut records = batch.records()?;
        while let Some(record) = records.next_record()? {
            if !wanted.contains(&record.offset) {
                continue;
            }
            if let Some(separator) = separator {
                out.write_all(record.key.unwrap_or_default())?;
                out.write_all(separator.as_bytes())?;
            }
            out.write_all(record.value.unwrap_or_default())?;
            out.write_all(b"\n")?;
        }
        Ok(())
    }
}

/// On a quiet topic there is no write that would fail, and `consume | head` would never end.
fn is_output_closed() -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok()
        && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_is_a_word_an_offset_or_a_time() {
        assert_eq!("Latest".parse(), Ok(Start::Latest));
        assert_eq!("20260301".parse(), Ok(Start::Offset(Offset(20_260_301))));
        for time in ["1970-01-02", "1970-01-02 00:00", "1970-01-02T00:00:00Z", "1970-01-02T01:00:00+01:00"] {
            assert_eq!(time.parse(), Ok(Start::TimeMs(86_400_000)), "{time}");
        }
        for bad in ["", "-1", "yesterday", "2026-13-01", "99999999999999999999"] {
            assert!(bad.parse::<Start>().is_err(), "{bad}");
        }
    }
}
