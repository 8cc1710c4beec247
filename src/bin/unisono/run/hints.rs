//! What the ranks tell the supervisor about their team, which it cannot see from outside.
//!
//! The library sends two kinds of hint, as datagrams to abstract Unix sockets. A rank whose team
//! fails names the rank that caused the failure, and every rank announces that its team has formed.
//! Each kind has a socket of its own, because the announcements of a large job would fill a shared
//! queue and crowd out the others. Any process can write to such a socket, so a hint counts only if
//! it starts with a proof that only the job's processes know.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixDatagram;

use unisono::internal::launcher_address;

pub struct Hints {
    failures: HintSocket,
    formations: HintSocket,
    /// For each rank whose team has failed, the rank that it last blamed.
    culprits: HashMap<usize, usize>,
    has_formed: bool,
}

impl Hints {
    /// Listens at the addresses that the ranks derive from the two ids in their environment.
    pub fn listen(job_id: &str, restarts_id: &str) -> io::Result<Hints> {
        let (failures, formations) = (HintSocket::bind(job_id)?, HintSocket::bind(restarts_id)?);
        Ok(Hints { failures, formations, culprits: HashMap::new(), has_formed: false })
    }

    /// Reads the hints that have arrived. The sockets' queues are short, so this is called often.
    pub fn receive(&mut self) {
        let parse = |hint: String| {
            let (rank, culprit) = hint.trim().split_once(' ')?;
            Some((rank.parse::<usize>().ok()?, culprit.parse::<usize>().ok()?))
        };
        self.culprits.extend(self.failures.receive().into_iter().filter_map(parse));
        self.has_formed |= self.formations.receive().iter().any(String::is_empty);
    }

    /// The rank that last made a team of `rank` fail.
    pub fn blamed_by(&self, rank: usize) -> Option<usize> {
        self.culprits.get(&rank).copied()
    }

    pub fn has_team_formed(&self) -> bool {
        self.has_formed
    }
}

struct HintSocket {
    socket: UnixDatagram,
    proof: String,
}

impl HintSocket {
    fn bind(id: &str) -> io::Result<HintSocket> {
        let (address, proof) = launcher_address(id).expect("an id is long enough");
        let socket = UnixDatagram::bind_addr(&address)?;
        socket.set_nonblocking(true)?;
        Ok(HintSocket { socket, proof: proof.into() })
    }

    /// The waiting hints that start with the proof, without it.
    fn receive(&self) -> Vec<String> {
        let (mut datagram, mut hints) = ([0; 64], Vec::new());
        while let Ok(len) = self.socket.recv(&mut datagram) {
            let text = str::from_utf8(&datagram[..len]).unwrap_or_default();
            hints.extend(text.strip_prefix(&self.proof).map(String::from));
        }
        hints
    }
}
