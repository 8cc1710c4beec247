//! Timing sets of rules against each other.

use anyhow::Result;
use unisono::{Comm, Config};

use crate::bench::{Bench, Kind, Operation};

/// The candidates take turns, so that a slow period of the machine does not affect just one of
/// them.
const ROUNDS: usize = 3;
const SECONDS_A_BATCH: f64 = 0.002;

pub struct Timer {
    pub comm: Comm,
    pub config: Config,
    pub up_to: usize,
}

impl Timer {
    /// A timer for the ranks of `comm`, whose own team has the settings in `config`.
    pub async fn new(comm: Comm, config: Config, up_to: usize) -> Result<Timer> {
        let mut timer = Timer { comm, config, up_to };
        let team = timer.team_with("").await?;
        std::mem::replace(&mut timer.comm, team).close().await?;
        Ok(timer)
    }

    /// For each candidate and each size, the logarithm of the time. All ranks get the same figures.
    pub async fn compare(
        &mut self,
        candidates: &[String],
        operation: Operation,
        buffer: Kind,
        sizes: &[usize],
    ) -> Result<Vec<Vec<f64>>> {
        let mut times = vec![vec![Vec::new(); sizes.len()]; candidates.len()];
        let mut benches = Vec::new();
        for rules in candidates {
            let comm = self.team_with(rules).await?;
            benches.push(Bench { seconds_per_batch: SECONDS_A_BATCH, ..Bench::new(comm) });
        }
        for (index, &bytes) in (0..ROUNDS).flat_map(|_| sizes.iter().enumerate()) {
            for (bench, times) in benches.iter_mut().zip(&mut times) {
                times[index].push(bench.time(operation, bytes, buffer).await?);
            }
        }
        for bench in benches {
            bench.comm.close().await?;
        }
        // A time is the difference of two measurements, which noise can make negative.
        let median = |mut times: Vec<f64>| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2].max(1e-8).ln()
        };
        Ok(times.into_iter().map(|times| times.into_iter().map(median).collect()).collect())
    }

    async fn team_with(&mut self, rules: &str) -> Result<Comm> {
        let mut config = self.config.clone();
        config.algorithms = rules.parse()?;
        let (rank, size) = (self.comm.rank(), self.comm.size());
        let allgather = |bytes: Vec<u8>| self.comm.allgather_value(&bytes);
        Ok(Comm::connect_through(config, rank, size, allgather).await?)
    }
}
