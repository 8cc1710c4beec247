//! Sharded parameters and pipelines, alone and with the other axes, against one rank.

use std::collections::HashMap;

use common::{assert_close, assert_says, jobs};
use unisono::train::{
    Activation, Compression, Mesh, MeshGradients, Options, Parameter, Pipeline, ShardedLayers,
    Stage,
};
use unisono::{Comm, Error, Reduce, Result};

use super::{cut, parts};
use crate::noise;

const WIDTH: usize = 5;
/// The matrix of each layer. The last layer's is tied to the first's.
const LAYERS: [usize; 4] = [0, 1, 2, 0];
const SAMPLES: usize = 12;
const STEPS: usize = 3;
const LIMIT: f32 = 0.5;

/// A layer is `tanh(Wx)`. These two functions take some `rows` of the matrix, and give those outputs,
/// or those rows' terms of the input's gradient.
fn forward(rows: &[f32], input: &[f32]) -> Vec<f32> {
    rows.chunks(WIDTH)
        .map(|row| row.iter().zip(input).map(|(w, x)| w * x).sum::<f32>().tanh())
        .collect()
}

fn backward(rows: &[f32], input: &[f32], gradient: &[f32], sums: &mut [f32]) -> Vec<f32> {
    let mut terms = vec![0.0; WIDTH];
    for (row, (output, gradient)) in forward(rows, input).iter().zip(gradient).enumerate() {
        let slope = gradient * (1.0 - output * output);
        for column in 0..WIDTH {
            sums[row * WIDTH + column] += slope * input[column];
            terms[column] += slope * rows[row * WIDTH + column];
        }
    }
    terms
}

fn first_weights() -> Vec<Vec<f32>> {
    Vec::from_iter((0..3).map(|matrix| noise(matrix, WIDTH * WIDTH)))
}

fn sample(number: usize) -> Vec<f32> {
    noise(100 + number as u64, WIDTH)
}

/// The loss is half the mean square of the last output. Gives the weights, and each step's norm.
fn train_on_one_rank() -> (Vec<Vec<f32>>, Vec<f32>) {
    let mut weights = first_weights();
    let norms = Vec::from_iter((0..STEPS).map(|_| {
        let mut sums = vec![vec![0.0; WIDTH * WIDTH]; 3];
        for number in 0..SAMPLES {
            let mut inputs = vec![sample(number)];
            LAYERS
                .iter()
                .for_each(|&it| inputs.push(forward(&weights[it], &inputs[inputs.len() - 1])));
            let mut gradient =
                Vec::from_iter(inputs.pop().unwrap().iter().map(|it| it / SAMPLES as f32));
            for (&matrix, input) in LAYERS.iter().zip(inputs).rev() {
                gradient = backward(&weights[matrix], &input, &gradient, &mut sums[matrix]);
            }
        }
        let norm = sums.concat().iter().map(|it| it * it).sum::<f32>().sqrt();
        let pairs = weights.iter_mut().flatten().zip(sums.concat());
        pairs.for_each(|(weight, sum)| *weight -= sum * (LIMIT / norm).min(1.0));
        norm
    }));
    (weights, norms)
}

/// One rank of the same model. A micro-batch is one sample.
struct Rank {
    mesh: Mesh,
    shards: ShardedLayers<f32>,
    gradients: MeshGradients<f32>,
    weights: Vec<Vec<f32>>,
    layers: Vec<[usize; 1]>,
    samples: Vec<usize>,
    /// For each micro-batch under way, the input of each layer, and then the last output.
    kept: HashMap<usize, Vec<Vec<f32>>>,
    most_kept: usize,
}

impl Rank {
    /// The rows of every matrix that this rank computes with.
    fn rows(&self) -> std::ops::Range<usize> {
        self.shards.gathered(self.layers[0][0]).bounds().unwrap()[0].clone()
    }
}

impl Stage<f32> for Rank {
    type Error = Error;

    async fn forward(
        &mut self,
        number: usize,
        input: Option<Activation<f32>>,
    ) -> Result<Option<Activation<f32>>> {
        let mut inputs = vec![input.map_or_else(|| sample(self.samples[number]), |it| it.values)];
        let tensor = self.mesh.team("tensor")?;
        let layer = async |at: usize, weights: &[&[f32]]| {
            inputs.push(tensor.allgather_value(&forward(weights[0], &inputs[at])).await?.concat());
            Result::<()>::Ok(())
        };
        self.shards.forward(&self.weights, &self.layers, layer).await?;
        let values = inputs[self.layers.len()].clone();
        self.kept.insert(number, inputs);
        self.most_kept = self.most_kept.max(self.kept.len());
        Ok(Some(Activation { shape: vec![1, WIDTH], values }))
    }

