//! Teaches a small burn network the product of two numbers, on any number of ranks.
//!
//! ```sh
//! cargo build --manifest-path examples/burn/Cargo.toml
//! unisono run -n 3 -- examples/burn/target/debug/unisono-burn
//! ```

mod averaging;

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::{Device, Tensor, TensorData};
use unisono::train::Sampler;
use unisono::{Comm, Reduce, Result};

/// The samples are the points of a square grid with this many on a side.
const SIDE: usize = 10;
const BATCH: usize = 20;
const STEPS: u64 = 100;
const RATE: f64 = 0.03;

#[derive(Module, Debug)]
struct Network {
    hidden: Linear,
    output: Linear,
}

impl Network {
    fn new(device: &Device) -> Network {
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        Network { hidden: linear(2, 16), output: linear(16, 1) }
    }

    fn mean_loss(&self, samples: &[usize]) -> Tensor<1> {
        let coordinates = samples.iter().flat_map(|it| [it / SIDE, it % SIDE]);
        let points = Vec::from_iter(coordinates.map(|it| 2.0 * it as f32 / SIDE as f32 - 1.0));
        let points = TensorData::new(points, [samples.len(), 2]);
        let points = Tensor::<2>::from_data(points, &self.hidden.weight.device());
        let products = points.clone().narrow(1, 0, 1) * points.clone().narrow(1, 1, 1);
        (self.output.forward(self.hidden.forward(points).tanh()) - products).square().mean()
    }
}

/// Gives the trained model, and the loss of each step's whole batch.
async fn train(comm: &mut Comm, model: Network) -> Result<(Network, Vec<f32>)> {
    let (mut gradients, mut model) = averaging::register(comm, model).await?;
    let sampler = Sampler::new(comm, SIDE * SIDE, BATCH, 1).await?;
    let (mut optimizer, mut losses) = (AdamConfig::new().init(), vec![0.0; STEPS as usize]);
    for step in 0..STEPS {
        let (share, mut own) = (sampler.share(step), GradientsParams::new());
        if !share.samples.is_empty() {
            let loss = model.mean_loss(&share.samples) * share.weight;
            own = GradientsParams::from_grads(loss.backward(), &model);
            losses[step as usize] = loss.into_scalar();
        }
        let mean = averaging::average(&mut gradients, &model, own).await?;
        model = optimizer.step(RATE, model, mean);
    }
    Ok((model, comm.allreduce(losses, Reduce::Avg).await?))
}

fn main() -> std::process::ExitCode {
    let running = async {
        let (mut comm, device) = (Comm::from_env().await?, Device::flex().autodiff());
        device.seed(1);
        let (_, losses) = train(&mut comm, Network::new(&device)).await?;
        for (step, loss) in (1..).zip(losses).filter(|it| comm.rank() == 0 && it.0 % 10 == 0) {
            println!("step {step}/{STEPS}  loss {loss:.6}");
        }
        comm.close().await
    };
    let outcome = futures::executor::block_on(running).inspect_err(|error| eprintln!("{error}"));
    u8::from(outcome.is_err()).into()
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    /// The reference is burn alone, on whole batches. Only rank 0 starts from its weights.
    #[test]
    fn any_number_of_ranks_learns_what_burn_alone_does() {
        let device = Device::flex().autodiff();
        device.seed(1);
        let first = Network::new(&device);
        // Reading the weights makes burn draw them, so that all clones have the same.
        averaging::weights(&first);
        let sampler =
            block_on(Sampler::new(&mut Comm::local(1).unwrap()[0], SIDE * SIDE, BATCH, 1));
        let (sampler, mut optimizer) = (sampler.unwrap(), AdamConfig::new().init());
        let (mut alone, mut expected) = (first.clone(), Vec::<f32>::new());
        for step in 0..STEPS {
            let loss = alone.mean_loss(&sampler.share(step).samples);
            let gradients = GradientsParams::from_grads(loss.backward(), &alone);
            alone = optimizer.step(RATE, alone, gradients);
            expected.push(loss.into_scalar());
        }
        assert!(expected[STEPS as usize - 1] < expected[0] / 5.0, "{expected:?}");

        let flat =
            |it: &Network| Vec::from_iter(averaging::weights(it).into_iter().flat_map(|it| it.1));
        let is_close = |a: &[f32], b: &[f32]| a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4);
        for size in [1, 3] {
            let ranks = Comm::local(size).unwrap().into_iter().map(async |mut comm| {
                let model = if comm.rank() == 0 { first.clone() } else { Network::new(&device) };
                train(&mut comm, model).await.unwrap()
            });
            let trained = block_on(futures::future::join_all(ranks));
            for (model, losses) in &trained {
                assert!(is_close(losses, &expected), "{losses:?} and {expected:?}");
                assert!(is_close(&flat(model), &flat(&alone)));
                assert_eq!(flat(model), flat(&trained[0].0));
            }
        }
    }

    /// The batches have the means 1 and 5 and the variances 1 and 9, and the momentum is a tenth.
    #[test]
    fn running_statistics_are_the_mean_over_the_ranks() {
        let device = Device::flex().autodiff();
        let ranks = Comm::local(2).unwrap().into_iter().map(async |mut comm| {
            let model = burn::nn::BatchNormConfig::new(1).init(&device);
            let (mut gradients, model) = averaging::register(&mut comm, model).await.unwrap();
            let batch = [[[0.0], [2.0]], [[2.0], [8.0]]][comm.rank()];
            for _ in 0..2 {
                let loss = model.forward(Tensor::<2>::from_floats(batch, &device)).sum();
                let own = GradientsParams::from_grads(loss.backward(), &model);
                averaging::average(&mut gradients, &model, own).await.unwrap();
            }
            [&model.running_mean, &model.running_var].map(|it| it.value_sync().into_scalar::<f32>())
        });
        for [mean, variance] in block_on(futures::future::join_all(ranks)) {
            assert!(
                (mean - 0.57).abs() < 1e-5 && (variance - 1.76).abs() < 1e-5,
                "{mean} {variance}"
            );
        }
    }
}
