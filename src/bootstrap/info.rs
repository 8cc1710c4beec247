//! What a rank tells the others about itself.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Config, TransportChoice};
use crate::control::PeerId;
use crate::digest;
use crate::engine::progress_thread::keep_off;
use crate::error::{Error, Rank, Reason, Result};
use crate::os::{Cpu, machine};
use crate::select::Interface;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub identity: PeerId,
    /// The rank in the job and the job's size, as the launcher gave them.
    pub rank: usize,
    pub size: usize,
    /// The job's name, which people read and which is part of the name of the rank's Unix listener.
    pub job: String,
    pub pid: u32,
    pub hostname: String,
    /// The same for ranks that can reach each other's Unix sockets.
    pub machine: String,
    /// `Config::host`. Ranks on one machine are on one *host* only if this is the same too.
    pub host: Option<String>,
    /// The rank's socket, NUMA node and level 3 cache, each if the rank is bound to one.
    pub domains: Vec<Option<String>>,
    /// The port of the rank's TCP listener, if the job spans machines.
    pub port: Option<u16>,
    /// The address from which the rank came to the rendezvous. `None` on the rendezvous's own machine.
    pub ip: Option<IpAddr>,
    /// The addresses of that listener, as the rank's machine knows them.
    pub ips: Vec<IpAddr>,
    /// Whether the rank's settings let UCX, UCC and NCCL leave its machine.
    pub has_network: bool,
    /// Whether `UNISONO_TRANSPORT=auto` may take UCX for this rank.
    pub uses_rdma: bool,
    /// The interface through which the rank reaches other machines, if it can tell.
    pub interface: Option<Interface>,
    /// Whether the process, if it joins a running team, takes no rank but its own.
    pub(super) keeps_rank: bool,
    cpus: Vec<u16>,
    /// A digest of the rank's control group, whose processes share the time of `quota` CPUs.
    cgroup: u64,
    quota: usize,
    /// The names and values of the settings on which all ranks must agree.
    shared_settings: Vec<(String, String)>,
}

impl PeerInfo {
    pub fn new(config: &Config, rank: usize, size: usize) -> Result<PeerInfo> {
        let describe = || {
            let cpus = machine::allowed_cpus()?;
            std::io::Result::Ok(PeerInfo {
                identity: u64::from_ne_bytes(crate::os::random()),
                rank,
                size,
                job: config.job.clone().unwrap_or_else(|| format!("pid-{}", std::process::id())),
                pid: std::process::id(),
                hostname: machine::hostname(),
                machine: machine::machine_id()?,
                host: config.host.clone(),
                port: None,
                ip: None,
                ips: Vec::new(),
                keeps_rank: false,
                has_network: config.unencrypted_network().is_some(),
                uses_rdma: false,
                interface: None,
                domains: domains(config, &cpus),
                cpus,
                cgroup: digest::chain(0, machine::control_group()),
                quota: machine::cpu_quota()?,
                shared_settings: config.shared_settings(),
            })
        };
        describe().map_err(|error| Error::system(format_args!("describing rank {rank}"), error))
    }

    /// Whether the two ranks are on one host, whatever carries their data.
    pub fn shares_host_with(&self, other: &PeerInfo) -> bool {
        self.machine == other.machine && self.host == other.host
    }

    /// Whether the two ranks use shared memory between them.
    pub fn is_shm_peer(&self, other: &PeerInfo, config: &Config) -> bool {
        self.shm_domain(config).is_some_and(|mine| Some(mine) == other.shm_domain(config))
    }

    /// The same for ranks that use shared memory between them. `None` if no ranks do.
    pub fn shm_domain(&self, config: &Config) -> Option<(&str, Option<&str>)> {
        (config.transport == TransportChoice::Auto).then_some((&self.machine, self.host.as_deref()))
    }

    /// The same for ranks that share cores and GPUs, as those in different network namespaces may.
    pub fn computer(&self) -> Option<&str> {
        self.machine.split(' ').next()
    }

