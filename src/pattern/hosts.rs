//! Which ranks share a host. Hosts may differ in size, and their ranks may interleave.

use std::collections::HashMap;
use std::hash::Hash;

/// A partition of a team's ranks into hosts, or into other parts such as NUMA domains or GPU pods.
///
/// Hosts are numbered in the order of their lowest ranks. A rank's *position* is its index among
/// the ranks of its host (MPI's node-local rank).
#[derive(Debug)]
pub(crate) struct Hosts {
    members: Vec<Vec<usize>>,
    /// Each rank's host and position.
    places: Vec<(usize, usize)>,
    /// The sizes of the smallest and the largest host.
    sizes: (usize, usize),
}

impl Hosts {
    /// `names` has each rank's host, in rank order.
    pub fn new(names: impl IntoIterator<Item: Hash + Eq>) -> Hosts {
        let mut numbers = HashMap::new();
        let (mut members, mut places) = (Vec::<Vec<usize>>::new(), Vec::new());
        for (rank, name) in names.into_iter().enumerate() {
            let host = *numbers.entry(name).or_insert(members.len());
            if host == members.len() {
                members.push(Vec::new());
            }
            places.push((host, members[host].len()));
            members[host].push(rank);
        }
        let sizes = || members.iter().map(Vec::len);
        let sizes = (sizes().min().unwrap_or(0), sizes().max().unwrap_or(0));
        Hosts { members, places, sizes }
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    pub fn members(&self, host: usize) -> &[usize] {
        &self.members[host]
    }

    /// The rank's host and position.
    pub fn place(&self, rank: usize) -> (usize, usize) {
        self.places[rank]
    }

    /// The rank on `host` that exchanges data with the ranks at `position` on other hosts. On a
    /// host with fewer ranks, one rank serves several positions.
    pub fn representative(&self, host: usize, position: usize) -> usize {
        self.members[host][position % self.members[host].len()]
    }

    /// All ranks, host by host.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        self.members.iter().flatten().copied()
    }

    /// The sizes of the smallest and the largest host.
    pub fn sizes(&self) -> (usize, usize) {
        self.sizes
    }

    /// Whether all hosts have the same number of ranks.
    pub fn is_even(&self) -> bool {
        self.sizes.0 == self.sizes.1
    }
}
