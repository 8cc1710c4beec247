//! Reading a rank's place in its job from the variables that launchers set.

use super::launch_id::{LaunchId, enclosing, is_unisono_run};
use super::launcher_address::{RUN_ID, RUN_REPLACEMENT, RUN_RESTARTS};
use super::launchers::{Environment, Launcher, MPICH, TORCHRUN};
use crate::config::Config;
use crate::error::{Error, Reason, Result};

/// The most ranks in a job.
pub(crate) const MOST_RANKS: usize = 1 << 16;
/// The name of a job that has a rendezvous and no name. Its [`LaunchId`] tells it from others.
pub(super) const UNNAMED: &str = "default";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launch {
    pub rank: usize,
    pub size: usize,
    pub job: String,
    /// `host:port`, if the job spans machines.
    pub rendezvous: Option<String>,
    /// Whether the launcher says that it does.
    pub spans_machines: bool,
    pub id: LaunchId,
    /// Whether this process joins a running team.
    pub joins: bool,
    /// Whether the rank is this process's alone. A joiner that is not a launcher's replacement may
    /// have inherited any rank.
    pub owns_rank: bool,
    /// Whether the launcher starts this rank again if it fails.
    pub is_restartable: bool,
    /// Lists the variables if another launcher may be the innermost, which would explain a failure.
    pub conflict: Option<String>,
}

impl Launch {
    pub fn from_env(config: &Config) -> Result<Launch> {
        Launch::read(config, &Environment::of_this_process())
    }

    fn read(config: &Config, environment: &Environment) -> Result<Launch> {
        match (config.rank, config.size) {
            (Some(rank), Some(size)) => return Launch::given(rank, size, config),
            (None, None) => {}
            _ => return Err(Error::config("Config::rank and Config::size", "set both or neither")),
        }
        let Some(launcher) = environment.innermost() else {
            if environment.has("RANK") {
                return Err(Error::config(
                    "WORLD_SIZE",
                    "it is not set, though RANK is. Set both or neither",
                ));
            }
            if let Some(name) = environment.sizeless() {
                let problem = "this launcher does not say how many ranks there are. Use mpiexec \
                               without -pmi-port, or set RANK, WORLD_SIZE and UNISONO_JOB";
                return Err(Error::config(name, problem));
            }
            return Ok(Launch::alone(config));
        };
        let conflict = environment.conflict_with(launcher);
        match (Launch::under(launcher, config, environment), conflict) {
            // Wrong variables keep a larger team from forming, but teams of one would go unnoticed.
            (Ok(Launch { size: 1, joins: false, .. }), Some(conflict)) => {
                Err(Error::config(launcher.size, conflict))
            }
            (Ok(launch), conflict) => Ok(Launch { conflict, ..launch }),
            (Err(error), conflict) => Err(explained(error, conflict.as_deref())),
        }
    }

