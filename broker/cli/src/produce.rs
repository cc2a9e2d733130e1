//! `dormouse produce`: stores each line of standard input as a record.

mod writer;

use std::io::{self, Read};
use std::thread;

use anyhow::{Context, anyhow, bail, ensure};
use dormouse_base::wall_clock_ms;
use dormouse_bridge::lines::{Converter, Format, Line, Splitter};
use memchr::memmem::Finder;
use smol::channel::{self, Receiver};

use self::writer::Writer;
use crate::remote::{Broker, parse_separator};

/// Leaves room for framing within Kafka's default limit of 1,048,588 bytes a batch.
const MAX_LINE_BYTES: usize = 1_000_000;
/// Reading runs this many reads ahead of the broker.
const QUEUED_READS: usize = 8;
/// More would bury the first, which usually explains the rest.
const REFUSALS_SHOWN: u64 = 20;

/// The arguments of `dormouse produce`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The topic, which is created on first use if the broker allows that
    topic: String,
    /// Take what comes before this text in each line as the key (\t is a tab)
    #[arg(long, value_name = "TEXT", value_parser = parse_separator, conflicts_with = "format")]
    key_separator: Option<String>,
    /// Turn lines of json, csv or value into flat JSON, like a device's readings [default: store them as they are]
    #[arg(long)]
    format: Option<Format>,
    /// The key, and the `device` field [default: the topic's name]
    #[arg(long, value_name = "NAME", requires = "format")]
    device: Option<String>,
    /// The `gateway` field [default: this host's name]
    #[arg(long, value_name = "NAME", requires = "format")]
    gateway_name: Option<String>,
    #[command(flatten)]
    broker: Broker,
}

/// How a line becomes a record.
enum Recipe {
    AsItIs,
    Keyed(Box<Finder<'static>>),
    Flat { device: String, converter: Box<Converter> },
}

/// Runs `dormouse produce`. It succeeds only once the broker has acknowledged every line.
pub fn run(args: Args) -> anyhow::Result<()> {
    let recipe = match (args.format, &args.key_separator) {
        (Some(format), _) => {
            let device = args.device.unwrap_or_else(|| args.topic.clone());
            let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
            let converter = Converter::new(format, device.clone(), args.gateway_name.unwrap_or_else(host));
            Recipe::Flat { device, converter: converter.into() }
        }
        (None, Some(separator)) => Recipe::Keyed(Finder::new(separator).into_owned().into()),
        (None, None) => Recipe::AsItIs,
    };
    smol::block_on(async {
        let writer = Writer::open(args.broker.client()?, &args.topic).await?;
        Import { recipe, writer, refused_lines: 0 }.run(&read_standard_input()).await
    })
}

/// Hands over as much as each read brings, so that a file goes in large batches and a slow pipe is not kept waiting.
fn read_standard_input() -> Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = channel::bounded(QUEUED_READS);
    thread::spawn(move || {
        let mut buffer = vec![0; MAX_LINE_BYTES];
        loop {
            let read = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map(|count| buffer[..count].to_vec()),
            };
            if sender.send_blocking(read).is_err() {
                return;
            }
        }
    });
    receiver
}

struct Import<'a> {
    recipe: Recipe,
    writer: Writer<'a>,
    refused_lines: u64,
}

impl Import<'_> {
    async fn run(mut self, reads: &Receiver<io::Result<Vec<u8>>>) -> anyhow::Result<()> {
        // A line that is stored as it is may have a CR inside.
        let mut splitter = Splitter::new(MAX_LINE_BYTES, matches!(self.recipe, Recipe::Flat { .. }));
        while let Ok(read) = reads.recv().await {
            if read.is_err() {
                self.writer.flush().await?;
            }
            let (read, timestamp_ms) = (read.context("cannot read standard input")?, wall_clock_ms());
            let mut input = &read[..];
            while let Some(line) = splitter.next(&mut input) {
                self.take(line, timestamp_ms).await?;
            }
            if reads.is_empty() {
                self.writer.flush().await?;
            }
        }
        if let Some(line) = splitter.finish() {
            self.take(line, wall_clock_ms()).await?;
        }
        self.writer.flush().await?;
        match self.refused_lines {
            0 => Ok(()),
            1 => bail!("one line was refused; all others are stored"),
            count => bail!("{count} lines were refused; all others are stored"),
        }
    }

    async fn take(&mut self, line: Line<'_>, timestamp_ms: i64) -> anyhow::Result<()> {
        let is_utf16 = line.number == 1 && matches!(line.text, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        ensure!(!is_utf16, "the input is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`");
        let is_header = matches!(&self.recipe, Recipe::Flat { converter, .. } if converter.awaits_header());
        match self.recipe.record(line, timestamp_ms) {
            Ok(Some((key, value))) => self.writer.push(line.number, timestamp_ms, key, value).await?,
            Ok(None) => {}
            Err(fault) if is_header => bail!("line {} cannot be the header: {fault}", line.number),
            Err(fault) => {
                self.refused_lines += 1;
                if self.refused_lines <= REFUSALS_SHOWN {
                    eprintln!("line {} is refused: {fault}", line.number);
                }
            }
        }
        Ok(())
    }
}

type KeyAndValue<'a> = (Option<&'a [u8]>, &'a [u8]);

impl Recipe {
    /// `None` for a header. An empty key is no key, as `dormouse consume` prints it.
    fn record<'a>(
        &'a mut self,
        line: Line<'a>,
        timestamp_ms: i64,
    ) -> anyhow::Result<Option<KeyAndValue<'a>>> {
        ensure!(!line.is_cut, "it is longer than the limit of {MAX_LINE_BYTES} bytes");
        let text = line.text;
        Ok(match self {
            Self::AsItIs => Some((None, text)),
            Self::Keyed(separator) => {
                let missing =
                    || anyhow!("it has no key separator {:?}", String::from_utf8_lossy(separator.needle()));
                let at = separator.find(text).ok_or_else(missing)?;
                Some(((at > 0).then_some(&text[..at]), &text[at + separator.needle().len()..]))
            }
            Self::Flat { device, converter } => {
                converter.convert(text, timestamp_ms)?.map(|json| (Some(device.as_bytes()), json))
            }
        })
    }
}
