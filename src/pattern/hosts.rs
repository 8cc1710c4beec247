//! Which ranks share a host. Hosts may differ in size, and their ranks may interleave.

use std::collections::HashMap;
use std::hash::Hash;

/// Hosts are numbered by their lowest rank. A rank's *position* is its place among its host's.
#[derive(Debug)]
pub(crate) struct Hosts {
    members: Vec<Vec<usize>>,
    /// Each rank's host and position.
    places: Vec<(usize, usize)>,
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

    /// The rank that speaks for `position` on `host`. On a small host one speaks for several.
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

    pub fn is_even(&self) -> bool {
        self.sizes.0 == self.sizes.1
    }
}
