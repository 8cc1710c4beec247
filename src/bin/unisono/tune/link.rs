//! Measuring the latency and bandwidth between hosts, for the selector's model.

use anyhow::{Context, Result};
use unisono::{Comm, Reduce};

use crate::bench::{Bench, Kind, Operation};

/// Rank 0 measures its link to so many hosts at most, which are spread over the team.
const MOST_HOSTS: usize = 4;
const LONGEST: usize = 64 << 20;

/// The rule that gives the worst latency and bandwidth found. All ranks get the same text.
pub async fn measure(comm: &mut Comm) -> Result<String> {
    let host = comm.split_by_host().await?;
    let is_first = comm.allgather_value(&(host.rank() == 0)).await?;
    host.close().await?;
    let mut far = Vec::from_iter((1..comm.size()).filter(|&rank| is_first[rank]));
    if far.is_empty() {
        // The settings send the data of a single host through a network transport.
        far.push(1);
    }
    // The seconds that a message takes, and those that a bit takes.
    let mut worst = [0.0_f64; 2];
    for &peer in far.iter().rev().step_by(far.len().div_ceil(MOST_HOSTS)) {
        let is_in_pair = [0, peer].contains(&comm.rank());
        let mut pair = Bench::new(comm.split(is_in_pair.into(), 0).await?);
        if is_in_pair {
            let found = between_two(&mut pair).await.context("measuring the link")?;
            worst = [0, 1].map(|figure| worst[figure].max(found[figure]));
        }
        pair.comm.close().await?;
        comm.allreduce(&mut worst, Reduce::Max).await?;
    }
    let [nanoseconds, bits] = [worst[0] * 1e9, 1.0 / worst[1]].map(two_digits);
    let rule = format!("link(latency={nanoseconds}ns, bandwidth={bits}bit/s)");
    Ok(rule.parse::<unisono::Rules>()?.to_string())
}

/// The bandwidth is that of both directions at once, in a message so long that neither the latency
/// nor a shaper's burst matters.
async fn between_two(pair: &mut Bench) -> Result<[f64; 2]> {
    let latency = pair.time(Operation::Pingpong, 8, Kind::Vec).await? / 2.0;
    let mut bytes = 256 << 10;
    loop {
        let seconds = pair.time(Operation::Sendrecv, bytes, Kind::Vec).await?;
        if bytes >= LONGEST
            || seconds > (20.0 * latency).max(if bytes < 4 << 20 { 0.1 } else { 0.0 })
        {
            return Ok([latency, seconds / (8 * bytes) as f64]);
        }
        bytes *= 4;
    }
}

/// Rounds to the two leading digits, as the rest is noise.
fn two_digits(value: f64) -> u64 {
    let value = (value as u64).clamp(1, 1 << 50);
    let unit = 10_u64.pow(value.ilog10().saturating_sub(1));
    (value + unit / 2) / unit * unit
}
