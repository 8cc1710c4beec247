//! The model: a multilayer perceptron that predicts a byte from those before it.
//!
//! Layer 0 is a table with a row of features for each byte. The others are dense, with their bias
//! as the last row and a squared ReLU between them. Nothing here knows about ranks.

use std::f32::consts::LN_2;

use fastrand::Rng;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayViewMut2, Axis, s};

/// How many bytes a prediction looks back.
pub const CONTEXT: usize = 12;
const BYTES: usize = 256;
const FEATURES: usize = 16;
const HIDDEN: usize = 256;

#[derive(Clone, Copy)]
pub struct Example {
    pub context: [u8; CONTEXT],
    pub next: u8,
}

#[derive(Clone)]
pub struct Model {
    pub layers: Vec<Array2<f32>>,
}

impl Model {
    pub fn new(random: &mut Rng) -> Model {
        let mut layer = |rows, columns, scale: f32| {
            Array2::from_shape_simple_fn((rows, columns), || scale * (2.0 * random.f32() - 1.0))
        };
        let mut layers = vec![layer(BYTES, FEATURES, 1.0)];
        for (inputs, outputs) in [(CONTEXT * FEATURES, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, BYTES)] {
            layers.push(layer(inputs + 1, outputs, (3.0 / inputs as f32).sqrt()));
        }
        Model { layers }
    }

    /// The number of weights.
    pub fn size(&self) -> usize {
        self.layers.iter().map(Array2::len).sum()
    }

    /// Runs the examples forward. The loss is `scale` times the bits that it takes to encode them.
    pub fn forward<'a>(&'a self, examples: &'a [Example], scale: f32) -> Pass<'a> {
        let (inputs, mut delta) = self.predict(examples);
        let mut loss = 0.0;
        for (mut odds, example) in delta.outer_iter_mut().zip(examples) {
            let right = &mut odds[usize::from(example.next)];
            loss -= f64::from(*right + f32::MIN_POSITIVE).log2();
            *right -= 1.0;
        }
        delta *= scale / LN_2;
        Pass { loss: scale * loss as f32, model: self, examples, inputs, delta }
    }

    /// Draws the byte after `context`.
    pub fn choose(&self, context: [u8; CONTEXT], random: &mut Rng) -> u8 {
        // Squaring the odds favours the likely bytes, which a small model needs to spell.
        let odds = self.predict(&[Example { context, next: 0 }]).1.mapv(|odds| odds * odds);
        let mut left = random.f32() * odds.sum();
        let chosen = odds.iter().position(|odds| {
            left -= odds;
            left < 0.0
        });
        chosen.map_or(b' ', |byte| byte as u8)
    }

    /// The input of each dense layer, and the odds of each next byte, with a row for each example.
    fn predict(&self, examples: &[Example]) -> (Vec<Array2<f32>>, Array2<f32>) {
        let shape = (examples.len(), CONTEXT * FEATURES);
        let mut values = Array2::from_shape_fn(shape, |(row, column)| {
            self.layers[0][(examples[row].context[column / FEATURES].into(), column % FEATURES)]
        });
        let mut inputs = Vec::new();
        for layer in &self.layers[1..] {
            if !inputs.is_empty() {
                values.mapv_inplace(|value| value.max(0.0).powi(2));
            }
            let output = values.dot(&layer.slice(s![..-1, ..])) + layer.slice(s![-1, ..]);
            inputs.push(std::mem::replace(&mut values, output));
        }
        for mut row in values.outer_iter_mut() {
            let greatest = row.fold(f32::MIN, |greatest, &value| greatest.max(value));
            row.mapv_inplace(|value| (value - greatest).exp());
            row /= row.sum();
        }
        (inputs, values)
    }
}

/// A forward pass, ready to be taken backward a layer at a time.
pub struct Pass<'a> {
    pub loss: f32,
    model: &'a Model,
    examples: &'a [Example],
    /// The inputs of the dense layers that are still to do.
    inputs: Vec<Array2<f32>>,
    /// The derivative of the loss by the output of the last of those layers.
    delta: Array2<f32>,
}

impl Pass<'_> {
    /// Writes the gradient of one layer: the last at the first call, and so on back to layer 0.
    pub fn backward(&mut self, gradient: &mut [f32]) {
        let layer = &self.model.layers[self.inputs.len()];
        let mut gradient = ArrayViewMut2::from_shape(layer.dim(), gradient)
            .expect("a gradient is as long as its layer");
        let Some(input) = self.inputs.pop() else {
            gradient.fill(0.0);
            for (example, delta) in self.examples.iter().zip(self.delta.outer_iter()) {
                for (&byte, delta) in example.context.iter().zip(delta.exact_chunks(FEATURES)) {
                    gradient.row_mut(byte.into()).scaled_add(1.0, &delta);
                }
            }
            return;
        };
        general_mat_mul(1.0, &input.t(), &self.delta, 0.0, &mut gradient.slice_mut(s![..-1, ..]));
        gradient.slice_mut(s![-1, ..]).assign(&self.delta.sum_axis(Axis(0)));
        self.delta = self.delta.dot(&layer.slice(s![..-1, ..]).t());
        if !self.inputs.is_empty() {
            self.delta.zip_mut_with(&input, |delta, squared| *delta *= 2.0 * squared.sqrt());
        }
    }
}
