//! The settings that only the configuration file can hold, since each is a list of tables.

use anyhow::{Context, Result, bail, ensure};
use dormouse_uplink::RouteSettings;
use serde::de::DeserializeOwned;

use super::listeners::ListenerTable;
use crate::credentials::Credentials;

/// Every `[[name]]` of the file.
#[derive(Default)]
pub struct Tables {
    pub serial: Vec<dormouse_bridge::SerialPort>,
    pub lines: Vec<dormouse_bridge::lines::Settings>,
    pub mqtt_rule: Vec<dormouse_bridge::mqtt::RuleSettings>,
    pub route: Vec<RouteSettings>,
    pub listener: Vec<ListenerTable>,
}

impl Tables {
    /// Takes the tables called `name`.
    pub(super) fn set(&mut self, name: &str, value: toml::Value) -> Result<()> {
        match name {
            "serial" => self.serial = read(name, value)?,
            "lines" => self.lines = read(name, value)?,
            "mqtt-rule" => self.mqtt_rule = read(name, value)?,
            "route" => self.route = read_with(name, value, route)?,
            "listener" => self.listener = read(name, value)?,
            _ => bail!("[[{name}]] is not a table of settings", name = name.escape_debug()),
        }
        Ok(())
    }
}

/// Whether a value is written `[name]` or `[[name]]`.
pub(super) fn is_table(value: &toml::Value) -> bool {
    value.is_table() || value.as_array().and_then(|items| items.first()).is_some_and(toml::Value::is_table)
}

/// A key as its setting is named, whatever its case and whether it has `_` or `-`.
pub(super) fn setting_name(key: &str) -> String {
    key.to_ascii_lowercase().replace('_', "-")
}

fn read<T: DeserializeOwned>(name: &str, value: toml::Value) -> Result<Vec<T>> {
    read_with(name, value, |table| Ok(table.try_into()?))
}

fn route(table: toml::Table) -> Result<RouteSettings> {
    let (credentials, rest): (toml::Table, toml::Table) =
        table.into_iter().partition(|(key, _)| Credentials::has_key(key));
    let mut route: RouteSettings = rest.try_into()?;
    route.security = credentials.try_into::<Credentials>()?.for_uplink(None)?;
    Ok(route)
}

fn read_with<T>(name: &str, value: toml::Value, parse: fn(toml::Table) -> Result<T>) -> Result<Vec<T>> {
    let read_one = |item: toml::Value| {
        let toml::Value::Table(written) = item else { bail!("expected a table") };
        let mut table = toml::Table::new();
        for (key, value) in written {
            ensure!(table.insert(setting_name(&key), value).is_none(), "{key:?} is set twice");
        }
        parse(table)
    };
    let items = if let toml::Value::Array(items) = value { items } else { vec![value] };
    (items.into_iter().zip(1..))
        .map(|(item, number)| read_one(item).with_context(|| format!("[[{name}]] number {number} is wrong")))
        .collect()
}
