//! Secrets that come from files or the environment.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use dormouse_base::throttled;

/// Enough for a system's whole bundle of authorities.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Where a secret is. It is read each time that it is needed, so a new one takes effect without a restart.
#[derive(Clone)]
pub enum Secret {
    /// In this file. A line ending after it is not part of it.
    File(PathBuf),
    /// In the environment variable of this name.
    Variable(String),
    /// It has been read already, from something that may be a pipe.
    Known(String),
}

impl Secret {
    /// The secret. No error quotes it.
    pub fn read(&self) -> io::Result<String> {
        let (text, place) = match self {
            Self::Known(secret) => return Ok(secret.clone()),
            Self::File(path) => (read_private(path)?, format!("{path:?}")),
            Self::Variable(name) => {
                (std::env::var(name).unwrap_or_default(), format!("the variable {name:?}"))
            }
        };
        match text.trim_end_matches(['\r', '\n']) {
            "" => Err(io::Error::other(format!("{place} holds no secret"))),
            secret if secret.contains(['\n', '\0']) => {
                Err(io::Error::other(format!("{place} must hold one line of UTF-8")))
            }
            secret => Ok(secret.to_owned()),
        }
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret")
    }
}

pub(crate) fn read_private(path: &Path) -> io::Result<String> {
    if path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o004 != 0) {
        throttled!(Warn, "every user of this machine can read the secret in {path:?}; `chmod o-r` it");
    }
    read_text(path)
}

pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    match File::open(path).and_then(|file| io::read_to_string(file.take(MAX_FILE_BYTES + 1))) {
        Ok(text) if text.len() as u64 > MAX_FILE_BYTES => {
            Err(io::Error::other(format!("{path:?} is over 1 MiB")))
        }
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) => Err(io::Error::other(format!("cannot read {path:?}: {error}"))),
    }
}
