//! Reading a rank's place in its job from the variables that launchers set.

use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::launch_id::{LaunchId, enclosing, is_unisono_run};
use super::launcher_address::{RUN_ID, RUN_REPLACEMENT, RUN_RESTARTS};
use super::launchers::{Environment, Launcher, MPICH, SRUN, TORCHRUN};
use crate::config::Config;
use crate::error::{Error, Reason, Result};
use crate::os::network::any_address;

/// The most ranks in a job.
pub(crate) const MOST_RANKS: usize = 1 << 16;
/// The name of a job that has a rendezvous and no name. Its [`LaunchId`] tells it from others.
pub(super) const UNNAMED: &str = "default";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launch {
    pub rank: usize,
    pub size: usize,
    pub job: String,
    /// `host:port`, if the job may span machines.
    pub rendezvous: Option<String>,
    /// Whether the launcher says that it does, if it says so at all.
    pub spans_machines: Option<bool>,
    pub id: LaunchId,
    pub role: Role,
    /// Whether this rank may be started again if it fails.
    pub is_restartable: bool,
    /// The variables that gave the rank, the size and the rendezvous, with their values.
    pub variables: String,
    /// Lists the variables if another launcher may be the innermost, which would explain a failure.
    pub conflict: Option<String>,
}

/// What a starting process wants at the rendezvous.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// It forms the job with the others, or else takes its own rank in the running job of its launch.
    Member,
    /// `unisono run` has started it to join the running job of its launch.
    Replacement,
    /// It joins a running job of any launch, and may have inherited any rank.
    ///
    /// It `may_form` the job if its variables are set by hand, as for all pods of one manifest. A
    /// launcher numbers the joiners that it starts as if they were a job, so these never form one.
    Joiner { may_form: bool },
}

impl Role {
    /// Whether the rank is this process's alone.
    pub fn owns_rank(self) -> bool {
        !matches!(self, Role::Joiner { .. })
    }

