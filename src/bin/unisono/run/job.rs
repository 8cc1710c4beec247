//! What a supervisor needs to know to run a host's ranks.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::{Deserialize, Serialize};

pub(super) const MAX_RANKS: usize = 4096;
const DEFAULT_GRACE: Duration = Duration::from_secs(5);

/// A program to run as several ranks. Every field but `ranks` and `command` has a useful default.
#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
pub struct Job {
    /// The number of ranks on this host.
    #[arg(skip)]
    pub ranks: usize,
    /// When a rank fails, let the others run to their own end
    #[arg(long)]
    pub keep_going: bool,
    /// Replace up to N ranks that fail on a host, with processes that ask to join the others
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub restarts: usize,
    /// Start each line of output with its rank
    #[arg(long)]
    pub label: bool,
    /// Write a timeline of all ranks' calls, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Which CPUs a rank may use
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub bind: Bind,
    /// The time between SIGTERM and SIGKILL when the job is ended [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = unisono::internal::parse_time)]
    pub grace: Option<Duration>,
    /// Give the ranks this variable, with this value or with the one that it has here
    #[arg(short = 'x', long = "env", value_name = "NAME[=VALUE]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(variable))]
    pub variables: Vec<(OsString, OsString)>,
    /// Set if the job has several hosts, or was started over ssh.
    #[arg(skip)]
    pub part: Option<Part>,
    /// The program that each rank runs, then its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

/// One host's part in a job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    /// The host's number, from 0.
    pub host: usize,
    pub first_rank: usize,
    pub world_size: usize,
    /// `None` if there is no other host.
    pub rendezvous: Option<String>,
    /// The job's name, if a [coordinator](super::ssh) has started the hosts. The supervisor then
    /// reports to it, and leaves to it what concerns the whole job.
    pub coordinated_as: Option<String>,
}

/// Which CPUs a rank may use.
#[derive(Clone, Copy, Debug, Default, clap::ValueEnum, Serialize, Deserialize)]
pub enum Bind {
    /// A share of its own, unless ranks outnumber CPUs
    #[default]
    Cores,
    /// All that the launcher may use
    None,
}

impl Job {
    /// Checks what a caller that builds a `Job` itself may get wrong.
    pub(super) fn check(&self) -> Result<()> {
        ensure!((1..=MAX_RANKS).contains(&self.ranks), "a job has 1 to {MAX_RANKS} ranks");
        ensure!(!self.command.is_empty(), "a job needs a program to run");
        Ok(())
    }

    pub(super) fn grace(&self) -> Duration {
        // The cap keeps a deadline within what an `Instant` can hold.
        self.grace.unwrap_or(DEFAULT_GRACE).min(Duration::from_secs(u32::MAX.into()))
    }

    /// The numbers of this host's ranks.
    pub(super) fn local_ranks(&self) -> Range<usize> {
        let first = self.part.as_ref().map_or(0, |part| part.first_rank);
        first..first + self.ranks
    }

    pub(super) fn world_size(&self) -> usize {
        self.part.as_ref().map_or(self.ranks, |part| part.world_size)
    }

    pub(super) fn coordinated_as(&self) -> Option<&str> {
        self.part.as_ref()?.coordinated_as.as_deref()
    }
}

/// Reads the value of `--env`.
fn variable(text: OsString) -> Result<(OsString, OsString)> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let (name, value) = (parts.next().unwrap_or_default(), parts.next());
    ensure!(!name.is_empty(), "write NAME or NAME=VALUE");
    ensure!(
        name != "UNISONO_SECRET" || value.is_none(),
        "other users can read a command line. Set the variable in the launcher's environment"
    );
    let value = value.map(OsString::from).or_else(|| std::env::var_os(name));
    Ok((name.into(), value.context("it is not set here. Write NAME=VALUE")?))
}
