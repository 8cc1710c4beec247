//! What a rank tells the others about itself.

use std::net::IpAddr;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::config::{Config, TransportChoice};
use crate::error::{Error, Result};

/// Names a rank for as long as it lives, whatever its number in any team. Random.
pub(crate) type Identity = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    pub identity: Identity,
    /// Its rank and the job's size, as its launcher gave them.
    pub rank: usize,
    pub size: usize,
    pub pid: u32,
    pub hostname: String,
    /// The same for ranks that can reach each other's Unix sockets.
    pub machine: String,
    host: Option<String>,
    /// The port of its door to other machines, if it has one.
    pub port: Option<u16>,
    /// The address of that door. `None` means that of the rendezvous.
    pub ip: Option<IpAddr>,
    cpus: Vec<u16>,
    terms: Vec<(String, String)>,
}

impl Card {
    pub fn new(config: &Config, rank: usize, size: usize) -> Result<Card> {
        let describe = || {
            let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
            let network = std::fs::read_link("/proc/thread-self/ns/net")?;
            let allowed = sched_getaffinity(None)?;
            std::io::Result::Ok(Card {
                identity: u64::from_ne_bytes(crate::sys::random()),
                rank,
                size,
                pid: std::process::id(),
                hostname: rustix::system::uname().nodename().to_string_lossy().into_owned(),
                machine: format!("{} {}", boot.trim(), network.display()),
                host: config.host.clone(),
                port: None,
                ip: None,
                cpus: (0..CpuSet::MAX_CPU)
                    .filter(|&it| allowed.is_set(it))
                    .map(|it| it as u16)
                    .collect(),
                terms: config.terms(),
            })
        };
        describe()
            .map_err(|error| Error::system(format_args!("reading /proc on rank {rank}"), error))
    }

    /// Whether the two ranks use shared memory between them.
    pub fn is_neighbour(&self, other: &Card, config: &Config) -> bool {
        config.transport == TransportChoice::Auto
            && (&self.machine, &self.host) == (&other.machine, &other.host)
    }

    /// Whether more ranks may want this rank's cores than it has. `others` leaves this one out.
    pub fn is_crowded_by<'a>(&self, others: impl Iterator<Item = &'a Card>) -> bool {
        // Ranks in different network namespaces still share their machine's cores.
        let boot = |card: &'_ Card| card.machine.split(' ').next().map(str::to_owned);
        let overlaps =
            |other: &Card| other.cpus.iter().any(|cpu| self.cpus.binary_search(cpu).is_ok());
        others.filter(|other| boot(other) == boot(self) && overlaps(other)).count()
            >= self.cpus.len()
    }

    /// Fails if the ranks differ on a setting that they must share.
    pub fn check_terms(cards: &[Card]) -> Result<()> {
        let first = &cards[0];
        for card in cards {
            if let Some(((name, a), (_, b))) =
                first.terms.iter().zip(&card.terms).find(|(a, b)| a != b)
            {
                let (rank, other) = (first.rank, card.rank);
                let problem = format!(
                    "it is {a:?} on rank {rank} but {b:?} on rank {other}. Set it alike on all ranks"
                );
                return Err(Error::config(name, problem));
            }
        }
        Ok(())
    }
}
