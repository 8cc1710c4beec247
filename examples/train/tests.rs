//! The arithmetic of the model and of data-parallel training. tests/examples runs the program.

use fastrand::Rng;
use unisono::{Comm, Config};

use crate::corpus::{self, Corpus};
use crate::model::Model;
use crate::trainer::Trainer;

const TEXT: &str = include_str!("../../LICENSE-APACHE");

#[test]
fn the_gradient_agrees_with_finite_differences() {
    const NUDGE: f32 = 0.01;
    let mut random = Rng::with_seed(1);
    let model = Model::new(&mut random);
    let examples = corpus::draw(TEXT.as_bytes(), 4, &mut random);
    let mut pass = model.forward(&examples, 0.25);
    for (index, layer) in model.layers.iter().enumerate().rev() {
        let mut gradient = vec![f32::NAN; layer.len()];
        pass.backward(&mut gradient);
        // Most of a gradient is zero. The last row is a dense layer's bias.
        let is_steep = |&at: &usize| gradient[at].abs() > 0.01;
        let last_steep = (0..layer.len()).rfind(is_steep).unwrap();
        let steep = random.choose_multiple((0..layer.len()).filter(is_steep), 8);
        let any = random.choose_multiple(0..layer.len(), 8);
        for at in [steep, any, vec![last_steep]].concat() {
            let loss_at = |nudge| {
                let mut nudged = model.clone();
                nudged.layers[index].as_slice_mut().unwrap()[at] += nudge;
                nudged.forward(&examples, 0.25).loss
            };
            let (slope, exact) = ((loss_at(NUDGE) - loss_at(-NUDGE)) / (2.0 * NUDGE), gradient[at]);
            let tolerance = 1e-3 + 0.01 * exact.abs();
            assert!((slope - exact).abs() < tolerance, "layer {index}[{at}]: {slope}, {exact}");
        }
    }
}

#[test]
fn several_ranks_reach_the_weights_that_one_reaches_on_the_joined_batch() {
    /// It divides unevenly, and leaves one of eight ranks with no example.
    const BATCH: usize = 7;

    async fn losses_and_weights(comm: Comm) -> Vec<f32> {
        let corpus = Corpus::new(TEXT.as_bytes());
        let mut trainer = Trainer::new(comm, &corpus, BATCH, 1).unwrap();
        let mut numbers = Vec::new();
        for _ in 0..4 {
            numbers.push(trainer.step(0.004).await.unwrap());
        }
        numbers.extend(trainer.model.layers.iter().flatten());
        trainer.close().await.unwrap();
        numbers
    }

    common::jobs([2, 3, 8]).run(async |comm| {
        let together = losses_and_weights(comm).await;
        let by_itself = Comm::local_with([Config::default()]).unwrap().remove(0);
        let gaps = together.iter().zip(losses_and_weights(by_itself).await).map(|(a, b)| a - b);
        // Each step moves a weight by up to 0.004.
        let widest = gaps.map(f32::abs).max_by(f32::total_cmp).unwrap();
        assert!(widest < 1e-4, "they differ by {widest}");
    });
}
