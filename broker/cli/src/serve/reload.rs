//! What SIGHUP reads again. Passwords and the cluster's secret need no such thing: each login reads them.

use std::convert::Infallible;
use std::io;

use async_signal::{Signal, Signals};
use dormouse_net::client::Security;
use dormouse_net::tls::ServerTls;
use smol::stream::StreamExt;

pub struct Reloading {
    signals: Signals,
    pub listeners: Vec<ServerTls>,
    pub uplinks: Vec<Security>,
}

impl Reloading {
    /// From now on, SIGHUP does not end the process.
    pub fn new() -> io::Result<Self> {
        Ok(Self { signals: Signals::new([Signal::Hup])?, listeners: Vec::new(), uplinks: Vec::new() })
    }

    /// Open connections are left as they are.
    pub async fn run(mut self) -> io::Result<Infallible> {
        loop {
            self.signals.next().await.transpose()?;
            self.uplinks.iter().for_each(Security::reload);
            let listeners = self.listeners.iter().map(ServerTls::reload);
            let failures = listeners.chain(self.uplinks.iter().map(Security::check)).filter_map(Result::err);
            match failures.inspect(|error| log::error!("cannot reload: {error}")).count() {
                0 => log::info!("reloaded certificates and secrets"),
                _ => log::warn!("a listener whose files cannot be used keeps those that it had"),
            }
        }
    }
}
