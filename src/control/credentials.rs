//! The secret with which ranks on different machines prove that they belong to one job.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use super::message::PeerId;
use crate::config::Config;
use crate::error::{Error, Reason, Result};
use crate::os::random;

/// What both ends of a TCP connection must have alike.
#[derive(Clone)]
pub(crate) struct Credentials {
    /// The user's secret and the job's name.
    pub(super) password: Option<Arc<[u8]>>,
    /// A random key that the listener's rank has given its peers in private. Either will do.
    pub(super) key: Option<[u8; 32]>,
    /// The identity of the rank that listens, or zero at a rendezvous. Ranks on different machines may
    /// have the same port, so an address that leads to the wrong machine may lead to a rank there.
    pub(super) listener: PeerId,
}

impl Credentials {
    /// Those of the rendezvous. Without a secret in `config` this reads a file, and so it may block.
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
        let password = Some([secret.trim(), job].join("\0").into_bytes().into());
        Ok(Credentials { password, key: None, listener: 0 })
    }

    /// Those of a rank's key alone.
    pub fn from_key(key: [u8; 32]) -> Credentials {
        Credentials { password: None, key: Some(key), listener: 0 }
    }

    /// Makes a listener admit the holders of `key` too.
    pub fn or_key(self, key: [u8; 32]) -> Credentials {
        Credentials { key: Some(key), ..self }
    }

    /// The same secret, for the listener of one rank.
    pub fn for_rank(&self, listener: PeerId) -> Credentials {
        Credentials { listener, ..self.clone() }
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
