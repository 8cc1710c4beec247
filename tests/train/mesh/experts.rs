//! Routing rows to experts, and a mixture that learns as on one rank.

use common::{assert_close, assert_says, jobs};
use unisono::train::{MeshGradients, Options, Parameter, Routing};
use unisono::{Comm, Result};

use super::{cut, parts};
use crate::noise;

#[test]
fn random_rows_reach_their_experts_in_order_and_come_back() {
    jobs([1, 3, 4]).variants(["UNISONO_HOST={pair}"]).run(async |mut comm| {
        for seed in 0..20 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let (experts, width) = (random.usize(1..8), random.usize(..4));
            let all = Vec::from_iter((0..comm.size()).map(|_| {
                Vec::from_iter((0..random.usize(..3) * 4).map(|_| random.usize(..experts)))
            }));
            let choices = &all[comm.rank()];
            let row = |rank: usize, row: usize| (0..width).map(move |column| [rank, row, column]);
            let rows = Vec::from_iter((0..choices.len()).flat_map(|it| row(comm.rank(), it)));
            let routing = Routing::new(&mut comm, experts, choices).await.unwrap();
            let served = routing.dispatch(&mut comm, &rows, width).await.unwrap();

            let mut expected = Vec::new();
            for (expert, &count) in routing.experts().zip(routing.counts()) {
                assert_eq!(count, all.concat().iter().filter(|&&it| it == expert).count());
                for (rank, choices) in all.iter().enumerate() {
                    let chosen = (0..choices.len()).filter(|&it| choices[it] == expert);
                    expected.extend(chosen.flat_map(|it| row(rank, it)));
                }
            }
            assert_eq!(served, expected, "seed {seed}");
            assert_eq!(routing.combine(&mut comm, &served, width).await.unwrap(), rows);
        }
    });
}

#[test]
fn mistakes_in_routing_are_named() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let rank = comm.rank();
        let beyond = Routing::new(&mut comm, 3, &[3 * rank]).await;
        assert_says(beyond.unwrap_err(), &["on rank 1", "no expert 3"]);
        let differing = Routing::new(&mut comm, 3 + rank, &[]).await;
        assert_says(differing.unwrap_err(), &["3 experts", "4 experts"]);
        let routing = Routing::new(&mut comm, 2, &[0, 1]).await.unwrap();
        let short = routing.dispatch(&mut comm, &[0; 3], 2).await;
        assert_says(short.unwrap_err(), &["got 3 values", "2 rows of 2"]);
        let crossed = match rank {
            0 => routing.dispatch(&mut comm, &[0; 2], 1).await,
            _ => routing.combine(&mut comm, &[0; 2], 1).await,
        };
        assert_says(crossed.unwrap_err(), &["Routing::dispatch", "Routing::combine"]);
    });
}

const EXPERTS: usize = 5;
const TOKENS: usize = 12;

/// A token `x` gives `h = s x`, which goes to two experts, whose outputs `w h` are added up. The loss
/// is half the mean of `(y - 1)²`. No token chooses expert 0, which is all that the first of three or
/// more ranks has. Each step also decays the weights that have a gradient.
fn choices(token: usize) -> [usize; 2] {
    [1 + token % 3, 4]
}

fn update(weights: &mut [f32], gradient: &[f32]) {
    weights.iter_mut().zip(gradient).for_each(|(weight, it)| *weight = 0.99 * *weight - 0.5 * it);
}

fn train_on_one_rank() -> [Vec<f32>; 2] {
    let [mut scale, mut experts] = [vec![0.5], noise(1, EXPERTS)];
    for _ in 0..10 {
        let (mut of_scale, mut of_experts) = (0.0, [0.0; EXPERTS]);
        for (token, x) in noise(2, TOKENS).into_iter().enumerate() {
            let sum: f32 = choices(token).map(|it| experts[it]).iter().sum();
            let slope = (sum * scale[0] * x - 1.0) / TOKENS as f32;
            of_scale += slope * sum * x;
            choices(token).into_iter().for_each(|it| of_experts[it] += slope * scale[0] * x);
        }
        update(&mut scale, &[of_scale]);
        update(&mut experts, &of_experts);
    }
    [scale, experts]
}

async fn train_on_a_mesh(comm: &mut Comm, data: usize) -> Result<()> {
    let mut mesh = comm.mesh([("data", data), ("expert", comm.size() / data)]).await?;
    let model = [Parameter::new("s", []), Parameter::new("w", [EXPERTS]).experts("expert", 0)];
    let mut gradients = MeshGradients::register(&mut mesh, &model, Options::default()).await?;
    let own = parts(&mesh, &model).remove(1);
    let mut weights = [vec![0.5], cut(&own, &[EXPERTS], &noise(1, EXPERTS))];
    let tokens = Vec::from_iter((comm.rank()..TOKENS).step_by(comm.size()));
    let inputs = Vec::from_iter(tokens.iter().flat_map(|&it| [noise(2, TOKENS)[it]; 2]));
    let chosen = Vec::from_iter(tokens.iter().flat_map(|&it| choices(it)));
    let team = mesh.team("expert")?;
    for _ in 0..10 {
        let routing = Routing::new(team, EXPERTS, &chosen).await?;
        assert_eq!(own.bounds().unwrap(), [routing.experts()]);
        let counts = routing.counts().iter().enumerate();
        let served_by = Vec::from_iter(counts.flat_map(|(expert, &count)| vec![expert; count]));
        let apply = |rows: &[f32]| {
            Vec::from_iter(rows.iter().zip(&served_by).map(|(row, &it)| row * weights[1][it]))
        };

        let hidden = Vec::from_iter(inputs.iter().map(|x| weights[0][0] * x));
        let served = routing.dispatch(team, &hidden, 1).await?;
        let outputs = routing.combine(team, &apply(&served), 1).await?;
        let slopes =
            outputs.chunks(2).flat_map(|it| [(it[0] + it[1] - 1.0) / tokens.len() as f32; 2]);
        let slopes = routing.dispatch(team, &Vec::from_iter(slopes), 1).await?;
        for (row, &expert) in served_by.iter().enumerate() {
            gradients.in_place(1)?[expert] += slopes[row] * served[row];
        }
        let slopes = routing.combine(team, &apply(&slopes), 1).await?;
        gradients.add(0, &[slopes.iter().zip(&inputs).map(|(slope, x)| slope * x).sum()])?;
        for piece in gradients.finish().await? {
            update(&mut weights[piece.parameter], piece.gradient);
        }
    }
    let [scale, experts] = train_on_one_rank();
    assert_close(&weights.concat(), &[scale, cut(&own, &[EXPERTS], &experts)].concat(), 1e-5);
    Ok(())
}

#[test]
fn a_mixture_learns_as_on_one_rank_also_where_an_expert_gets_no_token() {
    jobs([6]).variants([""]).run(async |mut comm| {
        for data in [1, 2, 3] {
            train_on_a_mesh(&mut comm, data).await.unwrap();
        }
    });
}
