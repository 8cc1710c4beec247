//! Master weights and batch normalisation, against one rank.

use common::{assert_says, jobs};
use unisono::train::{
    BatchStatistics, MasterWeights, MeshGradients, Options, Parameter, ShardedLayers,
};
use unisono::{Result, bf16};

use crate::noise;

/// With a constant gradient, each step of Adam is as long as its rate.
fn adam_step(weights: &mut [f32], gradient: &[f32]) {
    weights.iter_mut().zip(gradient).for_each(|(weight, it)| *weight -= 1e-3 * it.signum());
}

#[test]
fn steps_below_the_last_bit_of_bf16_add_up() {
    jobs([1, 2]).variants([""]).run(async |mut comm| {
        let mut mesh = comm.mesh([("data", comm.size())]).await.unwrap();
        let (options, expected) = (Options::default(), bf16::from_f32(0.9));
        let model = [Parameter::new("weight", [3])];
        let mut gradients = MeshGradients::register(&mut mesh, &model, options).await.unwrap();
        let mut weights = [vec![bf16::ONE; 3]];
        let mut master = MasterWeights::new(&weights);
        for _ in 0..100 {
            gradients.add(0, &weights[0]).unwrap();
            for piece in gradients.finish().await.unwrap() {
                master.update(&piece, &mut weights, adam_step).unwrap();
            }
        }
        assert_eq!(weights[0], [expected; 3]);
        let saved = master.values(&weights).unwrap().to_vec();
        common::assert_close(&saved[0], &[0.9; 3], 1e-5);
        assert_says(master.values(&[[bf16::ONE]]).unwrap_err(), &["parameter 0"]);

        // Weights that something else has set count, in a checkpoint and in the next step.
        weights[0][0] = bf16::from_f32(2.0);
        assert_eq!(master.values(&weights).unwrap()[0], [2.0, saved[0][1], saved[0][2]]);
        weights[0][1] = bf16::from_f32(4.0);
        gradients.add(0, &weights[0]).unwrap();
        master.update(&gradients.finish().await.unwrap()[0], &mut weights, adam_step).unwrap();
        assert_eq!(weights[0][..2], [2.0, 4.0].map(bf16::from_f32));

        let mut loaded = MasterWeights::load(saved.clone(), &mut weights).unwrap();
        assert_eq!(
            (loaded.values(&weights).unwrap(), &weights[0][..]),
            (&saved[..], &[expected; 3][..])
        );

        // Shards in `f32` are master weights too.
        let model = [Parameter::new("weight", [3]).divided("data", 0)];
        let mut gradients = MeshGradients::register(&mut mesh, &model, options).await.unwrap();
        let mut shards = ShardedLayers::<bf16>::new(&mut mesh, "data", &model).await.unwrap();
        let (mut parts, mut seen) =
            ([vec![1_f32; mesh.part(&model[0]).unwrap().len()]], Vec::new());
        for _ in 0..=100 {
            let layer = async |_, weights: &[&[bf16]], sums: &mut [&mut [bf16]]| {
                seen = weights[0].to_vec();
                sums[0].copy_from_slice(weights[0]);
                Result::<()>::Ok(())
            };
            shards.backward(&parts, &[[0]], &mut gradients, layer).await.unwrap();
            let piece = gradients.finish().await.unwrap().remove(0);
            adam_step(&mut parts[0], &Vec::from_iter(piece.gradient.iter().map(|it| it.to_f32())));
        }
        assert_eq!(seen, [expected; 3]);
    });
}

/// One rank's normalisation of `[samples, 3, 2]`, with each channel's mean and variance.
fn normalize(input: &[f64]) -> (Vec<f64>, [[f64; 2]; 3]) {
    let statistics = [0, 1, 2].map(|channel| {
        let values = Vec::from_iter(input.chunks(2).skip(channel).step_by(3).flatten());
        let mean = values.iter().copied().sum::<f64>() / values.len() as f64;
        [mean, values.iter().map(|&it| (it - mean).powi(2)).sum::<f64>() / values.len() as f64]
    });
    let normalized = input.iter().enumerate().map(|(index, value)| {
        let [mean, variance] = statistics[index / 2 % 3];
        (value - mean) / (variance + 1e-5).sqrt()
    });
    (normalized.collect(), statistics)
}

/// The ranks have 0, 1, 2 and 3 samples, whose mean is large beside their deviations.
#[test]
fn batch_normalisation_and_its_gradient_are_those_of_one_rank() {
    jobs([4]).variants([""]).run(async |mut comm| {
        let is_close = |got: f64, expected: f64| {
            assert!((got - expected).abs() < 1e-5, "{got}, not {expected}")
        };
        let input = Vec::from_iter(noise(1, 36).into_iter().map(|it| 1e6 + f64::from(it)));
        let slopes = Vec::from_iter(noise(2, 36).into_iter().map(f64::from));
        let (rank, (normalized, expected)) = (comm.rank(), normalize(&input));
        let own = 6 * (0..rank).sum::<usize>()..6 * (0..=rank).sum::<usize>();
        let part = &input[own.clone()];

        let statistics =
            BatchStatistics::gather(&mut comm, part, &[rank, 3, 2], 1e-5).await.unwrap();
        let [mut mean, mut variance] = [[0.0; 3], [1.0; 3]];
        statistics.update_running(&mut mean, &mut variance, 0.1);
        assert_eq!(comm.allgather_value(&[mean, variance]).await.unwrap(), [[mean, variance]; 4]);
        for (channel, [batch_mean, batch_variance]) in expected.into_iter().enumerate() {
            is_close(mean[channel], 0.1 * batch_mean);
            is_close(variance[channel], 0.9 + 0.1 * batch_variance * 12.0 / 11.0);
        }
        let outputs = statistics.normalize(part);
        let gradient = statistics.backward(&mut comm, part, &slopes[own.clone()]).await.unwrap();
        assert_eq!([outputs.len(), gradient.len()], [own.len(); 2]);
        for (at, index) in own.enumerate() {
            let loss = |shift: f64| {
                let mut shifted = input.clone();
                shifted[index] += shift;
                normalize(&shifted).0.iter().zip(&slopes).map(|(it, slope)| it * slope).sum::<f64>()
            };
            is_close(outputs[at], normalized[index]);
            is_close(gradient[at], (loss(1e-3) - loss(-1e-3)) / 2e-3);
        }

        let misfit = BatchStatistics::gather(&mut comm, &[0.0; 5], &[2, 3], 1e-5).await;
        assert_says(misfit.unwrap_err(), &["got 5 values"]);
        let empty = BatchStatistics::gather::<f32>(&mut comm, &[], &[0, 3], 1e-5).await;
        assert_says(empty.unwrap_err(), &["at least two"]);
    });
}