    fn under(launcher: &Launcher, config: &Config, environment: &Environment) -> Result<Launch> {
        let variable = |name: &str| environment.get(name);
        let number = |name: &str| {
            let text = variable(name)?;
            let problem =
                || Error::config(name, format!("cannot use {text:?}: write a whole number"));
            Some(text.parse::<usize>().map_err(|_| problem()))
        };
        let unset = || {
            Err(Error::config(launcher.rank, format!("it is not set, though {} is", launcher.size)))
        };
        let rank = number(launcher.rank).unwrap_or_else(unset)?;
        let size = number(launcher.size).unwrap_or_else(unset)?;
        check_place(rank, size).map_err(|problem| Error::config(launcher.size, problem))?;

        let spans_machines = match number(launcher.local_size).transpose()? {
            Some(local_size) => local_size < size,
            None => number("SLURM_STEP_NUM_NODES").transpose()?.is_some_and(|nodes| nodes > 1),
        };
        let rendezvous = match (&config.rendezvous, variable("MASTER_ADDR"), number("MASTER_PORT"))
        {
            (Some(rendezvous), ..) => Some(rendezvous.clone()),
            _ if !spans_machines => None,
            (None, Some(host), Some(port)) => Some(beside_store(&host, port?)?),
            _ => {
                let problem =
                    "this job spans machines. Set it to HOST:PORT, a free port on rank 0's machine";
                return Err(Error::config("UNISONO_RENDEZVOUS", problem));
            }
        };

        let is_unisono_run = is_unisono_run(environment, launcher);
        let from_unisono_run = |name| variable(name).filter(|_| is_unisono_run);
        // An outer `unisono run` has set UNISONO_JOB for its own ranks, and not for an inner launcher's.
        let is_inherited = !is_unisono_run && !config.join && config.job == variable(RUN_ID);
        let name = config.job.clone().filter(|_| !is_inherited);
        let is_replacement = from_unisono_run(RUN_REPLACEMENT).is_some();
        let owns_rank = !config.join || is_replacement;
        let id = match name.is_none() && owns_rank {
            true => LaunchId::read(environment, launcher, size),
            false => LaunchId::default(),
        };
        // A program that starts from `Config::default` has not read UNISONO_JOIN.
        let joins = config.join || (is_replacement && name.is_none());
        let job = name
            .or_else(|| rendezvous.as_ref().map(|_| UNNAMED.into()))
            .or_else(|| from_unisono_run(RUN_ID))
            .or_else(|| (size == 1).then(random_name))
            .or_else(|| name_on_one_host(environment, launcher, size));
        let Some(job) = job else {
            let problem = "nothing tells this job from others. Start it with `unisono run`, \
                           or set this to a name that only its ranks share";
            return Err(Error::config("UNISONO_JOB", problem));
        };
        let is_restartable = from_unisono_run(RUN_RESTARTS).is_some();
        Ok(Launch {
            rank,
            size,
            job,
            rendezvous,
            spans_machines,
            id,
            joins,
            owns_rank,
            is_restartable,
            conflict: None,
        })
    }

    /// A rank whose program gives its place. No launcher's variables count then, because they may
    /// describe another job, such as the one that started this program.
    fn given(rank: usize, size: usize, config: &Config) -> Result<Launch> {
        check_place(rank, size).map_err(|it| Error::config("Config::rank and Config::size", it))?;
        if size == 1 {
            return Ok(Launch::alone(config));
        }
        let rendezvous = config.rendezvous.clone();
        let Some(job) = config.job.clone().or(rendezvous.as_ref().map(|_| UNNAMED.into())) else {
            let problem = "nothing tells this job from others. Where Config gives the rank and the \
                           size, set this to a name that only its ranks share, or set UNISONO_RENDEZVOUS";
            return Err(Error::config("UNISONO_JOB", problem));
        };
        let id = match config.job.is_none() && !config.join {
            true => LaunchId::of_given_ranks(size),
            false => LaunchId::default(),
        };
        Ok(Launch { rank, size, job, rendezvous, id, ..Launch::alone(config) })
    }

    /// A team of one, or a joiner that was started by hand.
    fn alone(config: &Config) -> Launch {
        let rendezvous = config.rendezvous.clone().filter(|_| config.join);
        let unnamed = || if rendezvous.is_some() { UNNAMED.into() } else { random_name() };
        Launch {
            rank: 0,
            size: 1,
            job: config.job.clone().unwrap_or_else(unnamed),
            rendezvous,
            spans_machines: false,
            id: LaunchId::default(),
            joins: config.join,
            owns_rank: !config.join,
            is_restartable: false,
            conflict: None,
        }
    }
}

/// Adds a [`Launch::conflict`] to an error that it may have caused.
pub(crate) fn explained(error: Error, conflict: Option<&str>) -> Error {
    match (&error, conflict) {
        (Error::Config { .. } | Error::Timeout { .. }, Some(conflict)) => {
            let explain = |it: &str| format!("{conflict}. Connecting by the former failed: {it}");
            Error::config("RANK", Reason::from(error).reword(explain))
        }
        _ => error,
    }
}

fn random_name() -> String {
    format!("{:x}", u64::from_ne_bytes(crate::os::random()))
}

/// On one host the ranks find each other by the job's name, so it holds all that they have alike.
fn name_on_one_host(environment: &Environment, inner: &Launcher, size: usize) -> Option<String> {
    let launchers = [vec![inner], enclosing(environment, inner, size)].concat();
    let ids = launchers.iter().flat_map(|it| it.ids).copied().filter(|it| !it.starts_with("SLURM"));
    let attempt = (*inner == TORCHRUN).then_some("TORCHELASTIC_RESTART_COUNT");
    let names = ids.chain(attempt).chain(["SLURM_JOB_ID", "SLURM_STEP_ID"]);
    let proxy = launchers.contains(&&MPICH).then(|| environment.pmi_proxy()).flatten();
    let parts =
        names.filter_map(|it| environment.get(it)).chain(proxy.map(|it| format!("pmi{it}")));
    Some(Vec::from_iter(parts).join("-")).filter(|name| !name.is_empty())
}

