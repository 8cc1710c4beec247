//! Collectives on two levels.

use strum::IntoEnumIterator;

use crate::algo::{Algorithm, Method, Rails};
use crate::call::Collective;
use crate::sim::Random;
use crate::sim::case::{Case, HostOf};
use crate::transport::SCRATCH;

/// Even, interleaved, uneven, and one crowd among loners.
const LAYOUTS: [HostOf; 5] =
    [|it| it / 4, |it| it % 3, |it| it * it % 7, |it| it.isqrt(), |it| it % 2 * it];

fn served() -> impl Iterator<Item = Collective> {
    Collective::iter().filter(|&collective| Rails::serve(collective))
}

fn case(
    collective: Collective,
    size: usize,
    count: usize,
    slice: usize,
    levels: (Rails, HostOf),
) -> Case {
    let algorithm = Algorithm { segment: slice, ..Algorithm::new(Method::Linear) };
    Case { levels: Some(levels), ..Case::new(collective, algorithm, size, count) }
}

#[test]
fn every_layout_gives_the_reference_result() {
    let mut random = Random::new(6);
    for (collective, layout) in served().flat_map(|it| LAYOUTS.map(|layout| (it, layout))) {
        for (size, rails) in (2..=18).flat_map(|size| Rails::iter().map(move |rails| (size, rails)))
        {
            let case = case(collective, size, 1 + random.below(40), 24, (rails, layout));
            let (root, in_place, schedule) = (random.below(size), random.number(), random.number());
            let has_root = matches!(collective, Collective::Reduce | Collective::Broadcast);
            Case { root: if has_root { root } else { 0 }, in_place, schedule, ..case }.check();
        }
    }
}

#[test]
fn a_barrier_lets_nobody_out_before_all_are_in() {
    for layout in LAYOUTS {
        let stays = case(Collective::Barrier, 13, 0, 24, (Rails::Leader, layout)).check().stays;
        let last_in = stays.iter().map(|stay| stay.start).max();
        assert!(stays.iter().all(|stay| Some(stay.end) >= last_in), "{stays:?}");
    }
}

#[test]
fn scratch_does_not_grow_with_the_buffers() {
    for collective in served() {
        let outcome = case(collective, 8, 4 << 20, 512 << 10, (Rails::All, LAYOUTS[0])).measure();
        assert!(outcome.scratch <= SCRATCH / 2, "{collective} took {}", outcome.scratch);
    }
}

#[test]
fn five_hundred_and_twelve_hosts_of_eight_ranks() {
    for rails in Rails::iter() {
        case(Collective::Allreduce, 4096, 20, 512 << 10, (rails, |rank| rank / 8)).check();
    }
}
