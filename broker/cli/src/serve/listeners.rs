//! The Kafka listeners, and how each is protected.

use std::cell::Cell;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::BoolishValueParser;
use dormouse_net::client::Address;
use dormouse_net::sasl::peer;
use dormouse_net::tls::{ClientCertificates, Identity, ServerTls};
use dormouse_net::{Listener, Secret};
use dormouse_node::Node;
use dormouse_server::{Authentication, Options};
use serde::Deserialize;

use super::anonymous::{Kind, is_loopback, warn_if_exposed};
use super::settings::listen_address;
use super::{Args, cannot_listen};

#[derive(clap::Args)]
#[command(next_help_heading = "Security")]
pub struct Protection {
    /// How clients of --listen prove who they are: none, password or certificate
    #[arg(long, env = "DORMOUSE_AUTH", value_name = "KIND", default_value = "none", value_parser = authentication)]
    pub auth: Authentication,
    /// Whether --listen speaks TLS [default: yes if there is a certificate, unless it is open and on loopback]
    #[arg(long, env = "DORMOUSE_TLS", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    tls: Option<bool>,
    /// The gateway's PEM certificate, followed by any intermediate ones
    #[arg(long, env = "DORMOUSE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, env = "DORMOUSE_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The PEM authorities whose client certificates are believed
    #[arg(long, env = "DORMOUSE_TLS_CLIENT_CA", value_name = "FILE")]
    pub tls_client_ca: Option<PathBuf>,
    /// A loopback address that is open to this machine's users, such as 127.0.0.1:9092
    #[arg(long, env = "DORMOUSE_LOCAL_LISTEN", value_name = "HOST:PORT", value_parser = loopback_address)]
    local_listen: Option<SocketAddr>,
    /// The file that holds the secret by which a cluster's nodes know one another
    #[arg(long, env = "DORMOUSE_CLUSTER_SECRET_FILE", value_name = "FILE")]
    cluster_secret_file: Option<PathBuf>,
    /// Whether any listener has taken the certificate, and the clients' authorities.
    #[arg(skip)]
    in_use: Cell<(bool, bool)>,
}

/// One `[[listener]]` of the configuration file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListenerTable {
    listen: String,
    auth: Option<String>,
    tls: Option<bool>,
    advertise: Option<String>,
}

/// A listener that has been checked, but not bound.
pub struct Planned {
    address: SocketAddr,
    /// What the user calls it.
    setting: &'static str,
    pub tls: Option<ServerTls>,
    options: Options,
}

impl Protection {
    /// The gateway's certificate, for any listener that speaks TLS. Pass the result to the reloading on SIGHUP.
    pub fn server_tls(&self, clients: ClientCertificates) -> Result<ServerTls> {
        let (certificate, key) = (self.tls_cert.clone().zip(self.tls_key.clone()))
            .context("TLS needs --tls-cert and --tls-key; `dormouse certificate` makes them")?;
        self.in_use.update(|(_, asks)| (true, asks || !matches!(clients, ClientCertificates::NotAsked)));
        Ok(ServerTls::load(Identity { certificate, key }, clients)?)
    }

    /// Once every listener is planned. Whoever gives a certificate expects it to protect something.
    pub fn check_all_is_used(&self) -> Result<()> {
        let (has_tls, asks_clients) = self.in_use.get();
        ensure!(
            has_tls || self.tls_cert.is_none(),
            "no listener uses --tls-cert; give --auth password, or --tls"
        );
        ensure!(
            asks_clients || self.tls_client_ca.is_none(),
            "no listener uses --tls-client-ca; give --auth certificate, or have --mqtt-tls-listen ask for logins"
        );
        Ok(())
    }

    pub fn cluster_secret(&self) -> Option<Secret> {
        self.cluster_secret_file.clone().map(Secret::File)
    }
}