/// The rendezvous that `MASTER_ADDR` and `MASTER_PORT` give. torchrun's own store holds that port.
fn beside_store(host: &str, port: usize) -> Result<String> {
    if port >= u16::MAX.into() {
        let problem =
            format!("cannot use {port}: ranks meet at the next port. Write one below 65535");
        return Err(Error::config("MASTER_PORT", problem));
    }
    Ok(match host.contains(':') && !host.starts_with('[') {
        true => format!("[{host}]:{}", port + 1),
        false => format!("{host}:{}", port + 1),
    })
}

pub(crate) fn check_place(rank: usize, size: usize) -> Result<(), String> {
    match size {
        1..=MOST_RANKS if rank < size => Ok(()),
        1..=MOST_RANKS => Err(format!("there is no rank {rank} among {size}. Ranks count from 0")),
        _ => Err(format!("a job has 1 to {MOST_RANKS} ranks, not {size}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Launch, String> {
        let pairs: Vec<_> =
            variables.split_whitespace().filter_map(|it| it.split_once('=')).collect();
        let variable = |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|it| it.1.into());
        let environment = Environment::new(&variable, Vec::new);
        Launch::read(&Config::default(), &environment).map_err(|error| error.to_string())
    }

    #[test]
    fn each_launcher_is_understood() {
        let srun = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=7 SLURM_STEP_ID=0";
        let torchrun = "RANK=1 WORLD_SIZE=4 MASTER_PORT=29500";
        for (variables, rank, size, job, rendezvous) in [
            (srun.to_owned(), 2, 3, "7-0", None),
            (format!("{srun} PMI_RANK=2 PMI_SIZE=3 PMIX_RANK=2"), 2, 3, "7-0", None),
            (
                format!("{srun} SLURM_STEP_NUM_NODES=2 WORLD_SIZE=3 MASTER_ADDR=a MASTER_PORT=80"),
                2,
                3,
                "default",
                Some("a:81"),
            ),
            (format!("{torchrun} LOCAL_WORLD_SIZE=4 {srun}"), 1, 4, "29500-7-0", None),
            (
                format!("{torchrun} LOCAL_WORLD_SIZE=2 MASTER_ADDR=a"),
                1,
                4,
                "default",
                Some("a:29501"),
            ),
            (
                format!("{torchrun} LOCAL_WORLD_SIZE=2 MASTER_ADDR=::1"),
                1,
                4,
                "default",
                Some("[::1]:29501"),
            ),
            (
                "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=x".into(),
                0,
                2,
                "x",
                None,
            ),
        ] {
            let launch = read(&variables).unwrap();
            assert_eq!((launch.rank, launch.size, &*launch.job), (rank, size, job));
            assert_eq!(launch.rendezvous.as_deref(), rendezvous);
            assert_eq!(launch.spans_machines, rendezvous.is_some());
        }
        assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=8").unwrap().size, 1);
    }

    #[test]
    fn nonsense_is_named() {
        for (variables, message) in [
            ("RANK=1", "WORLD_SIZE: it is not set"),
            ("WORLD_SIZE=2", "RANK: it is not set"),
            ("RANK=two WORLD_SIZE=2", "RANK: cannot use \"two\""),
            ("RANK=2 WORLD_SIZE=2", "no rank 2 among 2"),
            ("RANK=0 WORLD_SIZE=0", "not 0"),
            ("PMI_ID=1 PMI_PORT=a:1 MPI_LOCALNRANKS=2", "without -pmi-port"),
            ("PMIX_RANK=1 PMIX_NAMESPACE=x", "how many ranks"),
            ("RANK=0 WORLD_SIZE=2", "UNISONO_JOB"),
            ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1", "UNISONO_RENDEZVOUS"),
        ] {
            let error = read(variables).unwrap_err();
            assert!(error.contains(message), "{error}");
        }
    }
}
