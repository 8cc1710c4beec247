//! The layout of the CPUs that this process may use, and their division among ranks.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::{fmt, io};

use unisono::internal::Cpu;

// Indices into `Cpu::domains`.
const PACKAGE: usize = 0;
const NODE: usize = 1;
const LEVEL_3_CACHE: usize = 2;
const CORE: usize = 4;

/// The CPUs that this process may use, sorted so that CPUs which share a core or a cache are adjacent.
#[derive(Debug)]
pub struct Topology {
    cpus: Vec<Cpu>,
}

/// CPUs that go to one rank together: a core, or a single CPU when cores are too few.
type Unit<'a> = &'a [Cpu];

impl Topology {
    /// Reads the layout of the CPUs in this thread's affinity mask.
    pub fn read() -> io::Result<Self> {
        Ok(Self::new(crate::os::processes::allowed_cpus()?.map(Cpu::new)))
    }

    fn new(cpus: impl Iterator<Item = Cpu>) -> Self {
        let mut cpus: Vec<_> = cpus.collect();
        cpus.sort();
        Self { cpus }
    }

    /// Gives each rank CPUs of its own, or `None` if there are more ranks than CPUs.
    pub fn divide(&self, ranks: usize) -> Option<Vec<Vec<usize>>> {
        let mut units: Vec<Unit> = self.cpus.chunk_by(|a, b| a.domains == b.domains).collect();
        if ranks > units.len() {
            units = self.cpus.chunks(1).collect();
        }
        (1..=units.len()).contains(&ranks).then(|| divide(&units, ranks, PACKAGE))
    }

    fn count(&self, level: usize) -> usize {
        self.cpus.iter().filter_map(|cpu| cpu.domains[level]).collect::<BTreeSet<_>>().len()
    }
}

/// Divides the units among the ranks. Each rank stays within one domain of `level`, such as a package,
/// if the shares are then fair enough. Otherwise the units are cut into even runs.
fn divide(units: &[Unit], ranks: usize, level: usize) -> Vec<Vec<usize>> {
    if level <= CORE {
        let domains: Vec<_> =
            units.chunk_by(|a, b| a[0].domains[level] == b[0].domains[level]).collect();
        if let Some(counts) = apportion(&domains, ranks) {
            let parts = domains.into_iter().zip(counts);
            return parts.flat_map(|(domain, ranks)| divide(domain, ranks, level + 1)).collect();
        }
    }
    let start = |rank| rank * units.len() / ranks;
    let ids = |share: &[Unit]| share.iter().copied().flatten().map(|cpu| cpu.id).collect();
    (0..ranks).map(|rank| ids(&units[start(rank)..start(rank + 1)])).collect()
}

/// How many ranks each domain takes. `None` if that leaves a domain idle, or a rank with less than
/// two thirds of an even share: the slowest rank sets the pace of a job.
fn apportion(domains: &[&[Unit]], ranks: usize) -> Option<Vec<usize>> {
    let mut counts = vec![0; domains.len()];
    for _ in 0..ranks {
        let room =
            |&index: &usize| (domains[index].len() / (counts[index] + 1), Reverse(counts[index]));
        let roomiest = (0..domains.len()).rev().max_by_key(room)?;
        counts[roomiest] += 1;
    }
    let even = domains.iter().map(|domain| domain.len()).sum::<usize>() / ranks;
    let mut shares =
        domains.iter().zip(&counts).map(|(domain, &count)| domain.len().checked_div(count));
    shares.all(|share| share.is_some_and(|share| 3 * share >= 2 * even)).then_some(counts)
}

impl fmt::Display for Topology {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            (self.cpus.len(), "CPU"),
            (self.count(CORE), "core"),
            (self.count(LEVEL_3_CACHE), "L3 cache"),
            (self.count(NODE), "NUMA node"),
            (self.count(PACKAGE), "package"),
        ];
        let parts = counts
            .into_iter()
            .filter(|&(count, _)| count > 0)
            .map(|(count, name)| format!("{count} {name}{}", if count == 1 { "" } else { "s" }));
        formatter.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Numbered as many servers are: packages alternate, and second siblings come last.
    fn machine(packages: usize, cores: usize, threads: usize) -> Topology {
        Topology::new((0..cores * threads).map(|id| {
            let (core, package) = (id % cores, id % packages);
            Cpu { domains: [package, package, package, core, core].map(Some), id }
        }))
    }

    #[test]
    fn siblings_and_packages_stay_together() {
        let machine = machine(2, 4, 2);
        assert_eq!(machine.divide(2).unwrap(), [[0, 4, 2, 6], [1, 5, 3, 7]]);
        assert_eq!(machine.divide(4).unwrap(), [[0, 4], [2, 6], [1, 5], [3, 7]]);
    }

    #[test]
    fn an_odd_rank_does_not_straddle_packages() {
        assert_eq!(machine(2, 8, 1).divide(3).unwrap(), [&[0, 2][..], &[4, 6], &[1, 3, 5, 7]]);
    }

    #[test]
    fn a_lopsided_mask_is_cut_evenly() {
        let mut machine = machine(2, 14, 1);
        machine.cpus.drain(..6);
        assert_eq!(machine.divide(2).unwrap(), [[12, 1, 3, 5], [7, 9, 11, 13]]);
    }

    #[test]
    fn siblings_part_only_when_cores_run_out() {
        assert_eq!(machine(1, 2, 2).divide(3).unwrap(), [&[0][..], &[2], &[1, 3]]);
        assert_eq!(machine(1, 2, 2).divide(5), None);
    }

    #[test]
    fn every_cpu_goes_to_exactly_one_rank() {
        for (packages, cores, threads, masked) in [(1, 7, 1, 0), (2, 12, 2, 5), (4, 16, 4, 9)] {
            let mut machine = machine(packages, cores, threads);
            machine.cpus.drain(..masked);
            let all: Vec<_> = machine.cpus.iter().map(|cpu| cpu.id).collect();
            for ranks in 1..=all.len() {
                let shares = machine.divide(ranks).unwrap();
                assert_eq!(shares.iter().filter(|share| !share.is_empty()).count(), ranks);
                assert_eq!(shares.concat(), all);
            }
        }
    }

    #[test]
    fn the_summary_counts_each_level() {
        let summary = machine(1, 4, 2).to_string();
        assert_eq!(summary, "8 CPUs, 4 cores, 1 L3 cache, 1 NUMA node, 1 package");
    }
}
