//! Adam, on one weight at a time. candle's `AdamW` hides the state that a checkpoint needs.

use candle_core::{Result, Tensor, Var};

use crate::state::{put_back, take_values};

const DECAYS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-8;

/// Takes step number `step`, which counts from 1. The moments are the running means of the gradient
/// and of its square.
pub fn update(
    [weight, mean, square]: [&Var; 3],
    gradient: &Tensor,
    step: u64,
    rate: f64,
) -> Result<()> {
    // Both means start at zero, and are too small by these factors.
    let filled = DECAYS.map(|decay| 1.0 - decay.powf(step as f64));
    let (scale, floor) = (filled[0] / rate / filled[1].sqrt(), filled[0] / rate * EPSILON);
    let gains = DECAYS.map(|decay| 1.0 - decay);
    if !weight.device().is_cpu() {
        mean.set(&((mean.detach() * DECAYS[0])? + gradient * gains[0])?)?;
        square.set(&((square.detach() * DECAYS[1])? + gradient.sqr()? * gains[1])?)?;
        let divisor = square.detach().sqrt()?.affine(scale, floor)?;
        return weight.set(&(weight.detach() - mean.detach() / divisor)?);
    }
    // On the CPU, those twelve passes over memory would take as long as a short batch does.
    let [decays, gains, [scale, floor]] =
        [DECAYS, gains, [scale, floor]].map(|it| it.map(|it| it as f32));
    let (mut weights, mut means, mut squares) =
        (take_values(weight)?, take_values(mean)?, take_values(square)?);
    let all = weights.iter_mut().zip(&mut means).zip(&mut squares).zip(take_values(gradient)?);
    for (((weight, mean), square), gradient) in all {
        *mean = *mean * decays[0] + gradient * gains[0];
        *square = *square * decays[1] + gradient * gradient * gains[1];
        *weight -= *mean / (square.sqrt() * scale + floor);
    }
    put_back(weight, weights).and(put_back(mean, means)).and(put_back(square, squares))
}
