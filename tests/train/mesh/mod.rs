//! Meshes, and all that follows from placements. The reference is always one rank's arithmetic.

mod axes;
mod checkpoints;
mod experts;
mod gradients;
mod layers;
mod precision;
mod reshard;

use unisono::train::{Mesh, Parameter, Part};

/// The index in the whole tensor of each element of a part, in the order in which it is stored.
fn indices(part: &Part, shape: &[usize]) -> Vec<usize> {
    let Some(bounds) = part.bounds() else { return Vec::new() };
    bounds.iter().zip(shape).fold(vec![0], |outer, (range, len)| {
        outer.iter().flat_map(|outer| range.clone().map(move |it| outer * len + it)).collect()
    })
}

/// A part's elements of the whole tensor.
fn cut<T: Copy>(part: &Part, shape: &[usize], whole: &[T]) -> Vec<T> {
    indices(part, shape).into_iter().map(|index| whole[index]).collect()
}

fn parts(mesh: &Mesh, parameters: &[Parameter]) -> Vec<Part> {
    parameters.iter().map(|parameter| mesh.part(parameter).unwrap()).collect()
}

/// The names of the axes of a random mesh.
const AXES: [&str; 3] = ["a", "b", "c"];

/// Axes with random sizes that multiply to `ranks`, and a last one that lets them span hosts.
fn random_axes(random: &mut fastrand::Rng, mut ranks: usize) -> Vec<(&'static str, usize)> {
    let mut sizes = [1; 3];
    for factor in [2, 3, 5, 7] {
        while ranks.is_multiple_of(factor) {
            sizes[random.usize(..3)] *= factor;
            ranks /= factor;
        }
    }
    AXES.into_iter().zip(sizes).chain([("host", 1)]).collect()
}

/// A shape of up to four dimensions, which may be a scalar's or be empty.
fn random_shape(random: &mut fastrand::Rng) -> Vec<usize> {
    (0..random.usize(..5))
        .map(|_| if random.u8(..30) == 0 { 0 } else { random.usize(1..7) })
        .collect()
}

/// What a random parameter does along an axis.
#[derive(Clone, PartialEq)]
enum Role {
    Replicated,
    Divided,
    Experts,
    OnlyOn,
}

/// A parameter with random placements, and its role along each of [`AXES`].
fn random_parameter(
    random: &mut fastrand::Rng,
    name: String,
    shape: &[usize],
    axes: &[(&str, usize)],
) -> (Parameter, [Role; 3]) {
    let mut parameter = Parameter::new(name, shape);
    let (mut roles, mut order) = ([const { Role::Replicated }; 3], [0, 1, 2]);
    random.shuffle(&mut order);
    for number in order {
        let ((axis, size), dimension) = (axes[number], random.usize(..shape.len().max(1)));
        (parameter, roles[number]) = match random.u8(..6) {
            0 | 1 if !shape.is_empty() => (parameter.divided(axis, dimension), Role::Divided),
            2 if !shape.is_empty() => (parameter.experts(axis, dimension), Role::Experts),
            3 => {
                let indices = [random.usize(..size), random.usize(..size)];
                (parameter.only_on(axis, indices), Role::OnlyOn)
            }
            _ => (parameter, Role::Replicated),
        };
    }
    (parameter, roles)
}
