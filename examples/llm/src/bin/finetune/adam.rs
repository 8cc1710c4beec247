//! Adam, with public state. candle's `AdamW` would do, but hides what a checkpoint needs.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::Optimizer;

const DECAYS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-8;

pub struct Adam {
    pub steps: u64,
    /// The running means of the gradients and of their squares, each by variable.
    pub moments: [Vec<Tensor>; 2],
    variables: Vec<Var>,
    rate: f64,
}

impl Optimizer for Adam {
    type Config = f64;

    fn new(variables: Vec<Var>, rate: f64) -> Result<Adam> {
        let zeros = variables.iter().map(|it| it.zeros_like()).collect::<Result<Vec<_>>>()?;
        Ok(Adam { steps: 0, moments: [zeros.clone(), zeros], variables, rate })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.steps += 1;
        // Both means start at zero, and are too small by these factors.
        let filled = DECAYS.map(|decay| 1.0 - decay.powf(self.steps as f64));
        let [means, squares] = &mut self.moments;
        for ((variable, mean), square) in self.variables.iter().zip(means).zip(squares) {
            let Some(gradient) = gradients.get(variable) else { continue };
            *mean = ((&*mean * DECAYS[0])? + (gradient * (1.0 - DECAYS[0]))?)?;
            *square = ((&*square * DECAYS[1])? + (gradient.sqr()? * (1.0 - DECAYS[1]))?)?;
            let scale = filled[0] / self.rate;
            let divisor = square.sqrt()?.affine(scale / filled[1].sqrt(), scale * EPSILON)?;
            variable.set(&(variable.detach() - (&*mean / divisor)?)?)?;
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.rate
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.rate = rate;
    }
}
