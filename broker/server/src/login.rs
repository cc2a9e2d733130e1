//! Finds out who a connection is: by its certificate, or by the steps of SASL.

use dormouse_base::throttled;
use dormouse_net::sasl::{self, Hash, Mechanism, WRONG, peer, scram};
use dormouse_node::{Account, Channel, Credential, Principal};

use crate::Authentication;
use crate::connection::Connection;
use crate::fault::Fault;

/// What a client's next SASL message must be.
#[allow(clippy::large_enum_variant, reason = "a connection keeps it in a box")]
pub(crate) enum Step {
    First(Mechanism),
    ScramProof(scram::Challenge, Option<Account>, String),
    PeerProof(peer::Proofs),
}

/// Why a login failed: what the client is told, and who it claimed to be.
pub(crate) struct Refused(pub(crate) sasl::Failure, pub(crate) String);

impl From<sasl::Failure> for Refused {
    fn from(failure: sasl::Failure) -> Self {
        Self(failure, String::new())
    }
}

impl From<Refused> for Fault {
    fn from(Refused(cause, user): Refused) -> Self {
        Self::Login(if user.is_empty() {
            cause.into()
        } else {
            format!("{cause} (user {:?})", format!("{user:.64}"))
        })
    }
}

impl Connection {
    /// The mechanisms that a client may begin now.
    pub(crate) fn mechanisms(&self) -> Vec<Mechanism> {
        let mut mechanisms = Vec::new();
        if self.is_stranger() && self.options.authentication == Authentication::Password {
            mechanisms.extend([Hash::Sha512, Hash::Sha256].map(Mechanism::Scram));
            mechanisms.extend(self.socket.is_encrypted().then_some(Mechanism::Plain));
        }
        let is_nameless = !matches!(*self.principal.borrow(), Principal::User(_) | Principal::Peer);
        mechanisms.extend((is_nameless && self.options.cluster_secret.is_some()).then_some(Mechanism::Peer));
        mechanisms
    }

    #[inline]
    pub(crate) fn is_stranger(&self) -> bool {
        matches!(*self.principal.borrow(), Principal::Stranger)
    }

    /// A client without a certificate stays a stranger, since it may be another node.
    pub(crate) async fn log_in_by_certificate(&self) -> Result<(), Fault> {
        let Some(name) = self.socket.certificate_name() else { return Ok(()) };
        let user = self
            .node
            .log_in_by_certificate(&name, self.socket.peer_addr().ip())
            .await
            .map_err(unavailable)?;
        self.admit(user.ok_or(Refused("its certificate names nobody who logs in by certificate", name))?);
        Ok(())
    }

    /// Takes a SASL message, and returns the reply and the next step, if there is one.
    pub(crate) async fn take_step(
        &self,
        step: Step,
        message: &[u8],
    ) -> Result<(Vec<u8>, Option<Step>), Refused> {
        let address = self.socket.peer_addr().ip();
        let (reply, principal) = match step {
            Step::First(Mechanism::Scram(hash)) => {
                let greeting = scram::Greeting::read(message)?;
                let account = self.node.account(&greeting.user).await.map_err(unavailable)?;
                let (challenge, reply) = match account.as_ref().map(|account| &account.credential) {
                    Some(Credential::Password(password)) => greeting.challenge(hash, password),
                    _ => greeting.challenge(hash, &self.node.decoy_password(&greeting.user)),
                };
                return Ok((reply, Some(Step::ScramProof(challenge, account, greeting.user))));
            }
            Step::ScramProof(challenge, account, user) => {
                let reply = challenge.check(message).map_err(|cause| Refused(cause, user))?;
                (reply, account.ok_or(WRONG)?.admit(address))
            }
            Step::First(Mechanism::Peer) => {
                let secret = peer::read_secret(self.options.cluster_secret.as_ref().ok_or(WRONG)?);
                let (secret, theirs, ours) =
                    (secret.map_err(unavailable)?, peer::read_nonce(message)?, sasl::random());
                let proofs = peer::Proofs::new(&secret, &theirs, &ours, &self.socket.channel_binding());
                return Ok((ours.into(), Some(Step::PeerProof(proofs))));
            }
            Step::PeerProof(proofs) => {
                (peer::check(message, &proofs.client).map(|()| proofs.server)?, Principal::Peer)
            }
            Step::First(Mechanism::Plain) => {
                let (name, password) = sasl::read_plain(message)?;
                let user = self
                    .node
                    .log_in(name, password, Channel::Encrypted, address)
                    .await
                    .map_err(unavailable)?;
                (Vec::new(), user.ok_or_else(|| Refused(WRONG, name.into()))?)
            }
            Step::First(Mechanism::OAuthBearer) => return Err("tokens are not accepted".into()),
        };
        self.admit(principal);
        Ok((reply, None))
    }

    /// Ends the connection once its user has been removed. It never returns, so no handler is dropped half way.
    pub(crate) async fn end_when_removed<T>(&self) -> T {
        let principal = self.principal.borrow().clone();
        self.node.removed(&principal).await;
        throttled!(
            Info,
            "closed the connection from {}: {principal} has been removed",
            self.socket.peer_addr()
        );
        self.socket.shut_down();
        std::future::pending().await
    }

    fn admit(&self, principal: Principal) {
        self.principal.replace(principal);
        self.socket.admit();
    }
}

fn unavailable(error: impl std::fmt::Display) -> Refused {
    throttled!(Error, "cannot check a login: {error}");
    "the gateway cannot check logins just now".into()
}
