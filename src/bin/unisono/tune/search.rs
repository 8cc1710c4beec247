//! Which rules to try, and how to choose from their times. The first candidate is always the
//! defaults.

use anyhow::Result;
use unisono::Rules;

use super::timing::Timer;
use crate::bench::{Kind, Operation};
use unisono::internal::show_size;

const K: usize = 1 << 10;

/// By how much a rule must beat the defaults, as the logarithm of the ratio. Less may be noise.
const MARGIN: f64 = 0.08;

/// The algorithms to try between hosts. Those that a collective does not have are skipped.
const ALGORITHMS: [&str; 15] = [
    "hierarchy",
    "hierarchy_leader",
    "hierarchy_spread",
    "knomial(radix=2)",
    "knomial(radix=4)",
    "knomial(radix=8)",
    "scatter_allgather(radix=2)",
    "scatter_allgather(radix=4)",
    "scatter_allgather",
    "scatter_gather(radix=4)",
    "scatter_gather",
    "relay(segment=64K)",
    "bruck(radix=2)",
    "bruck(radix=4)",
    "pairwise",
];

/// Searches the three sizes of the shared-memory backend. The result is at most one rule.
pub async fn thresholds(
    timer: &mut Timer,
    operation: Operation,
    scope: &str,
) -> Result<Vec<String>> {
    let rule = |parameters: &str| format!("{operation},{scope} = shared_memory({parameters})");
    let mut found = Vec::new();
    for (name, buffer, sizes) in [
        ("slices", Kind::Vec, sizes(256, 2, timer.up_to.min(256 * K))),
        ("in_place", Kind::Shared, sizes(64 * K, 2, timer.up_to)),
    ] {
        let candidates =
            [String::new(), rule(&format!("{name}=1024G")), rule(&format!("{name}=0"))];
        if parses(&candidates[1]) && !sizes.is_empty() {
            let times = timer.compare(&candidates, operation, buffer, &sizes).await?;
            let start = |index| sizes.get(index).copied().unwrap_or(2 * sizes[sizes.len() - 1]);
            let switch = crossover(&times[0], &times[1], &times[2]);
            found.extend(switch.map(|index| format!("{name}={}", show_size(start(index)))));
        }
    }
    let segments =
        sizes(16 * K, 2, 512 * K).into_iter().map(|it| format!("segment={}", show_size(it)));
    let segments: Vec<_> = segments.collect();
    let lengths = sizes(256 * K, 16, timer.up_to);
    if parses(&rule(&segments[0])) && !lengths.is_empty() {
        let candidates = [String::new()].into_iter().chain(segments.iter().map(|it| rule(it)));
        let times =
            timer.compare(&Vec::from_iter(candidates), operation, Kind::Vec, &lengths).await?;
        let means = times.iter().map(|times| times.iter().sum::<f64>() / times.len() as f64);
        found.extend(winner(means).map(|index| segments[index - 1].clone()));
    }
    Ok(Vec::from_iter((!found.is_empty()).then(|| rule(&found.join(", ")))))
}

/// A rule for each run of sizes at which one algorithm beats the defaults.
pub async fn algorithms(
    timer: &mut Timer,
    operation: Operation,
    scope: &str,
) -> Result<Vec<String>> {
    // The rule is limited to the team's size, so it does not apply to the hierarchy's leader
    // groups.
    let rule = |limit: &str, algorithm: &str| format!("{operation},{limit}{scope} = {algorithm}");
    let (sizes, collective) = (sizes(256, 4, timer.up_to), operation.to_string().parse()?);
    let selections = |rules: Rules| {
        Vec::from_iter(sizes.iter().map(|&bytes| timer.comm.selection(&rules, collective, bytes)))
    };
    // A rule that the selector answers as it does by default could win only through noise.
    let defaults = selections(Rules::default());
    let differs = |name: &&str| rule("", name).parse().is_ok_and(|it| selections(it) != defaults);
    let names: Vec<_> = ALGORITHMS.into_iter().filter(differs).collect();
    let candidates = [String::new()].into_iter().chain(names.iter().map(|name| rule("", name)));
    let times = timer.compare(&Vec::from_iter(candidates), operation, Kind::Vec, &sizes).await?;
    let winners =
        sizes.iter().enumerate().map(|(at, &bytes)| (bytes, winner(times.iter().map(|it| it[at]))));
    let winners: Vec<_> = winners.collect();
    let rules = winners.chunk_by(|a, b| a.1 == b.1).filter_map(|run| {
        let [start, end] = [run[0].0 / 2, run[run.len() - 1].0 * 2].map(show_size);
        Some(rule(&format!("bytes={start}..{end},"), names[run[0].1? - 1]))
    });
    Ok(rules.collect())
}

fn parses(rule: &str) -> bool {
    rule.parse::<Rules>().is_ok()
}

fn sizes(first: usize, factor: usize, last: usize) -> Vec<usize> {
    let all = std::iter::successors(Some(first), |size| size.checked_mul(factor));
    all.take_while(|&size| size <= last).collect()
}

/// The index of the fastest candidate, unless it beats the defaults by no more than noise.
fn winner(times: impl Iterator<Item = f64>) -> Option<usize> {
    let times: Vec<_> = times.collect();
    let best = (0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b]))?;
    (times[best] < times[0] - MARGIN).then_some(best)
}

/// The index from which `above` should take over from `below`, if that beats the defaults.
fn crossover(defaults: &[f64], below: &[f64], above: &[f64]) -> Option<usize> {
    let total = |index: usize| below[..index].iter().chain(&above[index..]).sum::<f64>();
    let best = (0..=below.len()).min_by(|&a, &b| total(a).total_cmp(&total(b)))?;
    let noise = MARGIN * (defaults.len() as f64).sqrt();
    (total(best) < defaults.iter().sum::<f64>() - noise).then_some(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threshold_moves_only_for_a_clear_gain() {
        let (below, above) = ([1.0, 2.0, 3.0, 4.0], [2.0, 2.5, 2.6, 3.0]);
        assert_eq!(crossover(&[1.0, 2.0, 3.0, 3.0], &below, &above), Some(2));
        assert_eq!(crossover(&[1.0, 2.05, 2.65, 3.0], &below, &above), None);
        assert_eq!(crossover(&above, &[0.0; 4], &above), Some(4));
    }

    #[test]
    fn a_winner_must_beat_the_defaults_by_more_than_noise() {
        assert_eq!(winner([1.0, 0.9, 0.5, 0.7].into_iter()), Some(2));
        assert_eq!(winner([1.0, 0.95, 2.0].into_iter()), None);
    }
}
