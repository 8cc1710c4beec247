//! Which ranks share a host. Hosts may differ in size, and their ranks may interleave.

use std::collections::HashMap;
use std::hash::Hash;

/// Hosts are numbered by their lowest rank. A rank's *position* is its place among its host's.
#[derive(Debug)]
pub(crate) struct Hosts {
    members: Vec<Vec<usize>>,
    /// Each rank's host and position.
    places: Vec<(usize, usize)>,
}

impl Hosts {
    /// `names` has each rank's host, in rank order.
    pub fn new(names: impl IntoIterator<Item: Hash + Eq>) -> Hosts {
        let (mut numbers, mut hosts) =
            (HashMap::new(), Hosts { members: Vec::new(), places: Vec::new() });
        for (rank, name) in names.into_iter().enumerate() {
            let host = *numbers.entry(name).or_insert(hosts.members.len());
            if host == hosts.members.len() {
                hosts.members.push(Vec::new());
            }
            hosts.places.push((host, hosts.members[host].len()));
            hosts.members[host].push(rank);
        }
        hosts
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
    pub fn carrier(&self, host: usize, position: usize) -> usize {
        self.members[host][position % self.members[host].len()]
    }

    /// The sizes of the smallest and the largest host.
    pub fn sizes(&self) -> (usize, usize) {
        let sizes = || self.members.iter().map(Vec::len);
        (sizes().min().unwrap_or(0), sizes().max().unwrap_or(0))
    }
}
