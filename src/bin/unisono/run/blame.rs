//! What ranks say about the cause of their failure. The library's `bootstrap::blame` sends it.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixDatagram;

use crate::launcher_address::launcher_address;

pub struct Blame {
    socket: UnixDatagram,
    /// What a message starts with, which only the job's processes know.
    proof: String,
    culprits: HashMap<usize, usize>,
}

impl Blame {
    pub fn listen(job: &str) -> io::Result<Blame> {
        let (address, proof) = launcher_address(job).expect("a job's id is long enough");
        let socket = UnixDatagram::bind_addr(&address)?;
        socket.set_nonblocking(true)?;
        Ok(Blame { socket, proof: proof.into(), culprits: HashMap::new() })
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
