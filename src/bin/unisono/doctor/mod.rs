//! `unisono doctor`: what a job on this host would find and choose, and in a job, how its hosts
//! reach each other.

mod pairs;

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use unisono::{Comm, Config, Diagnosis};

use self::pairs::Survey;
use crate::topology::Topology;

/// How long a doctor waits for the others of its job, unless `UNISONO_START_TIMEOUT` is set.
const START_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(clap::Args)]
pub struct Options {
    /// The size of the team for which algorithms are shown
    #[arg(short = 'n', long, default_value_t = 4)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 16))]
    ranks: usize,
    /// Examine only this host, even if a launcher's variables make this process a rank of a job
    #[arg(long)]
    alone: bool,
}

impl Options {
    /// Fails if a job could not start, after showing everything.
    pub fn run(self) -> Result<ExitCode> {
        let Options { ranks, alone } = self;
        let topology = Topology::read().context("reading this process's CPUs")?;
        let binding = match topology.divide(ranks) {
            Some(_) => "each rank gets CPUs of its own",
            None => "ranks outnumber CPUs and take turns, which slows small calls",
        };
        let diagnosis = Diagnosis::new(ranks);
        let (layout, run) = ("layout", format!("unisono run -n {ranks}"));
        let host = format!("Host\n  {layout:<21} {topology}\n  {run:<21} {binding}\n");
        let (report, is_sound) = (format!("{host}\n{diagnosis}"), diagnosis.problems().is_empty());
        let place = Diagnosis::place_among_doctors().filter(|_| is_sound && !alone);
        // In a job, a rank that has nothing to complain of leaves the report to rank 0.
        if place.as_ref().is_none_or(|(rank, _)| *rank == 0) {
            crate::print(&report)?;
        }
        let is_sound = match place {
            Some((rank, config)) => crate::block_on(check_job(rank, config))?,
            None => is_sound,
        };
        Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Meets the job's other doctors, and returns whether all its hosts can talk.
async fn check_job(rank: usize, mut config: Config) -> Result<bool> {
    config.start_timeout.get_or_insert(START_TIMEOUT);
    let limit = config.timeout / 2;
    let mut connecting = pin!(Comm::connect(config));
    let comm = match tokio::time::timeout(Duration::from_secs(5), &mut connecting).await {
        Ok(connected) => connected,
        Err(_) => {
            eprintln!(
                "unisono: rank {rank} waits for the doctors of the other ranks; --alone skips that"
            );
            connecting.await
        }
    };
    Survey::new(comm?).run(limit).await
}
