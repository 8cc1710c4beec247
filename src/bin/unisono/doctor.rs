//! `unisono doctor`: what a job on this host would find and choose.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use unisono::Diagnosis;

use crate::topology::Topology;

#[derive(clap::Args)]
pub struct Options {
    /// The size of the team for which algorithms are shown
    #[arg(short = 'n', long, default_value_t = 4)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 16))]
    ranks: usize,
}

impl Options {
    /// Fails if a job could not start, after showing everything.
    pub fn run(self) -> Result<ExitCode> {
        let Options { ranks } = self;
        let topology = Topology::read().context("reading this process's CPUs")?;
        let binding = match topology.divide(ranks) {
            Some(_) => "each rank gets CPUs of its own",
            None => "ranks outnumber CPUs and take turns, which slows small calls",
        };
        let diagnosis = Diagnosis::new(ranks);
        let (layout, run) = ("layout", format!("unisono run -n {ranks}"));
        let host = format!("Host\n  {layout:<21} {topology}\n  {run:<21} {binding}\n");
        crate::print(&format!("{host}\n{diagnosis}"))?;
        Ok(if diagnosis.problems().is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
