//! Hierarchical collectives.

use strum::IntoEnumIterator;

use crate::call::Collective::{self, *};
use crate::coll::SCRATCH;
use crate::random::Random;
use crate::select::{Algorithm, HierarchyForm, Method};
use crate::sim::case::Case;
use crate::sim::fold::Fold;
use crate::sim::hierarchy::HostOf;
use crate::sim::model::Model;

/// Hosts that are even, interleaved or uneven, and one large host among hosts of one rank. The last
/// two layouts also have sockets, and caches within those.
const LAYOUTS: [&[HostOf]; 7] = [
    &[|it| it / 4],
    &[|it| it % 3],
    &[|it| it * it % 7],
    &[|it| it.isqrt()],
    &[|it| it % 2 * it],
    &[|it| it / 7, |it| it % 2],
    &[|it| it % 2, |it| it / 8, |it| it / 3],
];

fn served() -> impl Iterator<Item = (Collective, HierarchyForm)> {
    let all = Collective::iter().flat_map(|it| HierarchyForm::iter().map(move |form| (it, form)));
    all.filter(|&(collective, form)| form.serves(collective))
}

fn case(
    collective: Collective,
    size: usize,
    count: usize,
    slice: usize,
    hierarchy: (HierarchyForm, &'static [HostOf]),
) -> Case {
    let algorithm = Algorithm { segment: slice, ..Algorithm::new(Method::Linear) };
    Case { hierarchy: Some(hierarchy), ..Case::new(collective, algorithm, size, count) }
}

#[test]
fn every_layout_gives_the_reference_result() {
    let mut random = Random::new(6);
    for ((collective, form), layout) in served().flat_map(|it| LAYOUTS.map(|layout| (it, layout))) {
        for size in [2, 3, 5, 8, 11, 16, 18, 27] {
            let most = if matches!(collective, Allreduce | Reduce | Broadcast | Alltoall) {
                40
            } else {
                16
            };
            let case = case(collective, size, 1 + random.below(most), 24, (form, layout));
            let root =
                if matches!(collective, Reduce | Broadcast) { random.below(size) } else { 0 };
            let [in_place, seed, schedule] = [(); 3].map(|()| random.number());
            let (fold, model) = (random.pick(&[Fold::Sum, Fold::Mean]), Model::erratic(0));
            Case { root, in_place, seed, schedule, fold, model, ..case }.check();
        }
    }
}

#[test]
fn a_barrier_lets_nobody_out_before_all_are_in() {
    for (layout, form) in
        LAYOUTS.into_iter().flat_map(|it| HierarchyForm::iter().map(move |form| (it, form)))
    {
        let times_in_call = case(Barrier, 22, 0, 24, (form, layout)).check().times_in_call;
        let last_in = times_in_call.iter().map(|time| time.start).max();
        assert!(times_in_call.iter().all(|time| Some(time.end) >= last_in), "{times_in_call:?}");
    }
}

#[test]
fn scratch_does_not_grow_with_the_buffers() {
    for (collective, form) in served() {
        for layout in [LAYOUTS[0], LAYOUTS[6]] {
            let outcome = case(collective, 16, 1 << 20, 512 << 10, (form, layout)).measure();
            assert!(outcome.scratch <= SCRATCH * 3 / 4, "{collective} took {}", outcome.scratch);
        }
    }
}

#[test]
fn no_byte_crosses_between_hosts_more_often_than_it_must() {
    let (hosts, width, count) = (4, 4, 96 << 10);
    for (collective, vectors) in [
        (Allreduce, 2 * (hosts - 1)),
        (Allgather, hosts * width * (hosts - 1)),
        (ReduceScatter, hosts * width * (hosts - 1)),
        (Alltoall, hosts * width * (hosts - 1) * width),
        (Broadcast, hosts - 1),
    ] {
        let case = case(
            collective,
            hosts * width,
            count,
            512 << 10,
            (HierarchyForm::MultiLeader, LAYOUTS[0]),
        );
        let traffic = case.measure().traffic;
        let crossing = traffic.iter().filter(|((from, to), _)| from / width != to / width);
        let bytes: usize = crossing.map(|(_, bytes)| bytes).sum();
        assert_eq!(bytes, vectors * count * case.width(), "{collective}");
    }
}

#[test]
fn five_hundred_and_twelve_hosts_of_eight_ranks() {
    let layout: &[HostOf] = &[|rank| rank / 8];
    for form in HierarchyForm::iter() {
        case(Allreduce, 4096, 20, 512 << 10, (form, layout)).check();
    }
    for collective in [Barrier, Reduce, Broadcast] {
        let root = if collective == Barrier { 0 } else { 1234 };
        Case {
            root,
            ..case(collective, 4096, 20, 512 << 10, (HierarchyForm::MultiLeader, layout))
        }
        .check();
    }
}

#[test]
#[ignore = "takes minutes, unless optimised"]
fn five_hundred_and_twelve_hosts_exchange_blocks() {
    for collective in [Allgather, ReduceScatter, Alltoall] {
        for form in [HierarchyForm::SingleLeader, HierarchyForm::MultiLeader] {
            case(collective, 4096, 1, 512 << 10, (form, &[|rank| rank / 8])).measure();
        }
    }
}