/// Every Kafka listener. `--listen` is the first.
pub fn plan(args: &Args) -> Result<Vec<Planned>> {
    let protection = &args.protection;
    ensure!(
        protection.tls_cert.is_some() == protection.tls_key.is_some(),
        "--tls-cert and --tls-key go together"
    );
    protection.cluster_secret().as_ref().map(peer::read_secret).transpose()?;
    let mut planned = vec![plan_one(
        args,
        "--listen",
        args.listen,
        protection.auth,
        protection.tls,
        args.advertise.clone(),
    )?];
    if let Some(address) = protection.local_listen {
        planned.push(plan_one(args, "--local-listen", address, Authentication::None, Some(false), None)?);
    }
    for (table, number) in args.tables.listener.iter().zip(1..) {
        let plan_table = || {
            let auth = table.auth.as_deref().map_or(Ok(Authentication::None), authentication)?;
            let advertised = table.advertise.as_deref().map(str::parse).transpose()?;
            plan_one(args, "[[listener]]", listen_address(&table.listen)?, auth, table.tls, advertised)
        };
        planned.push(plan_table().with_context(|| format!("[[listener]] number {number} is wrong"))?);
    }
    Ok(planned)
}

fn plan_one(
    args: &Args,
    setting: &'static str,
    address: SocketAddr,
    authentication: Authentication,
    tls: Option<bool>,
    advertised: Option<Address>,
) -> Result<Planned> {
    let (protection, is_open) = (&args.protection, authentication == Authentication::None);
    ensure!(
        !is_open || args.allow_anonymous.allows(Kind::Kafka, address),
        "anyone who can reach {address} could read, write and delete data, since there is no authentication; \
         give --auth password, listen on 127.0.0.1, or give --allow-anonymous kafka if that network is trusted",
    );
    let cluster_secret = protection.cluster_secret();
    let clients = if authentication == Authentication::Certificate {
        ensure!(tls != Some(false), "client certificates need TLS");
        let authorities =
            protection.tls_client_ca.clone().context("client certificates need --tls-client-ca")?;
        // Other nodes show none.
        Some(if cluster_secret.is_some() {
            ClientCertificates::Optional(authorities)
        } else {
            ClientCertificates::Required(authorities)
        })
    } else {
        let has_tls = tls.unwrap_or(protection.tls_cert.is_some() && !(is_open && is_loopback(address)));
        has_tls.then_some(ClientCertificates::NotAsked)
    };
    let tls = clients.map(|clients| protection.server_tls(clients)).transpose()?;
    Ok(Planned { address, setting, tls, options: Options { advertised, authentication, cluster_secret } })
}

/// Logs the listeners, and pairs each with its options.
pub async fn announce(
    node: &Node,
    planned: Vec<Planned>,
    bound: Vec<Listener>,
) -> Result<Vec<(Listener, Options)>> {
    if !planned.iter().any(Planned::is_open) && node.is_serving() {
        let mut has_users = false;
        node.visit_accounts(&mut |_| has_users = true).await?;
        if !has_users {
            log::warn!(
                "there are no users yet; give --local-listen 127.0.0.1:9092, then run `dormouse users add`"
            );
        }
    }
    let announce = |(planned, listener): (Planned, Listener)| {
        if planned.is_open() {
            warn_if_exposed("Kafka clients", listener.local_addr());
        }
        log::info!("listening for Kafka clients on {}{}", listener.local_addr(), planned.describe());
        (listener, planned.options)
    };
    Ok(planned.into_iter().zip(bound).map(announce).collect())
}

impl Planned {
    pub fn bind(&self) -> Result<Listener> {
        let listener =
            Listener::bind(self.address).with_context(|| cannot_listen(self.address, self.setting))?;
        Ok(listener.with_tls(self.tls.clone()))
    }

    fn is_open(&self) -> bool {
        self.options.authentication == Authentication::None
    }

    /// What follows its address in the log.
    fn describe(&self) -> &'static str {
        match (self.options.authentication, self.tls.is_some()) {
            (Authentication::None, false) => "",
            (Authentication::None, true) => ", with TLS",
            (Authentication::Password, false) => ", with passwords but no TLS",
            (Authentication::Password, true) => ", with TLS and passwords",
            (Authentication::Certificate, _) => ", with TLS and client certificates",
        }
    }
}

fn loopback_address(text: &str) -> Result<SocketAddr> {
    Some(listen_address(text)?)
        .filter(|&address| is_loopback(address))
        .context("it must be a loopback address")
}

fn authentication(text: &str) -> Result<Authentication> {
    match &*text.trim().to_ascii_lowercase() {
        "none" => Ok(Authentication::None),
        "password" => Ok(Authentication::Password),
        "certificate" => Ok(Authentication::Certificate),
        _ => Err(anyhow!("expected none, password or certificate")),
    }
}
