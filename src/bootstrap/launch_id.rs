//! Telling one launch from another when the user has not named the job.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::launcher_address::RUN_ID;
use super::launchers::{Environment, LAUNCHERS, Launcher, MPICH, OPEN_MPI, SRUN, TORCHRUN};
use crate::error::{Error, Result};
use crate::os::process::option_of;

const SIZE: &str = "the job's size";
const RANK_SOURCE: &str = "the launcher's variable for the rank";

/// What the launcher and the scheduler give alike to all ranks of one launch, by name.
///
/// The holder of a rendezvous refuses a rank whose id differs from its own. This is separate from the
/// job's name, which is part of the handshake, so that a joiner from a later launch can still join.
/// Only the parts that both ranks have are compared, and so an empty id matches every other.
#[derive(Clone, Debug, Default, Hash, PartialEq, Serialize, Deserialize)]
pub(crate) struct LaunchId(BTreeMap<String, String>);

impl LaunchId {
    pub(super) fn read(environment: &Environment, launcher: &Launcher, size: usize) -> LaunchId {
        let mut parts = BTreeMap::new();
        let mut add = |name: &str, value: Option<String>| {
            parts.extend(value.map(|value| (name.to_owned(), value)));
        };
        let even_if_unset = |name| Some(environment.get(name).unwrap_or_default());
        add(SIZE, Some(size.to_string()));
        add(RANK_SOURCE, Some(launcher.rank.into()));

        let is_unisono_run = is_unisono_run(environment, launcher);
        let command = environment.get(RUN_ID).filter(|_| is_unisono_run).unwrap_or_default();
        add("the digest of the command given to `unisono run`", Some(command));
        for &name in launcher.ids.iter().filter(|_| !is_unisono_run) {
            add(name, even_if_unset(name));
        }
        let outer = enclosing(environment, launcher, size);
        for &name in outer.iter().flat_map(|outer| outer.ids) {
            add(name, environment.get(name));
        }
        if *launcher == MPICH || outer.contains(&&MPICH) {
            // Every proxy of a launch reports to the same port of `mpiexec`.
            let port = environment.pmi_proxy().and_then(|it| option_of(it, "--control-port"));
            add("the address of mpiexec", port);
        }
        // Open MPI does not pass the environment on to other hosts, and its namespace is enough.
        if *launcher != OPEN_MPI || !environment.has("PMIX_NAMESPACE") {
            add("SLURM_JOB_ID", even_if_unset("SLURM_JOB_ID"));
            // Under these schedulers, other hosts are often reached by ssh and lack the variable.
            for name in ["PBS_JOBID", "LSB_JOBID"] {
                add(name, environment.get(name));
            }
        }
        LaunchId(parts)
    }

    /// The id of a job whose program gives the ranks and the size itself.
    pub(super) fn of_given_ranks(size: usize) -> LaunchId {
        let parts = [(SIZE, size.to_string()), (RANK_SOURCE, "Config::rank".into())];
        LaunchId(parts.map(|(name, value)| (name.to_owned(), value)).into())
    }

    /// Fails, with the error to send to the client, if `client` is the id of a rank of another launch.
    pub(super) fn check(&self, client: &LaunchId) -> Result<()> {
        let differs =
            |(name, held)| Some((name, held, client.0.get(name).filter(|&it| it != held)?));
        let Some((name, held, theirs)) = self.0.iter().find_map(differs) else { return Ok(()) };
        let problem = format!(
            "another job holds the rendezvous: {name} is {held:?} there but {theirs:?} here. Give \
             each job its own UNISONO_RENDEZVOUS, or if these are one job, set UNISONO_JOB alike on \
             all its ranks"
        );
        Err(Error::config("UNISONO_JOB", problem))
    }
}

/// `unisono run` unsets torchrun's id, so a process that has both ids is under an inner torchrun.
pub(super) fn is_unisono_run(environment: &Environment, launcher: &Launcher) -> bool {
    *launcher == TORCHRUN && environment.has(RUN_ID) && !environment.has("TORCHELASTIC_RUN_ID")
}

/// The outer launchers that started the whole job: one task for each rank, as with a wrapper script
/// that sets `RANK`, or one for each host, as with srun around torchrun.
///
/// The ids of any other may differ between the job's hosts. A batch script may give each host a step
/// of its own, and mpirun starts its daemons, but not its own host's ranks, as a step.
pub(super) fn enclosing(
    environment: &Environment,
    inner: &Launcher,
    size: usize,
) -> Vec<&'static Launcher> {
    let number = |name: &str| environment.get(name)?.parse::<usize>().ok();
    let hosts = number("GROUP_WORLD_SIZE").or_else(|| size.checked_div(number(inner.local_size)?));
    // With `--mpi=pmi2`, srun sets MPICH's rank and size itself.
    let is_sruns_pmi = *inner == MPICH && !environment.has(MPICH.local_size);
    let encloses = |&outer: &&Launcher| {
        let Some(tasks) = number(outer.size) else { return false };
        let nodes = number("SLURM_STEP_NUM_NODES").filter(|_| *outer == SRUN).unwrap_or(tasks);
        match *inner == TORCHRUN {
            true => tasks == size || Some(nodes) == hosts,
            false => is_sruns_pmi && *outer == SRUN && tasks == size,
        }
    };
    LAUNCHERS.into_iter().skip(1).filter(encloses).collect()
}
