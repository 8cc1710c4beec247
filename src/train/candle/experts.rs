//! A mixture of experts that `backward` goes through, over [`Routing`].
//!
//! candle cuts its graph at an operation on an empty tensor. A rank whose experts get no row would then
//! leave out the collectives of the backward pass. So an expert without a row gets a row of ones, whose
//! output is discarded, and whose gradient is therefore zero. A row of zeros would give NaN instead in an
//! expert that takes a root or divides by a norm.

use candle_core::{DType, Result, Tensor, WithDType, bail};

use super::TensorParallel;
use crate::engine::block_on;
use crate::train::Routing;
use crate::train::checks::refuse;
use crate::{Element, bf16, f16};

/// # Experts
impl TensorParallel {
    /// Gives each of `rows` to the expert that `choices` names for it, and returns the experts'
    /// outputs in the order of the rows. The team's ranks have different rows, in any numbers.
    ///
    /// The `experts` are divided among the ranks as by [`Parameter::experts`](crate::train::Parameter::experts).
    /// `expert(index, rows)` is called once for each of this rank's, where `index` counts from this
    /// rank's first. It must treat each row independently. For a token that goes to several experts,
    /// repeat its row, and weigh the outputs afterwards. Tensors on a GPU travel by way of the host.
    ///
    /// On a rank without rows, candle keeps only the left operand of `+` or `*` in its graph. Put the
    /// result there, or that rank leaves out the backward pass, which is a mismatch.
    ///
    /// ```
    /// use candle_core::{Result, Tensor};
    /// use unisono::train::candle::TensorParallel;
    ///
    /// /// `own` is this rank's part of the weights of eight experts.
    /// fn top_one(team: &TensorParallel, tokens: &Tensor, gate: &Tensor, own: &Tensor) -> Result<Tensor> {
    ///     let scores = candle_nn::ops::softmax(&tokens.matmul(gate)?, 1)?;
    ///     let choices = Vec::from_iter(scores.argmax(1)?.to_vec1::<u32>()?.into_iter().map(|it| it as usize));
    ///     let outputs = team.mixture(tokens, 8, &choices, |index, rows| rows.matmul(&own.get(index)?))?;
    ///     outputs.broadcast_mul(&scores.max_keepdim(1)?)
    /// }
    /// ```
    ///
    /// # Errors
    /// As for [`Routing::new`]. A bad argument unless `rows` is a matrix with a row for each choice,
    /// and there are at least as many experts as ranks.
    pub fn mixture(
        &self,
        rows: &Tensor,
        experts: usize,
        choices: &[usize],
        mut expert: impl FnMut(usize, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (count, size) = (choices.len(), self.size());
        if rows.rank() != 2 || rows.dims()[0] != count || experts < size {
            let problem = format!(
                "got the shape {:?} and {experts} experts. Give a matrix of {count} rows, and at \
                 least {size} experts",
                rows.dims()
            );
            Err(refuse(&mut *self.lock_comm()?, "TensorParallel::mixture", problem))?;
        }
        let routing = block_on(Routing::new(&mut *self.lock_comm()?, experts, choices))?;
        let served = self.route(&routing, rows, true, 1.0)?;
        let (mut outputs, mut start) = (Vec::new(), 0);
        for (index, len) in routing.counts().iter().map(|&count| count.max(1)).enumerate() {
            let output = expert(index, &served.narrow(0, start, len)?)?;
            if output.dims2()?.0 != len {
                bail!("an expert gave the shape {:?} for {len} rows. Give as many", output.dims());
            }
            outputs.push(output);
            start += len;
        }
        self.route(&routing, &Tensor::cat(&outputs, 0)?, false, 1.0)
    }

    /// A dispatch, or else a combine. Its gradient is the other one. `filler` is the value in the row
    /// that a dispatch gives to an expert which has none.
    fn route(
        &self,
        routing: &Routing,
        rows: &Tensor,
        dispatches: bool,
        filler: f64,
    ) -> Result<Tensor> {
        let routed = match rows.dtype() {
            DType::BF16 => self.route_as::<bf16>(routing, rows, dispatches, filler),
            DType::F16 => self.route_as::<f16>(routing, rows, dispatches, filler),
            DType::F64 => self.route_as::<f64>(routing, rows, dispatches, filler),
            _ => self.route_as::<f32>(routing, rows, dispatches, filler),
        };
        let routing = routing.clone();
        self.add_to_graph(rows, routed?, move |team, gradient| {
            team.in_backward()?.route(&routing, &gradient.detach(), !dispatches, 0.0)
        })
    }

    /// On the experts' side, the rows include the one of each expert that has none.
    fn route_as<T: WithDType + Element>(
        &self,
        routing: &Routing,
        rows: &Tensor,
        dispatches: bool,
        filler: f64,
    ) -> Result<Tensor> {
        let (width, values) = (rows.dims2()?.1, rows.flatten_all()?.to_vec1::<T>()?);
        let (counts, mut copied) = (routing.counts().iter(), Vec::new());
        let routed = if dispatches {
            let served = routing.dispatch(&mut *self.lock_comm()?, &values, width);
            let (served, mut start) = (block_on(served)?, 0);
            for count in counts {
                copied.extend_from_slice(&served[start..][..count * width]);
                copied.resize(
                    copied.len() + if *count == 0 { width } else { 0 },
                    T::from_f64(filler),
                );
                start += count * width;
            }
            copied
        } else {
            counts.fold(0, |start, &count| {
                copied.extend_from_slice(&values[start..][..count * width]);
                start + count.max(1) * width
            });
            let combined = routing.combine(&mut *self.lock_comm()?, &copied, width);
            block_on(combined)?
        };
        let shape = (routed.len() / width.max(1), width);
        Tensor::from_vec(routed, shape, rows.device())
    }
}
