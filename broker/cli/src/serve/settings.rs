//! The gateway's settings. A flag beats the environment, which beats the file; all three use the flag's name.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches, value_parser};
use dormouse_net::client::{Address, Bootstrap};
use dormouse_node::MAX_PARTITIONS;
use dormouse_storage::Limits;
use dormouse_uplink::RouteSettings;
use etcetera::BaseStrategy;

use super::anonymous::Anonymous;
use super::listeners::Protection;
use super::tables::{Tables, is_table, setting_name};
use crate::credentials::{Credentials, UPSTREAM_PASSWORD_VARIABLE, UpstreamCredentials};

const MAX_COMMIT_INTERVAL: Duration = Duration::from_secs(10);
const MAX_NAME_BYTES: usize = 255;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file of these settings, each under its flag's name
    #[arg(long, env = "DORMOUSE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the settings, then exit
    #[arg(long)]
    pub check: bool,
    /// Where records are kept [default: ~/.local/share/dormouse]
    #[arg(long, env = "DORMOUSE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The address for Kafka clients
    #[arg(long, env = "DORMOUSE_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:9092", value_parser = listen_address)]
    pub listen: SocketAddr,
    /// The address for devices, on TCP and UDP, or off
    #[arg(long, env = "DORMOUSE_DEVICE_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:9192", value_parser = address_or_off)]
    pub device_listen: AddressOrOff,
    /// The address that Kafka clients are told to use [default: the one that each dialled]
    #[arg(long, env = "DORMOUSE_ADVERTISE", value_name = "HOST:PORT")]
    pub advertise: Option<Address>,
    /// Mirror every topic to this Kafka cluster or Dormouse; commas separate several of its brokers
    #[arg(long, env = "DORMOUSE_UPSTREAM", value_name = "HOST:PORT")]
    pub upstream: Option<Bootstrap>,
    /// The name in each reading's `gateway` field [default: the host's name and a random suffix]
    #[arg(long, env = "DORMOUSE_GATEWAY_NAME", value_name = "NAME", value_parser = gateway_name)]
    pub gateway_name: Option<String>,
    /// What tells this board from others with a copy of its card [default: its serial number]
    #[arg(long, env = "DORMOUSE_BOARD_ID", value_name = "TEXT")]
    pub board_id: Option<String>,
    /// How often a status record may go to the centre, or off
    #[arg(long, env = "DORMOUSE_STATUS_INTERVAL", value_name = "TIME", default_value = "1h", value_parser = interval_or_off)]
    pub status_interval: IntervalOrOff,
    /// How many partitions a topic gets unless its creator says
    #[arg(long, env = "DORMOUSE_DEFAULT_PARTITIONS", value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MAX_PARTITIONS as i64))]
    pub default_partitions: u16,
    /// The most memory that the gateway uses
    #[arg(long, env = "DORMOUSE_MEMORY", value_name = "SIZE", default_value = "32MiB", value_parser = memory_bytes)]
    pub memory: usize,
    /// The most that the data folder holds [default: half of its filesystem]
    #[arg(long, env = "DORMOUSE_DISK", value_name = "SIZE", value_parser = disk_bytes)]
    pub disk: Option<u64>,
    /// The longest that a slow sender's records wait for others to share their flush
    #[arg(long, env = "DORMOUSE_COMMIT_INTERVAL", value_name = "TIME", default_value = "250ms", value_parser = commit_interval)]
    pub commit_interval: Duration,
    /// The listeners that anyone may use beyond loopback: kafka (if none is named), devices, mqtt, mqtt-tls, lines
    #[arg(long, env = "DORMOUSE_ALLOW_ANONYMOUS", value_name = "KIND,...", num_args = 0..=1, default_value = "off", default_missing_value = "kafka", value_parser = Anonymous::parse)]
    pub allow_anonymous: Anonymous,
    /// Use a data folder in RAM, though a power cut then loses everything
    #[arg(long, env = "DORMOUSE_VOLATILE", value_parser = BoolishValueParser::new())]
    pub volatile: bool,
    #[command(flatten)]
    upstream_credentials: UpstreamCredentials,
    #[command(flatten)]
    pub cluster: super::peers::ClusterSettings,
    #[command(flatten)]
    pub protection: Protection,
    #[command(flatten)]
    pub mqtt: super::mqtt::Settings,
    #[arg(skip)]
    pub tables: Tables,
}

#[derive(Clone, Copy)]
pub struct AddressOrOff(pub Option<SocketAddr>);

#[derive(Clone, Copy)]
pub struct IntervalOrOff(pub Option<Duration>);

impl Args {
    /// The route that `--upstream` makes, and those of the file.
    pub fn routes(&self) -> Result<Vec<RouteSettings>> {
        let mut routes = self.tables.route.clone();
        let Some(upstream) = self.upstream.clone() else {
            let is_unused = self.upstream_credentials != UpstreamCredentials::default();
            ensure!(!is_unused, "the --upstream-... settings need --upstream; a [[route]] has its own");
            return Ok(routes);
        };
        routes.insert(0, RouteSettings::to(upstream));
        routes[0].security = (self.upstream_credentials.0.for_uplink(Some(UPSTREAM_PASSWORD_VARIABLE)))
            .context("the --upstream-... settings are wrong")?;
        Ok(routes)
    }

