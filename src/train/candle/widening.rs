//! Arithmetic on gradients in at least `f32`. candle computes in a tensor's own type, in which a
//! small term of a sum is lost and a small factor becomes zero.

use candle_core::{DType, Result, Tensor};

/// Converts floats of 16 and 8 bits to `f32`. Other tensors are not copied.
pub fn widened(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(wide(tensor.dtype()))
}

/// The type that [`widened`] gives.
pub fn wide(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// The product, rounded once to `dtype`.
pub fn scaled(tensor: &Tensor, factor: f64, dtype: DType) -> Result<Tensor> {
    (widened(tensor)? * factor)?.to_dtype(dtype)
}