    /// Whether more ranks may want this rank's cores, or its quota, than it has. `others` leaves this one out.
    pub fn is_crowded_by<'a>(&self, others: impl Iterator<Item = &'a PeerInfo>) -> bool {
        let overlaps =
            |other: &PeerInfo| other.cpus.iter().any(|cpu| self.cpus.binary_search(cpu).is_ok());
        let nearby: Vec<_> = others.filter(|other| other.computer() == self.computer()).collect();
        nearby.iter().filter(|other| overlaps(other)).count() >= self.cpus.len()
            || nearby.iter().filter(|other| other.cgroup == self.cgroup).count() >= self.quota
    }

    /// Fails if the ranks differ on a setting that they must share.
    pub fn check_settings(infos: &[PeerInfo]) -> Result<()> {
        let first = &infos[0];
        for info in infos {
            if let Some(((name, a), (_, b))) =
                first.shared_settings.iter().zip(&info.shared_settings).find(|(a, b)| a != b)
            {
                let (rank, other) = (first.rank, info.rank);
                let problem = format!(
                    "it is {a:?} on rank {rank} but {b:?} on rank {other}. Set it alike on all ranks"
                );
                return Err(Error::config(name, problem));
            }
        }
        Ok(())
    }
}

/// A team's id, and its members in rank order. Joiners come last.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MemberList {
    pub team: u64,
    pub infos: Vec<PeerInfo>,
    /// The ranks in the job that the team has lost. A joiner on the list may have taken some of them.
    pub vacancies: Vec<usize>,
    /// Set if `recover` admits the joiners. The team is then formed in the job's order.
    pub survivors: Option<Survivors>,
}

/// The ranks that have come through one or more agreements, counted in the team before the first.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Survivors {
    pub old_ranks: Vec<usize>,
    /// How many collectives all of them finished in that team.
    pub completed: u64,
}

impl MemberList {
    /// The list of a job's first team, whose id is rank 0's identity. If one rank lacks RDMA, all
    /// do without it. Two ranks use it only if both infos say so, so a rank that is dialed before it has
    /// this list makes the same choice as the dialer.
    pub fn first(mut infos: Vec<PeerInfo>) -> MemberList {
        let [with, without] = [true, false].map(|has| infos.iter().find(|it| it.uses_rdma == has));
        if let Some((with, without)) = with.zip(without) {
            let warning = format!(
                "the job uses TCP between hosts. UCX gives rank {} RDMA, but not rank {} on {}. \
                 `unisono doctor` there may tell why",
                with.rank, without.rank, without.hostname
            );
            keep_off(|| crate::os::warn_user(warning));
            infos.iter_mut().for_each(|info| info.uses_rdma = false);
        }
        MemberList { team: infos[0].identity, infos, vacancies: Vec::new(), survivors: None }
    }
}

/// The error for ranks that did not connect in time.
pub(crate) fn connect_timeout(ranks: Vec<usize>, waited: Duration) -> Error {
    Error::late(ranks, "connecting", waited, "UNISONO_TIMEOUT")
}

pub(crate) fn lost_while_connecting(peer: &PeerInfo, reason: impl Into<Reason>) -> Error {
    Error::lost(Rank { in_team: peer.rank, in_job: peer.rank }, "connecting", reason)
}

/// The domains that all of `cpus` lie in. Only the first and the last CPU are looked up, because an
/// unbound rank may have hundreds.
fn domains(config: &Config, cpus: &[u16]) -> Vec<Option<String>> {
    if let Some(path) = &config.domain {
        return path.split('/').map(|name| Some(name.trim().to_owned())).collect();
    }
    let [first, last] = [cpus[0], cpus[cpus.len() - 1]].map(|id| Cpu::new(id.into()).domains);
    let shared = first.into_iter().zip(last).map(|(first, last)| first.filter(|_| first == last));
    shared.take(3).map(|domain| domain.map(|it| it.to_string())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_with_cores_of_their_own_are_crowded_by_a_shared_quota() {
        let info = PeerInfo::new(&Config::default(), 0, 3).unwrap();
        for (quota, groups, is_crowded) in [(3, 1, false), (2, 1, true), (1, 3, false)] {
            let [own, others @ ..] = [0, 1, 2].map(|cpu| PeerInfo {
                cpus: vec![cpu],
                cgroup: u64::from(cpu % groups),
                quota,
                ..info.clone()
            });
            assert_eq!(own.is_crowded_by(others.iter()), is_crowded);
        }
    }
}
