//! Data-parallel training. Every rank holds the whole model and works on its share of each batch.
//!
//! An allreduce gives every rank the same bits, so the copies of the model never drift apart.

use fastrand::Rng;
use unisono::{Comm, Reduce, Result, SharedBuf};

use crate::corpus::{Corpus, draw};
use crate::model::{CONTEXT, Example, Model};

const HELD_OUT_EXAMPLES: usize = 4096;

pub struct Trainer<'a> {
    pub model: Model,
    comm: Comm,
    corpus: &'a Corpus,
    batch: usize,
    /// The seed is the same on all ranks, so all start from the same weights and draw the same batches.
    random: Rng,
    /// A buffer for each layer. Ranks on the same host read a `SharedBuf` without copying it.
    gradients: Vec<SharedBuf<f32>>,
    optimisers: Vec<Adam>,
}

impl<'a> Trainer<'a> {
    pub fn new(comm: Comm, corpus: &'a Corpus, batch: usize, seed: u64) -> Result<Trainer<'a>> {
        let mut random = Rng::with_seed(seed);
        let model = Model::new(&mut random);
        let lengths = || model.layers.iter().map(|layer| layer.len());
        let gradients = lengths().map(|len| comm.alloc(len)).collect::<Result<_>>()?;
        let optimisers = lengths().map(Adam::new).collect();
        Ok(Trainer { model, comm, corpus, batch, random, gradients, optimisers })
    }

    /// Learns from one batch, and returns its loss.
    pub async fn step(&mut self, rate: f32) -> Result<f32> {
        let batch = draw(&self.corpus.training, self.batch, &mut self.random);
        let (share, scale) = self.share_of(&batch);
        let mut pass = self.model.forward(share, scale);
        let loss = self.comm.allreduce(vec![pass.loss], Reduce::Avg);

        // Each layer's allreduce starts at the call, and runs while the next gradient is computed.
        let mut pending = Vec::new();
        while let Some(mut gradient) = self.gradients.pop() {
            pass.backward(&mut gradient);
            pending.push(self.comm.allreduce(gradient, Reduce::Avg));
        }

        let layers = self.model.layers.iter_mut().zip(&mut self.optimisers).rev();
        for (mean, (layer, optimiser)) in pending.into_iter().zip(layers) {
            let gradient = mean.await?;
            optimiser.update(layer.as_slice_mut().expect("a layer has no gaps"), &gradient, rate);
            self.gradients.insert(0, gradient);
        }
        Ok(loss.await?[0])
    }

    /// The loss on text that the model has not learnt from: the same examples each time.
    pub async fn held_out_loss(&mut self) -> Result<f32> {
        let examples = draw(&self.corpus.held_out, HELD_OUT_EXAMPLES, &mut Rng::with_seed(0));
        let (share, scale) = self.share_of(&examples);
        let mut loss = [self.model.forward(share, scale).loss];
        self.comm.allreduce(&mut loss, Reduce::Avg).await?;
        Ok(loss[0])
    }

    pub async fn on_any_rank(&mut self, condition: bool) -> Result<bool> {
        Ok(self.comm.allreduce(&mut [u8::from(condition)], Reduce::Or).await?[0] == 1)
    }

    /// The model's continuation of the start of the held-out text, safe to print.
    pub fn sample(&mut self, length: usize) -> String {
        let mut text = self.corpus.held_out[..CONTEXT].to_vec();
        for _ in 0..length {
            let context = *text.last_chunk().expect("it starts with a whole context");
            text.push(self.model.choose(context, &mut self.random));
        }
        let is_unprintable = |it: char| it.is_control() && !matches!(it, '\n' | '\t');
        String::from_utf8_lossy(&text).replace(is_unprintable, "\u{fffd}")
    }

    pub async fn close(self) -> Result<()> {
        self.comm.close().await
    }

    /// This rank's examples, and the scale at which the mean over ranks is the mean over all the
    /// examples, even if the shares are uneven or empty.
    fn share_of<'b>(&self, examples: &'b [Example]) -> (&'b [Example], f32) {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        let start = |rank| rank * examples.len() / size;
        (&examples[start(rank)..start(rank + 1)], size as f32 / examples.len() as f32)
    }
}

/// The Adam optimiser: running means of each weight's gradient and of its square.
struct Adam {
    means: Vec<f32>,
    squares: Vec<f32>,
    steps: f32,
}

impl Adam {
    const MEAN_DECAY: f32 = 0.9;
    const SQUARE_DECAY: f32 = 0.99;
    const EPSILON: f32 = 1e-6;

    fn new(len: usize) -> Adam {
        Adam { means: vec![0.0; len], squares: vec![0.0; len], steps: 0.0 }
    }

    fn update(&mut self, weights: &mut [f32], gradient: &[f32], rate: f32) {
        self.steps += 1.0;
        // Both means start at zero, and are too small by these factors.
        let filled = |decay: f32| 1.0 - decay.powf(self.steps);
        let rate = rate * filled(Adam::SQUARE_DECAY).sqrt() / filled(Adam::MEAN_DECAY);
        let moments = self.means.iter_mut().zip(&mut self.squares);
        for ((weight, gradient), (mean, square)) in weights.iter_mut().zip(gradient).zip(moments) {
            *mean += (1.0 - Adam::MEAN_DECAY) * (gradient - *mean);
            *square += (1.0 - Adam::SQUARE_DECAY) * (gradient * gradient - *square);
            *weight -= rate * *mean / (square.sqrt() + Adam::EPSILON);
        }
    }
}
