//! Starting the process of a rank, with its environment, CPUs and descriptors.

use std::env::var_os;
use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use unisono::internal::{RUN_FAILURES, RUN_ID, RUN_REPLACEMENT, RUN_RESTARTS, bare};
use unisono::{Config, TransportChoice};

use super::job::{Bind, Job};
use crate::os::{Pid, descriptors, processes};
use crate::topology::Topology;

/// The process of a rank that has just started.
pub struct RankProcess {
    pub pid: Pid,
    pub stdout: PipeReader,
    pub stderr: PipeReader,
    /// A pipe that hangs up when the rank begins to exit. See [`exits`](super::exits).
    pub exit_pipe: PipeReader,
}

/// Starts the ranks of a job, with what has been decided once for all of them.
pub struct Spawner {
    job: Job,
    /// Names the socket on which ranks report failures. On one host it is the job's name too.
    pub job_id: String,
    /// Names the socket on which ranks announce that their team has formed.
    pub restarts_id: String,
    /// The CPUs of each rank of this host, if the ranks are bound.
    cpus: Option<Vec<Vec<usize>>>,
    /// The descriptor at which a rank holds its exit pipe: above those that it is likely to open.
    exit_pipe_number: RawFd,
    /// Whether the ranks of this host reach each other through UCX.
    uses_ucx: bool,
    /// Whether the user has started all these ranks to join a job from another launch.
    all_join: bool,
}

impl Spawner {
    pub fn new(job: &Job) -> Result<Self> {
        let (job_id, restarts_id) = (random_id()?, random_id()?);
        let cpus = match job.bind {
            Bind::Cores => Topology::read()
                .context("cannot tell which CPUs are usable; try `--bind none`")?
                .divide(job.ranks),
            Bind::None => None,
        };
        let exit_pipe_number =
            reserve_descriptors(job.ranks, job.world_size())?.min(1024) as RawFd - 1;
        let config = Config::from_env().unwrap_or_default();
        let (uses_ucx, all_join) = (config.transport == TransportChoice::Ucx, config.join);
        Ok(Self {
            job: job.clone(),
            job_id,
            restarts_id,
            cpus,
            exit_pipe_number,
            uses_ucx,
            all_join,
        })
    }

    /// Starts one rank, which the caller has to wait for. With `joins`, the rank asks to join the
    /// running team instead of forming one.
    pub fn spawn(&self, rank: usize, joins: bool) -> io::Result<RankProcess> {
        let (stdout, their_stdout) = io::pipe()?;
        let (stderr, their_stderr) = io::pipe()?;
        let (exit_pipe, their_exit_pipe) = io::pipe()?;
        let mut command = Command::new(&self.job.command[0]);
        // These would describe an outer launcher's rank, and not the one that starts here.
        for name in ["TORCHELASTIC_RUN_ID", "GROUP_WORLD_SIZE", RUN_RESTARTS, RUN_REPLACEMENT] {
            command.env_remove(name);
        }
        if is_set_by_outer_launcher() {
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

        let cpus = self.cpus.as_ref().map(|cpus| &cpus[rank - self.job.local_ranks().start][..]);
        processes::prepare_rank(&mut command, cpus, their_exit_pipe.into(), self.exit_pipe_number);
        let pid = Pid::from_child(&command.spawn()?);
        Ok(RankProcess { pid, stdout, stderr, exit_pipe })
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
        let rendezvous = job.part.as_ref().and_then(|part| part.rendezvous.clone());
        match rendezvous {
            Some(rendezvous) => variables.push(("UNISONO_RENDEZVOUS", rendezvous)),
            // These keep NCCL's own sockets on loopback.
            None => defaults.extend([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_RAS_ENABLE", "0")]),
        }
        match self.job_name() {
            Some(name) => variables.extend(["UNISONO_JOB", RUN_ID].map(|it| (it, name.to_owned()))),
            // The hosts' launchers never talk, so the command is all that they have in common.
            None => variables.push((RUN_ID, digest(&job.command))),
        }
        variables.push((RUN_FAILURES, self.job_id.clone()));
        if job.restarts > 0 {
            variables.push((RUN_RESTARTS, self.restarts_id.clone()));
        }
        if self.uses_ucx && !job.keep_going && job.restarts == 0 {
            // By default the library avoids UCX's shared memory, in which a killed rank can block
            // the survivors. This job ends at the first failure, so it has no survivors.
            defaults.push(("UCX_TLS", "all"));
        }
        let is_set = |name| std::env::var(name).is_ok_and(|it| !bare(&it).is_empty());
        let unset = defaults.into_iter().filter(|&(name, _)| !is_set(name));
        variables.extend(unset.map(|(name, value)| (name, value.into())));
        variables
    }

    /// The name that the launcher gives the job. With `--nodes` it gives none.
    pub fn job_name(&self) -> Option<&str> {
        if self.job.part.is_some() { self.job.coordinated_as() } else { Some(&self.job_id) }
    }

    /// The status that a shell would give for an error of `spawn`, and a message.
    pub fn explain(&self, rank: usize, error: &io::Error) -> (u8, String) {
        let (status, remedy) = match error.kind() {
            io::ErrorKind::NotFound => (127, "check its path, or PATH"),
            _ if processes::is_out_of_resources(error) => (1, "try fewer ranks"),
            _ => (126, "check that it is an executable file"),
        };
        let program = self.job.command[0].display();
        (status, format!("cannot start `{program}` as rank {rank}: {error}; {remedy}"))
    }
}

/// Whether `UNISONO_JOB` is the name of the job that this launcher is a rank of, and not the user's.
pub fn is_set_by_outer_launcher() -> bool {
    var_os("UNISONO_JOB") == var_os(RUN_ID)
}

pub fn random_id() -> Result<String> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).context("cannot draw an id for the job")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(id)))
}

fn digest(command: &[OsString]) -> String {
    blake3::hash(command.join(OsStr::new("\0")).as_encoded_bytes()).to_hex()[..16].into()
}

/// Raises the limit on descriptors if the job may need that, and returns the limit then in force.
fn reserve_descriptors(ranks: usize, world_size: usize) -> Result<u64> {
    // The supervisor holds three pipes for each rank. A rank, which inherits the limit, has a few
    // descriptors for each peer, and its program has uses of its own.
    let (needed, ample) = (32 + 3 * ranks as u64, 512 + 8 * world_size as u64);
    let (soft, hard) = descriptors::raise_limit(ample)?;
    ensure!(
        hard >= needed,
        "{ranks} ranks need {needed} descriptors, but the hard limit is {hard}; \
         raise it (`ulimit -Hn`) or start fewer ranks"
    );
    Ok(soft)
}
