//! `unisono run`: starts the ranks of a job and sees it to its end.
//!
//! ```text
//! launcher            in the shell's process group; relays signals over a socket, the link
//! └─ supervisor       in a session of its own; passes output on, ends the job
//!    └─ rank ...      each in a process group of its own
//! ```
//!
//! There are two processes so that either can clean up when the other is killed. The separate
//! session keeps the terminal's signals from reaching a rank twice, and lets rank 0 read the
//! terminal without being its foreground process.

mod blame;
mod deaths;
mod launcher;
mod output;
mod processes;
mod rank;
mod signals;
mod supervisor;
mod trace;

use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use serde::{Deserialize, Serialize};

pub use supervisor::supervise;
use trace::Timeline;

const MAX_RANKS: u64 = 4096;
const DEFAULT_GRACE: Duration = Duration::from_secs(5);

/// A program to run as several ranks. All but `ranks` and `command` have useful defaults.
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

/// This host's part in a job on several. Each runs the same command but for `node_rank`.
#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[group(requires_all = ["count", "node_rank", "rendezvous"])]
pub struct Nodes {
    /// How many hosts the job has. They may start in any order
    #[arg(long = "nodes", value_name = "N", required = false)]
    count: u16,
    /// Which of them this is, from 0
    #[arg(long, value_name = "I", required = false)]
    node_rank: u16,
    /// Where the ranks meet: a free port on host 0
    #[arg(long, value_name = "HOST:PORT", required = false)]
    rendezvous: String,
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
    /// Runs the job to its end, reports any failure on stderr, and returns the status to exit with.
    ///
    /// Call it outside any async runtime. The process goes on catching signals afterwards.
    pub fn run(&self) -> Result<ExitCode> {
        ensure!((1..=MAX_RANKS as usize).contains(&self.ranks), "a job has 1 to {MAX_RANKS} ranks");
        ensure!(!self.command.is_empty(), "a job needs a program to run");
        if let Some(Nodes { count, node_rank, .. }) = self.nodes {
            ensure!(
                node_rank < count,
                "there is no host {node_rank} among {count}; --node-rank counts from 0"
            );
        }
        let host = self.nodes.as_ref().map(|nodes| nodes.node_rank);
        let timeline = self.trace.as_ref().map(|path| Timeline::begin(path, host)).transpose()?;
        let trace = timeline.as_ref().map(|timeline| timeline.path.clone());
        let status = block_on(launcher::launch(&Job { trace, ..self.clone() }));
        timeline.into_iter().for_each(Timeline::finish);
        status
    }

    /// The numbers of this host's ranks.
    fn local_ranks(&self) -> Range<usize> {
        let first =
            self.nodes.as_ref().map_or(0, |nodes| usize::from(nodes.node_rank) * self.ranks);
        first..first + self.ranks
    }

    fn world_size(&self) -> usize {
        self.nodes.as_ref().map_or(1, |nodes| usize::from(nodes.count)) * self.ranks
    }
}

/// One thread is enough, and it must be a lasting one: a rank dies with the thread that spawned it.
fn block_on(future: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(future)
}