    /// Parses the command line again, with the file's values as the defaults.
    pub fn with_config_file(self, command_line: &[OsString]) -> Result<Self> {
        warn_of_unknown_variables();
        let Some(path) = &self.config else { return Ok(self) };
        let (command, tables) = command_with_defaults(path)
            .with_context(|| format!("cannot use the configuration file {path:?}"))?;
        Ok(Self { tables, ..Self::from_arg_matches(&command.try_get_matches_from(&command_line[1..])?)? })
    }

    pub fn data_dir(&self) -> Result<PathBuf> {
        let in_home = || etcetera::choose_base_strategy().map(|home| home.data_dir().join("dormouse"));
        self.data_dir
            .clone()
            .map_or_else(in_home, Ok)
            .context("there is no home folder to keep data in; give --data-dir")
    }
}

fn command() -> clap::Command {
    crate::Command::command().find_subcommand("serve").expect("this is its module").clone()
}

fn command_with_defaults(path: &Path) -> Result<(clap::Command, Tables)> {
    let (mut command, mut tables, mut seen) = (command(), Tables::default(), BTreeSet::new());
    for (key, value) in parse_toml(&std::fs::read_to_string(path)?)? {
        let name = setting_name(&key);
        ensure!(seen.insert(name.clone()), "{key:?} is set twice");
        if is_table(&value) {
            tables.set(&name, value)?;
            continue;
        }
        let settings =
            || command.get_arguments().filter(|arg| arg.get_env().is_some() && arg.get_id() != "config");
        let Some(setting) = settings().find(|arg| arg.get_long() == Some(&name)).cloned() else {
            bail!(
                "{key:?} is not a setting; these are: {}",
                settings().filter_map(Arg::get_long).collect::<Vec<_>>().join(", ")
            );
        };
        let text = match value {
            toml::Value::String(text) => text,
            toml::Value::Integer(number) => number.to_string(),
            toml::Value::Boolean(flag) => flag.to_string(),
            other => bail!("{key:?} takes one value, not a {}", other.type_str()),
        };
        parse_alone(&setting, &text).with_context(|| format!("{key:?} has a bad value"))?;
        command = command.mut_arg(setting.get_id(), |arg| arg.default_value(text));
    }
    Ok((command, tables))
}

/// The parser's own report quotes the faulty line, which may hold a secret.
fn parse_toml(text: &str) -> Result<toml::Table> {
    text.parse().map_err(|error: toml::de::Error| {
        let Some(span) = error.span() else { return anyhow!("{}", error.message()) };
        let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        anyhow!("line {line}: {}", error.message())
    })
}

/// Checks a value even if a flag will override it, so that a mistake does not wait in the file.
fn parse_alone(setting: &Arg, text: &str) -> Result<ArgMatches> {
    let arg = Arg::new("value").value_parser(setting.get_value_parser().clone()).allow_hyphen_values(true);
    let parsed = clap::Command::new("").no_binary_name(true).arg(arg).try_get_matches_from(["--", text]);
    parsed.map_err(|error| {
        std::error::Error::source(&error)
            .map_or_else(|| anyhow!("{text:?}"), |cause| anyhow!("{text:?}: {cause}"))
    })
}

/// Not an error, since container platforms add variables named after the service.
fn warn_of_unknown_variables() {
    let command = command();
    let is_known = |name: &str| {
        name == "DORMOUSE_BROKER"
            || Credentials::has_variable(name)
            || command.get_arguments().any(|arg| arg.get_env().is_some_and(|known| known == name))
    };
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("DORMOUSE_") && !is_known(name)) {
        log::warn!("the variable {name:?} is not a setting, and has no effect");
    }
}

pub(super) fn listen_address(text: &str) -> Result<SocketAddr> {
    let expected = "expected HOST:PORT, such as 127.0.0.1:9092";
    text.trim().to_socket_addrs().context(expected)?.min_by_key(SocketAddr::is_ipv6).context(expected)
}

pub(super) fn address_or_off(text: &str) -> Result<AddressOrOff> {
    Ok(AddressOrOff(if text.trim().eq_ignore_ascii_case("off") { None } else { Some(listen_address(text)?) }))
}

fn interval_or_off(text: &str) -> Result<IntervalOrOff> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(IntervalOrOff(None));
    }
    let interval = humantime::parse_duration(text.trim())?;
    ensure!((1..=86_400 * 31).contains(&interval.as_secs()), "it must be from 1s to 31d, or off");
    Ok(IntervalOrOff(Some(interval)))
}

fn gateway_name(text: &str) -> Result<String> {
    ensure!((1..=MAX_NAME_BYTES).contains(&text.len()), "a name is 1 to {MAX_NAME_BYTES} bytes");
    Ok(text.to_owned())
}

fn size_bytes(text: &str, least_bytes: u64) -> Result<u64> {
    let ByteSize(bytes) =
        text.trim().parse().map_err(|_| anyhow!("expected a size, such as 64MiB or 2GB"))?;
    ensure!(bytes >= least_bytes, "it must be at least {}MiB", least_bytes >> 20);
    Ok(bytes)
}

fn memory_bytes(text: &str) -> Result<usize> {
    Ok(size_bytes(text, dormouse_base::Memory::MIN_BYTES as u64)?.try_into()?)
}

fn disk_bytes(text: &str) -> Result<u64> {
    size_bytes(text, Limits::MIN_DISK_BYTES)
}

fn commit_interval(text: &str) -> Result<Duration> {
    let interval = humantime::parse_duration(text.trim())?;
    ensure!(interval <= MAX_COMMIT_INTERVAL, "it must be at most 10s, or clients would give up waiting");
    Ok(interval)
}
