//! The settings for reaching a broker safely. Commands, `--upstream` and routes all take these.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgMatches, Command, FromArgMatches};
use dormouse_net::Secret;
use dormouse_net::client::Security;
use dormouse_net::tls::Identity;
use serde::Deserialize;

/// Where a command, and `--upstream`, find a password unless they are told.
pub const PASSWORD_VARIABLE: &str = "DORMOUSE_PASSWORD";
pub const UPSTREAM_PASSWORD_VARIABLE: &str = "DORMOUSE_UPSTREAM_PASSWORD";

#[derive(Clone, Debug, Default, PartialEq, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Credentials {
    /// Use TLS, and trust the system's authorities
    #[arg(long, global = true, env = "DORMOUSE_USE_TLS", value_parser = BoolishValueParser::new())]
    use_tls: bool,
    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, global = true, env = "DORMOUSE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Use TLS, and show this PEM certificate
    #[arg(long, global = true, env = "DORMOUSE_CERT_FILE", value_name = "FILE")]
    cert_file: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, global = true, env = "DORMOUSE_KEY_FILE", value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Log in as this user
    #[arg(long, global = true, env = "DORMOUSE_USER", value_name = "NAME")]
    user: Option<String>,
    /// The file that holds the user's password
    #[arg(long, global = true, env = "DORMOUSE_PASSWORD_FILE", value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// The environment variable that holds it instead
    #[arg(long, global = true, env = "DORMOUSE_PASSWORD_ENV", value_name = "NAME")]
    password_env: Option<String>,
    /// How to show the password: scram-sha-512, scram-sha-256 or plain [default: scram-sha-512]
    #[arg(long, global = true, env = "DORMOUSE_MECHANISM", value_name = "NAME")]
    mechanism: Option<String>,
    /// Log in by OAUTHBEARER, with the token that this shell command prints
    #[arg(
        long,
        global = true,
        env = "DORMOUSE_TOKEN_COMMAND",
        value_name = "COMMAND",
        hide_env_values = true
    )]
    token_command: Option<String>,
}

impl Credentials {
    /// Whether `key` is one of these settings.
    pub fn has_key(key: &str) -> bool {
        flags().any(|flag| flag.get_long() == Some(key))
    }

    /// Whether a command would read the variable `name`.
    pub fn has_variable(name: &str) -> bool {
        [PASSWORD_VARIABLE, UPSTREAM_PASSWORD_VARIABLE].contains(&name)
            || flags().any(|flag| flag.get_env().is_some_and(|known| known == name))
    }

    /// For a command. It reads the password once, since the file may be a pipe.
    pub fn for_command(&self) -> Result<Security> {
        self.security(
            self.password(Some(PASSWORD_VARIABLE))?.map(|it| it.read().map(Secret::Known)).transpose()?,
        )
    }

    /// For an uplink, which reads the password at each login.
    pub fn for_uplink(&self, default_variable: Option<&str>) -> Result<Security> {
        self.security(self.password(default_variable)?)
    }

    fn password(&self, default_variable: Option<&str>) -> Result<Option<Secret>> {
        let Self { user, password_file, password_env, mechanism, .. } = self;
        if user.is_none() {
            let is_unused = password_file.is_some() || password_env.is_some() || mechanism.is_some();
            ensure!(!is_unused, "password-file, password-env and mechanism need a user");
            return Ok(None);
        }
        ensure!(
            password_file.is_none() || password_env.is_none(),
            "give password-file or password-env, not both"
        );
        let variable = password_env.as_deref().or(default_variable).map(|name| Secret::Variable(name.into()));
        password_file
            .clone()
            .map(Secret::File)
            .or(variable)
            .map(Some)
            .context("a user needs password-file or password-env")
    }

    fn security(&self, password: Option<Secret>) -> Result<Security> {
        let Self { use_tls, ca_file, cert_file, key_file, user, mechanism, token_command, .. } = self.clone();
        ensure!(cert_file.is_some() == key_file.is_some(), "cert-file and key-file go together");
        ensure!(user.is_none() || token_command.is_none(), "give a user or a token-command, not both");
        let identity = cert_file.zip(key_file).map(|(certificate, key)| Identity { certificate, key });
        let has_tls = use_tls || ca_file.is_some() || identity.is_some();
        let mut security = if has_tls { Security::tls(ca_file, identity) } else { Security::default() };
        if let Some((user, password)) = user.zip(password) {
            let mechanism = mechanism.as_deref().unwrap_or("scram-sha-512").parse();
            security = security.with_password(
                mechanism.map_err(|why| anyhow!("bad mechanism: {why}"))?,
                user,
                password,
            );
        }
        if let Some(command) = token_command {
            security = security.with_token_from(command);
        }
        security.check()?;
        Ok(security)
    }
}

/// The same settings as flags of `serve`, each with `upstream-` before its name.
#[derive(Default, PartialEq)]
pub struct UpstreamCredentials(pub Credentials);

impl clap::Args for UpstreamCredentials {
    fn augment_args(command: Command) -> Command {
        command.args(flags().map(|flag| {
            let name = format!("upstream-{}", flag.get_long().unwrap_or_default());
            let variable = format!("DORMOUSE_{}", name.to_uppercase().replace('-', "_"));
            flag.long(name).env(variable).global(false).help_heading("Reaching the upstream")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for UpstreamCredentials {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Credentials::from_arg_matches(matches).map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

fn flags() -> impl Iterator<Item = Arg> {
    let command = <Credentials as clap::Args>::augment_args(Command::new(""));
    command.get_arguments().cloned().collect::<Vec<_>>().into_iter()
}
