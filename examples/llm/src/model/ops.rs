//! The arithmetic of a transformer, on one rank. candle's fused operations have no gradients, so
//! they are used only where none is tracked.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp2, D, Layout, Result, Shape, Tensor};
use candle_nn::ops;

/// A layer norm if there is a `shift`, and otherwise an RMS norm.
pub fn norm(rows: &Tensor, scale: &Tensor, shift: Option<&Tensor>, epsilon: f32) -> Result<Tensor> {
    match (shift, rows.track_op() || scale.track_op()) {
        // The fused layer norm subtracts the squared mean from the mean square, which loses digits.
        (Some(shift), _) => ops::layer_norm_slow(rows, scale, shift, epsilon),
        (None, true) => ops::rms_norm_slow(rows, scale, epsilon),
        (None, false) => ops::rms_norm(rows, scale, epsilon),
    }
}

/// Turns element `i` of each head's first half together with element `i` of its second.
pub fn rotate(heads: &Tensor, [cosines, sines]: &[Tensor; 2]) -> Result<Tensor> {
    let half = heads.dim(2)? / 2;
    let (first, second) = (heads.narrow(2, 0, half)?, heads.narrow(2, half, half)?);
    let turned_first = (first.broadcast_mul(cosines)? - second.broadcast_mul(sines)?)?;
    let turned_second = (second.broadcast_mul(cosines)? + first.broadcast_mul(sines)?)?;
    Tensor::cat(&[turned_first, turned_second], 2)
}

/// Causal attention on tensors by sequence, head and token. The queries are those of the last keys.
/// The result has a row for each query.
pub fn attend(queries: &Tensor, keys: &Tensor, values: &Tensor) -> Result<Tensor> {
    let (sequences, _, new, head_width) = queries.dims4()?;
    let all = keys.dim(2)?;
    let mut scores = (queries.matmul(&keys.t()?)? / (head_width as f64).sqrt())?;
    if new > 1 {
        let row =
            |query| (0..all).map(move |key| if key <= query { 0.0 } else { f32::NEG_INFINITY });
        let mask = Tensor::from_iter((all - new..all).flat_map(row), queries.device())?;
        scores = scores.broadcast_add(&mask.reshape((new, all))?)?;
    }
    let weights = match scores.track_op() {
        true => ops::softmax(&scores, D::Minus1)?,
        false => ops::softmax_last_dim(&scores)?,
    };
    weights.matmul(values)?.transpose(1, 2)?.reshape((sequences * new, ()))
}

/// The logarithm of the sum of each row's exponentials, as a column.
pub fn log_sum_exp(rows: &Tensor) -> Result<Tensor> {
    let largest = rows.detach().max_keepdim(1)?;
    rows.broadcast_sub(&largest)?.exp()?.sum_keepdim(1)?.log()? + largest
}

/// `rows` times the transpose of `matrix`. candle's own `backward` would compute the gradient of the
/// transpose, and turning that back takes longer than the product.
pub fn times_transposed(rows: &Tensor, matrix: &Tensor) -> Result<Tensor> {
    rows.contiguous()?.apply_op2(matrix, TimesTransposed)
}

struct TimesTransposed;

fn product<S: BackendStorage>(rows: (&S, &Layout), matrix: (&S, &Layout)) -> Result<(S, Shape)> {
    let ((len, inputs), (outputs, _)) = (rows.1.shape().dims2()?, matrix.1.shape().dims2()?);
    let (sizes, transposed) = ((1, len, outputs, inputs), matrix.1.transpose(0, 1)?);
    Ok((rows.0.matmul(matrix.0, sizes, rows.1, &transposed)?, (len, outputs).into()))
}

impl CustomOp2 for TimesTransposed {
    fn name(&self) -> &'static str {
        "times-transposed"
    }

    fn cpu_fwd(
        &self,
        rows: &CpuStorage,
        rows_layout: &Layout,
        matrix: &CpuStorage,
        matrix_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        product((rows, rows_layout), (matrix, matrix_layout))
    }

    fn cuda_fwd(
        &self,
        rows: &CudaStorage,
        rows_layout: &Layout,
        matrix: &CudaStorage,
        matrix_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        product((rows, rows_layout), (matrix, matrix_layout))
    }

    fn bwd(
        &self,
        rows: &Tensor,
        matrix: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((Some(gradient.matmul(&matrix.detach())?), Some(gradient.t()?.matmul(&rows.detach())?)))
    }
}
