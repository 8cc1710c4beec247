//! Collectives over pods.

use strum::IntoEnumIterator;

use crate::call::Collective::{self, *};
use crate::random::Random;
use crate::select::PodAllreduce::{self, Coalesce, Replicate, Split};
use crate::select::{Algorithm, HierarchyForm, Method};
use crate::sim::case::Case;
use crate::sim::fold::Fold;
use crate::sim::hierarchy::HostOf;
use crate::sim::model::Model;

const OF_FOUR: &[HostOf] = &[|rank| rank / 4];
const LAYOUTS: [&[HostOf]; 3] = [OF_FOUR, &[|rank| rank / 2], &[|rank| rank % 3]];

fn case(
    collective: Collective,
    (size, count, chunk): (usize, usize, usize),
    form: PodAllreduce,
    layout: &'static [HostOf],
) -> Case {
    let algorithm = Algorithm { segment: chunk, ..Algorithm::new(Method::Linear) };
    let (hierarchy, pods) = (Some((HierarchyForm::MultiLeader, layout)), Some(form));
    Case { hierarchy, pods, ..Case::new(collective, algorithm, size, count) }
}

#[test]
fn even_and_uneven_pods_give_the_reference_result() {
    let mut random = Random::new(7);
    let others = Collective::iter()
        .filter(|&it| HierarchyForm::MultiLeader.serves(it))
        .map(|it| (it, Split));
    for (collective, form) in others.chain([(Allreduce, Replicate), (Allreduce, Coalesce)]) {
        for (size, layout) in [4, 7, 12].into_iter().flat_map(|it| LAYOUTS.map(|pods| (it, pods))) {
            let root = if let Reduce | Broadcast = collective { random.below(size) } else { 0 };
            let case = case(collective, (size, 1 + random.below(30), 48), form, layout);
            let [in_place, seed, schedule] = [(); 3].map(|()| random.number());
            let (fold, model) = (random.pick(&[Fold::Sum, Fold::Mean]), Model::erratic(0));
            Case { root, in_place, seed, schedule, fold, model, ..case }.check();
        }
    }
}

#[test]
fn each_form_of_allreduce_has_its_own_ranks_carry_its_own_share() {
    for (form, quarters) in [(Replicate, [4; 4]), (Split, [1; 4]), (Coalesce, [4, 0, 0, 0])] {
        let case = case(Allreduce, (8, 4096, 1536), form, OF_FOUR);
        let traffic = case.measure().traffic;
        let carried = |rank| (4..8).filter_map(|far| traffic.get(&(rank, far))).sum::<usize>();
        let quarter = case.count * case.width() / 4;
        assert_eq!([0, 1, 2, 3].map(carried), quarters.map(|it| it * quarter), "{form}");
    }
}
