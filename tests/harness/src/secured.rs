//! A gateway with a listener of each kind, set up by the commands that a user would run.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use dormouse_net::Secret;
use dormouse_net::client::{self, Address, Security};
use dormouse_net::sasl::{Hash, Mechanism, scram};
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use tempfile::TempDir;

use crate::{Client, Gateway, Outcome, PATIENCE, Port, dormouse_command, run};

/// A folder in which `dormouse certificate` has made an authority, and a certificate for 127.0.0.1.
pub struct Certificates {
    program: PathBuf,
    folder: TempDir,
}

impl Certificates {
    /// Makes them with the binary at `program`.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        let certificates = Self { program: program.into(), folder: TempDir::new().unwrap() };
        certificates.issue("--host 127.0.0.1").success();
        certificates
    }

    /// Runs `dormouse certificate` on the folder.
    pub fn issue(&self, arguments: &str) -> Outcome {
        run(
            dormouse_command(&self.program)
                .arg("certificate")
                .arg(self.folder.path())
                .args(arguments.split(' ')),
            "",
        )
    }

    /// The path of a file in the folder.
    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// Writes a file there that only its owner can read, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let file = tempfile::NamedTempFile::new_in(self.folder.path()).unwrap();
        fs::write(&file, text).unwrap();
        file.persist(self.path(name)).unwrap();
        self.path(name)
    }
}

/// The gateway's own address is open, as loopback is by default.
pub struct Secured {
    /// The gateway.
    pub gateway: Gateway,
    /// Its certificates, and its users' passwords as `NAME.password`.
    pub files: Certificates,
    ports: [Port; 3],
}

impl Secured {
    /// Starts the binary at `program`, with these lines at the top of its configuration file.
    pub fn start(program: impl AsRef<Path>, settings: &str) -> Self {
        let (files, ports) = (Certificates::new(program.as_ref()), [(); 3].map(|()| Port::reserve()));
        let [scram, tls, mutual] = ports.each_ref().map(Port::address);
        let [certificate, key, ca] =
            ["127.0.0.1.pem", "127.0.0.1.key", "ca.pem"].map(|name| files.path(name));
        let config = format!(
            "tls-cert = {certificate:?}\ntls-key = {key:?}\ntls-client-ca = {ca:?}\n{settings}
             [[listener]]\nlisten = '{scram}'\nauth = 'password'\ntls = false
             [[listener]]\nlisten = '{tls}'\nauth = 'password'
             [[listener]]\nlisten = '{mutual}'\nauth = 'certificate'"
        );
        let gateway =
            Gateway::new(program.as_ref()).with("--config", files.write("dormouse.toml", &config)).started();
        Self { gateway, files, ports }
    }

    /// The listener for passwords without TLS.
    pub fn scram_address(&self) -> SocketAddr {
        self.ports[0].address()
    }

    /// The listener for passwords inside TLS.
    pub fn tls_address(&self) -> SocketAddr {
        self.ports[1].address()
    }

    /// The listener for client certificates.
    pub fn mutual_address(&self) -> SocketAddr {
        self.ports[2].address()
    }

    /// Runs a command, whose arguments are split at spaces, on the open listener.
    pub fn command(&self, arguments: &str) -> Outcome {
        let mut command = dormouse_command(&self.files.program);
        run(
            command
                .args(arguments.split_whitespace())
                .args(["--broker", &self.gateway.address().to_string()]),
            "",
        )
    }

    /// Runs `dormouse users add`, and returns the password.
    pub fn add_user(&self, name: &str, rights: &str) -> String {
        let printed = self.command(&format!("users add {name} {rights}")).success();
        self.files.write(&format!("{name}.password"), &printed);
        printed.trim().to_owned()
    }

    /// The settings for sending a password inside TLS, by PLAIN.
    pub fn plain_login(&self, user: &str, password: &str) -> Security {
        let tls = Security::tls(Some(self.files.path("ca.pem").into()), None);
        tls.with_password(Mechanism::Plain, user.into(), Secret::Known(password.into()))
    }

    /// A connection on which a user has logged in.
    pub fn log_in(&self, user: &str) -> Client {
        let mut client = Client::connect(self.scram_address());
        let password = fs::read_to_string(self.files.path(&format!("{user}.password"))).unwrap();
        assert_eq!(
            client
                .call(&SaslHandshakeRequest::default().with_mechanism("SCRAM-SHA-256".into()), 1)
                .error_code,
            0
        );
        let mut send = |message: Vec<u8>| {
            let response =
                client.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()), 2);
            assert_eq!(response.error_code, 0, "{response:?}");
            response.auth_bytes
        };
        let (scram, greeting) = scram::Client::greet(Hash::Sha256, user);
        let (proof, due) = scram.prove(password.trim(), &send(greeting)).unwrap();
        assert_eq!(send(proof), due);
        client
    }
}

/// The client that the uplink and the commands use.
pub fn own_client(broker: SocketAddr, security: Security) -> client::Client {
    let address: Address = broker.to_string().parse().unwrap();
    client::Client::new(address, PATIENCE, 4 << 20).with_security(security)
}
