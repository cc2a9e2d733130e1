//! The settings of the MQTT broker, and its start.

use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::BoolishValueParser;
use dormouse_bridge::mqtt::{Mqtt, Rules};
use dormouse_net::Listener;
use dormouse_net::tls::{ClientCertificates, ServerTls};
use dormouse_node::Node;
use smol::LocalExecutor;

use super::anonymous::{Kind, warn_if_exposed};
use super::parts::Parts;
use super::settings::{AddressOrOff, address_or_off};
use super::{Args, cannot_listen};

#[derive(clap::Args)]
#[command(next_help_heading = "MQTT")]
pub struct Settings {
    /// The address for MQTT clients, such as 0.0.0.0:1883, or off
    #[arg(long, env = "DORMOUSE_MQTT_LISTEN", value_name = "HOST:PORT", default_value = "off", value_parser = address_or_off)]
    mqtt_listen: AddressOrOff,
    /// The address for MQTT clients that speak TLS, such as 0.0.0.0:8883, or off
    #[arg(long, env = "DORMOUSE_MQTT_TLS_LISTEN", value_name = "HOST:PORT", default_value = "off", value_parser = address_or_off)]
    mqtt_tls_listen: AddressOrOff,
    /// Make MQTT clients log in even on loopback
    #[arg(long, env = "DORMOUSE_MQTT_LOGIN", value_parser = BoolishValueParser::new())]
    mqtt_login: bool,
}

/// Settings that have been checked.
pub struct Plan {
    rules: Rules,
    listeners: Vec<Planned>,
}

struct Planned {
    address: SocketAddr,
    flag: &'static str,
    tls: Option<ServerTls>,
    needs_login: bool,
}

pub fn plan(args: &Args) -> Result<Plan> {
    let mut listeners = Vec::new();
    let anonymous = &args.allow_anonymous;
    ensure!(
        !(args.mqtt.mqtt_login && (anonymous.names(Kind::Mqtt) || anonymous.names(Kind::MqttTls))),
        "--mqtt-login asks MQTT clients to log in, but --allow-anonymous says that they need not"
    );
    let needs_login = |kind, address| args.mqtt.mqtt_login || !anonymous.allows(kind, address);
    if let Some(address) = args.mqtt.mqtt_listen.0 {
        let needs_login = needs_login(Kind::Mqtt, address);
        listeners.push(Planned { address, flag: "--mqtt-listen", tls: None, needs_login });
    }
    if let Some(address) = args.mqtt.mqtt_tls_listen.0 {
        let needs_login = needs_login(Kind::MqttTls, address);
        let authorities = args.protection.tls_client_ca.clone().filter(|_| needs_login);
        let clients = authorities.map_or(ClientCertificates::NotAsked, ClientCertificates::Optional);
        let tls = Some(args.protection.server_tls(clients)?);
        listeners.push(Planned { address, flag: "--mqtt-tls-listen", tls, needs_login });
    }
    ensure!(
        !listeners.is_empty() || args.tables.mqtt_rule.is_empty() && !args.mqtt.mqtt_login,
        "[[mqtt-rule]] and --mqtt-login do nothing without --mqtt-listen or --mqtt-tls-listen"
    );
    Ok(Plan { rules: Rules::new(&args.tables.mqtt_rule).map_err(|fault| anyhow!(fault))?, listeners })
}

impl Plan {
    /// What SIGHUP reloads.
    pub fn tls(&self) -> impl Iterator<Item = ServerTls> {
        self.listeners.iter().filter_map(|planned| planned.tls.clone())
    }

    /// `None` if MQTT is off.
    pub fn start(
        self,
        node: &Node,
        executor: &Rc<LocalExecutor<'static>>,
        parts: &mut Parts,
    ) -> Result<Option<Mqtt>> {
        if self.listeners.is_empty() {
            return Ok(None);
        }
        let mqtt = Mqtt::new(node.clone(), self.rules, executor.clone());
        for Planned { address, flag, tls, needs_login } in self.listeners {
            let listener = Listener::bind(address).with_context(|| cannot_listen(address, flag))?;
            let protection = match (tls.is_some(), needs_login) {
                (false, false) => "",
                (false, true) => ", for users from `dormouse users add --plain-mqtt`",
                (true, false) => ", with TLS",
                (true, true) => ", with TLS, for users from `dormouse users add`",
            };
            if !needs_login {
                warn_if_exposed("MQTT clients", listener.local_addr());
            }
            log::info!("listening for MQTT clients on {}{protection}", listener.local_addr());
            let serving = mqtt.clone().serve(listener.with_tls(tls), needs_login);
            parts.start("an MQTT listener failed", async { Err(serving.await) });
        }
        let running = mqtt.clone().run();
        parts.start("the MQTT broker failed", async { Ok::<_, std::convert::Infallible>(running.await) });
        Ok(Some(mqtt))
    }
}
