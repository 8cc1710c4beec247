//! Averaging and clipping by placements.

use common::{assert_close, assert_says, jobs};
use unisono::Comm;
use unisono::train::{MeshGradients, Options, Parameter};

use super::{Role, cut, parts, random_axes, random_parameter, random_shape};
use crate::noise;

#[test]
fn the_norm_counts_each_element_once() {
    jobs([4]).variants([""]).run(async |mut comm| {
        let mut mesh = comm.mesh([("data", 2), ("tensor", 2)]).await.unwrap();
        let model = [Parameter::new("whole", [1]), Parameter::new("cut", [2]).divided("tensor", 0)];
        let mut gradients =
            MeshGradients::register(&mut mesh, &model, Options::default()).await.unwrap();
        let own = [1.0_f64, 10.0][mesh.index("tensor").unwrap()];
        gradients.hand_over(0, &[51.0]).unwrap();
        gradients.hand_over(1, &[own]).unwrap();
        let (pieces, norm) = gradients.finish_clipped(1.0).await.unwrap();
        assert_eq!(norm, 2702_f64.sqrt());
        let clipped = [51.0, own].map(|it| it * (1.0 / norm));
        assert_eq!([pieces[0].gradient[0], pieces[1].gradient[0]], clipped);
    });
}

#[test]
fn random_placements_give_one_ranks_gradients() {
    jobs([6, 8]).variants(["UNISONO_HOST={quad}"]).run(async |mut comm| {
        for seed in 0..6 {
            check_random_model(&mut comm, seed).await;
        }
    });
}

/// Each rank makes up a gradient of each whole tensor, and supplies its part of that.
async fn check_random_model(comm: &mut Comm, seed: u64) {
    let random = &mut fastrand::Rng::with_seed(seed);
    let axes = random_axes(random, comm.size());
    let shapes = Vec::from_iter((0..6).map(|_| random_shape(random)));
    let placed = shapes.iter().enumerate();
    let placed = placed.map(|(at, shape)| random_parameter(random, at.to_string(), shape, &axes));
    let (model, roles): (Vec<_>, Vec<_>) = placed.unzip();
    let mut mesh = comm.mesh(axes.clone()).await.unwrap();
    let own = parts(&mesh, &model);

    let everyone = comm.allgather_value(&own).await.unwrap();
    let options = Options::default().bucket_bytes(256);
    let mut gradients = MeshGradients::register(&mut mesh, &model, options).await.unwrap();

    for step in 0..2 {
        // Parameter 0 gets no gradient anywhere, and some ranks have none of the others.
        let supplied = |rank: usize, at: usize| {
            let whole = noise((100 * rank + 10 * at + step) as u64, shapes[at].iter().product());
            (at > 0 && !(rank + at + step).is_multiple_of(5)).then_some(whole)
        };
        let expected = Vec::from_iter(shapes.iter().enumerate().map(|(at, shape)| {
            let is_mean =
                |axis: &usize| matches!(roles[at][*axis], Role::Replicated | Role::Experts);
            let divisor: usize = (0..3).filter(is_mean).map(|axis| axes[axis].1).product();
            let mut sum = None;
            for (rank, parts) in everyone.iter().enumerate() {
                let Some(whole) = parts[at].bounds().and(supplied(rank, at)) else { continue };
                let sum = sum.get_or_insert(vec![0.0; whole.len()]);
                for index in super::indices(&parts[at], shape) {
                    sum[index] += whole[index] / divisor as f32;
                }
            }
            sum
        }));
        let norm = expected.iter().flatten().flatten().map(|it| it * it).sum::<f32>().sqrt();

        for at in (0..model.len()).filter(|&at| own[at].bounds().is_some()) {
            if let Some(whole) = supplied(comm.rank(), at) {
                gradients.add(at, &cut(&own[at], &shapes[at], &whole)).unwrap();
            }
            if (at + comm.rank()).is_multiple_of(2) {
                gradients.ready(at).unwrap();
            }
        }
        let (pieces, factor) = if step == 0 {
            (gradients.finish().await.unwrap(), 1.0)
        } else {
            let (pieces, found) = gradients.finish_clipped(0.5).await.unwrap();
            assert_close(&[found as f32], &[norm], 1e-4 * norm);
            assert_eq!(comm.allgather_value(&found).await.unwrap(), vec![found; comm.size()]);
            (pieces, (0.5 / norm).min(1.0))
        };
        let listed = (0..model.len()).filter(|&at| expected[at].is_some() && !own[at].is_empty());
        assert!(listed.eq(pieces.iter().map(|piece| piece.parameter)), "seed {seed}");
        for piece in pieces {
            let at = piece.parameter;
            let part = cut(&own[at], &shapes[at], expected[at].as_ref().unwrap());
            assert_close(piece.gradient, &Vec::from_iter(part.iter().map(|it| it * factor)), 1e-5);
        }
    }

    let mut weights = Vec::from_iter(own.iter().map(|part| vec![comm.rank() as f32; part.len()]));
    gradients.broadcast(&mut weights).await.unwrap();
    for (at, weights) in weights.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
        let first = everyone.iter().position(|parts| parts[at] == own[at]).unwrap();
        assert_eq!(*weights, vec![first as f32; weights.len()], "seed {seed}");
    }
}

#[test]
fn mistakes_with_gradients_are_named() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let mut mesh = comm.mesh([("pipeline", 2)]).await.unwrap();
        let on = |stage| [Parameter::new("weight", [2]).only_on("pipeline", [stage])];
        let options = Options::default();
        let differing = MeshGradients::<f32>::register(&mut mesh, &on(comm.rank()), options).await;
        assert_says(differing.unwrap_err(), &["OnlyOn([0])", "OnlyOn([1])"]);
        let sharded =
            MeshGradients::<f32>::register(&mut mesh, &on(0), options.sharded(true)).await;
        assert_says(sharded.unwrap_err(), &["Divide the parameters"]);

        let mut gradients = MeshGradients::register(&mut mesh, &on(0), options).await.unwrap();
        let words = ["got 3 values", "only on other ranks"][comm.rank()];
        assert_says(gradients.add(0, &[0_f32; 3]).unwrap_err(), &[words]);
        assert_says(gradients.ready(1).unwrap_err(), &["no parameter 1"]);
        assert_says(gradients.finish_clipped(0.0).await.unwrap_err(), &["above zero"]);
        assert!(gradients.finish().await.unwrap().is_empty());
    });
}
