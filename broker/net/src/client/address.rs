//! Where a broker listens.

use std::fmt;
use std::str::FromStr;

/// A host and a port. The host is looked up afresh for every connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// A name or an IP address.
    pub host: String,
    /// A TCP port.
    pub port: u16,
}

/// Text that does not name one broker.
#[derive(Debug, thiserror::Error)]
#[error("expected one HOST:PORT, such as kafka.example.com:9092 or [::1]:9092")]
pub struct InvalidAddress;

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let (host, port) = text.trim().rsplit_once(':').ok_or(InvalidAddress)?;
        let host = match host.strip_prefix('[') {
            Some(bracketed) => bracketed.strip_suffix(']').ok_or(InvalidAddress)?,
            None if host.contains(':') => return Err(InvalidAddress),
            None => host,
        };
        let plausible = |c: char| c.is_ascii_alphanumeric() || "-._:%".contains(c);
        match port.parse() {
            Ok(port @ 1..) if !host.is_empty() && host.chars().all(plausible) => {
                Ok(Self { host: host.to_owned(), port })
            }
            _ => Err(InvalidAddress),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A peer chooses the hosts in its metadata, and they end up in log lines.
        let host = self.host.escape_debug();
        if self.host.contains(':') {
            write!(f, "[{host}]:{}", self.port)
        } else {
            write!(f, "{host}:{}", self.port)
        }
    }
}

/// Some brokers of one cluster, any of which can name the rest. As text, commas separate them.
#[derive(Clone, Debug)]
pub struct Bootstrap(Vec<Address>);

/// Text that does not name brokers.
#[derive(Debug, thiserror::Error)]
#[error("expected HOST:PORT, such as kafka.example.com:9092 or [::1]:9092, or several with commas between")]
pub struct InvalidBootstrap;

impl Bootstrap {
    /// There is at least one.
    pub fn addresses(&self) -> &[Address] {
        &self.0
    }
}

impl From<Address> for Bootstrap {
    fn from(address: Address) -> Self {
        Self(vec![address])
    }
}

impl FromStr for Bootstrap {
    type Err = InvalidBootstrap;

    fn from_str(text: &str) -> Result<Self, InvalidBootstrap> {
        text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self).map_err(|_| InvalidBootstrap)
    }
}

impl fmt::Display for Bootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Address::to_string).collect::<Vec<_>>().join(","))
    }
}
