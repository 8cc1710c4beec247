//! [candle](candle_core): collectives on tensors, data-parallel training, and tensor parallelism.
//!
//! - [`Comm::allreduce_tensor`](crate::Comm::allreduce_tensor) and the like take any view of a
//!   tensor.
//! - [`DataParallel`] takes the place of an optimiser.
//! - [`TensorParallel`] has collectives that `backward` goes through, and a mixture of experts.
//! - [`MeshParallel`] and [`Layers`] train a model whose parameters are placed on a mesh.
//! - [`SyncBatchNorm`] normalises by the samples of all ranks.
//!
//! Tensors on a GPU need feature `candle-cuda`. Everything here returns candle's own `Result`, which
//! `?` also turns this crate's errors into. [`team_error`] gets those back out.

mod batch_norm;
mod collectives;
mod data_parallel;
mod experts;
mod layers;
mod mesh_parallel;
mod mesh_sums;
mod storage;
mod stream_order;
mod tensor_parallel;
mod waiting;
mod widening;

use std::io;

pub use batch_norm::SyncBatchNorm;
pub use collectives::TensorOp;
pub use data_parallel::DataParallel;
pub use layers::{Layer, Layers};
pub use mesh_parallel::MeshParallel;
pub use tensor_parallel::TensorParallel;

use crate::Error;

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        // `Io` displays its content unchanged, and unlike `Wrapped` lets `team_error` get it back.
        candle_core::Error::Io(io::Error::other(error))
    }
}

/// The error of this crate inside one of candle's, such as the lost rank behind a failed `backward`.
pub fn team_error(error: &candle_core::Error) -> Option<&Error> {
    use candle_core::Error::{Context, Io, WithBacktrace, WithPath};
    match error {
        Io(error) => error.get_ref()?.downcast_ref(),
        Context { inner, .. } | WithBacktrace { inner, .. } | WithPath { inner, .. } => {
            team_error(inner)
        }
        _ => None,
    }
}
