//! How a client protects its connections, and who it says it is.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::Secret;
use crate::sasl::{Mechanism, peer};
use crate::tls::{ClientTls, Identity, Trust};

/// The default is no TLS and no login. Clones share the TLS sessions that can be resumed.
#[derive(Clone, Debug, Default)]
pub struct Security {
    pub(super) tls: Option<Arc<ClientTls>>,
    pub(super) login: Option<Login>,
}

#[derive(Clone, Debug)]
pub(super) enum Login {
    Password { mechanism: Mechanism, user: String, password: Secret },
    Token(TokenCommand),
    Peer(Secret),
}

/// It may have a secret among its arguments.
#[derive(Clone)]
pub(super) struct TokenCommand(pub(super) String);

impl std::fmt::Debug for TokenCommand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("TokenCommand")
    }
}

impl Security {
    /// TLS that trusts the authorities in a PEM file, or else the system's, and shows `identity` if it is asked to.
    pub fn tls(authorities: Option<PathBuf>, identity: Option<Identity>) -> Self {
        let trust = authorities.map_or(Trust::System, Trust::File);
        Self { tls: Some(Arc::new(ClientTls::new(trust, identity))), login: None }
    }

    /// For reaching another node of the cluster. Each end proves that it knows `secret`, which also vouches for TLS.
    pub fn peer(secret: Secret, has_tls: bool) -> Self {
        let tls = has_tls.then(|| Arc::new(ClientTls::new(Trust::Anyone, None)));
        Self { tls, login: Some(Login::Peer(secret)) }
    }

    /// Logs in by SCRAM or PLAIN.
    pub fn with_password(self, mechanism: Mechanism, user: String, password: Secret) -> Self {
        Self { login: Some(Login::Password { mechanism, user, password }), ..self }
    }

    /// Logs in by OAUTHBEARER, with what a shell command prints. It runs for each connection.
    pub fn with_token_from(self, command: String) -> Self {
        Self { login: Some(Login::Token(TokenCommand(command))), ..self }
    }

    /// Reads the files, and checks that no secret would be sent in the clear.
    pub fn check(&self) -> io::Result<()> {
        self.tls.as_deref().map(ClientTls::config).transpose()?;
        match &self.login {
            Some(login) if login.shows_secret() && self.tls.is_none() => Err(io::Error::other(format!(
                "{} shows its secret, so it needs TLS",
                login.mechanism().name()
            ))),
            Some(Login::Password { password, .. }) => password.read().map(drop),
            Some(Login::Peer(secret)) => peer::read_secret(secret).map(drop),
            Some(Login::Token(_)) | None => Ok(()),
        }
    }

    /// Has the next connection read all certificates again, and start a new TLS session.
    pub fn reload(&self) {
        self.tls.iter().for_each(|tls| tls.forget());
    }
}

impl Login {
    pub(super) fn mechanism(&self) -> Mechanism {
        match self {
            Self::Password { mechanism, .. } => *mechanism,
            Self::Token(_) => Mechanism::OAuthBearer,
            Self::Peer(_) => Mechanism::Peer,
        }
    }

    fn shows_secret(&self) -> bool {
        matches!(self.mechanism(), Mechanism::Plain | Mechanism::OAuthBearer)
    }
}
