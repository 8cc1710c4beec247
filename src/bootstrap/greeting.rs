//! The first words on every connection: who may come in.
//!
//! Over a Unix socket the kernel vouches that both ends are the same user. Over TCP each end proves
//! that it knows the secret by hashing both ends' fresh challenges with it. All of that has a fixed
//! length, so a stranger cannot make a rank allocate.

use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::socket::{Socket, peer_of};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::os::random;

const MAGIC: &[u8; 8] = b"unisono\n";
/// Covers all that ranks exchange: messages, fingerprints and the layout of shared memory.
const PROTOCOL: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Visitor,
    Keeper,
}

/// What a rank needs to pass a door on another machine.
#[derive(Clone)]
pub(crate) struct Credentials([u8; 32]);

impl Credentials {
    pub fn new(config: &Config, job: &str) -> Result<Credentials> {
        let secret = match &config.secret {
            Some(secret) => secret.0.clone(),
            None => {
                let unreadable = |cause: String| {
                    Error::config(
                        "UNISONO_SECRET",
                        format!("it is not set, and {cause}. Set it alike on all machines"),
                    )
                };
                let folder = xdg::BaseDirectories::new()
                    .config_home
                    .ok_or_else(|| unreadable("there is no home".into()))?;
                let file = folder.join("unisono/secret");
                secret_in(&file)
                    .map_err(|error| unreadable(format!("{}: {error}", file.display())))?
            }
        };
        let material = [secret.trim(), job].join("\0");
        Ok(Credentials(blake3::derive_key("unisono door key", material.as_bytes())))
    }

    fn proof(&self, side: Side, challenges: &[[u8; 32]; 2]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        hasher.update(&[side as u8]).update(challenges.as_flattened()).finalize()
    }
}

/// Reads the file, making it first if there is none. Of ranks that race to, one wins.
fn secret_in(file: &Path) -> io::Result<String> {
    if !file.exists() {
        let folder = file.parent().expect("the path has a folder");
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(draft, "{}", blake3::Hash::from(random()))?;
        match draft.persist_noclobber(file) {
            Err(error) if error.error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(error.error);
            }
            _ => {}
        }
    }
    if fs::metadata(file)?.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other("others can read it; `chmod 600` it"));
    }
    Some(fs::read_to_string(file)?)
        .filter(|secret| !secret.trim().is_empty())
        .ok_or(io::Error::other("it is empty"))
}

/// `credentials` are for TCP. An error of the kind `PermissionDenied` will not go away by retrying.
pub(super) async fn greet(
    socket: &Socket,
    side: Side,
    credentials: Option<&Credentials>,
) -> io::Result<()> {
    let refuse = |reason: String| Err(io::Error::new(io::ErrorKind::PermissionDenied, reason));
    if credentials.is_none() {
        let user = peer_of(socket.as_fd().as_raw_fd())?.uid;
        if user != rustix::process::geteuid().as_raw() {
            return refuse(format!(
                "the other end belongs to user {user}. Run all ranks as one user"
            ));
        }
    }
    let mine = random::<32>();
    let hello = [MAGIC.as_slice(), &PROTOCOL.to_le_bytes(), &mine].concat();
    // The keeper has the last word, so a visitor that has heard it can no longer be turned away.
    if side == Side::Visitor {
        socket.write_all(&hello).await?;
    }
    if socket.read_array().await? != *MAGIC {
        return refuse("another program is listening there. Choose another port".into());
    }
    let (protocol, theirs) =
        (u32::from_le_bytes(socket.read_array().await?), socket.read_array().await?);
    if side == Side::Keeper {
        socket.write_all(&hello).await?;
    }
    if protocol != PROTOCOL {
        return refuse(format!(
            "the other end speaks protocol version {protocol}, and this one {PROTOCOL}. \
             Build all ranks with the same version of unisono"
        ));
    }
    let Some(credentials) = credentials else { return Ok(()) };
    let (challenges, other) = match side {
        Side::Visitor => ([mine, theirs], Side::Keeper),
        Side::Keeper => ([theirs, mine], Side::Visitor),
    };
    // The keeper proves nothing to a stranger, who could try guesses against it at leisure.
    if side == Side::Visitor {
        socket.write_all(credentials.proof(side, &challenges).as_bytes()).await?;
    }
    // `Hash` compares in constant time.
    let is_proven = credentials.proof(other, &challenges) == socket.read_array::<32>().await?;
    if side == Side::Keeper {
        let proof = if is_proven { credentials.proof(side, &challenges).into() } else { [0; 32] };
        socket.write_all(&proof).await?;
    }
    match is_proven {
        true => Ok(()),
        false => refuse(
            "the two ends differ in their secret or their job. Set UNISONO_SECRET alike on all \
             machines, or copy ~/.config/unisono/secret to them"
                .into(),
        ),
    }
}
