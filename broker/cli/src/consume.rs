//! `dormouse consume`: prints each record of a topic as a line.

use std::io::{self, BufWriter, Write};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail};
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
    /// Where to start in each partition: earliest, latest, an offset, or a time such as 2026-03-01T12:00:00Z
    #[arg(long, value_name = "WHERE", default_value = "earliest", allow_negative_numbers = true)]
    from: Start,
    /// Stop at what was the end when the command began, instead of waiting for more
    #[arg(long)]
    exit_at_end: bool,
    #[command(flatten)]
    broker: Broker,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Start {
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

/// How far one partition has been read.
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
    let mut topic = open_topic(&client, &args.topic, false).await?;
    let mut outage = Outage::default();
    let mut cursors = loop {
        match place_cursors(&client, &topic, args).await {
            Ok(cursors) => break cursors,
            Err(error) => outage.wait(&client, &args.topic, &mut topic, error).await?,
        }
    };
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let mut wait = Duration::ZERO;
    loop {
        cursors.retain(|cursor| cursor.next < cursor.wanted.end);
        if cursors.is_empty() || is_output_closed() {
            return Ok(());
        }
        // The broker fills its response in our order, so each partition takes a turn at the front.
        cursors.rotate_left(1);
        let from: Vec<_> =
            cursors.iter().map(|cursor| (&topic.partitions[cursor.partition].target, cursor.next)).collect();
        let results = client.fetch(&from, FETCH_BYTES, wait).await;
        // While any leader has a backlog, waiting on the idle ones would slow it down.
        wait = if results.iter().flatten().all(|batches| batches.is_empty()) {
            FETCH_WAIT
        } else {
            Duration::ZERO
        };
        let mut failure = None;
        for (cursor, result) in cursors.iter_mut().zip(results) {
            match result {
                Ok(batches) => cursor.print(&batches, args.key_separator.as_deref(), &mut out)?,
                Err(error) if error.code() == Some(ResponseError::OffsetOutOfRange) => bail!(
                    "partition {} no longer holds offset {}; `dormouse topics describe` shows what it holds",
                    cursor.partition,
                    cursor.next
                ),
                Err(error) => failure = Some(error),
            }
        }
        out.flush().context("cannot write to standard output")?;
        match failure {
            Some(error) => outage.wait(&client, &args.topic, &mut topic, error).await?,
            None => outage.end(),
        }
    }
}

async fn place_cursors(client: &Client, topic: &TopicInfo, args: &Args) -> client::Result<Vec<Cursor>> {
    let targets: Vec<_> = topic.partitions.iter().map(|partition| &partition.target).collect();
    let offsets =
        async |query| client.offsets(&targets, query).await.into_iter().collect::<client::Result<Vec<_>>>();
    let ends = offsets(OffsetQuery::HighWatermark).await?;
    let found = match args.from {
        Start::Latest => ends.clone(),
        Start::Offset(_) => offsets(OffsetQuery::Start).await?,
        Start::TimeMs(time_ms) => offsets(OffsetQuery::Time(time_ms)).await?,
    };
    let cursors = found.into_iter().zip(ends).enumerate().map(|(partition, (found, end))| {
        let first = match args.from {
            Start::Offset(offset) => offset.max(found),
            _ if found.0 < 0 => end,
            _ => found,
        };
        let last = if args.exit_at_end { end } else { Offset(i64::MAX) };
        Cursor { partition, next: first.min(end).max(found), wanted: first..last }
    });
    Ok(cursors.collect())
}

impl Cursor {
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
