//! Tests of the algorithms in the simulator. None can hang, because a deadlock is reported as a
//! failure.

mod connections;
mod detection;
mod hierarchy;
mod model;
mod pods;
mod promises;
mod results;
mod scale;

use strum::IntoEnumIterator;

use super::case::Case;
use super::model::Model;
use crate::call::Collective;
use crate::random::Random;
use crate::select::{ALL, Algorithm, Direction, Method, Network, Rules, message_algorithm};

/// Every method of every collective.
fn all_algorithms() -> impl Iterator<Item = (Collective, Method)> {
    Collective::iter().flat_map(|collective| {
        Method::all_for(collective).iter().map(move |&method| (collective, method))
    })
}

/// A case with random parameters, on a network that reorders. Most have several segments.
fn random_case(collective: Collective, method: Method, size: usize, random: &mut Random) -> Case {
    let mut case = Case::new(collective, Algorithm::new(method), size, 0);
    // Methods that give each rank a piece of a segment need longer vectors to have several.
    let is_striped =
        matches!(method, Method::Relay | Method::ScatterAllgather | Method::ScatterGather)
            || (collective, method) == (Collective::Allreduce, Method::Ring);
    let most = if size <= 16 { 7 } else { 3 };
    case.count = random.below(if is_striped { most * size } else { most } + 1);
    case.algorithm = Algorithm {
        method,
        radix: random.pick(&[2, 2, 3, 3, 4, 4, 5, 8, 20, ALL]),
        window: random.pick(&[1, 2, 3, 16, ALL]),
        direction: random.pick(&[Direction::Up, Direction::Down]),
        segment: random.pick(&[case.width(), 2 * case.width() + 1, 3 * case.width(), 1 << 20]),
    };
    case.root = random.below(size);
    let (mixed, idle) = (random.number(), random.below(size));
    case.in_place = random.pick(&[0, u64::MAX, mixed]);
    case.idle = random.pick(&[None, Some(idle)]);
    case.model = Model::erratic(random.pick(&[0, 0, 2 * case.width(), usize::MAX]));
    (case.seed, case.schedule) = (random.number(), random.number());
    case
}

/// A case with the algorithm that the selector gives it on the simulator's usual network.
fn default_case(collective: Collective, size: usize, count: usize) -> Case {
    let case = Case::new(collective, Algorithm::new(Method::Linear), size, count);
    let network = Network::new(case.link, size);
    let algorithm = message_algorithm(&Rules::default(), &case.lay_out(true).0[0], &network, 0);
    Case { algorithm, ..case }
}
