//! Starting a rank: its environment, CPUs and descriptors.

use std::env::var_os;
use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CpuSet, sched_setaffinity};
use unisono::{Config, TransportChoice};

use super::{Bind, Job};
use crate::topology::Topology;
use unisono::internal::{RUN_ID, RUN_REPLACEMENT, RUN_RESTARTS};

/// A process that has just started.
pub struct Rank {
    pub pid: Pid,
    pub stdout: PipeReader,
    pub stderr: PipeReader,
    /// A pipe that carries nothing, and hangs up when the rank begins to die.
    pub lifeline: PipeReader,
}

/// What is decided once for all the ranks of a job.
pub struct Plan {
    job: Job,
    pub id: String,
    /// Names the socket on which ranks say that their team has formed.
    pub restarts_id: String,
    cpus: Option<Vec<Vec<usize>>>,
    /// Where a rank holds its lifeline: above the descriptors that it is likely to open.
    lifeline_number: RawFd,
    /// Whether the ranks of this host reach each other through UCX.
    uses_ucx: bool,
    /// Whether the user has started all these ranks to join a job from another launch.
    all_join: bool,
}

impl Plan {
    pub fn new(job: &Job) -> Result<Self> {
        let (id, restarts_id) = (random_id()?, random_id()?);
        let cpus = match job.bind {
            Bind::Cores => Topology::read()
                .context("cannot tell which CPUs are usable; try `--bind none`")?
                .divide(job.ranks),
            Bind::None => None,
        };
        let lifeline_number =
            reserve_descriptors(job.ranks, job.world_size())?.min(1024) as RawFd - 1;
        let config = Config::from_env().unwrap_or_default();
        let (uses_ucx, all_join) = (config.transport == TransportChoice::Ucx, config.join);
        Ok(Self { job: job.clone(), id, restarts_id, cpus, lifeline_number, uses_ucx, all_join })
    }

    /// Starts one rank. Waiting for it is up to the caller.
    pub fn spawn(&self, rank: usize, joins: bool) -> io::Result<Rank> {
        let (stdout, their_stdout) = io::pipe()?;
        let (stderr, their_stderr) = io::pipe()?;
        let (lifeline, their_lifeline) = io::pipe()?;
        let mut command = Command::new(&self.job.command[0]);
        // These would describe an outer launcher's rank, and not the one that starts here.
        for name in ["TORCHELASTIC_RUN_ID", "GROUP_WORLD_SIZE", RUN_RESTARTS, RUN_REPLACEMENT] {
            command.env_remove(name);
        }
        if var_os("UNISONO_JOB") == var_os(RUN_ID) {
            command.env_remove("UNISONO_JOB");
        }
        command
            .args(&self.job.command[1..])
            .envs(self.environment(rank))
            .envs(self.job.trace.iter().map(|path| ("UNISONO_TRACE", path)))
            .envs(joins.then_some(("UNISONO_JOIN", "1")))
            .envs((joins && !self.all_join).then_some((RUN_REPLACEMENT, "1")))
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
            .stdout(their_stdout)
            .stderr(their_stderr)
            .process_group(0);

        let cpus =
            self.cpus.as_ref().map(|cpus| cpu_set(&cpus[rank - self.job.local_ranks().start]));
        let lifeline_number = self.lifeline_number;
        let prepare = move || {
            // For when the launcher and the supervisor are killed together.
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if let Some(cpus) = &cpus {
                sched_setaffinity(None, cpus)?;
            }
            // SAFETY: `F_DUPFD` takes a free number, so it disturbs no open descriptor.
            match unsafe { libc::fcntl(their_lifeline.as_raw_fd(), libc::F_DUPFD, lifeline_number) }
            {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok(()),
            }
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(prepare) };
        Ok(Rank { pid: Pid::from_child(&command.spawn()?), stdout, stderr, lifeline })
    }

    fn environment(&self, rank: usize) -> Vec<(&'static str, String)> {
        let job = &self.job;
        let numbers = [
            ("RANK", rank),
            ("WORLD_SIZE", job.world_size()),
            ("LOCAL_RANK", rank - job.local_ranks().start),
            ("LOCAL_WORLD_SIZE", job.ranks),
        ];
        let mut variables = Vec::from(numbers.map(|(name, number)| (name, number.to_string())));
        let mut defaults = Vec::new();
        match &job.nodes {
            Some(nodes) => {
                variables.push(("UNISONO_RENDEZVOUS", nodes.rendezvous.clone()));
                // The hosts' launchers never talk, so the command is all that they have in common.
                variables.push((RUN_ID, digest(&job.command)));
            }
            None => {
                variables.extend(["UNISONO_JOB", RUN_ID].map(|name| (name, self.id.clone())));
                // These keep NCCL's own sockets on loopback.
                defaults.extend([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_RAS_ENABLE", "0")]);
            }
        }
        if job.restarts > 0 {
            variables.push((RUN_RESTARTS, self.restarts_id.clone()));
        }
        if self.uses_ucx && !job.keep_going && job.restarts == 0 {
            // The library leaves UCX's shared memory out for the sake of survivors, and there are none.
            defaults.push(("UCX_TLS", "all"));
        }
        let is_set =
            |name| std::env::var(name).is_ok_and(|it| !unisono::internal::bare(&it).is_empty());
        let unset = defaults.into_iter().filter(|&(name, _)| !is_set(name));
        variables.extend(unset.map(|(name, value)| (name, value.into())));
        variables
    }

    /// The status that a shell would give for an error of `spawn`, and a message.
    pub fn explain(&self, rank: usize, error: &io::Error) -> (u8, String) {
        let (status, remedy) = match Errno::from_io_error(error) {
            Some(Errno::NOENT) => (127, "check its path, or PATH"),
            Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE) => {
                (1, "try fewer ranks")
            }
            _ => (126, "check that it is an executable file"),
        };
        let program = self.job.command[0].display();
        (status, format!("cannot start `{program}` as rank {rank}: {error}; {remedy}"))
    }
}

fn random_id() -> Result<String> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).context("cannot draw an id for the job")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(id)))
}

fn digest(command: &[OsString]) -> String {
    blake3::hash(command.join(OsStr::new("\0")).as_encoded_bytes()).to_hex()[..16].into()
}

fn cpu_set(ids: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    ids.iter().for_each(|&id| set.set(id));
    set
}

/// Raises the limit on descriptors if the job may need that, and returns the limit then in force.
fn reserve_descriptors(ranks: usize, world_size: usize) -> Result<u64> {
    // The supervisor holds three pipes a rank. A rank, which inherits the limit, has a few
    // descriptors for each peer, and its program has uses of its own.
    let (needed, ample) = (32 + 3 * ranks as u64, 512 + 8 * world_size as u64);
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let (soft, hard) = (current.unwrap_or(u64::MAX), maximum.unwrap_or(u64::MAX));
    ensure!(
        hard >= needed,
        "{ranks} ranks need {needed} descriptors, but the hard limit is {hard}; \
         raise it (`ulimit -Hn`) or start fewer ranks"
    );
    if soft >= ample {
        return Ok(soft);
    }
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    Ok(hard)
}