    pub fn may_form(self) -> bool {
        matches!(self, Role::Member | Role::Joiner { may_form: true })
    }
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
            (Ok(Launch { size: 1, role: Role::Member, .. }), Some(conflict)) => {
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

        // An outer launcher that has started one task for each rank knows where they are too.
        let outer = enclosing(environment, launcher, size);
        let knowing =
            outer.iter().copied().filter(|it| variable(it.size) == variable(launcher.size));
        let local_size =
            [launcher].into_iter().chain(knowing.clone()).find_map(|it| number(it.local_size));
        let spans_machines =
            match (local_size.transpose()?, number("SLURM_STEP_NUM_NODES").transpose()?) {
                (Some(local_size), _) => Some(local_size < size),
                (None, Some(2..)) => Some(true),
                (None, Some(_)) if *launcher == SRUN || knowing.clone().any(|it| *it == SRUN) => {
                    Some(false)
                }
                _ => (size == 1 && !config.join).then_some(false),
            };
        let master = variable("MASTER_ADDR").zip(number("MASTER_PORT"));
        let rendezvous = match (&config.rendezvous, spans_machines, master) {
            (Some(rendezvous), ..) => Some(rendezvous.clone()),
            (None, Some(true), Some((host, port))) => Some(beside_store(&host, port?)?),
            // A master on loopback is how PyTorch's users say that a job has one machine.
            (None, None, Some((host, port))) => {
                Some(beside_store(&host, port?)?).filter(|it| !stays_on_one_machine(Some(it)))
            }
            (None, Some(true), None) => {
                let problem =
                    "this job spans machines. Set it to HOST:PORT, a free port on rank 0's machine";
                return Err(Error::config("UNISONO_RENDEZVOUS", problem));
            }
            (None, ..) => None,
        };
        let names = [launcher.rank, launcher.size, launcher.local_size].into_iter();
        let master =
            ["MASTER_ADDR", "MASTER_PORT"].into_iter().filter(|_| config.rendezvous.is_none());
        let variables =
            names.chain(master).filter_map(|it| Some(format!("{it}={}", variable(it)?)));
        let mut variables = describe(variables, config);
        if rendezvous.is_some() && config.rendezvous.is_none() {
            variables += ", and ranks meet at the port after MASTER_PORT";
        }

        let is_unisono_run = is_unisono_run(environment, launcher);
        let from_unisono_run = |name| variable(name).filter(|_| is_unisono_run);
        // An outer `unisono run` has set UNISONO_JOB for its own ranks, and not for an inner launcher's.
        let is_inherited = !is_unisono_run && !config.join && config.job == variable(RUN_ID);
        let name = config.job.clone().filter(|_| !is_inherited);
        let is_replacement = from_unisono_run(RUN_REPLACEMENT).is_some();
        let id = match name.is_none() {
            true => LaunchId::read(environment, launcher, size),
            false => LaunchId::default(),
        };
        let is_by_hand =
            *launcher == TORCHRUN && !environment.has(launcher.local_size) && outer.is_empty();
        // A program that starts from `Config::default` has not read UNISONO_JOIN.
        let role = match config.join {
            _ if is_replacement && (config.join || name.is_none()) => Role::Replacement,
            true => Role::Joiner { may_form: is_by_hand && size > 1 },
            false => Role::Member,
        };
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
        let is_restartable =
            from_unisono_run(RUN_RESTARTS).is_some() || is_by_hand && rendezvous.is_some();
        Ok(Launch {
            rank,
            size,
            job,
            rendezvous,
            spans_machines,
            id,
            role,
            is_restartable,
            variables,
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
        let id = match config.job.is_none() {
            true => LaunchId::of_given_ranks(size),
            false => LaunchId::default(),
        };
        let variables =
            describe([format!("Config::rank={rank}"), format!("Config::size={size}")], config);
        Ok(Launch { rank, size, job, rendezvous, id, variables, ..Launch::alone(config) })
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
            spans_machines: None,
            id: LaunchId::default(),
            role: if config.join { Role::Joiner { may_form: false } } else { Role::Member },
            variables: describe(None, config),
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

/// Lists the launcher's `variables`, and then the settings that decide where ranks meet.
fn describe(variables: impl IntoIterator<Item = String>, config: &Config) -> String {
    let is_relevant = |name| ["UNISONO_RENDEZVOUS", "UNISONO_JOB"].contains(&name);
    let settings =
        config.variables().filter(|(name, value)| is_relevant(name) && !value.is_empty());
    let settings = settings.map(|(name, value)| format!("{name}={}", value.trim_matches('"')));
    Vec::from_iter(variables.into_iter().chain(settings)).join(" ")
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

/// Where the holder binds a rendezvous. Many machines resolve their own name to loopback, where others
/// cannot reach them. So only an address that was written as one, or `localhost`, is taken at its word.
pub(super) fn listening_address(rendezvous: &str) -> Result<SocketAddr> {
    if let Some(address) = rendezvous.parse().ok().filter(|it: &SocketAddr| it.ip().is_loopback()) {
        return Ok(address);
    }
    match rendezvous.rsplit_once(':').map(|(host, port)| (host, port.parse())) {
        Some((host, Ok(port))) if host.eq_ignore_ascii_case("localhost") => {
            Ok((Ipv4Addr::LOCALHOST, port).into())
        }
        Some((host, Ok(port))) if !host.is_empty() => Ok((any_address(), port).into()),
        _ => {
            let problem = format!("cannot use {rendezvous:?}. Write HOST:PORT");
            Err(Error::config("UNISONO_RENDEZVOUS", problem))
        }
    }
}

/// Whether no process of another machine can come to a job with this `rendezvous`.
pub(crate) fn stays_on_one_machine(rendezvous: Option<&str>) -> bool {
    rendezvous.is_none_or(|it| listening_address(it).is_ok_and(|it| it.ip().is_loopback()))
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
        }
        for (variables, rendezvous) in [
            ("MASTER_ADDR=a".into(), Some("a:29501")),
            ("MASTER_ADDR=fd00::1".into(), Some("[fd00::1]:29501")),
            (format!("MASTER_ADDR=a {srun} SLURM_STEP_NUM_NODES=1"), Some("a:29501")),
            ("MASTER_ADDR=localhost".into(), None),
            ("MASTER_ADDR=127.0.0.1".into(), None),
            ("MASTER_ADDR=::1".into(), None),
            ("MASTER_ADDR=a LOCAL_WORLD_SIZE=4".into(), None),
            (
                "MASTER_ADDR=a SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1".into(),
                None,
            ),
        ] {
            let launch = read(&format!("{torchrun} {variables}")).unwrap();
            assert_eq!(launch.rendezvous.as_deref(), rendezvous, "{variables}");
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
