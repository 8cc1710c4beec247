//! What ranks say about their team and the cause of their failure. The library's `bootstrap::blame` sends it.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixDatagram;

use unisono::internal::launcher_address;

pub struct Blame {
    socket: UnixDatagram,
    /// What a message starts with, which only the job's processes know.
    proof: String,
    culprits: HashMap<usize, usize>,
}

impl Blame {
    pub fn listen(job: &str) -> io::Result<Blame> {
        let (socket, proof) = listen(job)?;
        Ok(Blame { socket, proof, culprits: HashMap::new() })
    }

    /// Reads what has come.
    pub fn collect(&mut self) {
        let mut message = [0; 64];
        while let Ok(len) = self.socket.recv(&mut message) {
            self.culprits.extend(self.parse(&message[..len]));
        }
    }

    fn parse(&self, message: &[u8]) -> Option<(usize, usize)> {
        let ranks = str::from_utf8(message).ok()?.strip_prefix(&self.proof)?;
        let (rank, culprit) = ranks.trim().split_once(' ')?;
        Some((rank.parse().ok()?, culprit.parse().ok()?))
    }

    /// The rank that last made a team of `rank` fail.
    pub fn laid_by(&self, rank: usize) -> Option<usize> {
        self.culprits.get(&rank).copied()
    }
}

/// Learns whether the ranks have met. Every rank says so, and would crowd out [`Blame`]'s messages if
/// the two shared a socket.
pub struct Formation {
    socket: UnixDatagram,
    proof: String,
    has_formed: bool,
}

impl Formation {
    pub fn listen(id: &str) -> io::Result<Formation> {
        let (socket, proof) = listen(id)?;
        Ok(Formation { socket, proof, has_formed: false })
    }

    pub fn has_formed(&mut self) -> bool {
        let mut message = [0; 64];
        while let Ok(len) = self.socket.recv(&mut message) {
            self.has_formed |= message[..len] == *self.proof.as_bytes();
        }
        self.has_formed
    }
}

/// The socket for `id`, and what a message must start with.
fn listen(id: &str) -> io::Result<(UnixDatagram, String)> {
    let (address, proof) = launcher_address(id).expect("an id is long enough");
    let socket = UnixDatagram::bind_addr(&address)?;
    socket.set_nonblocking(true)?;
    Ok((socket, proof.into()))
}
