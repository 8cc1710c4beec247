//! The key with which ranks on different machines prove that they belong to one job.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::config::Config;
use crate::error::{Error, Reason, Result};
use crate::os::random;

/// The two ends of a handshake.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Client,
    Server,
}

/// A key derived from the user's secret and the job's name.
#[derive(Clone)]
pub(crate) struct Credentials([u8; 32]);

impl Credentials {
    /// Without a secret in `config` this reads a file, and so it may block.
    pub fn new(config: &Config, job: &str) -> Result<Credentials> {
        let secret = match &config.secret {
            Some(secret) => secret.0.clone(),
            None => default_secret().map_err(|cause| {
                let advise = |cause: &str| {
                    format!("it is not set, and {cause}. Set it alike on all machines")
                };
                Error::config("UNISONO_SECRET", cause.reword(advise))
            })?,
        };
        let material = [secret.trim(), job].join("\0");
        Ok(Credentials(blake3::derive_key("unisono handshake key", material.as_bytes())))
    }

    /// What `side` sends to show that it has the key. The client's challenge comes first.
    pub(super) fn proof(&self, side: Side, challenges: &[[u8; 32]; 2]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        hasher.update(&[side as u8]).update(challenges.as_flattened()).finalize()
    }
}

fn default_secret() -> Result<String, Reason> {
    let folder = xdg::BaseDirectories::new().config_home.ok_or("there is no home")?;
    let file = folder.join("unisono/secret");
    read_or_create(&file)
        .map_err(|error| Reason::new(format!("{}: {error}", file.display()), error))
}

/// If several ranks create the file at once, one of them wins and all read that rank's secret.
fn read_or_create(file: &Path) -> io::Result<String> {
    if !file.exists() {
        let folder = file.parent().expect("the path has a folder");
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(draft, "{}", blake3::Hash::from(random()))?;
        if let Err(failure) = draft.persist_noclobber(file)
            && failure.error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(failure.error);
        }
    }
    if fs::metadata(file)?.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other("others can read it; `chmod 600` it"));
    }
    Some(fs::read_to_string(file)?)
        .filter(|secret| !secret.trim().is_empty())
        .ok_or(io::Error::other("it is empty"))
}
