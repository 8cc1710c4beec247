//! Reading a rank's place in its job from the variables that launchers set.

use super::socket::peer_of;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::sys::variable;

/// The most ranks in a job.
pub(crate) const MOST_RANKS: usize = 1 << 16;

#[derive(Debug, PartialEq)]
pub(crate) struct Launch {
    pub rank: usize,
    pub size: usize,
    pub job: String,
    /// `host:port`, if the job spans machines.
    pub rendezvous: Option<String>,
    /// Whether the launcher says that it does.
    pub spans_machines: bool,
}

struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// The number of ranks on this machine.
    local_size: &'static str,
    /// Together these tell a job from the others on a machine.
    job: &'static [&'static str],
}

/// Innermost first, since torchrun and mpirun are often started by srun.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        name: "unisono run or torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: "LOCAL_WORLD_SIZE",
        job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    Launcher {
        name: "MPICH",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: "MPI_LOCALNRANKS",
        job: &[],
    },
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but is not a step of srun's.
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_size: "",
        job: &[],
    },
];

impl Launcher {
    /// Batch scripts written for PyTorch export `WORLD_SIZE` and leave the rank to srun, so a
    /// launcher that gives both comes first.
    fn find(variable: impl Fn(&str) -> Option<String>) -> Option<&'static Launcher> {
        let sized = LAUNCHERS.iter().filter(|launcher| variable(launcher.size).is_some());
        sized.min_by_key(|launcher| variable(launcher.rank).is_none())
    }
}

impl Launch {
    pub fn from_env(config: &Config) -> Result<Launch> {
        Launch::read(config, variable)
    }

    fn read(config: &Config, variable: impl Fn(&str) -> Option<String>) -> Result<Launch> {
        let number = |name: &str| {
            let text = variable(name)?;
            let problem =
                || Error::config(name, format!("cannot use {text:?}: write a whole number"));
            Some(text.parse::<usize>().map_err(|_| problem()))
        };
        let Some(launcher) = Launcher::find(&variable) else {
            if variable("RANK").is_some() {
                return Err(Error::config(
                    "WORLD_SIZE",
                    "it is not set, though RANK is. Set both or neither",
                ));
            }
            if let Some(name) = sizeless(&variable) {
                let problem = "this launcher does not say how many ranks there are. Use mpiexec \
                               without -pmi-port, or set RANK, WORLD_SIZE and UNISONO_JOB";
                return Err(Error::config(name, problem));
            }
            return Ok(Launch::alone(config));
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

        let names = launcher.job.iter().chain(&["SLURM_JOB_ID", "SLURM_STEP_ID"]);
        // Under a launcher that it started in turn, the descriptor is closed or another's.
        let server = (launcher.rank == "PMI_RANK").then(|| pmi_server(&variable)).flatten();
        let parts: Vec<_> = names.filter_map(|name| variable(name)).chain(server).collect();
        let job = match (config.job.clone(), &rendezvous) {
            (Some(job), _) => job,
            (None, Some(_)) => "default".into(),
            (None, None) if size == 1 => Launch::alone(config).job,
            (None, None) if !parts.is_empty() => parts.join("-"),
            (None, None) => {
                let problem = "nothing tells this job from others. Start it with `unisono run`, \
                               or set this to a name that only its ranks share";
                return Err(Error::config("UNISONO_JOB", problem));
            }
        };
        Ok(Launch { rank, size, job, rendezvous, spans_machines })
    }

    /// A team of one.
    fn alone(config: &Config) -> Launch {
        let random = || format!("{:x}", u64::from_ne_bytes(crate::sys::random()));
        Launch {
            rank: 0,
            size: 1,
            job: config.job.clone().unwrap_or_else(random),
            rendezvous: None,
            spans_machines: false,
        }
    }
}

/// The name of the launcher that started this process, or `None` if it was started alone.
///
/// A program can use it to start ranks of its own, or to fall back on [`Comm::local`].
///
/// [`Comm::local`]: crate::Comm::local
pub fn launcher() -> Option<&'static str> {
    let unusable = || sizeless(variable).map(|_| "a launcher that gives no size");
    Launcher::find(variable).map(|it| it.name).or_else(unusable)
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

/// The variable that shows this to be one of several ranks, which would otherwise each go on alone.
fn sizeless(variable: impl Fn(&str) -> Option<String>) -> Option<&'static str> {
    ["PMI_ID", "PMIX_RANK"].into_iter().find(|name| variable(name).is_some_and(|rank| rank != "0"))
}

pub(crate) fn check_place(rank: usize, size: usize) -> Result<(), String> {
    match size {
        1..=MOST_RANKS if rank < size => Ok(()),
        1..=MOST_RANKS => Err(format!("there is no rank {rank} among {size}. Ranks count from 0")),
        _ => Err(format!("a job has 1 to {MOST_RANKS} ranks, not {size}")),
    }
}

/// MPICH's launcher names no job, but one process of its own is at the other end of each `PMI_FD`.
fn pmi_server(variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let server = peer_of(variable("PMI_FD")?.parse().ok()?).ok()?.pid;
    (server != 0).then(|| format!("pmi{server}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Launch, String> {
        let pairs: Vec<_> =
            variables.split_whitespace().filter_map(|it| it.split_once('=')).collect();
        let variable = |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|it| it.1.into());
        Launch::read(&Config::default(), variable).map_err(|error| error.to_string())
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
            let (spans_machines, rendezvous) = (rendezvous.is_some(), rendezvous.map(Into::into));
            let expected = Launch { rank, size, job: job.into(), rendezvous, spans_machines };
            assert_eq!(read(&variables), Ok(expected));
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
