//! The options of `unisono run`, which the launcher also sends to the supervisor.

use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use serde::{Deserialize, Serialize};

const MAX_RANKS: u64 = 4096;
const DEFAULT_GRACE: Duration = Duration::from_secs(5);

/// A program to run as several ranks. Every field but `ranks` and `command` has a useful default.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct Job {
    /// How many ranks to start on this host
    #[arg(short = 'n', long, value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_RANKS))]
    pub ranks: usize,
    /// When a rank fails, let the others run to their own end
    #[arg(long)]
    pub keep_going: bool,
    /// Replace up to N ranks that fail, with processes that ask to join the others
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
    #[command(flatten)]
    pub nodes: Option<Nodes>,
    /// The program that each rank runs, then its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

/// This host's part in a job on several hosts. All run the same command, apart from `node_rank`.
#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[group(requires_all = ["count", "node_rank", "rendezvous"])]
pub struct Nodes {
    /// How many hosts the job has. They may start in any order
    #[arg(long = "nodes", value_name = "N", required = false)]
    count: u16,
    /// Which of them this is, from 0
    #[arg(long, value_name = "I", required = false)]
    pub node_rank: u16,
    /// Where the ranks meet: a free port on host 0
    #[arg(long, value_name = "HOST:PORT", required = false)]
    pub rendezvous: String,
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
    /// Checks what clap cannot, and what a caller that builds a `Job` itself may get wrong.
    pub(super) fn check(&self) -> Result<()> {
        ensure!((1..=MAX_RANKS as usize).contains(&self.ranks), "a job has 1 to {MAX_RANKS} ranks");
        ensure!(!self.command.is_empty(), "a job needs a program to run");
        if let Some(Nodes { count, node_rank, .. }) = self.nodes {
            ensure!(
                node_rank < count,
                "there is no host {node_rank} among {count}; --node-rank counts from 0"
            );
        }
        Ok(())
    }

    pub(super) fn grace(&self) -> Duration {
        // The cap keeps a deadline within what an `Instant` can hold.
        self.grace.unwrap_or(DEFAULT_GRACE).min(Duration::from_secs(u32::MAX.into()))
    }

    /// The numbers of this host's ranks.
    pub(super) fn local_ranks(&self) -> Range<usize> {
        let first =
            self.nodes.as_ref().map_or(0, |nodes| usize::from(nodes.node_rank) * self.ranks);
        first..first + self.ranks
    }

    pub(super) fn world_size(&self) -> usize {
        self.nodes.as_ref().map_or(1, |nodes| usize::from(nodes.count)) * self.ranks
    }
}
