//! With how many peers a rank of a very large team exchanges data, under the selector's own choice.

use std::collections::HashSet;

use crate::call::Collective::{self, *};
use crate::fault::neighbours;
use crate::select::{
    Algorithm, Division, Implementation, Interface, Link, Query, Rules, Topology, select,
};
use crate::sim::case::Case;
use crate::sim::hierarchy::HostOf;

const SIZE: usize = 4096;
const K: usize = 1 << 10;

/// Runs the `calls`, each with its bytes, on hosts of one rank or of eight. Checks the most peers that
/// any rank has had, together with those that it is connected with from the start.
fn assert_logarithmic(calls: &[(Collective, usize)], link: Link, width: usize) {
    let layout: &[HostOf] = &[|rank| rank / 8];
    let division = Division { parts: SIZE / width, smallest: width, largest: width };
    let division = Some(division).filter(|_| width > 1);
    let topology = Topology { size: SIZE, division, link, ..Topology::default() };
    let first_peers =
        |rank: usize| neighbours(rank, SIZE).chain(rank + 1..(rank / width + 1) * width);
    let mut pairs = Vec::from_iter((0..SIZE).flat_map(|a| first_peers(a).map(move |b| (a, b))));
    for &(collective, bytes) in calls {
        let case = Case { link, ..Case::new(collective, Algorithm::default(), SIZE, 0) };
        let count = bytes / case.width() / if collective == Allgather { SIZE } else { 1 };
        let case = match select(&Rules::default(), &Query::new(collective, bytes), &topology) {
            Implementation::Messages(algorithm) => Case { algorithm, count, ..case },
            Implementation::Hierarchy(form, _) => {
                Case { hierarchy: Some((form, layout)), count, ..case }
            }
            other => panic!("{other} was chosen between hosts"),
        };
        pairs.extend(case.measure().traffic.into_keys());
    }
    let mut peers = vec![HashSet::new(); SIZE];
    for (a, b) in pairs {
        peers[a].insert(b);
        peers[b].insert(a);
    }
    let most = peers.iter().map(HashSet::len).max().unwrap();
    println!("figures: {calls:?} on hosts of {width}, {link}: {most} peers");
    assert!(most <= 5 * SIZE.ilog2() as usize);
}

#[test]
fn a_short_allreduce_needs_few_connections() {
    let rdma = Interface::Rdma(100_000).link();
    for (link, width) in [(Link::UNKNOWN, 1), (Link::UNKNOWN, 8), (rdma, 1)] {
        assert_logarithmic(&[(Allreduce, 48)], link, width);
    }
}

#[test]
fn a_long_allreduce_needs_few_connections() {
    for width in [1, 8] {
        assert_logarithmic(&[(Allreduce, 768 * K)], Link::UNKNOWN, width);
    }
}

/// Besides the agreement, `grow` is made of these.
#[test]
fn the_collectives_of_growing_need_few_connections() {
    assert_logarithmic(&[(Allgather, 2 * SIZE), (Broadcast, K)], Link::UNKNOWN, 1);
}