    async fn backward(
        &mut self,
        number: usize,
        gradient: Option<Activation<f32>>,
    ) -> Result<Option<Activation<f32>>> {
        let (inputs, count, rows) =
            (self.kept.remove(&number).unwrap(), self.samples.len(), self.rows());
        let of_loss = || inputs[self.layers.len()].iter().map(|it| it / count as f32).collect();
        let mut values = gradient.map_or_else(of_loss, |it| it.values);
        let tensor = self.mesh.team("tensor")?;
        let layer = async |at: usize, weights: &[&[f32]], sums: &mut [&mut [f32]]| {
            let terms = backward(weights[0], &inputs[at], &values[rows.clone()], sums[0]);
            values = tensor.allreduce(terms, Reduce::Sum).await?;
            Result::<()>::Ok(())
        };
        self.shards.backward(&self.weights, &self.layers, &mut self.gradients, layer).await?;
        Ok(Some(Activation { shape: vec![1, WIDTH], values }))
    }
}

async fn train_on_a_mesh(comm: &mut Comm, sizes: [usize; 4]) -> Result<()> {
    let mut mesh =
        comm.mesh(["pipeline", "data", "shard", "tensor"].into_iter().zip(sizes)).await?;
    let (stages, stage) = (sizes[0], mesh.index("pipeline")?);
    let stage_of = |layer: usize| layer * stages / LAYERS.len();
    let model = Vec::from_iter((0..3).map(|matrix| {
        let users = (0..LAYERS.len()).filter(|&layer| LAYERS[layer] == matrix).map(stage_of);
        let parameter = Parameter::new(matrix.to_string(), [WIDTH; 2]).only_on("pipeline", users);
        let parameter = parameter.divided("tensor", 0);
        // The last matrix is not sharded, and the others are along different dimensions.
        if matrix < 2 { parameter.divided("shard", matrix) } else { parameter }
    }));
    let own = parts(&mesh, &model);
    let own_of = |whole: &[Vec<f32>]| {
        Vec::from_iter(own.iter().zip(whole).map(|(part, whole)| cut(part, &[WIDTH; 2], whole)))
    };
    let batch = mesh.split(&["data", "shard"]).await?;
    let mut pipeline = Pipeline::new(&mut mesh, "pipeline").await?;
    let mut rank = Rank {
        shards: ShardedLayers::new(&mut mesh, "shard", &model).await?,
        gradients: MeshGradients::register(&mut mesh, &model, Options::default()).await?,
        weights: own_of(&first_weights()),
        layers: (0..LAYERS.len())
            .filter(|&it| stage_of(it) == stage)
            .map(|it| [LAYERS[it]])
            .collect(),
        samples: (batch.rank()..SAMPLES).step_by(batch.size()).collect(),
        kept: HashMap::new(),
        most_kept: 0,
        mesh,
    };
    let (weights, norms) = train_on_one_rank();
    for expected in norms {
        pipeline.run(rank.samples.len(), &mut rank).await?;
        let (pieces, norm) = rank.gradients.finish_clipped(LIMIT.into()).await?;
        assert_close(&[norm as f32], &[expected], 1e-4);
        for piece in pieces {
            let pairs = rank.weights[piece.parameter].iter_mut().zip(piece.gradient);
            pairs.for_each(|(weight, gradient)| *weight -= *gradient);
        }
    }
    assert_close(&rank.weights.concat(), &own_of(&weights).concat(), 1e-4);
    assert_eq!(rank.most_kept, rank.samples.len().min(stages - stage));
    Ok(())
}

#[test]
fn every_mesh_learns_what_one_rank_does() {
    jobs([1, 6, 8]).variants(["UNISONO_HOST={quad}"]).run(async |mut comm| {
        let meshes: &[_] = match comm.size() {
            1 => &[[1; 4]],
            6 => &[[3, 1, 2, 1], [1, 1, 6, 1], [1, 3, 1, 2], [1, 1, 3, 2]],
            _ => &[[2, 1, 2, 2], [4, 2, 1, 1], [2, 2, 2, 1]],
        };
        for &sizes in meshes {
            train_on_a_mesh(&mut comm, sizes).await.unwrap();
        }
    });
}

/// Passes on activations whose length depends on the micro-batch, and notes the order of its passes.
struct Relay {
    len: usize,
    order: String,
    fails_at: Option<usize>,
}

impl Relay {
    fn pass(
        &mut self,
        kind: char,
        number: usize,
        given: Option<Activation<u8>>,
    ) -> anyhow::Result<Option<Activation<u8>>> {
        anyhow::ensure!(self.fails_at != Some(number), "on purpose");
        self.order.extend([kind, char::from(b'0' + number as u8)]);
        let values = common::random::bytes((kind, number), number * self.len);
        let expected = Activation { shape: vec![number, self.len], values };
        assert!(given.is_none_or(|given| given == expected));
        Ok(Some(expected))
    }
}

impl Stage<u8> for Relay {
    type Error = anyhow::Error;

    async fn forward(
        &mut self,
        number: usize,
        input: Option<Activation<u8>>,
    ) -> anyhow::Result<Option<Activation<u8>>> {
        self.pass('f', number, input)
    }

    async fn backward(
        &mut self,
        number: usize,
        gradient: Option<Activation<u8>>,
    ) -> anyhow::Result<Option<Activation<u8>>> {
        self.pass('b', number, gradient)
    }
}

