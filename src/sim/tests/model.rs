//! The selector's model of the network against virtual time, and what its choices achieve.

use std::time::Duration;

use strum::IntoEnumIterator;

use crate::call::Collective::{self, *};
use crate::select::{
    Algorithm, Division, Implementation, Interface, Link, Network, Query, Rules, Topology,
    candidates, select,
};
use crate::sim::case::Case;
use crate::sim::hierarchy::HostOf;
use crate::sim::model::Model;

const K: usize = 1 << 10;
const M: usize = 1 << 20;

/// A link of so many Gbit/s, with a one-way delay of so many microseconds.
fn shaped(gigabits: u64, delay: u64) -> Link {
    let latency = Duration::from_micros(delay);
    Link { latency, bandwidth: gigabits * 1_000_000_000, ..Link::UNKNOWN }
}

/// A call of about `bytes` on a simulated `link`, with a host for each rank.
fn call(collective: Collective, size: usize, bytes: usize, link: Link) -> Case {
    let case = Case::new(collective, Algorithm::default(), size, 0);
    let is_vector = matches!(collective, Allreduce | Broadcast | Reduce | Scan);
    let count = bytes / case.width() / if is_vector { 1 } else { size };
    Case { count: count.max(1), model: Model::of(link), ..case }
}

fn seconds(case: Case) -> f64 {
    case.measure().time() as f64 / 1e9
}

/// The seconds that the default for a veth takes, when the `link` behind that is in fact another.
fn untuned(
    collective: Collective,
    (hosts, width): (usize, usize),
    bytes: usize,
    link: Link,
) -> f64 {
    const LAYOUTS: [&[HostOf]; 4] = [&[|it| it], &[|it| it / 2], &[|it| it / 3], &[|it| it / 4]];
    let (size, layout) = (hosts * width, LAYOUTS[width - 1]);
    let division = Some(Division { parts: hosts, smallest: width, largest: width });
    let division = division.filter(|_| width > 1);
    let topology = Topology { size, division, link: Link::UNKNOWN, ..Topology::default() };
    let case = Case { link: Link::UNKNOWN, ..call(collective, size, bytes, link) };
    let case = Case { model: Model { host_of: layout[0], ..case.model }, ..case };
    seconds(match select(&Rules::default(), &Query::new(collective, bytes), &topology) {
        Implementation::Messages(algorithm) => Case { algorithm, ..case },
        Implementation::Hierarchy(form, _) => Case { hierarchy: Some((form, layout)), ..case },
        other => panic!("{other} was chosen between hosts"),
    })
}

#[test]
fn the_model_predicts_virtual_time_and_its_choice_is_close_to_the_best() {
    let links = [Interface::Rdma(100_000).link(), shaped(1, 40), shaped(5, 2000)];
    let collectives =
        [Allreduce, Broadcast, Reduce, Scan, Allgather, ReduceScatter, Alltoall, Gather];
    let mut failures = Vec::new();
    for (collective, link) in collectives.into_iter().flat_map(|it| links.map(|link| (it, link))) {
        for (size, bytes) in [(3, 256), (3, M), (8, 256), (8, 32 * K), (8, 2 * M), (13, 256 * K)] {
            let (query, network) = (Query::new(collective, bytes), Network::new(link, size));
            let case = call(collective, size, bytes, link);
            let time = |algorithm| seconds(Case { algorithm, ..case });
            let topology = Topology { size, link, ..Topology::default() };
            let Implementation::Messages(chosen) = select(&Rules::default(), &query, &topology)
            else {
                panic!("{collective} has no message algorithm")
            };
            let (simulated, predicted) =
                (time(chosen), network.predict(collective, chosen, bytes).seconds);
            let best = candidates(&query, &network).map(time).fold(f64::MAX, f64::min);
            if !(0.67..1.75).contains(&(predicted / simulated)) || simulated > 1.25 * best {
                failures.push(format!(
                    "{collective}={chosen} of {bytes} bytes among {size} on {link}: \
                     predicted {predicted:.6}, simulated {simulated:.6}, best {best:.6}"
                ));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_short_allreduce_of_up_to_eight_hosts_takes_one_delay_without_tuning() {
    for layout in (2..=8).flat_map(|hosts| (1..=4).map(move |width| (hosts, width))) {
        for (collective, bytes) in [(Barrier, 0), (Allreduce, 12), (Allreduce, 8 * K)] {
            let time = untuned(collective, layout, bytes, shaped(1, 2000));
            assert!(time < 1.35 * 2e-3, "{collective} of {bytes} bytes on {layout:?}: {time}");
        }
    }
}

#[test]
fn long_calls_fill_the_link_without_tuning() {
    let (bytes, mut failures) = (48 * M, Vec::new());
    for link in [shaped(1, 50), shaped(5, 50), shaped(1, 500)] {
        for layout @ (hosts, width) in [(2, 1), (4, 1), (7, 1), (2, 4), (3, 3), (4, 4), (8, 2)] {
            let share = (hosts - 1) as f64 / hosts as f64;
            for (collective, vectors) in [
                (Allreduce, 2.0 * share),
                (ReduceScatter, share),
                (Allgather, share),
                (Alltoall, share * width as f64),
                (Broadcast, 1.0),
                (Reduce, 1.0),
            ] {
                let least = vectors * bytes as f64 * 8.0 / link.bandwidth as f64;
                let used = least / untuned(collective, layout, bytes, link);
                if !(if collective == Allreduce { 0.95 } else { 0.85 }..=1.001).contains(&used) {
                    failures.push(format!("{collective} on {layout:?} uses {used:.2} of {link}"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_model_counts_the_peers_that_a_default_has() {
    let links = [Link::LOOPBACK, Link::UNKNOWN, Interface::WirelessOrTunnel.link()];
    let has_few = |it: &Collective| it.folds() || matches!(it, Barrier | Broadcast | Allgather);
    for collective in Collective::iter().filter(has_few) {
        for (link, bytes) in links.into_iter().flat_map(|it| [(it, 64), (it, 64 * M)]) {
            let (size, query) = (101, Query::new(collective, bytes));
            let topology = Topology { size, link, ..Topology::default() };
            let Implementation::Messages(algorithm) = select(&Rules::default(), &query, &topology)
            else {
                panic!("{collective} has no message algorithm")
            };
            let traffic = Case::new(collective, algorithm, size, 1).measure().traffic;
            let talk = |a, b| traffic.contains_key(&(a, b)) || traffic.contains_key(&(b, a));
            let peers = |rank| (0..size).filter(|&peer| talk(rank, peer)).count();
            assert!((0..size).all(|rank| peers(rank) <= 31), "{collective}={algorithm}");
        }
    }
}
