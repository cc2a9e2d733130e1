//! `dormouse certificate`: makes certificates for a first set-up, signed by an authority of the folder's own.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dormouse_net::tls::{Authority, Issued, is_host};
use dormouse_node::check_user_name;

use crate::remote::ignore_closed_pipe;

/// The arguments of `dormouse certificate`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to put the files; an authority that is there already is used again
    folder: PathBuf,
    /// A name or address by which clients reach the gateway; repeat it for each
    #[arg(long, value_name = "HOST", required_unless_present = "user", value_parser = host)]
    host: Vec<String>,
    /// Make a client's certificate for this user instead
    #[arg(long, value_name = "NAME", conflicts_with = "host")]
    user: Option<String>,
}

/// Runs `dormouse certificate`.
pub fn run(Args { folder, host, user }: Args) -> Result<()> {
    user.as_deref().map(check_user_name).transpose()?;
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {folder:?}"))?;
    let folder = folder.canonicalize()?;
    let stem = user.as_ref().map_or_else(|| host[0].replace(':', "_"), |user| format!("user-{user}"));
    let [ca, own] = ["ca", &stem].map(|stem| Files::named(&folder, stem));
    let authority = ca.open_authority()?;
    own.save(user.as_ref().map_or_else(|| authority.for_server(&host), |user| authority.for_user(user))?)?;

    let [ca_key, ca, certificate, key] =
        [&ca.key, &ca.certificate, &own.certificate, &own.key].map(|it| it.display());
    let advice = match user {
        None => format!(
            "Gateway:     --tls-cert {certificate} --tls-key {key}
dormouse:    --ca-file {ca} --user NAME --password-file FILE
librdkafka:  security.protocol=SASL_SSL sasl.mechanism=SCRAM-SHA-512 sasl.username=NAME sasl.password=PASSWORD
             ssl.ca.location={ca}
Java:        security.protocol=SASL_SSL
             sasl.mechanism=SCRAM-SHA-512
             sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required username=\"NAME\" password=\"PASSWORD\";
             ssl.truststore.type=PEM
             ssl.truststore.location={ca}"
        ),
        Some(user) => format!(
            "Gateway:     --auth certificate --tls-client-ca {ca}
             dormouse users add {user} --certificate
dormouse:    --ca-file {ca} --cert-file {certificate} --key-file {key}
librdkafka:  security.protocol=SSL ssl.ca.location={ca}
             ssl.certificate.location={certificate} ssl.key.location={key}
Java:        security.protocol=SSL
             ssl.truststore.type=PEM
             ssl.truststore.location={ca}
             ssl.keystore.type=PEM
             ssl.keystore.location={key}"
        ),
    };
    let warning =
        format!("{ca_key} can make more certificates. The gateway does not need it, so keep it elsewhere.");
    ignore_closed_pipe(writeln!(io::stdout(), "{advice}\n\n{warning}").map_err(Into::into))
}

struct Files {
    certificate: PathBuf,
    key: PathBuf,
}

impl Files {
    fn named(folder: &Path, stem: &str) -> Self {
        Self { certificate: folder.join(format!("{stem}.pem")), key: folder.join(format!("{stem}.key")) }
    }

    fn open_authority(&self) -> Result<Authority> {
        if !self.certificate.exists() {
            let (authority, own) = Authority::create()?;
            return self.save(own).map(|()| authority);
        }
        let read = |path: &Path| fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"));
        Authority::restore(&Issued { certificate: read(&self.certificate)?, key: read(&self.key)? })
            .with_context(|| format!("{:?} is not an authority that this command made", self.certificate))
    }

    /// The key's file holds the certificate too, as Java wants it.
    fn save(&self, Issued { certificate, key }: Issued) -> Result<()> {
        for path in [&self.key, &self.certificate] {
            ensure!(!path.exists(), "{path:?} exists already; remove it first to replace it");
        }
        for (path, mode, text) in
            [(&self.key, 0o600, key + &certificate), (&self.certificate, 0o644, certificate)]
        {
            let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path);
            file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
                .with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(())
    }
}

fn host(text: &str) -> Result<String> {
    ensure!(is_host(text), "expected a host's name or IP address, without a port");
    Ok(text.to_owned())
}
