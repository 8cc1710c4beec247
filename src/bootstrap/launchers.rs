//! The launchers that the crate knows, and which of them started this process.
//!
//! Launchers nest, and each passes on the variables of those around it, so a process may find several
//! ranks in its environment. The innermost launcher's is the right one. That is the launcher whose
//! variables the fewest ancestors have: `mpirun` itself has a `RANK` that was left in the shell, but no
//! `OMPI_COMM_WORLD_RANK`. The ancestors do not tell if both sets appear in one step. A wrapper script
//! that sets `RANK` and calls `exec` has that effect, and so has a daemon, such as Slurm's, that hands
//! a task the whole environment of the submitting shell. The order of [`LAUNCHERS`] then decides.

use std::cell::LazyCell;

use super::launcher_address::RUN_ID;
use crate::os::process::{Ancestor, ancestors};
use crate::os::socket::other_end;
use crate::os::variable;

#[derive(PartialEq)]
pub(super) struct Launcher {
    name: &'static str,
    pub rank: &'static str,
    pub size: &'static str,
    /// The number of ranks on this machine.
    pub local_size: &'static str,
    /// The variables that tell launches apart, and are the same on all hosts of one launch.
    pub ids: &'static [&'static str],
}

/// `MASTER_ADDR` is no id, as hosts may know the master by different names. Nor is
/// `TORCHELASTIC_RESTART_COUNT`, which the agent of each host counts for itself.
pub(super) const TORCHRUN: Launcher = Launcher {
    name: "unisono run or torchrun",
    rank: "RANK",
    size: "WORLD_SIZE",
    local_size: "LOCAL_WORLD_SIZE",
    ids: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
};
pub(super) const OPEN_MPI: Launcher = Launcher {
    name: "Open MPI",
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
    ids: &["PMIX_NAMESPACE"],
};
pub(super) const MPICH: Launcher = Launcher {
    name: "MPICH",
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_size: "MPI_LOCALNRANKS",
    ids: &[],
};
/// A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but is not a step of srun's.
pub(super) const SRUN: Launcher = Launcher {
    name: "srun",
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    local_size: "",
    ids: &["SLURM_STEP_ID"],
};

/// In the usual order of nesting, innermost first: srun often starts torchrun or mpirun.
pub(super) const LAUNCHERS: [&Launcher; 4] = [&TORCHRUN, &OPEN_MPI, &MPICH, &SRUN];

/// What a process knows of how it was started. Tests make up their own.
pub(super) struct Environment<'a> {
    variable: &'a dyn Fn(&str) -> Option<String>,
    ancestors: LazyCell<Vec<Ancestor>>,
}

impl<'a> Environment<'a> {
    pub fn new(
        variable: &'a dyn Fn(&str) -> Option<String>,
        ancestors: fn() -> Vec<Ancestor>,
    ) -> Environment<'a> {
        Environment { variable, ancestors: LazyCell::new(ancestors) }
    }

    pub fn of_this_process() -> Environment<'static> {
        Environment::new(&variable, ancestors)
    }

    pub fn get(&self, name: &str) -> Option<String> {
        (self.variable)(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// How many ancestors in a row have these variables as this process has them.
    fn generations(&self, names: &[&str]) -> usize {
        let has_them = |ancestor: &&Ancestor| {
            names.iter().all(|&name| ancestor.variables.get(name) == self.get(name).as_ref())
        };
        self.ancestors.iter().take_while(has_them).count()
    }

    /// The ids count too, since an inner launcher may happen to give the rank and size of an outer.
    fn generations_under(&self, launcher: &Launcher) -> usize {
        let own_ids: &[&str] = match *launcher == TORCHRUN {
            true => &[RUN_ID, "TORCHELASTIC_RUN_ID"],
            false => launcher.ids,
        };
        self.generations(&[&[launcher.rank, launcher.size], own_ids].concat())
    }

    /// The launchers that give both a rank and a size.
    fn launchers(&self) -> impl Iterator<Item = &'static Launcher> {
        LAUNCHERS.into_iter().filter(|it| self.has(it.rank) && self.has(it.size))
    }

    /// Batch scripts written for PyTorch export `WORLD_SIZE` and leave the rank to srun, so a size
    /// alone counts only if no launcher gives both.
    pub fn innermost(&self) -> Option<&'static Launcher> {
        match self.launchers().count() {
            0 => LAUNCHERS.into_iter().find(|it| self.has(it.size)),
            1 => self.launchers().next(),
            _ => self.launchers().min_by_key(|it| self.generations_under(it)),
        }
    }

    /// A sentence that lists the variables, if a launcher that is not known to be further out than
    /// `chosen` gives another rank or size.
    pub fn conflict_with(&self, chosen: &Launcher) -> Option<String> {
        let show = |name: &str| format!("{name}={}", self.get(name).unwrap_or_default());
        let place = |it: &Launcher| [it.rank, it.size].map(|name| self.get(name));
        let is_as_near = |generations| generations <= self.generations_under(chosen);
        let rivals = self.launchers().filter(|it| place(it) != place(chosen));
        let rivals = rivals.filter(|it| is_as_near(self.generations_under(it)));
        // Open MPI and srun set `PMIX_RANK` beside their own variables.
        let sizeless = self.sizeless().filter(|&name| {
            self.launchers().all(|it| it.rank == "RANK" || self.get(it.rank) != self.get(name))
                && self.get(chosen.rank) != self.get(name)
                && is_as_near(self.generations(&[name]))
        });
        let rivals = rivals.flat_map(|it| [it.rank, it.size]).chain(sizeless);
        let rivals = Vec::from_iter(rivals.map(show)).join(" ");
        (!rivals.is_empty()).then(|| {
            format!(
                "the variables of two launchers disagree: {} {} against {rivals}. \
                 Unset those that are left over",
                show(chosen.rank),
                show(chosen.size)
            )
        })
    }

    /// The variable that shows this to be one of several ranks, which would otherwise each go on alone.
    pub fn sizeless(&self) -> Option<&'static str> {
        let differs = |name, alone| self.get(name).is_some_and(|value| value != alone);
        let has_local_peers = self.has("PMI_ID") && differs(MPICH.local_size, "1");
        ["PMI_ID", "PMIX_RANK"].into_iter().find(|name| has_local_peers || differs(name, "0"))
    }

    /// MPICH's launcher names no job, but it has one proxy process for each job on a host. The proxy
    /// is at the other end of `PMI_FD`, or else a wrapper has closed that descriptor.
    pub fn pmi_proxy(&self) -> Option<u32> {
        let pid = match other_end(self.get("PMI_FD")?.parse().ok()?) {
            Ok(proxy) => proxy.pid,
            Err(_) => self.ancestors.get(self.generations(&["PMI_FD", MPICH.rank]))?.pid,
        };
        (pid != 0).then_some(pid)
    }
}

/// The name of the launcher that started this process, or `None` if it was started alone.
///
/// A program can use it to start ranks of its own, or to fall back on [`Comm::local`].
///
/// [`Comm::local`]: crate::Comm::local
pub fn launcher() -> Option<&'static str> {
    let environment = Environment::of_this_process();
    let unusable = || environment.sizeless().map(|_| "a launcher that gives no size");
    environment.innermost().map(|it| it.name).or_else(unusable)
}