/// The longer messages are above what a rank may send without a posted receive.
#[test]
fn stages_alternate_their_passes_and_one_failure_ends_all() {
    jobs([3]).variants(["", "UNISONO_HOST={rank}"]).run(async |mut comm| {
        let mut mesh = comm.mesh([("pipeline", 3)]).await.unwrap();
        let mut pipeline = Pipeline::new(&mut mesh, "pipeline").await.unwrap();
        let five = ["f0f1f2b0f3b1f4b2b3b4", "f0f1b0f2b1f3b2f4b3b4", "f0b0f1b1f2b2f3b3f4b4"];
        for (count, expected) in [(0, ""), (1, "f0b0"), (5, five[comm.rank()])] {
            let mut relay = Relay { len: 1 << 20, order: String::new(), fails_at: None };
            pipeline.run(count, &mut relay).await.unwrap();
            assert_eq!(relay.order, expected);
        }
        comm.barrier().await.unwrap();
        let fails_at = (comm.rank() == 1).then_some(2);
        let failed = pipeline.run(5, &mut Relay { len: 1, order: String::new(), fails_at }).await;
        assert_says(failed.unwrap_err(), &["on purpose"]);
        comm.shrink().await.unwrap().barrier().await.unwrap();
    });
}

/// The shards are uneven, and those of the second parameter are columns.
#[test]
fn compression_holds_along_the_shard_axis() {
    jobs([3]).variants(["UNISONO_HOST={pair}"]).run(async |mut comm| {
        let mut mesh = comm.mesh([("shard", 3)]).await.unwrap();
        let model = [0, 1].map(|it| Parameter::new(it.to_string(), [50, 40]).divided("shard", it));
        let (own, rank) = (parts(&mesh, &model), comm.rank());
        let weights = Vec::from_iter(own.iter().map(|it| vec![0_f32; it.len()]));
        let terms = [0, 1, 2].map(|rank| noise(rank, 2000));
        let exact = Vec::from_iter((0..2000).map(|at| terms.iter().map(|it| it[at] / 3.0).sum()));
        let mut shards = ShardedLayers::new(&mut mesh, "shard", &model).await.unwrap();
        for (compression, ratio) in [(Compression::Bf16, 0.5), (Compression::Int8, 0.254)] {
            let options = Options::default().compression(compression);
            let mut gradients = MeshGradients::register(&mut mesh, &model, options).await.unwrap();
            let layer = async |_, _: &[&[f32]], sums: &mut [&mut [f32]]| {
                sums[0].copy_from_slice(&terms[rank]);
                Result::<()>::Ok(())
            };
            shards.backward(&weights, &[[0], [1]], &mut gradients, layer).await.unwrap();
            let means = gradients.finish().await.unwrap();
            for (mean, part) in [0, 1].map(|it| (&means[it], &own[it])) {
                assert_close(mean.gradient, &cut(part, &[50, 40], &exact), 0.008);
            }
            let own = vec![gradients.traffic().sent, gradients.traffic().uncompressed];
            let bytes = comm.allreduce(own, Reduce::Sum).await.unwrap();
            assert_eq!(bytes[1], 2 * 2 * 2000 * 4);
            assert_close(&[bytes[0] as f32 / bytes[1] as f32], &[ratio], 0.002);
        }
    });
}

#[test]
fn a_pass_holds_only_a_few_layers_and_names_mistakes() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let mut mesh = comm.mesh([("shard", 2), ("tensor", 1)]).await.unwrap();
        let crossed = [Parameter::new("weight", [4]).divided("shard", 0).divided("tensor", 0)];
        let refused = ShardedLayers::<f32>::new(&mut mesh, "shard", &crossed).await;
        assert_says(refused.unwrap_err(), &["Name \"shard\" after it"]);

        // All lengths differ, so no buffer can be used again, and each must be freed.
        let model =
            (0..24).map(|at| Parameter::new(at.to_string(), [(1 << 15) + at]).divided("shard", 0));
        let (model, layers) = (Vec::from_iter(model), Vec::from_iter((0..24).map(|at| [at])));
        let weights = Vec::from_iter(parts(&mesh, &model).iter().map(|it| vec![1.0; it.len()]));
        let mut shards = ShardedLayers::<f64>::new(&mut mesh, "shard", &model).await.unwrap();
        let (before, layer_bytes) = (shared_bytes(), 8 << 15);
        let layer = async |at: usize, whole: &[&[f64]]| {
            assert_eq!(whole[0].len(), (1 << 15) + at);
            assert!(shared_bytes() < before + 20 * layer_bytes, "at layer {at}");
            Result::<()>::Ok(())
        };
        shards.forward::<f32, _>(&weights, &layers, layer).await.unwrap();
        // The abort that follows may reach the other rank while it is still in the barrier.
        let _ = comm.barrier().await;

        let layers = [[0], [[1, 24][comm.rank()]]];
        let failed = shards.forward(&weights, &layers, async |_, _| Result::<()>::Ok(())).await;
        assert_says(failed.unwrap_err(), &["no parameter 24"]);
        comm.shrink().await.unwrap().barrier().await.unwrap();
    });
}

/// The shared memory that this process has in its pages, its peers' included.
fn shared_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssShmem:"));
    line.map_or(0, |it| it.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10)
}
