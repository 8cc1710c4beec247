//! How long a job takes from the start of `unisono run` until every rank has a first sum.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use unisono::{Comm, Config, Reduce};

/// Ranks, and the hosts that they act as.
const LAYOUTS: [(usize, usize); 5] = [(8, 1), (64, 1), (256, 1), (64, 8), (256, 32)];
const RUNS: usize = 7;

/// A clock that all processes share, unlike `Instant`, which cannot be printed.
fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().expect("it is not negative")
}

fn main() -> Result<()> {
    if unisono::launcher().is_some() {
        return futures::executor::block_on(run_rank());
    }
    println!("ranks  hosts     median    slowest");
    for (ranks, hosts) in LAYOUTS {
        let mut times = (0..RUNS).map(|_| time(ranks, hosts)).collect::<Result<Vec<_>>>()?;
        times.sort();
        println!("{ranks:5} {hosts:6} {:10.0?} {:10.0?}", times[RUNS / 2], times[RUNS - 1]);
    }
    Ok(())
}

fn time(ranks: usize, hosts: usize) -> Result<Duration> {
    let start = now();
    let output = Command::new(env!("CARGO_BIN_EXE_unisono"))
        .args(["run", "-n", &ranks.to_string(), "--"])
        .arg(std::env::current_exe()?)
        .env("RANKS_PER_HOST", (ranks / hosts).to_string())
        .output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let ready = String::from_utf8(output.stdout)?.lines().map(str::parse).collect::<Vec<_>>();
    let last = ready.into_iter().try_fold(0, |last, nanos| nanos.map(|it: u64| it.max(last)))?;
    Ok(Duration::from_nanos(last) - start)
}

async fn run_rank() -> Result<()> {
    let number = |name| anyhow::Ok(std::env::var(name)?.parse::<usize>()?);
    let mut config = Config::from_env()?;
    config.host = Some((number("RANK")? / number("RANKS_PER_HOST")?).to_string());
    let mut comm = Comm::connect(config).await?;
    let sum = comm.allreduce(vec![1], Reduce::Sum).await?;
    println!("{}", now().as_nanos());
    ensure!(sum == [comm.size()], "the sum is wrong");
    // The barrier keeps a rank's exit from competing for the CPUs with another rank's start.
    comm.barrier().await?;
    Ok(comm.close().await?)
}
